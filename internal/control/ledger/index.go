package ledger

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"

	"github.com/berth/berth/api"
)

// IndexedClaims returns a cursor over the claims that may match a filter, found
// by an index. It returns nil if no index serves the filter, or if there are more
// than most of them. A most of zero means any number.
func (s *State) IndexedClaims(f api.ClaimFilter, after string, most int) *Cursor {
	candidates := s.candidates(f)
	if candidates == nil {
		return nil
	}
	var list []*entry
	for e := range candidates {
		if list = append(list, e); most > 0 && len(list) > most {
			return nil
		}
	}
	return s.cursor(list, after)
}

// candidates may yield a claim twice.
func (s *State) candidates(f api.ClaimFilter) iter.Seq[*entry] {
	nodes := s.nodes
	if f.Node != "" {
		nodes = map[string]*node{f.Node: cmp.Or(s.nodes[f.Node], &node{})}
	}
	r, rangeKnown := s.ranges[f.Range]
	switch {
	case f.Port != 0:
		return holdersOn(nodes, api.Spans{{First: f.Port, Last: f.Port}}, func(n *node) entrySet { return n.twinned })
	case f.Node != "":
		return maps.Keys(nodes[f.Node].claims)
	case f.Service != "":
		return maps.Keys(s.services[f.Service])
	case rangeKnown && !r.IsOther():
		return holdersOn(nodes, r.Ports, func(n *node) entrySet {
			if len(n.Status.KeptRanges) > 0 {
				return n.claims // the range may have other numbers there
			}
			return nil
		})
	}
	return nil
}

// holdersOn yields the claims that hold any of the numbers on the nodes, and some further ones of each node.
func holdersOn(nodes map[string]*node, numbers api.Spans, further func(*node) entrySet) iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		for _, n := range nodes {
			for e := range further(n) {
				if !yield(e) {
					return
				}
			}
			for _, span := range numbers {
				if _, any := n.held.First(api.TCPUDP, span); !any {
					continue
				}
				for h := range n.holdingsIn(api.TCPUDP, span) {
					if !yield(h.entry) {
						return
					}
				}
			}
		}
	}
}

// LeadsTo reports whether any claim of a node sends traffic to the address.
func (s *State) LeadsTo(node string, address netip.Addr) bool {
	n := s.nodes[node]
	return n != nil && n.targets.all[address.Unmap().WithZone("")] > 0
}
