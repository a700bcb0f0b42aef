package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/wait"
)

var (
	errReload    = errors.New("the store's history has changed")
	errStalled   = errors.New("the watch on etcd has stalled")
	errRestoring = errors.New("a backup is being restored; if that was cut off, run berth restore again")
)

// unreadable is data that retrying will not mend. Serving without it could
// grant a number twice.
type unreadable struct{ error }

func (u unreadable) Unwrap() error { return u.error }

// mirror lists the store at one revision and watches from the next, and starts
// over whenever the watch cannot go on.
func (r *Registry) mirror(ctx context.Context) error {
	var after int64 // zero until loaded
	for {
		var err error
		if after == 0 {
			if after, err = r.load(ctx); err != nil {
				after = 0
				r.health.failed(r.cfg.Log, err)
			}
		}
		if after != 0 {
			after, err = r.follow(ctx, after)
			r.cfg.Log.Debug("the watch on the store ended", "error", err)
		}
		_, damaged := errors.AsType[unreadable](err)
		if _, tooNew := errors.AsType[*ledger.FormatError](err); damaged || tooNew {
			return err
		}
		if errors.Is(err, errReload) || errors.Is(err, store.ErrCompacted) {
			r.cfg.Log.Info("loading the state anew", "reason", err)
			after = 0
		} else if !wait.For(ctx, 200*time.Millisecond) {
			return nil
		}
	}
}

func (r *Registry) load(ctx context.Context) (listed int64, err error) {
	initCtx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	if err := r.store.Init(initCtx); err != nil {
		return 0, err
	}
	state, began := ledger.NewState(), time.Now()
	var revision int64
	listed, err = r.store.List(ctx, func(page []ledger.Record) error {
		for _, record := range page {
			if err := state.Apply(record); err != nil {
				return unreadable{fmt.Errorf("the store cannot be read: %w; restore a backup", err)}
			}
			revision = max(revision, record.Revision)
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	if epoch := state.Epoch(); epoch.Restoring || epoch.ID == "" {
		return 0, errRestoring
	}
	l := loaded{State: state, head: revision, listed: listed}
	if err := r.beginTimeline(ctx, &l); err != nil {
		return 0, err
	}
	revision, listed = l.head, l.listed
	r.agents.reloaded(time.Now())
	r.receipts.reloaded()
	r.mu.Lock()
	r.state, r.revision = state, revision
	r.giveUps = giveUps{byName: map[string]int64{}, unseen: state.MetaCondition(gaveUpKey()).Revision}
	r.watchers.resetAll()
	hooks := r.currentHooks()
	claims := state.ClaimCount()
	r.mu.Unlock()
	r.health.loaded()
	for _, hook := range hooks {
		hook.call(nil, true)
	}
	r.progress.set(revision)
	r.cfg.Log.Debug("loaded the state", "claims", claims, "revision", revision, "took", time.Since(began))
	return listed, nil
}

// follow applies commits until the watch ends, and returns how far it came.
func (r *Registry) follow(ctx context.Context, after int64) (int64, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case reload := <-r.interrupt:
			if reload {
				cancel(errReload)
			}
			cancel(errStalled)
		case <-ctx.Done():
		}
	}()
	err := r.store.Watch(ctx, after, func(commit []ledger.Record) error {
		if slices.ContainsFunc(commit, func(record ledger.Record) bool { return record.Key == ledger.EpochKey() }) {
			r.health.outdated()
			return errReload
		}
		after = commit[0].Revision
		return r.apply(commit)
	})
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return after, err
}

// apply takes in one commit. Watchers and hooks have it before any request
// that waits for it is answered.
func (r *Registry) apply(commit []ledger.Record) error {
	r.mu.Lock()
	d := delivery{registry: r, revision: commit[0].Revision, hooks: r.currentHooks()}
	for _, record := range commit {
		r.giveUps.observe(record)
		if err := d.apply(record); err != nil {
			r.mu.Unlock()
			return unreadable{fmt.Errorf("the store cannot be read: %w", err)}
		}
	}
	r.revision = d.revision
	if store.WroteNothing(commit) {
		r.othersLoss = time.Now()
	}
	d.flush()
	r.mu.Unlock()

	r.agents.observe(commit, d.nodes, d.everyNode, time.Now())
	r.observeAsks(commit)
	r.servers.observe(commit, time.Now())
	d.callHooks()
	r.receipts.observe(commit)
	r.progress.set(d.revision)
	return nil
}

// progress lets requests wait for the mirror to reach a revision.
type progress struct {
	mu       sync.Mutex
	revision int64
	changed  chan struct{} // closed and replaced at each step
}

func (p *progress) set(revision int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.revision = revision
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *progress) get() (int64, <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.revision, p.changed
}

// await waits for the mirror to reach a revision. If the mirror stands still
// meanwhile, its watch is probably on a member that is gone, and is replaced.
func (r *Registry) await(ctx context.Context, revision int64) error {
	for {
		reached, changed := r.progress.get()
		if reached >= revision {
			return nil
		}
		select {
		case <-changed:
		case <-time.After(attemptTimeout):
			r.interruptMirror(false)
			return errStalled
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (r *Registry) interruptMirror(reload bool) {
	select {
	case r.interrupt <- reload:
	default:
	}
}
