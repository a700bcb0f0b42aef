// Package reconcile holds what the adapters share to keep Berth in line with
// another system: the loop, the nodes, and the writing of claims.
package reconcile

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/discovery"
	"github.com/berth/berth/internal/wait"
)

// quietPolls is how many polls are skipped while events tell of every change.
const quietPolls = 6

// Loop makes a pass after each event of a system, and now and then without one.
type Loop struct {
	// System is the name of what is followed.
	System string
	// Name, if set, is that under which the servers are told how the passes go.
	Name  string
	Berth *client.Client
	// Poll is the time between passes while there is no event stream.
	Poll time.Duration
	// Vouches says that others go by what the servers are told. Passes then come every
	// Poll, events or not, so that silence shows soon, and the loop reports its own end.
	Vouches bool
	// Pass compares once. Unless it has settled, the next is due after Poll
	// even without an event.
	Pass func(ctx context.Context) (settled bool, err error)
	// Hurry, which may be nil, is asked after each pass. Unless it returns zero, the next is due by then.
	Hurry func() time.Duration
	// Events follows the system's event stream until it ends.
	Events func(ctx context.Context, attached, changed func()) error
	Log    *slog.Logger
}

// Run goes on until ctx ends. It fails only if Berth refuses the token from
// the start. Later, the servers may have lost it with their data, and get it again.
func (l Loop) Run(ctx context.Context) error {
	// Any other error is left to the passes, which outlast an outage.
	if _, err := CheckToken(ctx, l.Berth, strings.ToLower(l.System)); api.CodeOf(err) == api.CodeForbidden {
		return err
	}
	var listening sync.WaitGroup
	defer listening.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var attached atomic.Bool
	changed := make(chan struct{}, 1)
	listening.Go(func() { l.listen(ctx, &attached, changed) })

	pulse := Pulse{Berth: l.Berth, Name: l.Name, Within: 2 * quietPolls * l.Poll}
	if l.Vouches {
		defer pulse.Beat(context.WithoutCancel(ctx), errors.New("it has stopped"))
	}
	for failure, accepted := "starting", false; ; {
		began := time.Now()
		settled, err := l.Pass(ctx)
		accepted = accepted || err == nil
		if l.Vouches {
			pulse.Within = 2 * (l.Poll + time.Since(began))
		}
		pulse.Beat(ctx, err)
		switch code := api.CodeOf(err); {
		case ctx.Err() != nil:
			return nil
		case code == api.CodeUnauthenticated && !accepted, code == api.CodeForbidden:
			return err
		case err != nil && err.Error() != failure:
			failure = err.Error()
			l.Log.Warn("out of step with "+l.System+"; its claims and the backends stay as they are", "error", err)
		case err == nil && failure != "":
			failure = ""
			l.Log.Info("in step with " + l.System)
		}
		next := l.Poll
		if settled && err == nil && attached.Load() && !l.Vouches {
			next *= quietPolls
		}
		if l.Hurry != nil && l.Hurry() > 0 {
			next = min(next, l.Hurry())
		}
		rest := discovery.Rest(time.Since(began))
		if !wait.For(ctx, rest) || !awaitChange(ctx, next-rest, changed) {
			return nil
		}
	}
}

// awaitChange returns after d or at a change, and reports whether ctx still runs.
func awaitChange(ctx context.Context, d time.Duration, changed <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-changed:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// listen keeps the event stream open whenever the system offers one.
func (l Loop) listen(ctx context.Context, attached *atomic.Bool, changed chan<- struct{}) {
	notify := func() { wait.Wake(changed) }
	for polling := false; ; {
		err := l.Events(ctx, func() {
			attached.Store(true)
			notify() // for whatever happened before
		}, notify)
		if attached.Swap(false) {
			notify()
		}
		if err != nil && !polling && ctx.Err() == nil {
			l.Log.Warn("no event stream; polling", "every", l.Poll, "error", err)
		}
		polling = err != nil
		if !wait.For(ctx, min(l.Poll, time.Second)) {
			return
		}
	}
}
