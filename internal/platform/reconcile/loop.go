// Package reconcile is what adapters share that compare another system with
// Berth, pass after pass: the loop, the nodes, and the writing of claims.
package reconcile

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
)

// quietPolls is how many polls are skipped while events tell of every change.
const quietPolls = 6

// Loop makes a pass after each event of a system, and now and then without one.
type Loop struct {
	// System is the name of what is followed.
	System string
	// Poll is the time between passes while there is no event stream.
	Poll time.Duration
	// Pass compares once. Unless again is zero, the next is due by then even
	// without an event.
	Pass func(ctx context.Context) (again time.Duration, err error)
	// Events follows the system's event stream until it ends.
	Events func(ctx context.Context, attached, changed func()) error
	Log    *slog.Logger
}

// Run goes on until ctx ends. It fails only if Berth refuses the token.
func (l Loop) Run(ctx context.Context) error {
	var listening sync.WaitGroup
	defer listening.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var attached atomic.Bool
	changed := make(chan struct{}, 1)
	listening.Go(func() { l.listen(ctx, &attached, changed) })

	for failure := "starting"; ; {
		began := time.Now()
		again, err := l.Pass(ctx)
		switch code := api.CodeOf(err); {
		case ctx.Err() != nil:
			return nil
		case code == api.CodeUnauthenticated || code == api.CodeForbidden:
			return err
		case err != nil && err.Error() != failure:
			failure = err.Error()
			l.Log.Warn("the backends stay as they are", "error", err)
		case err == nil && failure != "":
			failure = ""
			l.Log.Info("in step with " + l.System)
		}
		next := l.Poll
		if again > 0 {
			next = min(next, again)
		} else if err == nil && attached.Load() {
			next *= quietPolls
		}
		rest := discovery.Rest(time.Since(began))
		if !wait(ctx, rest, nil) || !wait(ctx, next-rest, changed) {
			return nil
		}
	}
}

// wait returns after d or on early, and reports whether ctx still runs.
func wait(ctx context.Context, d time.Duration, early <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-early:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// listen keeps the event stream open whenever the system offers one.
func (l Loop) listen(ctx context.Context, attached *atomic.Bool, changed chan<- struct{}) {
	poke := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	for polling := false; ; {
		err := l.Events(ctx, func() {
			attached.Store(true)
			poke() // for whatever happened before
		}, poke)
		if attached.Swap(false) {
			poke()
		}
		if was := polling; ctx.Err() == nil {
			if polling = err != nil; polling && !was {
				l.Log.Warn("no event stream; polling", "every", l.Poll, "error", err)
			}
		}
		if !wait(ctx, min(l.Poll, time.Second), nil) {
			return
		}
	}
}
