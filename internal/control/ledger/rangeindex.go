package ledger

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/ports/alloc"
)

// rangesOver yields the ranges that have any number of the span, on a node or
// with nil on any. It may yield one twice.
func (s *State) rangesOver(n *node, span api.Span) iter.Seq[api.Range] {
	return func(yield func(api.Range) bool) {
		i, _ := slices.BinarySearchFunc(s.spans, span.First, func(rs rangeSpan, p api.HostPort) int { return cmp.Compare(rs.reach, p) })
		for ; i < len(s.spans) && s.spans[i].First <= span.Last; i++ {
			if !s.spans[i].Overlaps(span) {
				continue
			}
			if r := s.ranges[s.spans[i].name]; (n == nil || r.AppliesTo(n.Labels)) && !yield(r) {
				return
			}
		}
	}
}

// rangeAt returns a range on a node that has any number of a port, in its protocol
// and at its address. For a port at every address, that of the node's own comes first.
func (s *State) rangeAt(n *node, p api.Port) (first api.Range, found bool) {
	for r := range s.rangesOver(n, p.Span()) {
		switch {
		case !r.Holds(p.Protocol, p.HostAddress):
		case n == nil || !r.Network.IsValid() || r.Network.Contains(p.AddressOn(n.Node)):
			return r, true
		case !found:
			first, found = r, true
		}
	}
	return first, found
}

// otherRange returns the range with ports: other, if the node has one and Docker publishes the port in question.
func (s *State) otherRange(n *node, published bool) (api.Range, bool) {
	if published {
		for r := range s.rangesOver(n, api.OtherPorts()[0]) {
			return r, true
		}
	}
	return api.Range{}, false
}

// rangeOf returns the range that a numbered port of a claim belongs to, or a zero one.
func (s *State) rangeOf(n *node, published bool, p api.Port) api.Range {
	r, found := s.rangeAt(n, p)
	if !found {
		r, _ = s.otherRange(n, published)
	}
	return r
}

// rangesAround returns every range that a numbered port of a claim lies in.
func (s *State) rangesAround(n *node, published bool, p api.Port) (in ports.Ranges) {
	for r := range s.rangesOver(n, p.Span()) {
		if _, seen := in.Named(r.Name); !seen && r.Holds(p.Protocol, p.HostAddress) {
			in = append(in, r)
		}
	}
	if other, found := s.otherRange(n, published); found && len(in.Open(p)) > 0 {
		in = append(in, other)
	}
	return in
}

// sharesNumbers reports whether a range in another network has any of r's numbers.
func (s *State) sharesNumbers(r api.Range) bool {
	for i := 0; r.Network.IsValid() && i < len(r.Ports); i++ {
		for o := range s.rangesOver(nil, r.Ports[i]) {
			if o.Name != r.Name && o.Protocols().Overlaps(r.Protocols()) {
				return true
			}
		}
	}
	return false
}

// heldIn returns sets that have, among the numbers of a range, those that claims hold in it.
func (s *State) heldIn(n *node, r api.Range, u alloc.Union) alloc.Union {
	if !s.sharesNumbers(r) {
		return n.held.AppendTo(u, r.Protocols())
	}
	held := new(alloc.Set)
	for _, span := range r.Ports {
		for _, p := range n.holders(r.Protocols(), span) {
			if ports.Has(r, p) {
				held.Add(p.Span())
			}
		}
	}
	return append(u, held)
}

// heldInOther returns the numbers that containers of a node hold in the range with ports: other.
func (s *State) heldInOther(n *node) *alloc.Set {
	held := new(alloc.Set)
	if _, found := s.otherRange(n, true); !found || len(n.claims) == 0 {
		return held
	}
	ranges := ports.Ranges(slices.Collect(maps.Values(s.ranges))).On(n.Labels)
	for _, span := range ranges.Unguarded(api.Range{Ports: allNumbers()}) {
		for c, p := range n.holders(api.TCPUDP, span) {
			if c.DockerPublishes() {
				for _, rest := range ranges.Exposed(p) {
					held.Add(rest)
				}
			}
		}
	}
	return held
}

func allNumbers() api.Spans { return api.Spans{{First: 1, Last: api.MaxPort}} }
