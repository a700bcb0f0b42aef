package agent

import (
	"maps"
	"slices"
	"sync"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/ports"
)

// Window shows what an agent knows to the rest of its process, which can then
// do without the servers. The zero Window is ready for use.
type Window struct {
	mu    sync.Mutex
	agent *agent
	// snapshot is closed at the next one.
	snapshot chan struct{}
}

func (w *Window) open(a *agent) {
	if w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.agent = a
	}
}

// see calls look with the agent locked, unless it has no state.
func (w *Window) see(look func(*agent)) {
	w.mu.Lock()
	a := w.agent
	w.mu.Unlock()
	if a == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.hasState {
		look(a)
	}
}

// Reconnected returns a channel that is closed when the servers next send their
// whole state. Anything may have happened before that. A nil Window's is never closed.
func (w *Window) Reconnected() <-chan struct{} {
	if w == nil {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.snapshot == nil {
		w.snapshot = make(chan struct{})
	}
	return w.snapshot
}

func (w *Window) noteSnapshot() {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.snapshot != nil {
		close(w.snapshot)
		w.snapshot = nil
	}
}

// Knows reports whether the agent has a state, saved or fresh. Until then all else is empty.
func (w *Window) Knows() (knows bool) {
	w.see(func(*agent) { knows = true })
	return knows
}

// Admitted reports whether the agent has heard from the servers since its start, and the node has no other.
func (w *Window) Admitted() (admitted bool) {
	w.see(func(a *agent) { admitted = a.live })
	return admitted
}

// Node returns the node as it was last registered.
func (w *Window) Node() (node api.Node) {
	w.see(func(a *agent) { node = a.known.Node })
	return node
}

// Ranges returns those that the node enforces.
func (w *Window) Ranges() (ranges ports.Ranges) {
	w.see(func(a *agent) { ranges = a.known.Ranges() })
	return ranges
}

// View returns the cluster's ranges, sources and services, and the node's claims.
func (w *Window) View() (view api.View) {
	w.see(func(a *agent) {
		v := a.known.View
		view = api.View{Ranges: maps.Clone(v.Ranges), Sources: v.Sources, Services: maps.Clone(v.Services), Claims: maps.Clone(v.Claims)}
	})
	return view
}

// Has reports whether the node has this very claim.
func (w *Window) Has(c api.Claim) (has bool) {
	w.see(func(a *agent) { has = a.known.View.Claims[c.Name].UID == c.UID })
	return has
}

// Enforcement says whether the kernel has the rules for what the agent knows, and
// keeps others from the ports of these claims. It has no Conditions.
func (w *Window) Enforcement(claims ...api.Claim) api.Enforcement {
	e := api.Enforcement{Firewall: api.Pending, Cause: api.CauseUnconfirmed, Reason: "this host's agent has yet to write the rules"}
	unguarded := func(cause api.Cause, settled bool, reason string) {
		e = api.Enforcement{Firewall: api.Unguarded, Cause: cause, Settled: settled, Reason: reason}
	}
	w.see(func(a *agent) {
		if a.kernel == nil {
			unguarded(api.CauseFirewallOff, true, "this host's firewall is off")
			return
		}
		health, err := a.kernel.Health()
		queued := a.kernel.Queued()
		switch {
		case a.problem != "":
			unguarded(api.CauseFailing, false, "this host's agent cannot apply its rules: "+a.problem)
		case a.dataPath.Bypass != "":
			unguarded(api.CauseBypass, true, a.dataPath.Bypass)
		case slices.ContainsFunc(claims, func(c api.Claim) bool { return openedByHand(health, c) }):
			unguarded(api.CauseOpenedByHand, true, "an operator has opened "+health.Opened.String()+" to anyone, with berth firewall open")
		case err != nil, a.known.Inherited, slices.ContainsFunc(claims, func(c api.Claim) bool { return slices.Contains(queued, c.Name) }):
		default:
			e = api.Enforcement{Firewall: api.Enforced}
		}
	})
	return e
}

func openedByHand(health firewall.Health, c api.Claim) bool {
	return slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.HostPort != 0 && health.Opened.Overlaps(p.Span()) })
}
