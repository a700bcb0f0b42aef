package agent

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/node/sockets"
)

// How long held-back numbers must be free of unmanaged listeners before they are closed. A
// daemon that restarts, or that starts after the agent at boot, is not gone.
const (
	graceAfterListener = 5 * time.Second
	graceAfterStart    = time.Minute
)

// lockout keeps a new or widened range from closing a port that the host
// depends on. It goes by numbers, so that one which is guarded stays so under
// whatever name.
type lockout struct {
	guarded api.Spans
	// heldBack says when the rest of each range may be closed, unless an unmanaged listener is seen again.
	heldBack map[string]time.Time
}

func (l *lockout) names() []string { return slices.Sorted(maps.Keys(l.heldBack)) }

func (l *lockout) guard(numbers api.Spans) {
	l.guarded = api.MergeSpans(slices.Concat(l.guarded, numbers)...)
}

// learnFromKernel keeps the loss of the agent's files from opening a range.
func (l *lockout) learnFromKernel() {
	listing, _ := nft.Show() // an unreadable table guards nothing
	for _, r := range listing.Ranges {
		if r.Mode != firewall.ModeHeldBack {
			l.guard(r.Ports)
		}
	}
}

// heldBackPorts returns the numbers of the ranges that are held back. The caller holds a.mu.
func (a *agent) heldBackPorts() api.Spans {
	if len(a.lockout.heldBack) == 0 {
		return nil
	}
	return numbersOf(a.ranges()).Without(a.lockout.guarded)
}

// hostView is what the lock-out guard knows of the host's programs.
type hostView struct {
	unmanaged []sockets.Listener
	// logins returns the SSH servers among the ports.
	logins func(api.Spans) []sockets.Login
}

// loginsAmong falls back on the usual port, with nobody known to be logged in.
func loginsAmong(ports api.Spans) []sockets.Login {
	logins, err := sockets.Logins(ports)
	if err != nil {
		return []sockets.Login{{Port: sockets.SSHPort}}
	}
	return logins
}

// exposed returns the unmanaged listeners on the numbers that other hosts can reach.
func (h hostView) exposed(numbers api.Spans) []sockets.Listener {
	return slices.DeleteFunc(slices.Clone(h.unmanaged), func(l sockets.Listener) bool {
		return !numbers.Contains(l.Port) || l.Address.IsLoopback()
	})
}

// mustStayOpen returns those of a range's unguarded numbers that may not be
// closed, and a listener that is the reason.
func (h hostView) mustStayOpen(r api.Range, numbers api.Spans) (api.Spans, sockets.Listener) {
	exposed := h.exposed(numbers)
	if len(exposed) == 0 {
		return nil, sockets.Listener{}
	}
	if r.Open != api.OpenAlways {
		return numbers, exposed[0]
	}
	// Such a range exists to guard programs that hold no claim. Only the way
	// in that it takes to undo a mistake is spared.
	var open []api.Span
	var reason sockets.Listener
	for _, login := range h.logins(numbers) {
		i := slices.IndexFunc(exposed, func(l sockets.Listener) bool { return l.Protocol == api.TCP && l.Port == login.Port })
		if i >= 0 && !admitsOperator(r, login) {
			open = append(open, api.Span{First: login.Port, Last: login.Port})
			reason = exposed[i]
		}
	}
	return api.MergeSpans(open...), reason
}

// admitsOperator reports whether there is evidence that the operator can still
// log in: the range allows anyone, or somebody is logged in, and it allows all who are.
func admitsOperator(r api.Range, login sockets.Login) bool {
	if slices.Contains(r.Allow, api.AnySource) {
		return true
	}
	sources := r.Sources()
	refused := func(peer netip.Addr) bool {
		return !slices.ContainsFunc(sources, func(p netip.Prefix) bool { return p.Contains(peer) })
	}
	return len(login.Peers) > 0 && !slices.ContainsFunc(login.Peers, refused)
}

// awaited returns those of a range's unguarded numbers that stay open for a
// program that is not there now, but may be about to come back.
func (h hostView) awaited(r api.Range, numbers api.Spans) api.Spans {
	if r.Open != api.OpenAlways {
		return numbers
	}
	return numbers.Without(sockets.Ports(h.exposed(numbers)).TCP)
}

// sortNewNumbers decides, for each range with numbers that are new to this
// node, whether those are guarded or held back. The caller holds a.mu.
func (a *agent) sortNewNumbers(ranges []api.Range) {
	was, heldBack := a.lockout, map[string]time.Time{}
	look := sync.OnceValues(func() (hostView, error) {
		listeners, err := sockets.Listeners()
		return hostView{a.withoutContainers(a.unclaimed(listeners)), loginsAmong}, err
	})
	var open []api.Span
	for _, r := range ranges {
		added := r.Ports.Without(was.guarded)
		if len(added) == 0 || a.GuardStrangers || r.ManagedBy.Foreign() {
			continue
		}
		host, err := look()
		spared, listener := host.mustStayOpen(r, added)
		until, held := was.heldBack[r.Name]
		if len(spared) > 0 {
			a.logHeldBack(r, spared, listener)
		} else if held || err != nil {
			spared = host.awaited(r, added)
		}
		if !held {
			until = time.Now().Add(graceAfterListener)
		}
		if len(spared) > 0 {
			heldBack[r.Name] = until
			open = append(open, spared...)
		}
	}
	a.lockout = lockout{guarded: numbersOf(ranges).Without(api.MergeSpans(open...)), heldBack: heldBack}
}

func (a *agent) logHeldBack(r api.Range, ports api.Spans, listener sockets.Listener) {
	message := "NOT closing the unclaimed ports that are new to a range: another program listens there, and would be cut off. Move the range or the program, set open: always to guard it, or restart with --guard-strangers"
	if r.Open == api.OpenAlways {
		message = "NOT closing the port of an SSH server: that could lock you out. It closes once somebody is logged in and the range allows all who are; or restart with --guard-strangers"
	}
	a.Log.Error(message, "ports", ports, "range", r.Name, "port", listener.Port, "protocol", listener.Protocol, "address", listener.Address)
}

// heldBackForLogins returns the numbers that are held back in case an SSH
// server has them.
func (a *agent) heldBackForLogins() api.Spans {
	a.mu.Lock()
	defer a.mu.Unlock()
	var numbers []api.Span
	for name := range a.lockout.heldBack {
		if r := a.View.Ranges[name]; r.Open == api.OpenAlways {
			numbers = append(numbers, r.Ports.Without(a.lockout.guarded)...)
		}
	}
	return api.MergeSpans(numbers...)
}

// closeVacated guards the held-back numbers that need no longer stay open, and
// reports whether there were any. The caller holds a.mu.
func (a *agent) closeVacated(ranges []api.Range, host hostView) (closed bool) {
	now := time.Now()
	for _, r := range ranges {
		until, held := a.lockout.heldBack[r.Name]
		if !held {
			continue
		}
		numbers := r.Ports.Without(a.lockout.guarded)
		spared, _ := host.mustStayOpen(r, numbers)
		if len(spared) > 0 {
			a.lockout.heldBack[r.Name] = now.Add(graceAfterListener)
		} else if !now.After(until) {
			continue
		}
		if free := numbers.Without(spared); len(free) > 0 {
			a.Log.Info("closing numbers that were held back: no program there would be cut off any more", "range", r.Name, "ports", free)
			a.lockout.guard(free)
			closed = true
		}
	}
	if closed {
		a.install()
	}
	return closed
}
