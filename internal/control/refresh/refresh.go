// Package refresh keeps the named sources current that come from DNS or a URL.
// Every server runs it, and the store decides which of them refreshes a source.
package refresh

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/wait"
)

// How long one try may take, and how long the pause after failed ones grows.
const (
	lookupTimeout, longestLookupPause     = 10 * time.Second, time.Minute
	downloadTimeout, longestDownloadPause = 30 * time.Second, 15 * time.Minute
)

// Refresher refreshes the sources of a registry.
type Refresher struct {
	Registry *registry.Registry
	// Resolvers are host:port addresses. With none, those of /etc/resolv.conf are asked.
	Resolvers []string
	Log       *slog.Logger
}

// Run refreshes each source as it falls due, until ctx ends.
func (r Refresher) Run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	// A slow origin must hold up no other, and a redefined source must not wait for its former one.
	type origin struct{ name, dns, url string }
	var busy sync.Map
	for wait.For(ctx, time.Second/5) {
		if r.Registry.Ready() != nil || r.Registry.Writable() != nil {
			continue
		}
		var due []api.NamedSource
		r.Registry.View(func(s *ledger.State) { due = s.DueSources(time.Now()) })
		for _, source := range due {
			key := origin{source.Name, source.DNS, source.URL}
			if _, already := busy.LoadOrStore(key, true); !already {
				running.Go(func() {
					defer busy.Delete(key)
					r.refresh(ctx, source)
				})
			}
		}
	}
	return nil
}

func (r Refresher) refresh(ctx context.Context, due api.NamedSource) {
	timeout := downloadTimeout
	if due.DNS != "" {
		timeout = lookupTimeout
	}
	err := r.Registry.RefreshSource(ctx, due.Name, timeout+5*time.Second, func(source api.NamedSource) api.NamedSource {
		try, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return r.fetch(try, source)
	})
	if err != nil && ctx.Err() == nil {
		r.Log.Debug("a source's refresh was not stored", "source", due.Name, "error", err)
		wait.For(ctx, time.Second)
	}
}

// fetch returns the source with its next value and status.
func (r Refresher) fetch(ctx context.Context, source api.NamedSource) api.NamedSource {
	var value api.NetworkSet
	var err error
	lasts := time.Duration(source.Every)
	longestPause := min(lasts, longestDownloadPause)
	if source.DNS != "" {
		longestPause = longestLookupPause
		value, lasts, err = lookUp(ctx, r.Resolvers, source.DNS)
	} else {
		value, err = download(ctx, source.URL)
	}
	now, was := time.Now().UTC(), source.Status
	if err != nil {
		if was.Error == "" {
			r.Log.Warn("a source cannot be refreshed, and keeps its last value", "source", source.Name, "error", err)
		}
		if was.Refreshed.IsZero() {
			source.Networks = api.NetworkSet{} // what a write that was cut short has left is no value
		}
		source.Status.Error, source.Status.Failures = errorText(err), was.Failures+1
		source.Status.Due = now.Add(wait.Backoff(was.Failures, min(2*time.Second, longestPause), longestPause))
		return source
	}
	if added, removed := source.Networks.Diff(value); len(added)+len(removed) > 0 || was.Error != "" {
		r.Log.Info("source refreshed", "source", source.Name, "origin", source.Origin(), "added", len(added), "removed", len(removed))
	}
	source.Networks, source.Status = value, api.SourceStatus{Refreshed: now, Due: now.Add(lasts)}
	return source
}

// errorText is short, and valid UTF-8 whatever a stranger's server has sent.
func errorText(err error) string { return strings.ToValidUTF8(fmt.Sprintf("%.400s", err), "?") }
