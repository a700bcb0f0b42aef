package registry

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/wait"
)

// watcher is one open watch. The mirror only ever appends to its queue, so a
// slow one holds up nobody.
type watcher struct {
	caller api.Token
	filter api.WatchFilter
	wake   chan struct{}
	// timeline is that of the last event sent. Only the watch's own goroutine uses it.
	timeline string
	// asked is set while its agent is to be asked for a heartbeat.
	asked atomic.Bool

	mu      sync.Mutex
	queue   []*api.Event // shared with other watchers
	backlog int          // the weight of the queue
	// reset is set while the watcher needs a snapshot; events are dropped meanwhile.
	reset bool
}

// offer queues an event. It returns false if that overflowed the queue.
func (w *watcher) offer(e *api.Event, weight, limit int) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.reset {
		return true
	}
	defer wait.Wake(w.wake)
	if w.backlog >= limit {
		w.queue, w.backlog, w.reset = nil, 0, true
		return false
	}
	w.queue, w.backlog = append(w.queue, e), w.backlog+weight
	return true
}

func (w *watcher) setReset(reset bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.queue, w.backlog, w.reset = nil, 0, reset
	wait.Wake(w.wake)
}

func (w *watcher) take() (events []api.Event, reset bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	events = make([]api.Event, len(w.queue))
	for i, e := range w.queue {
		events[i] = *e
	}
	w.queue, w.backlog = nil, 0
	return events, w.reset
}

// Watch sends a snapshot, and then changes and pings, until ctx ends, send
// fails, or the mirror can no longer be trusted. Send gets all the events
// that are due at once, and must not change their objects. A workload token
// gets only what it may read.
func (r *Registry) Watch(ctx context.Context, caller api.Token, filter api.WatchFilter, send func(...api.Event) error) error {
	// A watcher that comes from another server must not be taken back in time.
	if err := r.Sync(ctx); err != nil {
		return err
	}
	w := &watcher{caller: caller, filter: filter, wake: make(chan struct{}, 1)}
	w.setReset(true)
	r.mu.Lock()
	err := r.watchers.add(w, r.cfg.MaxWatchers)
	r.mu.Unlock()
	if err != nil {
		return err
	}
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.watchers.remove(w)
	}()

	ping := time.NewTicker(api.PingInterval * 4 / 5)
	defer ping.Stop()
	for {
		var err error
		select {
		case <-w.wake:
			err = r.deliver(w, false, send)
		case <-ping.C:
			if err = r.Ready(); err == nil {
				err = r.deliver(w, true, send)
			}
		case <-r.stopped:
			err = errStopping()
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			return err
		}
	}
}

func (r *Registry) deliver(w *watcher, ping bool, send func(...api.Event) error) error {
	r.mu.RLock()
	events, reset := w.take()
	if asked := w.asked.Swap(false); ping || asked {
		events = append(events, api.Event{Type: api.EventPing, Revision: r.revision, Confirm: asked})
	}
	for i, e := range events {
		if timeline := r.state.Position(e.Revision).Timeline; timeline != w.timeline {
			w.timeline, events[i].History = timeline, r.state.History(e.Revision)
		}
	}
	r.mu.RUnlock()
	if reset {
		return r.sendSnapshot(w, send)
	}
	if len(events) == 0 {
		return nil
	}
	return send(events...)
}

// sendSnapshot streams the state in parts, so that a million claims are never
// unpacked at once.
func (r *Registry) sendSnapshot(w *watcher, send func(...api.Event) error) error {
	first, nodes, cursor := r.freeze(w)
	part := func(objects api.Objects, more bool) error {
		e := first
		e.Objects, e.More = objects, more
		if more {
			e.History = nil
		}
		return send(e)
	}
	grants, bans, sources := first.Grants, first.Bans, first.Sources
	first.Grants, first.Bans, first.Sources = nil, nil, nil
	parts := append([]api.Objects{first.Objects}, sourceParts(sources)...)
	for chunk := range slices.Chunk(grants, scanStep) {
		parts = append(parts, api.Objects{Grants: chunk})
	}
	for chunk := range slices.Chunk(bans, 16) { // each may have thousands of sources
		parts = append(parts, api.Objects{Bans: chunk})
	}
	for _, objects := range parts {
		if err := part(objects, true); err != nil {
			return err
		}
	}
	for chunk := range slices.Chunk(nodes, scanStep) {
		if err := part(api.Objects{Nodes: chunk}, true); err != nil {
			return err
		}
	}
	sent := time.Now()
	for more := true; more; {
		var claims []api.Claim
		if more = cursor != nil; more {
			r.View(func(*ledger.State) { claims, more = cursor.Next(scanStep, api.ClaimFilter{}) })
		}
		if more && len(claims) == 0 && time.Since(sent) < time.Second {
			continue // an empty part serves only to show that the server is alive
		}
		sent = time.Now()
		if err := part(api.Objects{Claims: claims}, more); err != nil {
			return err
		}
	}
	return nil
}

// freeze captures the state for a snapshot, and starts the watcher's queue from there.
func (r *Registry) freeze(w *watcher) (first api.Event, nodes []api.Node, claims *ledger.Cursor) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.state
	w.setReset(false)
	first = api.Event{Type: api.EventSnapshot, Revision: r.revision, Epoch: s.Epoch().ID}
	first.Ranges, first.Services = s.Ranges(), s.Policies()
	if w.caller.Role != api.RoleWorkload {
		first.Reservations = s.Reservations()
	}
	if w.filter.Access {
		first.Grants, first.Bans, first.Sources = s.Grants("", w.filter.Node, time.Now()), s.Bans(time.Now()), s.SourceList()
	}
	first.History = s.History(r.revision)
	w.timeline = first.History.End().Timeline
	if w.filter.Node == "" {
		nodes, claims = s.Nodes(), s.FreezeClaims("")
	} else if n, ok := s.Node(w.filter.Node); ok {
		nodes, claims = []api.Node{n}, s.NodeClaims(n.Name, "")
	}
	if w.filter.NoClaims {
		claims = nil
	}
	if claims != nil {
		claims.OwnedBy(ownerFilter(w.caller))
	}
	nodes = slices.DeleteFunc(nodes, func(n api.Node) bool { return !w.caller.AllowsNode(n.Name) })
	return first, nodes, claims
}
