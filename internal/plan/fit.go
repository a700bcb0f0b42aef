package plan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sort"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
)

// perNode returns how many copies fit on an empty node, or nil for any number.
func (p *planner) perNode(w *model.Workload, ports []Port) *int {
	var limit *int
	lower := func(n int) {
		if limit == nil || n < *limit {
			limit = &n
		}
	}
	byRange := map[string][]Port{}
	for _, port := range ports {
		if port.Policy == api.PolicyFixed && !port.declared.Shared {
			lower(1)
		}
		if port.Range != "" {
			byRange[port.Range] = append(byRange[port.Range], port)
		}
	}
	names := slices.Sorted(maps.Keys(byRange))
	if !p.checkSelectors(w, names) {
		return new(0)
	}
	for _, name := range names {
		r := p.named(name)
		for _, protocol := range api.TCPUDP.Each() {
			d := demandOn(r.Ports, protocol, byRange[name])
			if len(d.sizes) == 0 {
				continue
			}
			copies := d.copies()
			if lower(copies); copies == 0 {
				p.notef(model.NeverFits, d.largest.declared.Source, "%s can never fit: it needs %s of range %q (%s), which has %s; widen the range, or ask for less",
					w.Name, d.need(), r.Name, r.Ports, d.supply())
				break
			}
		}
	}
	return limit
}

// checkSelectors finds two ranges that no node has both of.
func (p *planner) checkSelectors(w *model.Workload, names []string) bool {
	askedBy := map[string]*api.Range{}
	for _, name := range names {
		r := p.named(name)
		for _, key := range slices.Sorted(maps.Keys(r.Nodes)) {
			if other := askedBy[key]; other != nil && other.Nodes[key] != r.Nodes[key] {
				p.notef(model.NeverFits, w.Source, "%s can never fit: range %q is only on nodes with %s=%s, and range %q only on those with %s=%s; use ranges that one node has",
					w.Name, other.Name, key, other.Nodes[key], r.Name, key, r.Nodes[key])
				return false
			}
			askedBy[key] = r
		}
	}
	return true
}

// demand is what one copy asks of a range in one protocol.
type demand struct {
	// free is the range without the workload's own fixed ports.
	free api.Spans
	// sizes are those of the dynamic ports, largest first.
	sizes   []int
	total   int
	largest Port
}

func demandOn(spans api.Spans, protocol api.Protocol, ports []Port) demand {
	var d demand
	var fixed []api.Span
	for _, port := range ports {
		switch {
		case !port.Protocol.Overlaps(protocol):
		case port.Policy == api.PolicyFixed:
			fixed = append(fixed, port.Span())
		default:
			if len(d.sizes) == 0 || port.Size() > d.largest.Size() {
				d.largest = port
			}
			d.sizes, d.total = append(d.sizes, port.Size()), d.total+port.Size()
		}
	}
	slices.SortFunc(d.sizes, func(a, b int) int { return cmp.Compare(b, a) })
	d.free = spans.Without(api.MergeSpans(fixed...))
	return d
}

func (d demand) copies() int {
	most := d.free.Size() / d.total
	if len(d.free) == 1 || d.sizes[0] == 1 {
		return most
	}
	return sort.Search(most, func(n int) bool { return !d.fits(n + 1) })
}

// fits packs the blocks of some copies into the spans, the largest block first
// and into the smallest span that takes it.
func (d demand) fits(copies int) bool {
	room := make([]int, len(d.free))
	for i, span := range d.free {
		room[i] = span.Size()
	}
	for _, size := range d.sizes {
		slices.Sort(room)
		left := copies
		for i := range room {
			placed := min(left, room[i]/size)
			room[i], left = room[i]-placed*size, left-placed
		}
		if left > 0 {
			return false
		}
	}
	return true
}

func (d demand) need() string {
	if d.sizes[0] == 1 {
		return fmt.Sprintf("%d dynamic ports", d.total)
	}
	return fmt.Sprintf("%d dynamic ports, %d of them in a row,", d.total, d.sizes[0])
}

func (d demand) supply() string {
	longest := 0
	for _, span := range d.free {
		longest = max(longest, span.Size())
	}
	if longest == d.free.Size() {
		return fmt.Sprintf("%d to give", longest)
	}
	return fmt.Sprintf("%d to give, at most %d in a row", d.free.Size(), longest)
}
