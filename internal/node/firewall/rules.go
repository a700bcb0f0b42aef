// Package firewall turns a node's ranges and claims into packet rules, and says
// what they do with a packet. It is pure: package nft puts the rules in the kernel.
package firewall

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// holding is an entry with its reason. Equal holdings are counted, not repeated.
type holding struct {
	Entry
	claim, port string
	// guard is the range in which the claim asks for it.
	guard *Guard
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
	// Sources has the values of the names in the ranges, ports and bans.
	Sources api.NamedSources

	// bans may be shared with the rules that these replace; see [Rules.KeepBans].
	grants, bans *accessRules
	address      netip.Addr
	guards       []Guard // by name
	cells        []Cell
	// other is the range that has [api.OtherPorts], if any.
	other *Guard
	// own has, by their keys, the guards of the ports that have their own sources.
	own map[string]*Guard
	// claims has what each claim asks for, if that is anything.
	claims demandsByClaim
	// held lists who wants each key. Where claims disagree, the first decides.
	held map[Key][]counted
}

// NewRules makes the rules of a node that has no claims yet. It passes over
// ranges that are not on that node. The numbers in heldBack get [ModeHeldBack].
func NewRules(node api.Node, ranges []api.Range, heldBack api.Spans) *Rules {
	r := &Rules{Now: time.Now, grants: &accessRules{}, bans: &accessRules{}, address: node.Address, claims: demandsByClaim{}, held: map[Key][]counted{}, own: map[string]*Guard{}}
	for _, in := range ranges {
		if in.AppliesTo(node.Labels) {
			r.guards = append(r.guards, guardOf(in, heldBack))
		}
	}
	slices.SortFunc(r.guards, func(a, b Guard) int { return cmp.Compare(a.Name, b.Name) })
	r.cells = cellsOf(r.guards)
	if i := slices.IndexFunc(r.guards, func(g Guard) bool { return slices.Equal(g.Ports, api.OtherPorts()) }); i >= 0 {
		r.other = &r.guards[i]
	}
	return r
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
	maps.DeleteFunc(r.own, func(_ string, g *Guard) bool { return g.uses == 0 })
	return change
}

func (r *Rules) count(h holding, by int) {
	if own := r.own[h.Range]; own != nil {
		own.uses += by
	}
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

// SameRanges reports whether the rules differ at most in their entries, and in the values of named sources.
func (r *Rules) SameRanges(next *Rules) bool { return reflect.DeepEqual(r.guards, next.guards) }

// Address returns the node's address.
func (r *Rules) Address() netip.Addr { return r.address }
