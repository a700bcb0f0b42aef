package agent

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/sockets"
)

// How long a held-back number must be without its listener before it is closed. A
// daemon that restarts, or that starts after the agent at boot, is not gone.
const (
	graceAfterListener = 5 * time.Second
	graceAfterStart    = time.Minute
)

// lockout keeps a range from closing a port that the host depends on. It goes by
// numbers, so that one which is guarded stays so under whatever name. It does no I/O.
type lockout struct {
	// known are the numbers that have been in a range before, and held those of them that stay open.
	known api.Spans
	held  map[api.HostPort]hold
	remembered
	// ranges are as of the last review, by name.
	ranges  map[string]api.Range
	sources api.NamedSources
	// closedAt is when a number last joined Unconfirmed.
	closedAt time.Time
}

// remembered is what the lock-out guard saves, besides the numbers that are guarded.
type remembered struct {
	// Machinery are the numbers that the host's machinery has had. They open again when it is back.
	Machinery api.Spans `json:"machineryPorts,omitempty"`
	// Unconfirmed are new numbers that were closed after the servers were last reached.
	Unconfirmed api.Spans `json:"unconfirmedPorts,omitempty"`
	// CutOff are numbers whose closing has been seen to cut the agent off from its servers.
	CutOff api.Spans `json:"cutOffPorts,omitempty"`
}

// hold is why a number stays open.
type hold struct {
	listener
	// until is when it closes, unless its listener is seen again.
	until time.Time
}

// listener is one that holds no claim, and that other hosts can reach.
type listener struct {
	sockets.Listener
	sockets.Program
	// peers are those who are logged in to an SSH server.
	peers []api.Caller
}

func (l listener) isMachinery() bool { return l.Role > sockets.RoleUnknown }

func (l listener) String() string {
	if l.Protocol == "" {
		return fmt.Sprintf("%d (its listener is awaited)", l.Port)
	}
	who := cmp.Or(l.Name, "another program")
	if l.Role == sockets.RoleUnknown {
		who = "the kernel, or a program that the agent may not look at"
	}
	return fmt.Sprintf("%d/%s (%s)", l.Port, l.Protocol, who)
}

func single(port api.HostPort) api.Spans { return api.Spans{{First: port, Last: port}} }

func union(all ...api.Spans) api.Spans { return api.MergeSpans(slices.Concat(all...)...) }

// heldPorts returns the numbers that are not closed.
func (l *lockout) heldPorts() api.Spans {
	spans := slices.Clone(l.CutOff)
	for port := range l.held {
		spans = append(spans, api.Span{First: port, Last: port})
	}
	return api.MergeSpans(spans...)
}

func (l *lockout) guarded() api.Spans { return l.known.Without(l.heldPorts()) }

// holdAll keeps numbers open for listeners that may be there, or about to be.
func (l *lockout) holdAll(numbers api.Spans, until time.Time) {
	for _, span := range numbers {
		for port := span.First; port <= span.Last; port++ {
			l.held[port] = hold{until: until}
		}
	}
	l.known = union(l.known, numbers)
}

// resume goes on from a saved state.
func (l *lockout) resume(s state, now time.Time) {
	l.known, l.remembered, l.closedAt = union(l.known, s.Guarded, s.CutOff), s.remembered, now
	if len(s.HeldBack) > 0 {
		l.holdAll(numbersOf(s.Ranges()).Without(l.known), now.Add(graceAfterStart))
	}
}

// undecided reports whether a number is new or held back, so that any listener there matters.
func (l *lockout) undecided(port api.HostPort) bool {
	_, held := l.held[port]
	return held || !l.known.Contains(port)
}

// guardsPrograms reports whether a range exists to guard programs that hold no claim.
func guardsPrograms(r api.Range) bool { return r.Open == api.OpenAlways && !r.ManagedBy.Foreign() }

// mustStayOpen decides a listener's number in a range.
func (l *lockout) mustStayOpen(r api.Range, at listener) bool {
	switch {
	case guardsPrograms(r) && (slices.Contains(r.Allow, api.AnySource) && len(r.Deny) == 0 || l.admitsAll(r, at.peers)):
		return false
	case l.undecided(at.Port):
		return at.Role != sockets.RoleOrdinary || r.Open != api.OpenAlways && !r.ManagedBy.Foreign()
	case l.Machinery.Contains(at.Port):
		return at.isMachinery()
	}
	// Opening a number that is closed takes more than a name. Berth's own sidecars listen in ranges.
	return at.Trusted && at.Role != sockets.RoleBerth && !guardsPrograms(r)
}

// admitsAll reports whether somebody is logged in, and the range allows all who are.
func (l *lockout) admitsAll(r api.Range, peers []api.Caller) bool {
	return len(peers) > 0 && !slices.ContainsFunc(peers, func(peer api.Caller) bool {
		has := func(sources []api.Source) bool { return firewall.CallersOf(sources).Find(l.sources, peer).Found() }
		return !has(r.Allow) || has(r.Deny) && !has(r.Exempt)
	})
}

// review decides which of the ranges' numbers stay open, and returns the holds that are news.
func (l *lockout) review(ranges []api.Range, listeners []listener, now time.Time) (news []hold) {
	numbers := numbersOf(ranges)
	fresh, byName := numbers.Without(l.known), map[string]api.Range{}
	for _, r := range ranges {
		// Another definition may no longer cut the agent off.
		if was, had := l.ranges[r.Name]; had && !reflect.DeepEqual(was, r) {
			fresh, l.CutOff = union(fresh, l.CutOff.Intersect(r.Ports)), l.CutOff.Without(r.Ports)
		}
		byName[r.Name] = r
	}
	open, guarded := map[api.HostPort]listener{}, []api.Span(nil)
	for _, at := range listeners {
		r := rangeOf(ranges, at.Listener)
		if was, seen := open[at.Port]; !l.mustStayOpen(r, at) {
			guarded = append(guarded, single(at.Port)...)
		} else if !seen || at.Role > was.Role {
			open[at.Port] = at
		}
	}
	// A number whose listener may be guarded is not kept open for one that might come back.
	mayGuard := api.MergeSpans(guarded...)
	l.Machinery = l.Machinery.Intersect(numbers).Without(mayGuard)
	maps.DeleteFunc(l.held, func(port api.HostPort, h hold) bool {
		_, stays := open[port]
		return !stays && (!numbers.Contains(port) || mayGuard.Contains(port) || now.After(h.until))
	})
	for _, port := range slices.Sorted(maps.Keys(open)) {
		at := open[port]
		if was := l.held[port]; was.Port == 0 || was.Role != at.Role {
			news = append(news, hold{listener: at})
		}
		l.held[port] = hold{at, now.Add(graceAfterListener)}
		if at.isMachinery() {
			l.Machinery = union(l.Machinery, single(port))
		}
	}
	l.known, l.ranges, l.CutOff = numbers, byName, l.CutOff.Intersect(numbers)
	if len(fresh) > 0 {
		l.closedAt = now
	}
	l.Unconfirmed = union(l.Unconfirmed, fresh).Intersect(l.guarded())
	return news
}

// spared returns the machinery whose numbers stay open by design, in order.
func (l *lockout) spared() (all []listener) {
	for _, r := range l.ranges {
		for port, h := range l.held {
			if r.Ports.Contains(port) && !guardsPrograms(r) && (h.isMachinery() || h.Port == 0 && l.Machinery.Contains(port)) {
				h.Port = port
				all = append(all, h.listener)
			}
		}
	}
	slices.SortFunc(all, func(a, b listener) int { return cmp.Compare(a.Port, b.Port) })
	return all
}

// heldRanges names the ranges that have an open number which somebody should see to.
func (l *lockout) heldRanges() []string {
	open := l.heldPorts()
	for _, at := range l.spared() {
		open = open.Without(single(at.Port))
	}
	return l.rangesWith(open)
}

func (l *lockout) rangesWith(numbers api.Spans) (names []string) {
	for name, r := range l.ranges {
		if len(r.Ports.Intersect(numbers)) > 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
