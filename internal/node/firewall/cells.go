package firewall

import (
	"cmp"
	"slices"

	"github.com/berth/berth/api"
)

// Cell is a run of numbers that all have the same ranges, each in one mode. Where
// there are several, their protocols or their networks are disjoint.
type Cell struct {
	api.Span
	Guards []*Guard
}

// cellsOf cuts the guards' numbers wherever a range, or a part that is held back, starts or ends.
func cellsOf(guards []Guard) (cells []Cell) {
	type edge struct {
		at     api.HostPort
		guard  *Guard
		starts bool
	}
	var edges []edge
	for i := range guards {
		g := &guards[i]
		for _, span := range slices.Concat(api.MergeSpans(g.Ports.Without(g.heldBack)...), g.heldBack) {
			edges = append(edges, edge{span.First, g, true}, edge{span.Last + 1, g, false})
		}
	}
	slices.SortFunc(edges, func(a, b edge) int { return cmp.Compare(a.at, b.at) })
	var open []*Guard
	for i, e := range edges {
		if e.starts {
			open = append(open, e.guard)
		} else {
			at := slices.Index(open, e.guard)
			open = slices.Delete(open, at, at+1)
		}
		if len(open) > 0 && edges[i+1].at > e.at {
			byName := slices.SortedFunc(slices.Values(open), func(a, b *Guard) int { return cmp.Compare(a.Name, b.Name) })
			cells = append(cells, Cell{api.Span{First: e.at, Last: edges[i+1].at - 1}, byName})
		}
	}
	return cells
}

// Cells returns the numbers of the node's ranges, in order. The caller must not change them.
func (r *Rules) Cells() []Cell { return r.cells }

// Other returns the range that has [api.OtherPorts], or nil.
func (r *Rules) Other() *Guard { return r.other }

// cellsIn covers a span with cells, in order. Those between ranges have no guards.
func (r *Rules) cellsIn(span api.Span) (cells []Cell) {
	i, _ := slices.BinarySearchFunc(r.cells, span.First, func(c Cell, p api.HostPort) int { return cmp.Compare(c.Last, p) })
	for next := span.First; next <= span.Last; next = cells[len(cells)-1].Last + 1 {
		c := Cell{Span: api.Span{First: next, Last: span.Last}}
		switch {
		case i == len(r.cells):
		case r.cells[i].First > next:
			c.Last = min(c.Last, r.cells[i].First-1)
		default:
			c.Last, c.Guards = min(c.Last, r.cells[i].Last), r.cells[i].Guards
			i++
		}
		cells = append(cells, c)
	}
	return cells
}

// guardsAt returns the ranges that have a number, in any protocol and at any address.
func (r *Rules) guardsAt(port api.HostPort) []*Guard {
	i, _ := slices.BinarySearchFunc(r.cells, port, func(c Cell, p api.HostPort) int { return cmp.Compare(c.Last, p) })
	if i < len(r.cells) && r.cells[i].Contains(port) {
		return r.cells[i].Guards
	}
	return nil
}

// GuardFor returns the range that judges a packet for the host, or nil.
func (r *Rules) GuardFor(p Packet) *Guard {
	for _, g := range r.guardsAt(p.Port) {
		if g.carries(p.Protocol) && g.covers(p.Destination) {
			return g
		}
	}
	if _, published := r.findAtHost(KindOther, p); published {
		return r.other
	}
	return nil
}
