package registry_test

import (
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// confirm sends the heartbeat of an agent that has all that is stored.
func confirm(t *testing.T, s *servertest.Server, status api.AgentStatus, queued ...string) {
	t.Helper()
	s.Heartbeat(t, "n1", api.Heartbeat{Position: s.Position(t), AgentStatus: status, Queued: queued})
}

func wantStatus(t *testing.T, s *servertest.Server, claim string, state api.FirewallState, reason string) {
	t.Helper()
	c, err := s.Client.Claim(t.Context(), claim)
	must(t, err)
	if c.Status.Firewall != state || !strings.Contains(c.Status.Reason, reason) || reason == "" && c.Status.Reason != "" {
		t.Errorf("the status is %+v, want %s with %q", c.Status, state, reason)
	}
}

func TestAClaimIsEnforcedOnlyOnTheAgentsWord(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{})
	request := claimOn("n1", "a")
	request.TTL = api.Duration(time.Hour)
	c := mustClaim(t, s, request)
	wantStatus(t, s, "a", api.Unguarded, "node n1 has no agent")
	s.Heartbeat(t, "n1", api.Heartbeat{AgentStatus: api.AgentStatus{Firewall: true}})
	wantStatus(t, s, "a", api.Pending, "has not confirmed")
	for reason, h := range map[string]api.AgentStatus{
		"firewall of node n1 is off": {},
		"no memory":                  {Firewall: true, Problem: "no memory"},
		"Cilium":                     {Firewall: true, Bypass: "Cilium takes host ports"},
	} {
		confirm(t, s, h)
		wantStatus(t, s, "a", api.Unguarded, reason)
	}
	healthy := api.AgentStatus{Firewall: true}
	confirm(t, s, healthy)
	wantStatus(t, s, "a", api.Enforced, "")

	// Neither a renewal nor another range bears on the claim's rules.
	c.Status = &api.ClaimStatus{Firewall: api.Unknown}
	mustClaim(t, s, c)
	s.AddRange(t, "other", "8000-8099")
	wantStatus(t, s, "a", api.Enforced, "")

	c.TargetAddress = netip.MustParseAddr("10.9.0.1")
	for _, change := range []func(){
		func() { s.AddRange(t, "default", "7000-7099", "10.1.0.0/24") },
		func() { mustClaim(t, s, c) },
		func() { s.AddNode(t, "n1", "10.0.0.9") },
	} {
		change()
		wantStatus(t, s, "a", api.Pending, "has not confirmed")
		confirm(t, s, healthy)
		wantStatus(t, s, "a", api.Enforced, "")
	}

	mustClaim(t, s, api.Claim{Name: "outside", Node: "n1", Ports: []api.Port{{HostPort: 9999}}})
	confirm(t, s, healthy)
	wantStatus(t, s, "outside", api.Unguarded, "9999, which no range")

	mustClaim(t, s, api.Claim{Name: "mixed", Node: "n1", Ports: []api.Port{{Name: "inside"}, {Name: "outside", HostPort: 9998}}})
	confirm(t, s, healthy)
	for port, lagging := range map[string]int{"": 1, "inside": 0, "outside": 1} {
		if waited, err := s.Client.Wait(t.Context(), api.Wait{Claim: "mixed", Port: port}); err != nil || len(waited.Lagging) != lagging {
			t.Errorf("a wait for port %q gave %+v, %v", port, waited, err)
		}
	}
}

func TestTheClaimsOfASilentAgentAreUnknown(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{SilentAfter: time.Second})
	mustClaim(t, s, claimOn("n1", "a"))
	confirm(t, s, api.AgentStatus{Firewall: true})
	// A cluster's only agent is never marked silent, but its word still ages.
	lab.Eventually(t, "the status to be unknown", func() error {
		c, err := s.Client.Claim(t.Context(), "a")
		if err == nil && c.Status.Firewall != api.Unknown {
			err = fmt.Errorf("it is %+v", c.Status)
		}
		return err
	})
}

func TestAWaitAsksAnAgentThatWatchesAnotherServer(t *testing.T) {
	s, h := start(t, "7000-7099", registry.Config{SilentAfter: time.Hour})
	other := servertest.StartWith(t, servertest.Options{Store: h.Store, Registry: registry.Config{SilentAfter: time.Hour}})
	_, err := other.Client.Join(t.Context(), joinAs("agent", "10.0.0.1"))
	must(t, err)
	confirm(t, other, api.AgentStatus{Firewall: true})
	mustClaim(t, other, claimOn("n1", "a"))

	waited, err := s.Client.Wait(t.Context(), api.Wait{Claim: "a", For: api.Duration(50 * time.Millisecond)})
	must(t, err)
	if err := waited.Err(); err == nil || !strings.Contains(err.Error(), "n1: ") {
		t.Errorf("a wait for an agent that does nothing gave %v", err)
	}

	// This agent sends no heartbeat unless it is asked.
	var watching sync.WaitGroup
	t.Cleanup(watching.Wait)
	watching.Go(func() {
		var view api.View
		_ = other.Client.Watch(t.Context(), client.WatchOptions{WatchFilter: api.WatchFilter{Node: "n1"}}, func(e api.Event) (err error) {
			if view.Apply(e); e.Confirm {
				_, err = other.Client.Heartbeat(t.Context(), "n1", api.Heartbeat{Agent: "agent", AgentStatus: api.AgentStatus{Firewall: true}, Position: view.Position()})
			}
			return err
		})
	})
	for _, w := range []api.Wait{{Claim: "a"}, {Node: "n1"}, {Ranges: []string{"default"}}} {
		w.For = api.Duration(lab.Patience)
		waited, err = s.Client.Wait(t.Context(), w)
		must(t, err)
		if waited.Nodes != 1 || waited.Err() != nil {
			t.Errorf("%+v gave %+v", w, waited)
		}
		s.AddRange(t, "default", "7000-7099", api.Source(fmt.Sprintf("10.1.0.%d", len(w.Claim)+len(w.Node))))
	}
}

// logLines is a log that a test can read while it is written.
type logLines struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logLines) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *logLines) with(text string) (lines []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for line := range strings.Lines(l.text.String()) {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

func TestOneSearchOfTheLogSaysWhoHadAPort(t *testing.T) {
	t.Parallel()
	var log logLines
	s := servertest.StartWith(t, servertest.Options{Log: slog.New(slog.NewTextHandler(&log, nil))})
	s.AddRange(t, "default", "7000-7099")
	s.AddNode(t, "n1", "10.0.0.1")
	block := func(name string, ttl time.Duration) api.Claim {
		return api.Claim{Name: name, Node: "n1", TTL: api.Duration(ttl), Ports: []api.Port{{HostPort: 7000, Count: 10}}}
	}
	awaitLines := func(n int) {
		lab.Eventually(t, "the lines", func() error {
			if lines := log.with("7005/tcp"); len(lines) != n {
				return fmt.Errorf("there are %q", lines)
			}
			return nil
		})
	}
	mustClaim(t, s, block("first", 0))
	mustClaim(t, s, block("first", 0)) // a repeat makes nothing
	must(t, s.Client.ReleaseBecause(t.Context(), "first", "", "a test"))
	mustClaim(t, s, block("second", time.Second))
	awaitLines(4)
	mustClaim(t, s, block("third", 0))
	must(t, s.Client.DeleteNode(t.Context(), "n1"))
	awaitLines(6)
	lines := log.with("7005/tcp")
	for i, want := range [][2]string{
		{`"claim made" claim=first node=n1`, `token=admin cause=requested`},
		{`"claim ended" claim=first node=n1`, `token=admin cause="released: a test"`},
		{`"claim made" claim=second`, `cause=requested`},
		{`"claim ended" claim=second`, `cause="its ttl ran out"`},
		{`"claim made" claim=third`, `cause=requested`},
		{`"claim ended" claim=third`, `token=admin cause="its node was removed"`},
	} {
		if !strings.Contains(lines[i], want[0]) || !strings.Contains(lines[i], want[1]) {
			t.Errorf("line %d is %s, want %q", i, lines[i], want)
		}
	}
}

func TestAWaitNamesOnlyTheNodesThatItsTokenMaySee(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{})
	s.AddNode(t, "n2", "10.0.0.2")
	waited, err := s.Registry.Wait(t.Context(), api.Token{Name: "w", Role: api.RoleWorkload, Nodes: []string{"n2"}}, api.Wait{})
	if err != nil || len(waited.Lagging) != 1 || waited.Lagging[0].Node != "n2" {
		t.Errorf("got %+v, %v", waited, err)
	}
}

func TestAHeartbeatWithTooManyWithheldClaimsTakesItsConfirmationBack(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{})
	mustClaim(t, s, claimOn("n1", "a"))
	_, err := s.Client.Join(t.Context(), joinAs("agent", "10.0.0.1"))
	must(t, err)
	healthy := api.AgentStatus{Firewall: true}
	confirm(t, s, healthy)
	wantStatus(t, s, "a", api.Enforced, "")

	// The list is cut off, so a claim that it lacks may be withheld too.
	var overflowing []string
	for i := range api.MaxQueued + 1 {
		overflowing = append(overflowing, fmt.Sprint("other", i))
	}
	confirm(t, s, healthy, overflowing...)
	wantStatus(t, s, "a", api.Pending, "has not confirmed")
	confirm(t, s, healthy)
	wantStatus(t, s, "a", api.Enforced, "")
}

func TestAWaitKnowsWhichRangesExist(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{})
	for _, w := range []api.Wait{{Ranges: []string{"absent"}}, {Node: "n1", Ranges: []string{"default", "absent"}}} {
		if waited, err := s.Client.Wait(t.Context(), w); api.CodeOf(err) != api.CodeRangeUnknown {
			t.Errorf("%+v: got %+v, %v", w, waited, err)
		}
	}
	_, err := s.Client.Report(t.Context(), "n1", api.Report{ID: "lost", Epoch: "another", Revision: 9, KeptRanges: []api.KeptRange{{Name: "tools", Ports: api.Spans{{First: 7100, Last: 7199}}}}})
	must(t, err)
	if waited, err := s.Client.Wait(t.Context(), api.Wait{Ranges: []string{"tools"}}); err != nil || len(waited.Lagging) != 1 {
		t.Errorf("for a range that only a node keeps: got %+v, %v", waited, err)
	}
}
