package registry

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/wait"
)

const (
	// attemptTimeout bounds one call to the store. The next goes to another member.
	attemptTimeout = 2 * time.Second
	// staleAfter is how long the mirror may go unconfirmed. It outlasts an
	// election, so that one does not send every client away.
	staleAfter = 5 * time.Second
)

// health knows whether the mirror can be trusted.
type health struct {
	kick chan struct{}

	mu sync.Mutex
	// hasState is set by the first load; current is cleared while a restore
	// makes that state worthless.
	hasState, current bool
	confirmed         time.Time // when the mirror was last known to have caught up with the store
	since             time.Time // start of the present spell of readiness
	problem           error     // of the latest attempt to confirm it
	complained        time.Time
	noSpace           error
	next              *round
}

// round is one confirmation, shared by all who asked before it began.
type round struct {
	done chan struct{}
	err  error
}

func (h *health) loaded() {
	h.mu.Lock()
	h.hasState, h.current = true, true
	h.mu.Unlock()
	h.confirm()
}

func (h *health) outdated() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.current, h.problem = false, errRestoring
}

func (h *health) confirm() {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	if now.Sub(h.confirmed) > staleAfter {
		h.since = now
	}
	h.confirmed, h.problem = now, nil
}

func (h *health) failed(log *slog.Logger, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.problem = err
	if !errors.Is(err, context.Canceled) && time.Since(h.complained) > 10*time.Second {
		h.complained = time.Now()
		log.Warn("cannot confirm the state against the store; trying again", "error", err)
	}
}

func (h *health) setNoSpace(log *slog.Logger, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil && h.noSpace == nil {
		log.Error("refusing changes until there is room", "error", err)
	} else if err == nil && h.noSpace != nil {
		log.Info("the store takes changes again")
	}
	h.noSpace = err
}

// Loaded reports whether the mirror has ever had the state.
func (r *Registry) Loaded() bool {
	r.health.mu.Lock()
	defer r.health.mu.Unlock()
	return r.health.hasState
}

// Ready returns why the mirror may be stale, or nil.
func (r *Registry) Ready() error {
	_, err := r.readySince()
	return err
}

func (r *Registry) readySince() (time.Time, error) {
	h := &r.health
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case !h.current:
		return time.Time{}, unavailable("this server has not loaded the state: %v", cmp.Or(h.problem, errors.New("it is still reading")))
	case time.Since(h.confirmed) > staleAfter:
		return time.Time{}, unavailable("this server has not heard from etcd for %s: %v", time.Since(h.confirmed).Round(time.Second), cmp.Or(h.problem, errStalled))
	}
	return h.since, nil
}

// Writable returns why the store takes no changes, or nil.
func (r *Registry) Writable() error {
	r.health.mu.Lock()
	defer r.health.mu.Unlock()
	if err := r.health.noSpace; err != nil {
		return unavailable("%v; changes are refused until there is room", err)
	}
	return nil
}

// AwaitReady waits until the registry is ready, or Run has ended.
func (r *Registry) AwaitReady(ctx context.Context) error {
	for {
		_, changed := r.progress.get()
		if r.Ready() == nil {
			return nil
		}
		select {
		case <-changed:
		case <-time.After(time.Second):
		case <-r.stopped:
			return errStopping()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func errStopping() error { return unavailable("this server is stopping") }

// Sync waits until the mirror has every change that was committed before the
// call. Concurrent calls share one read of the store.
func (r *Registry) Sync(ctx context.Context) error {
	deadline := time.Now().Add(r.cfg.Patience)
	for {
		if err := r.Ready(); err != nil {
			return err
		}
		round := r.health.join()
		select {
		case <-round.done:
		case <-r.stopped:
			return errStopping()
		case <-ctx.Done():
			return unavailable("the request ended: %v", ctx.Err())
		}
		if round.err == nil {
			return r.Ready()
		}
		if time.Now().After(deadline) || !wait.For(ctx, 50*time.Millisecond) {
			return unavailable("cannot confirm the state against etcd: %v", round.err)
		}
	}
}

func (h *health) join() *round {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.next == nil {
		h.next = &round{done: make(chan struct{})}
		wait.Wake(h.kick)
	}
	return h.next
}

// syncLoop confirms the mirror every second, and whenever somebody asks.
func (r *Registry) syncLoop(ctx context.Context) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			r.probeSpace(ctx)
		case <-r.health.kick:
		}
		r.health.mu.Lock()
		round, current := r.health.next, r.health.current
		r.health.next = nil
		r.health.mu.Unlock()

		err := errReload
		if current {
			if err = r.catchUp(ctx); err == nil {
				r.health.confirm()
			} else {
				r.health.failed(r.cfg.Log, err)
			}
		}
		if round != nil {
			round.err = err
			close(round.done)
		}
	}
}

func (r *Registry) catchUp(ctx context.Context) error {
	reached, _ := r.progress.get()
	headCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	head, err := r.store.Head(headCtx)
	if err != nil {
		return err
	}
	if head < reached {
		// etcd itself was rolled back or wiped, which no watch reports.
		r.interruptMirror(true)
		return errReload
	}
	return r.await(ctx, head)
}

// probeSpace finds out when a full store takes writes again.
func (r *Registry) probeSpace(ctx context.Context) {
	if r.Writable() == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	if _, err := r.store.Commit(ctx, nil, ledger.Txn{}); err == nil {
		r.health.setNoSpace(r.cfg.Log, nil)
	}
}
