package doctor

import (
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func TestCluster(t *testing.T) {
	well := api.NodeStatus{Agent: true, AgentStatus: api.AgentStatus{Firewall: true}, Lag: api.Duration(time.Millisecond), InRanges: 1}
	because := func(causes ...api.Cause) func(*api.NodeStatus) {
		return func(s *api.NodeStatus) {
			for _, cause := range causes {
				s.Enforcement.Conditions = append(s.Enforcement.Conditions, api.Condition{Cause: cause})
			}
		}
	}
	empty := api.Node{Name: "no-agent-and-no-claims", Status: api.NodeStatus{Enforcement: api.Enforcement{Conditions: []api.Condition{{Cause: api.CauseNoAgent}}}}}
	for want, edit := range map[string]func(*api.NodeStatus){
		"":                            because(api.CauseUnconfirmed),
		"no_agent":                    because(api.CauseNoAgent),
		"agent_silent":                because(api.CauseSilent),
		"agent_not_heard_yet":         because(api.CauseNotHeardYet),
		"agent_failing":               because(api.CauseFailing),
		"firewall_off":                because(api.CauseFirewallOff),
		"range_held_back":             because(api.CauseHeldBack),
		"data_path_bypass":            because(api.CauseBypass),
		"data_path_unknown bans_kept": because(api.CauseUnconfirmed, api.CauseDoubt, api.CauseKeptBans),
		"agent_lagging":               func(s *api.NodeStatus) { s.Lag = api.Duration(5 * time.Second) },
		"node_recovering":             func(s *api.NodeStatus) { s.Recovering = true },
		"stranger":                    func(s *api.NodeStatus) { s.Strangers.UDP = api.Spans{{First: 53, Last: 53}} },
	} {
		n := api.Node{Name: "n1", Status: well}
		edit(&n.Status)
		if got := codes(t, Cluster([]api.Node{n, empty}, nil, nil, "")); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	usage := []api.Usage{{Range: "roomy", Size: 100, FullestUsed: 89}, {Range: "tight", Size: 100, FullestUsed: 90, Fullest: "n1"}}
	if got := Cluster(nil, nil, usage, ""); codes(t, got) != "range_nearly_full" || !strings.Contains(got[0].Fix, "--range tight --node n1") {
		t.Errorf("got %+v", got)
	}
}

func TestAProgramInARangeThatIsAlwaysOpenIsNoFinding(t *testing.T) {
	redis := api.Spans{{First: 6379, Last: 6379}}
	n := api.Node{Name: "n1", Status: api.NodeStatus{AgentStatus: api.AgentStatus{Strangers: api.PortSet{TCP: redis}}}}
	for open, want := range map[api.Open]string{api.OpenAlways: "", api.OpenClaimed: "stranger"} {
		if got := codes(t, Cluster([]api.Node{n}, []api.Range{{Name: "db", Ports: redis, Open: open}}, nil, "")); got != want {
			t.Errorf("with open: %s, got %q, want %q", open, got, want)
		}
	}
}

func codes(t *testing.T, findings []Finding) string {
	var all []string
	for _, f := range findings {
		if all = append(all, f.Code); f.Fix == "" {
			t.Errorf("%s has no fix", f.Code)
		}
	}
	return strings.Join(all, " ")
}
