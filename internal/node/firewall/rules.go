// Package firewall turns a node's ranges and claims into packet rules, and says
// what they do with a packet. It is pure: package nft puts the rules in the kernel.
package firewall

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// Mode says what becomes of the numbers of a range that no claim holds.
type Mode string

// The modes. Claimed numbers are open to the range's sources in all of them.
const (
	ModeClaimed  Mode = "claimed"   // closed
	ModeAlways   Mode = "always"    // open to the range's sources
	ModeHeldBack Mode = "held-back" // not filtered
)

// Guard is a range as the firewall applies it on one node.
type Guard struct {
	Name  string    `json:"name"`
	Ports api.Spans `json:"ports"`
	Mode  Mode      `json:"mode"`
	// Network, if set, holds the only addresses at which the range is guarded.
	Network netip.Prefix `json:"network,omitzero"`
	// Sources are ascending and disjoint.
	Sources []netip.Prefix `json:"sources"`
	// GuardTarget is as in [api.Range].
	GuardTarget *bool         `json:"guardTarget,omitzero"`
	PerSource   api.PerSource `json:"perSource,omitzero"`

	// heldBack are the numbers that have ModeHeldBack whatever Mode says.
	heldBack api.Spans
}

// Range returns a range, for any node, that leads to the guard.
func (g *Guard) Range() api.Range {
	r := api.Range{Name: g.Name, Ports: g.Ports, Open: api.OpenClaimed, Network: g.Network, GuardTarget: g.GuardTarget, PerSource: g.PerSource}
	if g.Mode == ModeAlways {
		r.Open = api.OpenAlways
	}
	for _, source := range g.Sources {
		r.Allow = append(r.Allow, api.Source(source.String()))
	}
	return r
}

// Targets says whose own addresses the range guards.
func (g *Guard) Targets() api.TargetGuard { return api.Range{GuardTarget: g.GuardTarget}.TargetGuard() }

// AllowsAll reports whether the sources are every address of a family.
func (g *Guard) AllowsAll(is4 bool) bool {
	return slices.ContainsFunc(g.Sources, func(p netip.Prefix) bool { return p.Bits() == 0 && p.Addr().Is4() == is4 })
}

// ModeOf returns the mode of one of the range's numbers.
func (g *Guard) ModeOf(port api.HostPort) Mode {
	if g.heldBack.Contains(port) {
		return ModeHeldBack
	}
	return g.Mode
}

func (g *Guard) covers(destination netip.Addr) bool {
	return !g.Network.IsValid() || g.Network.Contains(destination)
}

// admits returns the network among the sources that holds the address.
func (g *Guard) admits(source netip.Addr) (netip.Prefix, bool) {
	i, exact := slices.BinarySearchFunc(g.Sources, source, func(p netip.Prefix, a netip.Addr) int { return p.Addr().Compare(a) })
	if !exact {
		i--
	}
	if i < 0 || !g.Sources[i].Contains(source) {
		return netip.Prefix{}, false
	}
	return g.Sources[i], true
}

// holding is an entry with its reason. Equal holdings are counted, not repeated.
type holding struct {
	Entry
	claim, port string
}

// translate returns where one of the entry's numbers leads.
func (h holding) translate(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(h.To.Addr(), h.To.Port()+port-h.Port)
}

type counted struct {
	holding
	count int
}

// Rules is the rule set that one node should have. It is not safe for concurrent use.
type Rules struct {
	// Now tells the time by the clock of the grants' and bans' ends.
	Now func() time.Time

	// bans may be shared with the rules that these replace; see [Rules.KeepBans].
	grants, bans *accessRules
	address      netip.Addr
	guards       []Guard // by name
	spans        []GuardedSpan
	// claims has what each claim asks for, if that is anything.
	claims demandsByClaim
	// held lists who wants each key. Where claims disagree, the first decides.
	held map[Key][]counted
}

// GuardedSpan is a run of a range's numbers that all have one mode.
type GuardedSpan struct {
	api.Span
	Guard *Guard
}

// NewRules makes the rules of a node that has no claims yet. It passes over
// ranges that are not on that node. The numbers in heldBack get [ModeHeldBack].
func NewRules(node api.Node, ranges []api.Range, heldBack api.Spans) *Rules {
	r := &Rules{Now: time.Now, grants: &accessRules{}, bans: &accessRules{}, address: node.Address, claims: demandsByClaim{}, held: map[Key][]counted{}}
	for _, in := range ranges {
		if !in.AppliesTo(node.Labels) {
			continue
		}
		g := Guard{Name: in.Name, Ports: in.Ports, Mode: ModeClaimed, Network: in.Network, Sources: outermost(in.Sources()), GuardTarget: in.GuardTarget, PerSource: in.PerSource}
		if in.Open == api.OpenAlways {
			g.Mode = ModeAlways
		}
		if len(heldBack) > 0 && len(in.Ports.Without(heldBack)) == 0 {
			g.Mode = ModeHeldBack
		} else {
			g.heldBack = in.Ports.Intersect(heldBack)
		}
		r.guards = append(r.guards, g)
	}
	slices.SortFunc(r.guards, func(a, b Guard) int { return cmp.Compare(a.Name, b.Name) })
	for i := range r.guards {
		g := &r.guards[i]
		for _, span := range slices.Concat(g.Ports.Without(g.heldBack), g.heldBack) {
			r.spans = append(r.spans, GuardedSpan{span, g})
		}
	}
	slices.SortFunc(r.spans, func(a, b GuardedSpan) int { return cmp.Compare(a.First, b.First) })
	return r
}

// outermost sorts networks and drops those that lie inside another.
func outermost(networks []netip.Prefix) []netip.Prefix {
	slices.SortFunc(networks, func(a, b netip.Prefix) int {
		return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.Bits(), b.Bits()))
	})
	kept := []netip.Prefix{}
	for _, p := range networks {
		if len(kept) == 0 || !kept[len(kept)-1].Contains(p.Addr()) {
			kept = append(kept, p)
		}
	}
	return kept
}

// Guards returns the node's ranges, by name. The caller must not change them.
func (r *Rules) Guards() []Guard { return r.guards }

// Entries returns all entries, in no order.
func (r *Rules) Entries() []Entry {
	entries := make([]Entry, 0, len(r.held))
	for _, holders := range r.held {
		entries = append(entries, holders[0].Entry)
	}
	return entries
}

// spansFrom returns the guarded spans that end at or after a port.
func (r *Rules) spansFrom(port api.HostPort) []GuardedSpan {
	i, _ := slices.BinarySearchFunc(r.spans, port, func(s GuardedSpan, p api.HostPort) int { return cmp.Compare(s.Last, p) })
	return r.spans[i:]
}

// GuardOf returns the range that has a number, or nil.
func (r *Rules) GuardOf(port api.HostPort) *Guard {
	spans := r.spansFrom(port)
	if len(spans) == 0 || !spans[0].Contains(port) {
		return nil
	}
	return spans[0].Guard
}

// GuardNamed returns nil if the node has no such range.
func (r *Rules) GuardNamed(name string) *Guard {
	i, found := slices.BinarySearchFunc(r.guards, name, func(g Guard, name string) int { return cmp.Compare(g.Name, name) })
	if !found {
		return nil
	}
	return &r.guards[i]
}

// at returns the holding that decides a key, or the zero one.
func (r *Rules) at(key Key) (holding, bool) {
	if holders := r.held[key]; len(holders) > 0 {
		return holders[0].holding, true
	}
	return holding{}, false
}

// find returns the holding of the narrowest tile that has a port.
func (r *Rules) find(kind Kind, protocol api.Protocol, address netip.Addr, port uint16) (holding, bool) {
	for _, width := range Widths() {
		if h, ok := r.at(Key{kind, protocol, address, width.TileOf(port), width}); ok {
			return h, true
		}
	}
	return holding{}, false
}

// Update removes and then puts claims, by name, and returns what that changes.
// Its cost depends on those claims alone.
func (r *Rules) Update(removed, put []api.Claim) Change {
	return r.apply(r.plan(demandsAfter(removed, put)))
}

// plan records what claims ask for, and returns the edits that the entries need for that.
func (r *Rules) plan(claims demandsByClaim) edits {
	planned := edits{}
	note := func(demands []demand, times int) {
		for _, d := range demands {
			for _, piece := range d.pieces() {
				planned.add(piece, times)
			}
		}
	}
	for name, demands := range claims {
		if slices.Equal(r.claims[name], demands) {
			continue
		}
		note(r.claims[name], -1)
		note(demands, +1)
		r.claims[name] = demands
		if len(demands) == 0 {
			delete(r.claims, name)
		}
	}
	return planned
}

// apply makes edits to the entries, and returns what that changes.
func (r *Rules) apply(e edits) Change {
	before := map[Key]Entry{}
	for d, times := range e {
		for _, h := range r.holdings(d) {
			if _, noted := before[h.Key]; !noted {
				was, _ := r.at(h.Key)
				before[h.Key] = was.Entry
			}
			r.count(h, times)
		}
	}
	var change Change
	for key, was := range before {
		now, _ := r.at(key)
		change.note(was, now.Entry)
	}
	return change
}

func (r *Rules) count(h holding, by int) {
	holders := r.held[h.Key]
	// The order does not depend on history, and puts a shut twin, which names no range, first.
	i, found := slices.BinarySearchFunc(holders, h, func(a counted, b holding) int {
		return cmp.Or(cmp.Compare(a.Range, b.Range), cmp.Compare(a.claim, b.claim), cmp.Compare(a.port, b.port), a.To.Compare(b.To))
	})
	if !found {
		holders = slices.Insert(holders, i, counted{holding: h})
	}
	if holders[i].count += by; holders[i].count == 0 {
		holders = slices.Delete(holders, i, i+1)
	}
	if r.held[h.Key] = holders; len(holders) == 0 {
		delete(r.held, h.Key)
	}
}

// Diff returns the change that leads from the entries of r to those of next.
func (r *Rules) Diff(next *Rules) Change {
	var change Change
	for key, holders := range r.held {
		now, _ := next.at(key)
		change.note(holders[0].Entry, now.Entry)
	}
	for key, holders := range next.held {
		if _, had := r.held[key]; !had {
			change.note(Entry{}, holders[0].Entry)
		}
	}
	return change
}

// sameSpans reports whether both rules send each number to the same range, in the same way.
func (r *Rules) sameSpans(next *Rules) bool {
	return slices.EqualFunc(r.spans, next.spans, func(a, b GuardedSpan) bool { return a.Span == b.Span && a.Guard.sameButSources(b.Guard) })
}

// sameButSources compares all but the ranges' sources and numbers.
func (g *Guard) sameButSources(o *Guard) bool {
	return g.Name == o.Name && g.Mode == o.Mode && g.Network == o.Network && g.Targets() == o.Targets() && g.PerSource == o.PerSource && slices.Equal(g.heldBack, o.heldBack)
}

// SameRanges reports whether the rules differ in their entries at most.
func (r *Rules) SameRanges(next *Rules) bool {
	return r.sameSpans(next) && slices.EqualFunc(r.guards, next.guards, func(a, b Guard) bool { return slices.Equal(a.Sources, b.Sources) })
}

// Modes returns the modes that the range's numbers have.
func (g *Guard) Modes() []Mode {
	if len(g.heldBack) > 0 {
		return []Mode{g.Mode, ModeHeldBack}
	}
	return []Mode{g.Mode}
}

// Address returns the node's address.
func (r *Rules) Address() netip.Addr { return r.address }

// Spans returns the numbers of the node's ranges, in order. The caller must not change them.
func (r *Rules) Spans() []GuardedSpan { return r.spans }
