package discovery

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// maxDirty bounds what is remembered for a renderer that nobody asks any more.
const maxDirty = 1 << 16

// Changes collects the services that changed since a renderer last looked. It
// starts with everything changed, and costs next to nothing while that is so.
type Changes struct {
	cancel func()

	mu      sync.Mutex
	all     bool
	dirty   map[string]struct{}
	changed chan struct{} // closed once there is something to take
}

// Follow starts to collect the changes of src.
func Follow(src Source) *Changes {
	c := &Changes{all: true, changed: make(chan struct{})}
	close(c.changed)
	c.cancel = src.OnChange(c.mark)
	return c
}

// Close stops collecting.
func (c *Changes) Close() { c.cancel() }

func (c *Changes) mark(services []string, all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.all || !all && len(services) == 0 {
		return
	}
	if c.dirty == nil {
		c.dirty = map[string]struct{}{}
		close(c.changed)
	}
	for _, s := range services {
		c.dirty[s] = struct{}{}
	}
	if all || len(c.dirty) > maxDirty {
		c.all, c.dirty = true, nil
	}
}

// Take returns what has changed and forgets it. Read the source afterwards, so
// that no change falls between the two. Next is closed at the following change.
func (c *Changes) Take() (services []string, all bool, next <-chan struct{}) {
	c.mu.Lock()
	dirty, all := c.dirty, c.all
	if all || dirty != nil {
		c.all, c.dirty, c.changed = false, nil, make(chan struct{})
	}
	next = c.changed
	c.mu.Unlock()
	return slices.Collect(maps.Keys(dirty)), all, next
}

// Rest returns how long a renderer that pushes changes should pause after work
// that took this long. It keeps a storm of claims from taking a whole core,
// and does not delay a small change.
func Rest(worked time.Duration) time.Duration { return min(3*worked, 2*time.Second) }
