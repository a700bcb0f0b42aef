// Package registry is a server's view of the cluster: a mirror of the store
// that only the store's watch updates, and a queue that commits many requests
// at once.
package registry

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
)

// Store is what the registry needs of a *store.Store.
type Store interface {
	Init(ctx context.Context) error
	Head(ctx context.Context) (int64, error)
	Revision(ctx context.Context, key ledger.Key) (int64, error)
	Directory() string
	Commit(ctx context.Context, shared []ledger.Condition, parts ...ledger.Txn) (store.Outcome, error)
	List(ctx context.Context, each func([]ledger.Record) error) (int64, error)
	Watch(ctx context.Context, after int64, each func([]ledger.Record) error) error
	MayGrow(ctx context.Context) error
	Quota(ctx context.Context) (int64, error)
	SetAside(bytes int64)
	Backup(ctx context.Context) (*store.Backup, error)
}

// Config tunes a Registry. The zero Config has the defaults.
type Config struct {
	// SilentAfter is how long an agent may stay away before its node's claims
	// leave discovery.
	SilentAfter time.Duration
	// Patience is how long a request may wait for the store.
	Patience time.Duration
	// MaxQueue is how many changes may wait; more are refused at once.
	MaxQueue int
	// MaxWatchers is how many watches may be open.
	MaxWatchers int
	// MaxBacklog is how many objects a watcher may fall behind before it is reset.
	MaxBacklog int
	// History is how long what has ended is kept, or NoHistory.
	History time.Duration
	Log     *slog.Logger
}

// Defaults of Config that are also the defaults of flags.
const (
	DefaultSilentAfter = 30 * time.Second
	DefaultMaxWatchers = 20000
)

// Registry is safe for concurrent use. It serves nothing unless Run is running.
type Registry struct {
	cfg   Config
	store Store

	// mu guards the fields below it. The mirror holds it for writing while it
	// applies one commit and hands that to the watchers.
	mu       sync.RWMutex
	state    *ledger.State
	revision int64 // of the latest commit in state
	watchers watcherSet
	hooks    map[*changeHook]struct{}
	// othersLoss is when the mirror last saw a commit that wrote nothing.
	othersLoss time.Time
	giveUps    giveUps

	progress progress
	health   health
	agents   agents
	servers  servers
	leases   leases
	claimLog claimLog
	metrics  metrics
	fencer   fencer
	receipts receipts
	// full is set while the store's latest word was that it may not grow.
	full atomic.Bool
	// lacksTimeline is set if the store was too full for one when the data was loaded.
	lacksTimeline atomic.Bool

	queue  chan *request
	queued atomic.Int64
	// ownLoss is when the fast path last found that the store had moved on. Only the commit loop uses it.
	ownLoss time.Time
	// interrupt makes the mirror start a new watch; with true, load anew.
	interrupt chan bool
	stopped   chan struct{}
}

// New returns a registry on the store.
func New(s Store, cfg Config) *Registry {
	cfg.SilentAfter = cmp.Or(cfg.SilentAfter, DefaultSilentAfter)
	cfg.Patience = cmp.Or(cfg.Patience, 8*time.Second)
	cfg.MaxQueue = cmp.Or(cfg.MaxQueue, 4096)
	cfg.MaxWatchers = cmp.Or(cfg.MaxWatchers, DefaultMaxWatchers)
	cfg.MaxBacklog = cmp.Or(cfg.MaxBacklog, 20000)
	cfg.History = cmp.Or(cfg.History, DefaultHistory)
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	return &Registry{
		cfg: cfg, store: s, state: ledger.NewState(),
		watchers: newWatcherSet(), hooks: map[*changeHook]struct{}{},
		progress: progress{changed: make(chan struct{})},
		health:   health{kick: make(chan struct{}, 1)},
		agents:   newAgents(),
		claimLog: claimLog{lines: make(chan claimLine, claimLogBacklog)},
		metrics:  newMetrics(),
		receipts: receipts{open: map[string]receipt{}},
		queue:    make(chan *request, urgentRoom*cfg.MaxQueue), interrupt: make(chan bool, 1), stopped: make(chan struct{}),
	}
}

// Run serves until ctx ends. It outlasts any outage of the store, and fails
// only for data that this release cannot read.
func (r *Registry) Run(ctx context.Context) error {
	defer close(r.stopped)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return r.mirror(ctx) })
	for _, loop := range []func(context.Context){r.commitLoop, r.syncLoop, r.sweepLoop, r.shareLoop, r.claimLogLoop} {
		group.Go(func() error {
			loop(ctx)
			return nil
		})
	}
	return group.Wait()
}

// View calls read with the mirror as it is, which may be a moment behind the
// store. Read must be quick, and must not keep the State.
func (r *Registry) View(read func(*ledger.State)) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	read(r.state)
}

// Read is like View, but the mirror has every change that was committed, by
// any server, before the call.
func (r *Registry) Read(ctx context.Context, read func(*ledger.State)) error {
	if err := r.Sync(ctx); err != nil {
		return err
	}
	r.View(read)
	return nil
}

// Backup reads all records at one revision.
func (r *Registry) Backup(ctx context.Context) (*store.Backup, error) {
	if err := r.Ready(); err != nil {
		return nil, err
	}
	b, err := r.store.Backup(ctx)
	if err != nil {
		return nil, unavailable("reading the store: %v", err)
	}
	return b, nil
}

func unavailable(format string, args ...any) error {
	return api.Errorf(api.CodeUnavailable, format, args...)
}
