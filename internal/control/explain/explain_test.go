package explain

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

func factsWith(ports ...api.Port) Facts {
	return Facts{
		Node:        api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.5"), Status: api.NodeStatus{Agent: true, AgentStatus: api.AgentStatus{Firewall: true}}},
		Ranges:      []api.Range{{Name: "game", Ports: api.Spans{{First: 7000, Last: 7099}}, Allow: []api.Source{"any"}}},
		Claims:      []api.Claim{{Name: "web", Node: "n1", ManagedBy: api.ManagedByDocker, Ports: ports}},
		Enforcement: func(...string) api.Enforcement { return api.Enforcement{Firewall: api.Enforced} },
	}
}

func TestAPortOfOneFamilyDoesNotAnswerInTheOther(t *testing.T) {
	f := factsWith(
		api.Port{Name: "six", Protocol: api.TCP, HostPort: 7000, Family: api.IPv6},
		api.Port{Name: "shared-six", Protocol: api.TCP, HostPort: 7001, Family: api.IPv6},
		api.Port{Name: "shared", Protocol: api.TCP, HostPort: 7001},
		api.Port{Name: "in-no-range", Protocol: api.TCP, HostPort: 9000, Family: api.IPv6},
	)
	for _, c := range []struct {
		from string
		port api.HostPort
		want string
	}{
		{"10.1.0.7", 7000, "nothing answers over IPv4"},
		{"fd01::7", 7000, "allowed"},
		{"10.1.0.7", 7001, "allowed"},
		{"10.1.0.7", 7002, "dropped"},
		{"10.1.0.7", 9000, "nothing answers over IPv4"},
	} {
		if e := f.Explain(api.Question{From: netip.MustParseAddr(c.from), Port: c.port, Protocol: api.TCP}); !strings.HasPrefix(e.Why, c.want) {
			t.Errorf("from %s to %d: got %q, want %q", c.from, c.port, e.Why, c.want)
		}
	}
}

func TestAPortOfARangeThatOnlyTheNodeHasIsNotCalledUnguarded(t *testing.T) {
	f := factsWith()
	f.Node.Status.KeptRanges = []api.KeptRange{{Name: "db", Ports: api.Spans{{First: 5432, Last: 5432}}}}
	f.Enforcement = func(ranges ...string) api.Enforcement {
		return api.Enforcement{Firewall: api.Pending, Cause: api.CauseKept, Reason: strings.Join(ranges, " ")}
	}
	e := f.Explain(api.Question{From: netip.MustParseAddr("10.1.0.7"), Port: 5432, Protocol: api.TCP})
	if !strings.HasPrefix(e.Why, "not known") || e.Outcome != api.OutcomeUnknown || e.Status.Reason != "db" {
		t.Errorf("got %q, and %+v", e.Why, e.Status)
	}
}

func TestWhatANodeSaysOfAPortDecidesTheAnswer(t *testing.T) {
	f := factsWith(api.Port{Name: "p", Protocol: api.TCP, HostPort: 7000})
	f.Claims[0].ManagedBy, f.Claims[0].TargetAddress = "", netip.MustParseAddr("10.244.0.2")
	f.Node.Status.Notices = []api.Notice{
		{Cause: api.CauseForwardStopped, Ports: api.PortSet{TCP: api.Spans{{First: 7000, Last: 7000}}}},
		{Cause: api.CauseOpenedByHand, Ports: api.PortSet{TCP: api.Spans{{First: 7001, Last: 7001}}}},
	}
	for port, want := range map[api.HostPort]string{7000: "true pending", 7001: "true enforced", 7002: "false enforced"} {
		e := f.Explain(api.Question{From: netip.MustParseAddr("10.1.0.7"), Port: port, Protocol: api.TCP})
		if got := fmt.Sprint(e.Allowed, " ", e.Status.Firewall); got != want {
			t.Errorf("port %d is %s, want %s: %s", port, got, want, e.Why)
		}
	}
}

func TestAHolderAtAnotherAddressIsSaidToBeThere(t *testing.T) {
	f := factsWith(api.Port{Name: "p", Protocol: api.TCP, HostPort: 7000, HostAddress: netip.MustParseAddr("10.0.0.6")})
	e := f.Explain(api.Question{From: netip.MustParseAddr("10.1.0.7"), Port: 7000, Protocol: api.TCP})
	if want := `dropped: port "p" of claim "web" has this number only at 10.0.0.6, and range "game" closes it at this address`; e.Allowed || e.Why != want {
		t.Errorf("got %q, want %q", e.Why, want)
	}
}

func TestALabelThatClosedAPortIsNamed(t *testing.T) {
	const problem = `label berth.allow: there is no source "ofice"`
	closed := []api.Source{api.NoSource}
	f := factsWith(
		api.Port{Name: "ranged", Protocol: api.TCP, HostPort: 7000, Allow: closed},
		api.Port{Name: "unranged", Protocol: api.TCP, HostPort: 9000, Allow: closed},
		api.Port{Name: "open", Protocol: api.TCP, HostPort: 7001},
	)
	f.Claims[0].Labels = api.Labels{api.ContainerProblemLabel: problem}
	for port, want := range map[api.HostPort]bool{7000: true, 9000: true, 7001: false} {
		e := f.Explain(api.Question{From: netip.MustParseAddr("10.1.0.7"), Port: port, Protocol: api.TCP})
		if strings.Contains(strings.Join(e.Caveats, "\n"), problem) != want {
			t.Errorf("port %d has the notes %q", port, e.Caveats)
		}
	}
}
