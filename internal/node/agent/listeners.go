package agent

import (
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/sockets"
)

// This file shows the lock-out guard the host's listeners.

// unmanagedIn returns the listeners in the ranges that hold no claim. The caller holds a.mu.
func (a *agent) unmanagedIn(ranges []api.Range, all []sockets.Listener) []sockets.Listener {
	numbers := numbersOf(ranges)
	return a.unclaimed(slices.DeleteFunc(slices.Clone(all), func(l sockets.Listener) bool { return !numbers.Contains(l.Port) || rangeOf(ranges, l).Name == "" }))
}

// rangeOf returns the first range that has a listener, or a zero one.
func rangeOf(ranges []api.Range, l sockets.Listener) api.Range {
	if l.Address.IsUnspecified() {
		l.Address = netip.Addr{}
	}
	for _, r := range ranges {
		if r.Ports.Contains(l.Port) && r.Holds(l.Protocol, l.Address) {
			return r
		}
	}
	return api.Range{}
}

// inquiry is what has to be found out about the listeners that closing would cut off.
// That reads the host's processes, so the survey does it without a.mu.
type inquiry struct {
	listeners []sockets.Listener
	programs  map[sockets.Socket]sockets.Program
	// undecided has the numbers at which any listener matters, and logins those at which it matters who is logged in.
	undecided map[api.HostPort]bool
	logins    api.Spans
}

// inquire begins an inquiry. The caller holds a.mu.
func (a *agent) inquire(ranges []api.Range, unmanaged []sockets.Listener) inquiry {
	q := inquiry{programs: map[sockets.Socket]sockets.Program{}, undecided: map[api.HostPort]bool{}}
	if a.kernel == nil || a.GuardStrangers {
		return q
	}
	q.listeners = slices.DeleteFunc(a.withoutContainers(slices.Clone(unmanaged)), func(l sockets.Listener) bool { return l.Address.IsLoopback() })
	for _, l := range q.listeners {
		q.undecided[l.Port] = a.lockout.undecided(l.Port)
		program, known := a.programs[l.Socket]
		if known = known && a.lockout.known.Contains(l.Port); known {
			q.programs[l.Socket] = program
		}
		r := rangeOf(ranges, l)
		if l.Protocol == api.TCP && (q.undecided[l.Port] || a.lockout.Machinery.Contains(l.Port)) && (!known || program.Role == sockets.RoleSSH && guardsPrograms(r)) {
			q.logins = append(q.logins, single(l.Port)...)
		}
	}
	return q
}

// answer finishes an inquiry.
func (q inquiry) answer() (all []listener) {
	unknown := slices.DeleteFunc(slices.Clone(q.listeners), func(l sockets.Listener) bool {
		_, known := q.programs[l.Socket]
		return known
	})
	if len(unknown) > 0 {
		maps.Copy(q.programs, sockets.Programs(unknown, func(l sockets.Listener) bool { return q.undecided[l.Port] }))
	}
	var logins []sockets.Login
	if len(q.logins) > 0 {
		logins, _ = sockets.Logins(api.MergeSpans(q.logins...)) // then nobody is known to be logged in
	}
	for _, l := range q.listeners {
		at := listener{Listener: l, Program: q.programs[l.Socket]}
		// Under socket activation, systemd has an SSH server's listener.
		if i := slices.IndexFunc(logins, func(login sockets.Login) bool { return login.Port == l.Port }); l.Protocol == api.TCP && (i >= 0 || l.Port == sockets.SSHPort) {
			at.Role, at.Name = sockets.RoleSSH, "an SSH server"
			if i >= 0 {
				for _, peer := range logins[i].Peers {
					at.peers = append(at.peers, api.Caller{Address: peer, Interface: interfaceTo(peer)})
				}
			}
		}
		all = append(all, at)
	}
	return all
}

// reviewNumbers has the lock-out guard look at new ranges before they are closed. The caller holds a.mu.
func (a *agent) reviewNumbers(ranges []api.Range) {
	all, err := sockets.Listeners()
	if a.warn(cannotSeeListeners, err); err != nil && !a.GuardStrangers {
		a.lockout.holdAll(numbersOf(ranges).Without(a.lockout.known), time.Now())
		a.review(ranges, nil, time.Time{}) // at which no hold has ended
		return
	}
	a.review(ranges, a.inquire(ranges, a.unmanagedIn(ranges, all)).answer(), time.Now())
}

// review reports whether other numbers are open than before. The caller holds a.mu.
func (a *agent) review(ranges []api.Range, listeners []listener, now time.Time) bool {
	before := a.lockout.heldPorts()
	if a.GuardStrangers {
		clear(a.lockout.held)
		a.lockout.CutOff = nil
	}
	a.programs, a.lockout.sources = map[sockets.Socket]sockets.Program{}, a.known.Sources()
	for _, l := range listeners {
		a.programs[l.Socket] = l.Program
	}
	for _, h := range a.lockout.review(ranges, listeners, now) {
		a.logHeldBack(rangeOf(ranges, h.Listener), h.listener)
	}
	after := a.lockout.heldPorts()
	if closed := before.Without(after).Intersect(a.lockout.known); len(closed) > 0 {
		a.Log.Info("closing numbers that were held back: no program there would be cut off any more", "ports", closed)
	}
	return !slices.Equal(before, after)
}

func (a *agent) logHeldBack(r api.Range, at listener) {
	level, why := slog.LevelError, "another program listens there, and would be cut off. Move the range or the program, claim the port, or set open: always to guard it"
	switch {
	case at.Role == sockets.RoleUnknown:
		why = "the agent cannot see which program listens there, and it may be the way in to this host. Give the agent CAP_SYS_PTRACE, CAP_DAC_READ_SEARCH and the host's PID namespace"
	case at.Role == sockets.RoleSSH && guardsPrograms(r):
		why = "that could lock you out. It closes once somebody is logged in and the range allows all who are"
	case at.isMachinery():
		level, why = slog.LevelWarn, "the host depends on it. To guard it all the same, claim the port"
	}
	a.Log.Log(context.Background(), level, "NOT closing a number of a range: "+why+"; or restart with --guard-strangers", "range", r.Name, "listener", at.String())
}
