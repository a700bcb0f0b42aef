package adapter

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// troubles are objects that look healthy and are not. Only an Event and berth doctor show that.
type troubles struct {
	mu  sync.Mutex
	why map[string]error
}

// set records an object's trouble, or with nil that it has none.
func (p *troubles) set(object types.NamespacedName, why error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case why == nil:
		delete(p.why, object.String())
	case p.why == nil:
		p.why = map[string]error{object.String(): why}
	default:
		p.why[object.String()] = why
	}
}

// report returns nil if there are none. What follows their number.
func (p *troubles) report(what string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.why) == 0 {
		return nil
	}
	first := slices.Min(slices.Collect(maps.Keys(p.why)))
	return fmt.Errorf("%d %s (see their Events), such as %s: %w", len(p.why), what, first, p.why[first])
}

// objectTroubles returns what berth doctor is to say of Pods and GameServers.
func (a *Adapter) objectTroubles() error {
	return errors.Join(a.portless.report("Pod(s) on nodes cannot get their ports"), a.misplaced.report("GameServer(s) have a number outside the range that they name"))
}
