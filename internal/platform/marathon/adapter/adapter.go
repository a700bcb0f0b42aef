// Package adapter keeps an observed claim for each task of a Marathon
// cluster, so that proxies find the task's own address and port.
package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/reconcile"
)

// The defaults of a Config.
const (
	DefaultCluster = "default"
	DefaultPoll    = 5 * time.Second
)

// Config says what an Adapter follows, and how it publishes it.
type Config struct {
	Berth   *client.Client
	Masters *Masters
	// Cluster tells this Marathon's claims from those of others in the same Berth.
	Cluster string
	// Domain, if set, gives app /team/web the host team-web.Domain.
	Domain string
	// ExposeAll routes every app that does not say traefik.enable=false.
	ExposeAll bool
	// Poll is the time between looks while there is no event stream.
	Poll time.Duration
	// LookUp resolves an agent's host name. Nil means the system's resolver.
	LookUp func(ctx context.Context, host string) ([]netip.Addr, error)
	Log    *slog.Logger
}

// Adapter keeps no state that matters: each pass compares Marathon with Berth.
type Adapter struct {
	Config
	knownVersions map[versionKey]versionResult
	lookups       map[string]lookup
	logged        *reconcile.Problems[string]
	// emptySince is when Marathon began to list none of the known tasks.
	emptySince time.Time
}

// New returns an adapter that does nothing until it is run.
func New(cfg Config) *Adapter {
	cfg.Cluster, cfg.Poll = cmp.Or(cfg.Cluster, DefaultCluster), cmp.Or(cfg.Poll, DefaultPoll)
	if cfg.LookUp == nil {
		cfg.LookUp = func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		}
	}
	return &Adapter{Config: cfg, lookups: map[string]lookup{}}
}

// Run follows Marathon until ctx ends, and leaves the claims as they are. It
// fails only if Berth refuses its token from the start.
func (a *Adapter) Run(ctx context.Context) error {
	return reconcile.Loop{System: "Marathon", Name: "marathon." + a.Cluster, Berth: a.Berth, Poll: a.Poll, Pass: a.Sync, Hurry: a.hurry, Events: a.Masters.events, Log: a.Log}.Run(ctx)
}

// hurry asks for a pass soon while an empty list of tasks waits to be confirmed.
func (a *Adapter) hurry() time.Duration {
	if a.emptySince.IsZero() {
		return 0
	}
	return confirmEmptyAfter
}

// confirmEmptyAfter is how long Marathon must go on listing no task at all
// before that is believed.
const confirmEmptyAfter = time.Second

// Sync makes one pass. Settled is false if another is due even without an event.
func (a *Adapter) Sync(ctx context.Context) (settled bool, err error) {
	emptySince := cmp.Or(a.emptySince, time.Now())
	a.emptySince = time.Time{}
	apps, err := a.Masters.apps(ctx)
	if err != nil {
		return false, fmt.Errorf("asking Marathon: %w", err)
	}
	p, err := a.newPass(ctx)
	if err != nil {
		return false, err
	}
	maps.DeleteFunc(a.lookups, func(_ string, l lookup) bool { return time.Now().After(l.until) })
	for _, app := range apps {
		p.addApp(ctx, app)
	}
	a.knownVersions = p.versions
	if len(p.claims.Want) == 0 && len(p.claims.Have) > 0 && time.Since(emptySince) < min(a.Poll, confirmEmptyAfter) {
		a.emptySince = emptySince
		return false, errors.New("Marathon lists no task at all; asking again before every backend is removed") //nolint:staticcheck // Marathon is a name
	}
	if err = p.apply(ctx); err == nil {
		err = p.nodes.Report(ctx, api.ManagedByMarathon)
	}
	for app, text := range p.problems.NewSince(a.logged) {
		a.Log.Warn("an app needs attention", "app", app, "problem", text)
	}
	a.logged = p.problems
	return err == nil && p.problems.Settled(), err
}
