// Package adapter keeps an observed claim for each container of this host that
// has a host port, so that its range guards it and proxies find it.
package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/reconcile"
)

// DefaultPoll is the default of a Config's Poll.
const DefaultPoll = 2 * time.Second

const (
	// answerWithin is how long a pass waits for Docker.
	answerWithin = 10 * time.Second
	// lookAgainAfter is when a pass that followed an event is repeated. Docker
	// sends some events before its list shows their effect.
	lookAgainAfter = 250 * time.Millisecond
)

// Config says which Docker an Adapter follows, and for which node.
type Config struct {
	Berth  *client.Client
	Engine *Engine
	Node   string
	// Poll is the time between looks while there is no event stream.
	Poll time.Duration
	Log  *slog.Logger
}

// Adapter keeps no state that matters: each pass compares Docker with Berth.
type Adapter struct {
	Config
	logged *reconcile.Problems[string]
	// heard is set by an event, and moves to afterEvent as a pass begins.
	heard      atomic.Bool
	afterEvent bool
	published  atomic.Pointer[api.PortSet]
	problem    atomic.Pointer[string]
	// sources are those of the last pass that needed any.
	sources api.NamedSources
	// closed is what the last pass has closed, and judged tells WatchTargets of it.
	closed atomic.Pointer[closedPorts]
	judged chan struct{}
}

// New returns an adapter that does nothing until it is run.
func New(cfg Config) *Adapter {
	cfg.Poll = cmp.Or(cfg.Poll, DefaultPoll)
	a := &Adapter{Config: cfg, judged: make(chan struct{}, 1)}
	a.closed.Store(&closedPorts{})
	a.published.Store(&api.PortSet{})
	a.note(nil)
	return a
}

// Run follows Docker until ctx ends, and leaves the claims as they are. It
// fails only if Berth refuses its token from the start.
func (a *Adapter) Run(ctx context.Context) error {
	err := reconcile.Loop{System: "Docker", Berth: a.Berth, Poll: a.Poll, Pass: a.Sync, Hurry: a.hurry, Events: a.events, Log: a.Log}.Run(ctx)
	a.note(err)
	return err
}

// Problem says why the last pass left the claims out of step with Docker, or is empty.
func (a *Adapter) Problem() string { return *a.problem.Load() }

func (a *Adapter) note(err error) {
	problem := ""
	if err != nil {
		problem = err.Error()
	}
	a.problem.Store(&problem)
}

func (a *Adapter) events(ctx context.Context, attached, changed func()) error {
	return a.Engine.events(ctx, attached, func() {
		a.heard.Store(true)
		changed()
	})
}

func (a *Adapter) hurry() time.Duration {
	if a.afterEvent {
		return lookAgainAfter
	}
	return 0
}

// Published returns the host ports on which Docker itself listened at the last
// look. They are claimed, or about to be.
func (a *Adapter) Published() api.PortSet { return *a.published.Load() }

// Look asks Docker what it publishes, and needs no server. It must not be called during Run.
func (a *Adapter) Look(ctx context.Context) error {
	_, err := a.look(ctx)
	return err
}

func (a *Adapter) look(ctx context.Context) ([]running, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	containers, err := a.Engine.containers(ctx)
	if errors.Is(err, errStopped) { // without the request's URL
		return nil, errStopped
	}
	if err != nil {
		return nil, fmt.Errorf("asking Docker: %w", err)
	}
	numbers := map[api.Protocol][]api.Span{}
	for _, c := range containers {
		for _, p := range c.Ports {
			if protocol := api.Protocol(p.Protocol); p.Published {
				numbers[protocol] = append(numbers[protocol], p.Host)
			}
		}
	}
	a.published.Store(&api.PortSet{TCP: api.MergeSpans(numbers[api.TCP]...), UDP: api.MergeSpans(numbers[api.UDP]...)})
	return containers, nil
}

// Sync makes one pass. Settled is false if another is due even without an event.
func (a *Adapter) Sync(ctx context.Context) (settled bool, err error) {
	var refused error
	defer func() {
		if api.CodeOf(err) == api.CodeUnauthenticated { // the servers' own text names another flag
			err = api.Errorf(api.CodeUnauthenticated, "the token for the containers' claims is missing, unknown or revoked; put a valid one in the file of --docker-token-file, and restart the agent, which reads it only at its start")
		}
		if ctx.Err() == nil {
			a.note(cmp.Or(err, refused))
		}
	}()
	a.afterEvent = a.heard.Swap(false)
	containers, err := a.look(ctx)
	if err != nil {
		return false, err
	}
	p, err := a.newPass(ctx)
	if err != nil {
		return false, err
	}
	if p.sources, err = a.readSources(ctx, containers, p.ranges); err != nil {
		return false, err
	}
	for _, c := range containers {
		p.add(c)
	}
	a.noteClosed(p.want)
	if err := p.apply(ctx); err != nil {
		return false, err
	}
	for name, text := range p.problems.NewSince(a.logged) {
		a.Log.Warn("a container needs attention", "container", name, "problem", text)
	}
	a.logged, refused = p.problems, p.refused.worst()
	return p.problems.Settled(), nil
}
