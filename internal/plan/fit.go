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
	if !p.checkSelectors(w, ports) {
		return new(0)
	}
	var limits []int
	pools := map[string]Port{}
	for _, port := range ports {
		if port.placed.EveryNode {
			continue
		}
		if port.placed.Reserved || port.Policy == api.PolicyFixed && !port.placed.Shared {
			limits = append(limits, 1)
		}
		if port.Policy == api.PolicyDynamic && port.placed.Pool != nil {
			pools[port.placed.Pool.String()+" "+p.networkOf(port)] = port
		}
	}
	for _, key := range slices.Sorted(maps.Keys(pools)) {
		limits = append(limits, p.copiesIn(w, pools[key].placed.Pool, p.beside(pools[key], ports)))
	}
	if len(limits) == 0 {
		return nil
	}
	return new(slices.Min(limits))
}

// networkOf returns the network of a port's range, or "".
func (p *planner) networkOf(port Port) string {
	if r, _ := p.ranges.Named(port.Range); r.Network.IsValid() {
		return r.Network.String()
	}
	return ""
}

// beside leaves out the ports that are in another network than this one, and so take no number from it.
func (p *planner) beside(port Port, ports []Port) []Port {
	return slices.DeleteFunc(slices.Clone(ports), func(o Port) bool {
		here, there := p.networkOf(port), p.networkOf(o)
		return here != "" && there != "" && here != there
	})
}

// copiesIn returns how many copies a pool has numbers for.
func (p *planner) copiesIn(w *model.Workload, pool api.Spans, ports []Port) int {
	limit := api.MaxPort
	for _, protocol := range api.TCPUDP.Each() {
		d := p.demandOn(pool, protocol, ports)
		if len(d.sizes) == 0 {
			continue
		}
		limit = min(limit, d.copies())
		if limit > 0 {
			continue
		}
		from := pool.String()
		if d.largest.Range != "" {
			from = fmt.Sprintf("range %q (%s)", d.largest.Range, pool)
		}
		p.notef(model.NeverFits, d.largest.placed.Source, "%s can never fit: it needs %s of %s, which has %s; widen that, or ask for less", w.Name, d.need(), from, d.supply())
		break
	}
	return limit
}

// checkSelectors reports two ranges that no node has both of, and whether there are none.
func (p *planner) checkSelectors(w *model.Workload, ports []Port) bool {
	askedBy := map[string]api.Range{}
	for _, port := range ports {
		r, _ := p.ranges.Named(port.Range) // a port in no range has no selector
		for _, key := range slices.Sorted(maps.Keys(r.Nodes)) {
			if other, asked := askedBy[key]; asked && other.Nodes[key] != r.Nodes[key] {
				p.notef(model.NeverFits, w.Source, "%s can never fit: range %q is only on nodes with %s=%s, and range %q only on those with %s=%s; use ranges that one node has",
					w.Name, other.Name, key, other.Nodes[key], r.Name, key, r.Nodes[key])
				return false
			}
			askedBy[key] = r
		}
	}
	return true
}

// demand is what one copy asks of a pool in one protocol.
type demand struct {
	// free is the pool without the workload's own fixed ports.
	free api.Spans
	// sizes are those of the dynamic ports, largest first.
	sizes   []int
	total   int
	largest Port
}

func (p *planner) demandOn(pool api.Spans, protocol api.Protocol, ports []Port) demand {
	var d demand
	var fixed []api.Span
	for _, port := range ports {
		r, _ := p.ranges.Named(port.Range) // a port in no range has no blocks
		footprint := r.Footprint(port.Port)
		switch {
		case !port.Protocol.Overlaps(protocol):
		case port.Policy == api.PolicyFixed:
			fixed = append(fixed, footprint)
		case slices.Equal(port.placed.Pool, pool):
			if len(d.sizes) == 0 || port.Size() > d.largest.Size() {
				d.largest = port
			}
			d.sizes, d.total = append(d.sizes, footprint.Size()), d.total+footprint.Size()
		}
	}
	slices.SortFunc(d.sizes, func(a, b int) int { return cmp.Compare(b, a) })
	d.free = pool.Without(api.MergeSpans(fixed...))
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
