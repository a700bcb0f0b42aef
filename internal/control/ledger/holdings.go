package ledger

import (
	"cmp"
	"iter"
	"slices"

	"github.com/berth/berth/api"
)

// bucketSize is how many numbers share one list of holdings. A search reads one
// or a few short lists, and a block of 20,000 numbers is in 80 of them.
const bucketSize = 256

// holding is one numbered port of a live claim. It is small, since a server may
// have millions.
type holding struct {
	entry       *entry
	first, last uint16
	tcp, udp    bool
}

func holdingOf(e *entry, p *api.Port) holding {
	return holding{entry: e, first: uint16(p.HostPort), last: uint16(p.Span().Last), tcp: p.Protocol != api.UDP, udp: p.Protocol != api.TCP}
}

func (h holding) span() api.Span {
	return api.Span{First: api.HostPort(h.first), Last: api.HostPort(h.last)}
}

func (h holding) protocol() api.Protocol {
	switch {
	case !h.udp:
		return api.TCP
	case !h.tcp:
		return api.UDP
	}
	return api.TCPUDP
}

func buckets(span api.Span) iter.Seq[uint8] {
	return func(yield func(uint8) bool) {
		for b := span.First / bucketSize; b <= span.Last/bucketSize; b++ {
			if !yield(uint8(b)) {
				return
			}
		}
	}
}

// hold marks a claim's numbers as taken.
func (n *node) hold(e *entry, ports []api.Port) {
	n.claims[e] = struct{}{}
	if slices.ContainsFunc(ports, func(p api.Port) bool { return p.TwinPort != 0 }) {
		if n.twinned == nil {
			n.twinned = entrySet{}
		}
		n.twinned[e] = struct{}{}
	}
	for p := range numbered(ports) {
		_, clash := n.held.First(p.Protocol, p.Span())
		n.hadOverlap = n.hadOverlap || clash
		n.held.Add(p.Protocol, p.Span())
		if n.holdings == nil {
			n.holdings = map[uint8][]holding{}
		}
		for b := range buckets(p.Span()) {
			n.holdings[b] = append(n.holdings[b], holdingOf(e, p))
		}
	}
}

// free undoes hold. A number that another claim also has stays taken.
func (n *node) free(e *entry, ports []api.Port) {
	delete(n.claims, e)
	delete(n.twinned, e)
	for p := range numbered(ports) {
		n.held.Remove(p.Protocol, p.Span())
		for b := range buckets(p.Span()) {
			n.holdings[b] = slices.DeleteFunc(n.holdings[b], func(h holding) bool { return h.entry == e })
			if len(n.holdings[b]) == 0 {
				delete(n.holdings, b)
			}
		}
	}
	if !n.hadOverlap {
		return
	}
	for p := range numbered(ports) {
		for h := range n.holdingsIn(p.Protocol, p.Span()) {
			n.held.Add(h.protocol(), h.span())
		}
	}
}

// holdingsIn yields each holding that has any number of the span.
func (n *node) holdingsIn(protocol api.Protocol, span api.Span) iter.Seq[holding] {
	return func(yield func(holding) bool) {
		for b := range buckets(span) {
			for _, h := range n.holdings[b] {
				if !h.span().Overlaps(span) || !h.protocol().Overlaps(protocol) {
					continue
				}
				// A block is in many buckets; it counts where the overlap begins.
				begins := max(h.span().First, span.First)
				if uint8(begins/bucketSize) == b && !yield(h) {
					return
				}
			}
		}
	}
}

// holders yields, in order of name, the node's claims that have any number of
// the span, with the port that has it.
func (n *node) holders(protocol api.Protocol, span api.Span) iter.Seq2[api.Claim, api.Port] {
	return func(yield func(api.Claim, api.Port) bool) {
		if _, any := n.held.First(protocol, span); !any {
			return
		}
		var entries []*entry
		for h := range n.holdingsIn(protocol, span) {
			entries = append(entries, h.entry)
		}
		slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(a.name, b.name) })
		for _, e := range slices.Compact(entries) {
			c := e.claim()
			for p := range numbered(c.Ports) {
				if p.Protocol.Overlaps(protocol) && p.Span().Overlaps(span) && !yield(c, *p) {
					return
				}
			}
		}
	}
}

// firstHolder returns a claim with a port that has any number of the spans, and that counts.
func (n *node) firstHolder(spans api.Spans, counts func(api.Claim, api.Port) bool) (string, api.HostPort, bool) {
	for _, span := range spans {
		for c, p := range n.holders(api.TCPUDP, span) {
			if counts(c, p) {
				return c.Name, max(span.First, p.HostPort), true
			}
		}
	}
	return "", 0, false
}

// shared reports whether another claim has one of the port's numbers.
func (n *node) shared(name string, p *api.Port) bool {
	if !n.hadOverlap {
		return false
	}
	for h := range n.holdingsIn(p.Protocol, p.Span()) {
		if h.entry.name != name {
			return true
		}
	}
	return false
}
