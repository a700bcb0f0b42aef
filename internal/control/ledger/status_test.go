package ledger

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/berth/berth/api"
)

// newEnforcedWorld has the claim a on n1, whose agent has a firewall.
func newEnforcedWorld(t *testing.T) *world {
	w := newWorld(t, "default=100-109")
	w.claim("100", "a", "x")
	w.setStatus(func(s *api.NodeStatus) {
		s.Agent, s.Firewall, s.AgentIdentity = true, true, &api.AgentIdentity{ID: "agent"}
	})
	return w
}

func (w *world) setStatus(edit func(*api.NodeStatus)) {
	w.must(w.decide(func(b *Batch) Decision { return b.SetStatus("n1", edit) }).Err)
}

// confirmation is the word of an agent that has all that is stored.
func (w *world) confirmation() Confirmation {
	return Confirmation{Heard: true, Agent: "agent", Revision: w.revision}
}

func noticing(cause api.Cause, port api.HostPort) func(*world, *Confirmation) {
	return func(w *world, _ *Confirmation) {
		w.setStatus(func(s *api.NodeStatus) {
			s.Notices = []api.Notice{{Cause: cause, Ports: api.PortSet{TCP: api.Spans{{First: port, Last: port}}}}}
		})
	}
}

func TestWhatKeepsAConfirmedClaimFromBeingEnforced(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*world, *Confirmation)
		state  api.FirewallState
		cause  api.Cause
	}{
		"nothing": {func(*world, *Confirmation) {}, api.Enforced, ""},
		"another number is held back": {func(w *world, _ *Confirmation) {
			w.setStatus(func(s *api.NodeStatus) {
				s.HeldBack, s.HeldBackPorts = []string{"default"}, api.Spans{{First: 105, Last: 105}}
			})
		}, api.Enforced, ""},
		"its port is opened by hand":     {noticing(api.CauseOpenedByHand, 100), api.Unguarded, api.CauseOpenedByHand},
		"another port is opened by hand": {noticing(api.CauseOpenedByHand, 101), api.Enforced, ""},
		"its range's limit is full":      {noticing(api.CauseLimitFull, 100), api.Enforced, api.CauseLimitFull},
		"another claim's queue":          {func(_ *world, c *Confirmation) { c.Queued = []string{"b"} }, api.Enforced, ""},
		"its rules are queued":           {func(_ *world, c *Confirmation) { c.Queued = []string{"a"} }, api.Pending, api.CauseUnconfirmed},
		"a former agent's word":          {func(_ *world, c *Confirmation) { c.Agent = "former" }, api.Pending, api.CauseUnconfirmed},
		"no heartbeat has come":          {func(_ *world, c *Confirmation) { *c = Confirmation{} }, api.Unknown, api.CauseNotHeardYet},
		"there is a new ban":             {func(w *world, _ *Confirmation) { w.ban("flood", "", "192.0.2.1") }, api.Pending, api.CauseUnconfirmed},
		"it has a new grant":             {func(w *world, _ *Confirmation) { w.must(w.grant(admin(), "a", "192.0.2.1")) }, api.Pending, api.CauseUnconfirmed},
		"it has a new target":            {func(w *world, _ *Confirmation) { w.claim("100", "a", "x", `{"targetAddress":"10.9.0.1"}`) }, api.Pending, api.CauseUnconfirmed},
		"the node has new labels": {func(w *world, _ *Confirmation) {
			n, _ := w.state.Node("n1")
			n.Labels = api.Labels{"pool": "edge"}
			w.must(w.putNode(n))
		}, api.Pending, api.CauseUnconfirmed},
		"the node keeps its own range": {func(w *world, c *Confirmation) {
			w.setStatus(func(s *api.NodeStatus) { s.KeptRanges = []api.KeptRange{{Name: "default"}} })
			*c = w.confirmation()
		}, api.Pending, api.CauseKept},
		"the node keeps a range that the servers lack": {func(w *world, c *Confirmation) {
			w.release("a")
			w.claim("50", "a", "x,host=50")
			w.setStatus(func(s *api.NodeStatus) {
				s.KeptRanges = []api.KeptRange{{Name: "db", Ports: api.Spans{{First: 50, Last: 50}}}}
			})
			*c = w.confirmation()
		}, api.Pending, api.CauseKept},
		"the range is guarded in another network": {func(w *world, c *Confirmation) {
			ranges := w.ranges("default=100-109")
			ranges[0].ManagedBy, ranges[0].Network = "nomad", netip.MustParsePrefix("10.2.0.0/24")
			w.release("a")
			w.must(w.apply(api.Apply{Ranges: ranges}))
			w.claim("100", "a", "x,host=100", `{"managedBy":"nomad"}`)
			*c = w.confirmation()
		}, api.Unguarded, api.CauseNoRange},
	} {
		t.Run(name, func(t *testing.T) {
			w := newEnforcedWorld(t)
			confirmed := w.confirmation()
			c.change(w, &confirmed)
			claim, _ := w.state.Claim("a")
			if got := w.state.ClaimEnforcement(claim, confirmed); got.Firewall != c.state || got.Cause != c.cause {
				t.Errorf("got %+v, want %s because of %q", got, c.state, c.cause)
			}
		})
	}
}

func TestANodeIsPendingWhileItClosesAClaimButNotWhileItOpensOne(t *testing.T) {
	w := newEnforcedWorld(t)
	expect := func(want api.FirewallState) {
		t.Helper()
		confirmed := w.confirmation()
		confirmed.Queued = []string{"a"}
		if got := w.state.NodeEnforcement("n1", w.state.Ranges(), w.revision, confirmed); got.Firewall != want {
			t.Errorf("got %+v, want %s", got, want)
		}
	}
	expect(api.Enforced)
	w.release("a")
	expect(api.Pending)
}

func TestOneConditionHidesNoOther(t *testing.T) {
	w := newEnforcedWorld(t)
	expect := func(state api.FirewallState, confirmed Confirmation, want ...api.Cause) {
		t.Helper()
		claim, _ := w.state.Claim("a")
		status := w.state.ClaimStatus(claim, confirmed)
		var got []api.Cause
		for _, c := range w.state.NodeEnforcement("n1", w.state.Ranges(), w.revision, confirmed).Conditions {
			got = append(got, c.Cause)
		}
		if !slices.Equal(got, want) || status.Firewall != state || status.Cause != want[0] || len(status.Conditions) != len(want) {
			t.Errorf("the node has %v and the claim %+v, want %s with %v", got, status, state, want)
		}
	}
	w.setStatus(func(s *api.NodeStatus) { s.Doubt, s.KeptBans = "a program may take packets", "flood" })
	expect(api.Enforced, w.confirmation(), api.CauseDoubt, api.CauseKeptBans)
	w.setStatus(func(s *api.NodeStatus) { s.Bypass, s.Problem = "Cilium takes host ports", "no memory" })
	expect(api.Unguarded, w.confirmation(), api.CauseFailing, api.CauseBypass, api.CauseDoubt, api.CauseKeptBans)
	silent := w.confirmation()
	silent.Silent = true
	expect(api.Unknown, silent, api.CauseSilent, api.CauseFailing, api.CauseBypass, api.CauseDoubt, api.CauseKeptBans)
}

func TestAPortHasAStatusOfItsOwn(t *testing.T) {
	w := newEnforcedWorld(t)
	mixed, alike := w.claim("101 50", "mixed", "game", "odd,host=50"), w.claim("102 103", "alike", "x", "y")
	status := w.state.ClaimStatus(mixed, w.confirmation())
	if game, odd := status.OfPort(0), status.OfPort(1); status.Firewall != api.Unguarded || game.Firewall != api.Enforced || game.Port != "game" || odd.Cause != api.CauseNoRange {
		t.Errorf("got %+v", status)
	}
	if status := w.state.ClaimStatus(alike, Confirmation{Heard: true}); status.Ports != nil || status.OfPort(1).Firewall != api.Pending {
		t.Errorf("got %+v", status)
	}
}
