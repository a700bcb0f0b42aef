package flows

import (
	"maps"
	"net/netip"
	"sync"
	"time"
)

// CutFor is how long a cut flow must stay quiet to be forgotten. It is longer
// than TCP waits between two retransmissions.
const CutFor = 3 * time.Minute

// CutsPerSlice is how many cuts one transaction adds or removes.
const CutsPerSlice = 256

// CutList is a copy of the kernel's cut sets, because the time to read those
// grows with the square of their size. It is safe for concurrent use.
type CutList struct {
	mu sync.Mutex
	// flows is keyed as the kernel is: without the address that was dialled.
	flows map[Flow]cut
	// missing says that a rebuilt table lacks some of them.
	missing bool
}

type cut struct {
	dialled netip.AddrPort
	// seen is when the kernel was last known to have it.
	seen time.Time
}

func cutKey(f Flow) Flow {
	f.Dialled = netip.AddrPort{}
	return f
}

// Refresh records that the kernel has the flows.
func (c *CutList) Refresh(flows []Flow, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flows == nil {
		c.flows = map[Flow]cut{}
	}
	for _, f := range flows {
		c.flows[cutKey(f)] = cut{f.Dialled, now}
	}
}

func (c *CutList) remove(flows []Flow) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, f := range flows {
		delete(c.flows, cutKey(f))
	}
}

func (c *CutList) has(f Flow) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, ok := c.flows[cutKey(f)]
	return ok
}

// list returns up to limit of the flows that match.
func (c *CutList) list(limit int, match func(Flow, cut) bool) (flows []Flow) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for f, known := range c.flows {
		if len(flows) == limit {
			break
		}
		f.Dialled = known.dialled
		if match(f, known) {
			flows = append(flows, f)
		}
	}
	return flows
}

func everyCut(Flow, cut) bool { return true }

// BeginRestore returns up to limit flows for a new table. If there may be more,
// endRestore returns them.
func (c *CutList) BeginRestore(limit int) []Flow {
	flows := c.list(limit, everyCut)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.missing = len(flows) == limit
	return flows
}

func (c *CutList) endRestore() []Flow {
	c.mu.Lock()
	missing := c.missing
	c.missing = false
	c.mu.Unlock()
	if !missing {
		return nil
	}
	return c.list(2*MaxCuts, everyCut)
}

// Expire forgets the flows that were last seen before a time.
func (c *CutList) Expire(before time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.flows, func(_ Flow, known cut) bool { return known.seen.Before(before) })
	if len(c.flows) == 0 {
		c.flows = nil // a map keeps the memory of its largest size
	}
}

// MaxCuts is how many flows of one IP family can be cut at a time.
const MaxCuts = 1 << 18

// AnyBefore reports whether a flow was last seen before a time.
func (c *CutList) AnyBefore(t time.Time) bool {
	return len(c.list(1, func(_ Flow, known cut) bool { return known.seen.Before(t) })) > 0
}
