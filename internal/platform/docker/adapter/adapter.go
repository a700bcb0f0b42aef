// Package adapter keeps an observed claim for each container of this host's Docker or Podman that
// has a host port, so that its range guards it and proxies find it.
package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/wait"
)

// DefaultPoll is the default of a Config's Poll.
const DefaultPoll = 2 * time.Second

const (
	// answerWithin is how long a pass waits for its engine.
	answerWithin = 10 * time.Second
	// lookAgainAfter is when a pass that followed an event is repeated. Docker
	// sends some events before its list shows their effect.
	lookAgainAfter = 250 * time.Millisecond
)

// Config says for which node the adapters work.
type Config struct {
	Berth *client.Client
	Node  string
	// Poll is the time between looks while there is no event stream.
	Poll time.Duration
	Log  *slog.Logger
}

// Adapter keeps no state that matters: each pass compares one engine with Berth.
type Adapter struct {
	Config
	Engine *Engine
	host   *host
	logged *reconcile.Problems[string]
	// heard is set by an event, and moves to afterEvent as a pass begins.
	heard      atomic.Bool
	afterEvent bool
	published  atomic.Pointer[api.PortSet]
	problem    atomic.Pointer[string]
	// sources are those of the last pass that needed any.
	sources api.NamedSources
	// closed is what the last pass has closed, and judged tells WatchTargets of that, or of a change to the routing mesh.
	closed atomic.Pointer[closedPorts]
	judged chan struct{}
}

// New returns an adapter for each engine. They do nothing until they are run, and none waits for another's engine.
func New(cfg Config, engines ...*Engine) (all []*Adapter) {
	cfg.Poll = cmp.Or(cfg.Poll, DefaultPoll)
	shared := &host{lists: map[string][]running{}}
	for _, e := range engines {
		shared.sockets = append(shared.sockets, e.socket)
		a := &Adapter{Config: cfg, Engine: e, host: shared, judged: make(chan struct{}, 1)}
		a.Log = cfg.Log.With("engine", e.socket)
		a.closed.Store(&closedPorts{})
		a.published.Store(&api.PortSet{})
		a.note(nil)
		all = append(all, a)
	}
	return all
}

// Socket tells the adapter's engine from the host's others.
func (a *Adapter) Socket() string { return a.Engine.socket }

// Kind says what the engine has shown itself to be.
func (a *Adapter) Kind() docker.Kind {
	switch rootless := a.Engine.rootless.Load(); {
	case rootless != nil && *rootless:
		return docker.Rootless
	case a.Engine.podman.Load():
		return docker.RootfulPodman
	}
	return docker.RootfulDocker
}

// Run follows the engine until ctx ends, and leaves the claims as they are. It
// fails only if Berth refuses its token from the start.
func (a *Adapter) Run(ctx context.Context) error {
	err := reconcile.Loop{System: "Docker", Berth: a.Berth, Poll: a.Poll, Pass: a.Sync, Hurry: a.hurry, Events: a.events, Log: a.Log}.Run(ctx)
	a.note(err)
	return err
}

// Problem says why the last pass left the claims out of step with the engine, or is empty.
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

// Published returns the host ports on which the engine itself listened at the last
// look. They are claimed, or about to be.
func (a *Adapter) Published() api.PortSet { return *a.published.Load() }

// Look asks the engine what it publishes, and needs no server. It must not be called during Run.
func (a *Adapter) Look(ctx context.Context) error {
	_, err := a.look(ctx)
	return err
}

// sight is what one look has found.
type sight struct {
	// containers include the services of the routing mesh.
	containers []running
	inSwarm    bool
	// meshErr says why those services are not current.
	meshErr error
}

func (a *Adapter) look(ctx context.Context) (sight, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	containers, err := a.Engine.containers(ctx)
	if errors.Is(err, errStopped) { // without the request's URL
		return sight{}, errStopped
	}
	if err != nil {
		return sight{}, fmt.Errorf("asking %s: %w", a.Engine, err)
	}
	before := a.Engine.mesh.Load()
	m, meshErr := a.Engine.readMesh(ctx)
	if !reflect.DeepEqual(m, *before) {
		wait.Wake(a.judged)
	}
	containers = append(containers, m.services...)
	numbers := map[api.Protocol][]api.Span{}
	for _, c := range containers {
		for _, p := range c.Ports {
			if protocol := api.Protocol(p.Protocol); p.Published {
				numbers[protocol] = append(numbers[protocol], p.Host)
			}
		}
	}
	a.published.Store(&api.PortSet{TCP: api.MergeSpans(numbers[api.TCP]...), UDP: api.MergeSpans(numbers[api.UDP]...)})
	return sight{containers, m.joined, meshErr}, nil
}

// Sync makes one pass. Settled is false if another is due even without an event.
func (a *Adapter) Sync(ctx context.Context) (settled bool, err error) {
	var refused error
	defer func() {
		if api.CodeOf(err) == api.CodeUnauthenticated { // the servers' own text names another flag
			err = api.Errorf(api.CodeUnauthenticated, "the token for the containers' claims is missing, unknown or revoked; put a valid one in the file of --docker-token-file, or else of --token-file. A host that joined by an invite has neither, and joins again with the line of: berth invite --node %s", a.Node)
		}
		if ctx.Err() == nil {
			a.note(cmp.Or(err, refused))
		}
	}()
	a.afterEvent = a.heard.Swap(false)
	seen, err := a.look(ctx)
	if err != nil {
		return false, err
	}
	a.host.mu.Lock()
	defer a.host.mu.Unlock()
	a.host.lists[a.Engine.socket] = seen.containers
	p, err := a.newPass(ctx, seen)
	if err != nil {
		return false, err
	}
	if p.sources, err = a.readSources(ctx, seen.containers, p.ranges); err != nil {
		return false, err
	}
	for _, c := range seen.containers {
		p.add(c)
	}
	a.noteClosed(p.want)
	if err := p.apply(ctx); err != nil {
		return false, err
	}
	for name, text := range p.problems.NewSince(a.logged) {
		a.Log.Warn("a container needs attention", "container", name, "problem", text)
	}
	a.logged, refused = p.problems, cmp.Or(p.refused.worst(), seen.meshErr, p.unfollowed())
	return p.problems.Settled() && !seen.inSwarm && seen.meshErr == nil, nil
}
