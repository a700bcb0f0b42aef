//go:build linux || darwin

package agent

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

func officeRange() api.Range {
	return api.Range{Name: "default", Ports: api.Spans{{First: 17000, Last: 17099}}, Allow: []api.Source{"10.1.0.0/24"}, Open: api.OpenClaimed, GuardTarget: new(true)}
}

func TestLostDataLoosensARangeInNoWay(t *testing.T) {
	for name, c := range map[string]struct {
		older func(*api.Range)
		kept  bool
	}{
		"the same":           {func(*api.Range) {}, false},
		"fewer sources":      {func(r *api.Range) { r.Allow = []api.Source{"10.1.0.0/25"} }, false},
		"more sources":       {func(r *api.Range) { r.Allow = []api.Source{"10.1.0.0/23"} }, true},
		"fewer numbers":      {func(r *api.Range) { r.Ports = api.Spans{{First: 17000, Last: 17098}} }, true},
		"always open":        {func(r *api.Range) { r.Open = api.OpenAlways }, true},
		"unguarded targets":  {func(r *api.Range) { r.GuardTarget = new(false) }, true},
		"one network only":   {func(r *api.Range) { r.Network = netip.MustParsePrefix("10.2.0.0/24") }, true},
		"other nodes' range": {func(r *api.Range) { r.Nodes = api.Labels{"pool": "edge"} }, true},
	} {
		a := newAgent(Config{Address: ip("10.0.0.5")})
		a.View.Ranges = map[string]api.Range{"default": officeRange()}
		older := officeRange()
		c.older(&older)
		if kept := a.rangesToKeep(api.Event{Objects: api.Objects{Ranges: []api.Range{older}}}, nil); len(kept) > 0 != c.kept {
			t.Errorf("%s: the agent keeps %v", name, kept)
		}
	}
}

func TestTheProcessesOfAMachineThatThisOneWasClonedFromAreNotJudged(t *testing.T) {
	a := newAgent(Config{Node: "n1", Address: ip("10.0.0.5")})
	identity := a.identity
	identity.OtherBoots = []string{"of-the-original"}
	a.live = true
	a.View.Nodes = map[string]api.Node{"n1": {Name: "n1", Status: api.NodeStatus{AgentIdentity: &identity}}}
	a.View.Claims = map[string]api.Claim{
		"theirs": {Name: "theirs", Process: &api.Process{PID: 7, Boot: "of-the-original"}},
		"ours":   {Name: "ours", Process: &api.Process{PID: 7, Boot: "an-earlier-one"}},
	}
	if judged := a.claimsOfProcesses(); len(judged) != 1 || judged[0].name != "ours" {
		t.Errorf("the agent would free %+v", judged)
	}
}

// saveState leaves a state file of a node with one range, and returns its directory.
func saveState(t *testing.T, node string, stamp uint64) string {
	j := journal{path: filepath.Join(t.TempDir(), stateFile)}
	defer j.close()
	view := api.View{Ranges: map[string]api.Range{"default": officeRange()}}
	check(t, j.rewrite(&state{Format: stateFormat, Node: api.Node{Name: node}, Stamp: stamp, memory: memory{View: view}}))
	return filepath.Dir(j.path)
}

// appliesSavedState loads the state of node n1, and reports whether that changed the kernel.
func appliesSavedState(t *testing.T, dir string, found *firewall.Found) bool {
	kernel := &running{found: found}
	a := newAgent(Config{Node: "n1", Address: ip("10.0.0.5"), DataDir: dir, GuardStrangers: true})
	a.kernel = kernel
	check(t, a.load())
	return kernel.installs > 0
}

func TestSavedStateDoesNotReplaceANewerTable(t *testing.T) {
	for stamp, want := range map[uint64]bool{4: true, 5: true, 6: false} {
		if got := appliesSavedState(t, saveState(t, "n1", 5), &firewall.Found{Stamp: stamp}); got != want {
			t.Errorf("a state with stamp 5 replaces a table with stamp %d: %t", stamp, got)
		}
	}
}

func TestTheSavedStateOfAnotherNodeIsSetAside(t *testing.T) {
	dir := saveState(t, "n2", 0)
	if appliesSavedState(t, dir, nil) {
		t.Error("the rules of n2 are in force on n1")
	}
	must(os.Stat(filepath.Join(dir, stateFile+".old")))(t)
}

func TestAPortThatOnlyTheTableKnowsOfIsNotGrantedAgain(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	startOn(t, cfg, &firewall.Found{
		Stamp:  1,
		Ranges: []api.Range{{Name: "default", Ports: api.Spans{{First: 17000, Last: 17099}}, Allow: []api.Source{"any"}}},
		Claims: []api.Claim{{Name: "made up", Ports: []api.Port{{Name: "p", HostPort: 17000, Protocol: api.TCP}}}},
	}).awaitReady()
	_, err := s.Client.PutClaim(t.Context(), api.Claim{Name: "next", Node: "n1", Ports: []api.Port{{HostPort: 17000}}})
	if api.CodeOf(err) != api.CodePortTaken {
		t.Errorf("claiming the open port gave %v", err)
	}
}

func TestANewerTableDecidesWhereAPortLeads(t *testing.T) {
	leadingTo := func(target string) []api.Claim {
		return []api.Claim{{Name: "a", TargetAddress: ip(target), Ports: []api.Port{{HostPort: 17000, Protocol: api.TCP}}}}
	}
	a := newAgent(Config{Node: "n1", Address: ip("10.0.0.5")})
	a.table = &firewall.Found{Ranges: []api.Range{officeRange()}, Claims: leadingTo("10.244.0.3")}
	if claims := a.agreeWithTable(leadingTo("10.244.0.2"), nil); len(claims) != 1 || claims[0].TargetAddress != ip("10.244.0.3") {
		t.Errorf("the claims are %+v", claims)
	}
}

func TestAFoundClaimEndsOnceContainersHaveItsPorts(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := startOn(t, cfg, &firewall.Found{
		Stamp:  1,
		Ranges: []api.Range{{Name: "default", Ports: api.Spans{{First: 17000, Last: 17099}}, Allow: []api.Source{"any"}}},
		Claims: []api.Claim{openInTable(17010, 2), openInTable(17020, 1), openInTable(17030, 1), openInTable(17040, 2)},
	}).awaitReady()
	for i, p := range []api.Port{
		{HostPort: 17010}, {HostPort: 17020, Protocol: api.UDP}, {HostPort: 17030, HostAddress: ip("127.0.0.1")},
		{HostPort: 17040}, {HostPort: 17041},
	} {
		must(s.Client.PutClaim(t.Context(), api.Claim{Name: fmt.Sprint("c", i), Node: "n1", ManagedBy: api.ManagedByDocker, Ports: []api.Port{p}}))(t)
	}
	r.logs("claim=found.n1.tcp-17040")
	const want = "[c0 c1 c2 c3 c4 found.n1.tcp-17010 found.n1.tcp-17020 found.n1.tcp-17030]"
	if got := fmt.Sprint(claimNames(t, s)); got != want {
		t.Errorf("the claims are %s, want %s", got, want)
	}
	check(t, s.Client.Release(t.Context(), "c3", ""))
	r.decides(17040, firewall.ReasonUnclaimed)
	r.until("no other port to have closed", func() bool { return slices.Min(r.closed) == 17040 && slices.Max(r.closed) == 17040 })
}

func TestAnUnknownTokenAsksForARestart(t *testing.T) {
	var log strings.Builder
	a := newAgent(Config{Node: "n1", Address: ip("10.0.0.5"), Log: slog.New(slog.NewTextHandler(&log, nil))})
	a.complain("cannot follow", api.Errorf(api.CodeUnauthenticated, "the token is unknown"))
	if !strings.Contains(log.String(), "restart") {
		t.Errorf("the log has %s", &log)
	}
}

func TestAFoundForwardKeepsBothItsFamilies(t *testing.T) {
	forward := func(port api.HostPort, target string) api.Claim {
		return api.Claim{TargetAddress: ip(target), Ports: []api.Port{{HostPort: port, TargetPort: 80, Protocol: api.TCP}}}
	}
	a := newAgent(Config{Node: "n1", Address: ip("10.0.0.5")})
	a.table = &firewall.Found{Ranges: []api.Range{officeRange()}, Claims: []api.Claim{forward(17000, "10.244.0.2"), forward(17000, "fd44::2"), forward(17001, "fd44::3")}}
	var got []string
	for _, c := range a.agreeWithTable(nil, nil) {
		got = append(got, fmt.Sprint(c.Ports[0].HostPort, c.Targets()))
	}
	if want := []string{"17000 [10.244.0.2 fd44::2]", "17001 [fd44::3]"}; !slices.Equal(slices.Sorted(slices.Values(got)), want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
