package agent

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/proc"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/wait"
)

// unclaimed drops the listeners whose numbers a claim holds. The caller holds a.mu.
func (a *agent) unclaimed(listeners []sockets.Listener) []sockets.Listener {
	if len(listeners) == 0 {
		return nil
	}
	listening := sockets.Ports(listeners)
	var tcp, udp []api.Span
	for _, c := range a.known.View.Claims {
		for _, p := range c.Ports {
			if p.HostPort == 0 {
				continue
			}
			if p.Protocol.Overlaps(api.TCP) && listening.TCP.Overlaps(p.Span()) {
				tcp = append(tcp, p.Span())
			}
			if p.Protocol.Overlaps(api.UDP) && listening.UDP.Overlaps(p.Span()) {
				udp = append(udp, p.Span())
			}
		}
	}
	held := map[api.Protocol]api.Spans{api.TCP: api.MergeSpans(tcp...), api.UDP: api.MergeSpans(udp...)}
	return slices.DeleteFunc(listeners, func(l sockets.Listener) bool { return held[l.Protocol].Contains(l.Port) })
}

func (a *agent) survey(ctx context.Context) {
	for wait.For(ctx, surveyInterval) {
		if a.lookAround() {
			wait.Wake(a.beat)
		}
	}
}

const cannotSeeListeners = "cannot see which ports other programs use"

// lookAround finds the unmanaged listeners, and holds back or closes their
// numbers. It reports whether anything has changed.
func (a *agent) lookAround() bool {
	all, err := sockets.Listeners()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.warn(cannotSeeListeners, err); err != nil || !a.hasState {
		return false
	}
	ranges, was := a.known.Ranges(), a.unmanaged
	unmanaged := a.unmanagedIn(ranges, all)
	a.unmanaged = sockets.Ports(unmanaged)
	changed := !slices.Equal(was.TCP, a.unmanaged.TCP) || !slices.Equal(was.UDP, a.unmanaged.UDP)
	if a.kernel == nil {
		return changed
	}
	q, rules := a.inquire(ranges, unmanaged), a.rules
	a.mu.Unlock()
	listeners := q.answer()
	a.mu.Lock()
	// Other rules have had a review of their own meanwhile.
	if a.rules == rules && a.review(ranges, listeners, time.Now()) {
		a.installReviewed(ranges)
		return true
	}
	return changed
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
	for wait.For(ctx, surveyInterval) {
		gone := map[string]api.Process{}
		for _, c := range a.claimsOfProcesses() {
			if !proc.Gone(c.process) || a.Spares != nil && a.Spares(c.name, c.uid) {
				continue
			}
			if gone[c.uid] = c.process; suspects[c.uid] != c.process || !a.stillHeld(c) {
				continue
			}
			err := a.Client.ReleaseBecause(ctx, c.name, c.uid, "its process is gone")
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
// have passed to another process since. It leaves out those of a machine that
// this one may be a clone of, which would look like an earlier boot.
func (a *agent) claimsOfProcesses() []processClaim {
	a.mu.Lock()
	defer a.mu.Unlock()
	node := a.known.View.Nodes[a.Node]
	if !a.live || !a.isMine(node) {
		return nil
	}
	var claims []processClaim
	for _, c := range a.known.View.Claims {
		if c.Process != nil && !slices.Contains(node.Status.AgentIdentity.OtherBoots, c.Process.Boot) {
			claims = append(claims, processClaim{c.Name, c.UID, *c.Process})
		}
	}
	return claims
}

func (a *agent) stillHeld(c processClaim) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.known.View.Claims[c.name]
	return now.UID == c.uid && now.Process != nil && *now.Process == c.process
}
