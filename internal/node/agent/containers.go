package agent

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/wait"
)

// Containers claims the ports of the containers of one of this host's engines.
type Containers interface {
	// Socket tells the engine from the others.
	Socket() string
	// Kind says how the engine publishes a port.
	Kind() docker.Kind
	// Look finds the ports that are published, and needs no server.
	Look(ctx context.Context) error
	// Published returns those of the last look. Run looks too.
	Published() api.PortSet
	// WatchTargets tells the containers' own addresses and ports, at once and
	// after each change, until ctx ends. It needs no server.
	WatchTargets(ctx context.Context, changed func(map[netip.Addr]docker.Target))
	// Problem says why their claims are not current, or is empty.
	Problem() string
	// Run keeps their claims until ctx ends. It fails if its token is refused.
	Run(ctx context.Context) error
}

const (
	// firstLookWithin is how long an engine that hangs, or is yet to start, may delay the first rules.
	firstLookWithin = time.Second
	// retryTokenEvery is the pause after the containers' token was refused.
	retryTokenEvery = 30 * time.Second
)

// prepareContainers takes a look before the first rules, for the sake of the
// lock-out guard. The task that it returns follows them once the node is ready.
func (a *agent) prepareContainers(ctx context.Context) (task func(context.Context)) {
	if a.Containers == nil {
		return func(context.Context) {}
	}
	ctx, cancel := context.WithTimeout(ctx, firstLookWithin)
	defer cancel()
	a.eachEngine(func(e Containers) { _ = e.Look(ctx) }) // Run reports a failure that lasts

	ready, tell := make(chan struct{}), a.Ready
	a.Ready = func() {
		close(ready)
		if tell != nil {
			tell()
		}
	}
	return func(ctx context.Context) {
		select {
		case <-ready:
			a.eachEngine(func(e Containers) { a.followContainers(ctx, e) })
		case <-ctx.Done():
		}
	}
}

// eachEngine calls do for all the engines at once, so that none waits for another.
func (a *agent) eachEngine(do func(Containers)) {
	var all sync.WaitGroup
	for _, e := range a.Containers {
		all.Go(func() { do(e) })
	}
	all.Wait()
}

// watchContainers guards containers at their own addresses, also while the servers are away.
func (a *agent) watchContainers(ctx context.Context) {
	if a.kernel != nil {
		a.eachEngine(func(e Containers) {
			e.WatchTargets(ctx, func(targets map[netip.Addr]docker.Target) { a.setContainers(e.Socket(), targets) })
		})
	}
}

// setContainers replaces the targets of one engine. Those of the others stay, also if they are from the saved state.
func (a *agent) setContainers(socket string, targets map[netip.Addr]docker.Target) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := map[string]api.Claim{}
	for name, c := range a.containers {
		of := firewall.EngineOf(c)
		if of != socket && slices.ContainsFunc(a.Containers, func(e Containers) bool { return e.Socket() == of }) {
			now[name] = c
		}
	}
	var put, removed []api.Claim
	for address, target := range targets {
		for _, c := range firewall.ContainerTargets(socket, address, target.Published, target.Routed) {
			if now[c.Name] = c; !reflect.DeepEqual(c, a.containers[c.Name]) {
				put = append(put, c)
			}
		}
	}
	for name, c := range a.containers {
		if _, stays := now[name]; !stays {
			removed = append(removed, c)
		}
	}
	a.containers = now
	if a.hasState && len(put)+len(removed) > 0 {
		a.recordHost()
		for _, c := range a.known.View.Claims {
			if c.DockerPublishes() && !a.known.Inherited {
				put = append(put, c)
			}
		}
		a.note(a.kernel.Update(removed, firewall.CloseInherited(put, now)))
	}
}

// followContainers outlasts a refused token, since the firewall matters more.
func (a *agent) followContainers(ctx context.Context, e Containers) {
	for {
		if err := e.Run(ctx); api.CodeOf(err) == api.CodeForbidden {
			a.Log.Error("cannot claim the containers' ports; give --docker-token-file a token for them", "error", err)
		} else if err != nil {
			a.Log.Error("cannot claim the containers' ports", "error", err)
		}
		if !wait.For(ctx, retryTokenEvery) {
			return
		}
	}
}

// findContainerProblem says why the containers' claims may be stale. The caller holds a.mu.
func (a *agent) findContainerProblem() string {
	if a.Containers != nil {
		var problems []string
		for _, e := range a.Containers {
			if problem := e.Problem(); problem != "" && !slices.Contains(problems, problem) {
				problems = append(problems, problem)
			}
		}
		return strings.Join(problems, "; ")
	}
	for _, c := range a.known.View.Claims {
		if c.ManagedBy == api.ManagedByDocker {
			return "it has claims of containers, but runs without --docker"
		}
	}
	return ""
}

// findOtherPortsGap says why a range with ports: other closes a new port of some engine only once the
// agent has seen it, or is empty. The argument is the reason for Docker, if there is one.
func findOtherPortsGap(engines []Containers, dockerGap string) string {
	has := func(kind docker.Kind) bool {
		return slices.ContainsFunc(engines, func(e Containers) bool { return e.Kind() == kind && e.Problem() == "" })
	}
	switch {
	case has(docker.Rootless):
		return docker.RootlessGap + "; so a newly published port is open until an agent has seen its container"
	case has(docker.RootfulDocker) && dockerGap != "":
		return dockerGap + "; so over IPv6, or on a bridge with a name of your own, a newly published port can be open until an agent has seen its container"
	}
	return ""
}

// withoutContainers drops the listeners of published ports. Those are about to
// be claimed, so closing their range cuts nobody off by mistake.
func (a *agent) withoutContainers(listeners []sockets.Listener) []sockets.Listener {
	for _, e := range a.Containers {
		published := e.Published()
		numbers := map[api.Protocol]api.Spans{api.TCP: published.TCP, api.UDP: published.UDP}
		listeners = slices.DeleteFunc(listeners, func(l sockets.Listener) bool { return numbers[l.Protocol].Contains(l.Port) })
	}
	return listeners
}
