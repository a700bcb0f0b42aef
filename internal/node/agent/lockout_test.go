//go:build linux || darwin

package agent

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/sockets"
)

const listened = 17022

func listening(role sockets.Role, trusted bool, peers ...netip.Addr) []listener {
	var callers []api.Caller
	for _, peer := range peers {
		callers = append(callers, api.Caller{Address: peer})
	}
	return []listener{{sockets.Listener{Protocol: api.TCP, Port: listened}, sockets.Program{Role: role, Trusted: trusted}, callers}}
}

func kindsOfRange() (claimed, always, foreign api.Range) {
	claimed, always, foreign = officeRange(), officeRange(), officeRange()
	always.Open, foreign.Open, foreign.ManagedBy = api.OpenAlways, api.OpenAlways, api.ManagedByAgones
	return claimed, always, foreign
}

func TestWhichNumberStaysOpen(t *testing.T) {
	claimed, always, foreign := kindsOfRange()
	const first, late = false, true
	for name, c := range map[string]struct {
		r              api.Range
		late           bool
		listeners      []listener
		open, reported bool
	}{
		"a program in a new range":                   {claimed, first, listening(sockets.RoleOrdinary, false), true, true},
		"a program that a range is there to guard":   {always, first, listening(sockets.RoleOrdinary, false), false, false},
		"another system's workload":                  {foreign, first, listening(sockets.RoleOrdinary, false), false, false},
		"a program that cannot be seen":              {foreign, first, listening(sockets.RoleUnknown, false), true, true},
		"a tunnel in another system's range":         {foreign, first, listening(sockets.RoleTunnel, true), true, false},
		"SSH with nobody logged in":                  {always, first, listening(sockets.RoleSSH, true), true, true},
		"SSH where the range allows the login":       {always, first, listening(sockets.RoleSSH, true, ip("10.1.0.7")), false, false},
		"SSH where the range refuses one login":      {always, first, listening(sockets.RoleSSH, true, ip("10.1.0.7"), ip("192.0.2.9")), true, true},
		"a program that comes later":                 {claimed, late, listening(sockets.RoleOrdinary, false), false, false},
		"a program that cannot be seen, later":       {claimed, late, listening(sockets.RoleUnknown, false), false, false},
		"a tunnel that comes later":                  {foreign, late, listening(sockets.RoleTunnel, true), true, false},
		"a user's program that is named sshd, later": {claimed, late, listening(sockets.RoleSSH, false), false, false},
		"Berth's sidecar after its release":          {claimed, late, listening(sockets.RoleBerth, true), false, false},
		"a scheduler that a range guards on purpose": {always, late, listening(sockets.RoleScheduler, true), false, false},
	} {
		l, ranges := lockout{held: map[api.HostPort]hold{}}, []api.Range{c.r}
		if c.late {
			l.review(ranges, nil, time.Now())
		}
		l.review(ranges, c.listeners, time.Now())
		if open := l.heldPorts(); len(open) > 0 != c.open || len(open.Without(single(listened))) > 0 || len(l.heldRanges()) > 0 != c.reported {
			t.Errorf("%s: %v stay open, and %v are reported", name, open, l.heldRanges())
		}
	}
}

func TestANumberClosesAfterItsListenerAndOpensAgainOnlyForMachinery(t *testing.T) {
	for role, again := range map[sockets.Role]bool{sockets.RoleOrdinary: false, sockets.RoleScheduler: true} {
		l, ranges, now := lockout{held: map[api.HostPort]hold{}}, []api.Range{officeRange()}, time.Now()
		for i, step := range []struct {
			listeners []listener
			after     time.Duration
			open      bool
		}{{listening(role, false), 0, true}, {nil, time.Second, true}, {nil, time.Minute, false}, {listening(role, false), time.Hour, again}} {
			if l.review(ranges, step.listeners, now.Add(step.after)); l.heldPorts().Contains(listened) != step.open {
				t.Errorf("role %d, step %d: %v are open", role, i, l.heldPorts())
			}
		}
	}
}

func TestNumbersThatCutTheAgentOffAreTriedAgainUnderAnotherDefinition(t *testing.T) {
	l, r := lockout{held: map[api.HostPort]hold{}}, officeRange()
	l.review([]api.Range{r}, nil, time.Now())
	l.Unconfirmed, l.CutOff = nil, single(listened)
	if l.review([]api.Range{r}, nil, time.Now()); !l.heldPorts().Contains(listened) {
		t.Error("the same range closes them")
	}
	r.Allow = []api.Source{"10.0.0.0/8"}
	if l.review([]api.Range{r}, nil, time.Now()); len(l.heldPorts()) > 0 || !slices.Equal(l.Unconfirmed, single(listened)) {
		t.Errorf("%v are open, and %v unconfirmed", l.heldPorts(), l.Unconfirmed)
	}
}
