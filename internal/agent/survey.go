package agent

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/firewall"
	"github.com/berth/berth/internal/proc"
	"github.com/berth/berth/internal/sockets"
)

// How long a held-back range must be free of strangers before it is closed. A
// daemon that restarts, or that starts after the agent at boot, is not gone.
const (
	graceAfterStranger = 5 * time.Second
	graceAfterStart    = time.Minute
)

// lockout keeps a new range from closing a port that the host depends on.
type lockout struct {
	guarded map[string]bool
	// heldBack says when each range may be closed, unless a stranger is seen again.
	heldBack map[string]time.Time
}

func (l lockout) names() []string { return slices.Sorted(maps.Keys(l.heldBack)) }

// learnFromKernel keeps the loss of the agent's files from opening a range.
func (l lockout) learnFromKernel() {
	listing, _ := firewall.Show() // an unreadable table guards nothing
	for _, r := range listing.Ranges {
		if r.Mode != firewall.ModeHeldBack {
			l.guarded[r.Name] = true
		}
	}
}

// sortNewRanges decides, for each range that is new to this node, whether it
// is guarded or held back. The caller holds a.mu.
func (a *agent) sortNewRanges(ranges []api.Range) {
	was := a.lockout
	a.lockout = lockout{guarded: map[string]bool{}, heldBack: map[string]time.Time{}}
	var strangers []sockets.Listener
	var err error
	looked := false
	for _, r := range ranges {
		if was.guarded[r.Name] || a.GuardStrangers || r.ManagedBy.Foreign() {
			a.lockout.guarded[r.Name] = true
			continue
		}
		if !looked {
			strangers, err = sockets.Listeners()
			strangers, looked = a.unclaimed(strangers), true
		}
		stranger, found := exposedIn(r, strangers)
		until, held := was.heldBack[r.Name]
		switch {
		case held:
			a.lockout.heldBack[r.Name] = until
		case found || err != nil:
			a.lockout.heldBack[r.Name] = time.Now().Add(graceAfterStranger)
		default:
			a.lockout.guarded[r.Name] = true
		}
		if found {
			a.Log.Error("NOT closing the unclaimed ports of a new range: another program listens in it, and would be cut off. Move the range or the program, or restart with --guard-strangers",
				"range", r.Name, "port", stranger.Port, "protocol", stranger.Protocol, "address", stranger.Address)
		}
	}
}

// exposedIn returns a listener in the range that other hosts can reach.
func exposedIn(r api.Range, listeners []sockets.Listener) (sockets.Listener, bool) {
	for _, l := range listeners {
		if r.Ports.Contains(l.Port) && !l.Address.IsLoopback() {
			return l, true
		}
	}
	return sockets.Listener{}, false
}

// unclaimed drops the listeners whose numbers a claim holds. The caller holds a.mu.
func (a *agent) unclaimed(listeners []sockets.Listener) []sockets.Listener {
	if len(listeners) == 0 {
		return nil
	}
	var tcp, udp [api.MaxPort + 1]bool
	for _, c := range a.view.Claims {
		for _, p := range c.Ports {
			isTCP, isUDP := p.Protocol.Overlaps(api.TCP), p.Protocol.Overlaps(api.UDP)
			for n, last := p.HostPort, min(p.Span().Last, api.MaxPort); n > 0 && n <= last; n++ {
				tcp[n], udp[n] = tcp[n] || isTCP, udp[n] || isUDP
			}
		}
	}
	return slices.DeleteFunc(listeners, func(l sockets.Listener) bool {
		return l.Protocol == api.TCP && tcp[l.Port] || l.Protocol == api.UDP && udp[l.Port]
	})
}

func (a *agent) survey(ctx context.Context) {
	for pause(ctx, surveyInterval) {
		if a.lookAround() {
			signal(a.beat)
		}
	}
}

// lookAround finds the strangers, and closes the held-back ranges that they
// have left. It reports whether anything has changed.
func (a *agent) lookAround() bool {
	listeners, err := sockets.Listeners()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.warn("cannot see which ports other programs use", err); err != nil || !a.held {
		return false
	}
	ranges := a.ranges()
	numbers := numbersOf(ranges)
	listeners = a.unclaimed(slices.DeleteFunc(listeners, func(l sockets.Listener) bool { return !numbers.Contains(l.Port) }))
	was := a.strangers
	a.strangers = sockets.Ports(listeners)
	return a.closeVacated(ranges, listeners) || !slices.Equal(was.TCP, a.strangers.TCP) || !slices.Equal(was.UDP, a.strangers.UDP)
}

func (a *agent) closeVacated(ranges []api.Range, strangers []sockets.Listener) (closed bool) {
	now := time.Now()
	for _, r := range ranges {
		until, held := a.lockout.heldBack[r.Name]
		if !held {
			continue
		}
		if _, found := exposedIn(r, strangers); found {
			a.lockout.heldBack[r.Name] = now.Add(graceAfterStranger)
		} else if now.After(until) {
			a.Log.Info("no other program listens in the range any more; closing its unclaimed ports", "range", r.Name)
			a.lockout.guarded[r.Name], closed = true, true
		}
	}
	if closed {
		a.install()
	}
	return closed
}

func numbersOf(ranges []api.Range) api.Spans {
	var all []api.Span
	for _, r := range ranges {
		all = append(all, r.Ports...)
	}
	return api.MergeSpans(all...)
}

// checkEphemeral warns of ranges on whose ports an outbound connection may sit.
func (a *agent) checkEphemeral(ranges []api.Range) {
	ephemeral, err := sockets.EphemeralPorts()
	if err != nil {
		return
	}
	var names []string
	for _, r := range ranges {
		if len(ephemeral.Exposed(r.Ports)) > 0 {
			names = append(names, r.Name)
		}
	}
	if len(names) > 0 {
		err = fmt.Errorf("an outbound connection may take a port of %v, since the kernel picks from %s; run: %s", names, ephemeral.Bounds, ephemeral.Remedy(numbersOf(ranges)))
	}
	a.warn("a range overlaps the ephemeral ports", err)
}

// reap frees the claims whose process is found gone twice in a row. The wait
// lets an owner that is about to release or renew the claim do so.
func (a *agent) reap(ctx context.Context) {
	suspects := map[string]api.Process{} // by uid
	for pause(ctx, surveyInterval) {
		gone := map[string]api.Process{}
		for _, c := range a.claimsOfProcesses() {
			if !proc.Gone(c.process) {
				continue
			}
			if gone[c.uid] = c.process; suspects[c.uid] != c.process || !a.stillHeld(c) {
				continue
			}
			err := a.Client.Release(ctx, c.name, c.uid)
			if a.complain("cannot free the claim of a process that is gone", err); err == nil {
				a.Log.Info("freed the claim of a process that is gone", "claim", c.name, "pid", c.process.PID)
			} else if api.CodeOf(err) == api.CodeUnavailable {
				break
			}
		}
		suspects = gone
	}
}

type processClaim struct {
	name, uid string
	process   api.Process
}

// claimsOfProcesses has none before the first snapshot: a saved claim may
// have passed to another process since.
func (a *agent) claimsOfProcesses() []processClaim {
	a.mu.Lock()
	defer a.mu.Unlock()
	var claims []processClaim
	for _, c := range a.view.Claims {
		if c.Process != nil && a.live {
			claims = append(claims, processClaim{c.Name, c.UID, *c.Process})
		}
	}
	return claims
}

func (a *agent) stillHeld(c processClaim) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.view.Claims[c.name]
	return now.UID == c.uid && now.Process != nil && *now.Process == c.process
}
