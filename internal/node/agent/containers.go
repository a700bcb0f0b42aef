package agent

import (
	"context"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/wait"
)

// Containers claims the ports of this host's containers.
type Containers interface {
	// Look finds the ports that are published, and needs no server.
	Look(ctx context.Context) error
	// Published returns those of the last look. Run looks too.
	Published() api.PortSet
	// WatchTargets tells the containers' own addresses and ports, at once and
	// after each change, until ctx ends. It needs no server.
	WatchTargets(ctx context.Context, changed func(map[netip.Addr][]api.Port))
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
	_ = a.Containers.Look(ctx) // Run reports a failure that lasts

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
			a.followContainers(ctx)
		case <-ctx.Done():
		}
	}
}

// watchContainers guards containers at their own addresses, also while the servers are away.
func (a *agent) watchContainers(ctx context.Context) {
	if a.Containers != nil && a.kernel != nil {
		a.Containers.WatchTargets(ctx, a.setContainers)
	}
}

func (a *agent) setContainers(targets map[netip.Addr][]api.Port) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := map[string]api.Claim{}
	var put, removed []api.Claim
	for address, ports := range targets {
		c := firewall.ContainerTarget(address, ports)
		if now[c.Name] = c; !reflect.DeepEqual(c, a.containers[c.Name]) {
			put = append(put, c)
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
func (a *agent) followContainers(ctx context.Context) {
	for {
		if err := a.Containers.Run(ctx); err != nil {
			a.Log.Error("cannot claim the containers' ports; give --docker-token-file a token for them", "error", err)
		}
		if !wait.For(ctx, retryTokenEvery) {
			return
		}
	}
}

// findContainerProblem says why the containers' claims may be stale. The caller holds a.mu.
func (a *agent) findContainerProblem() string {
	if a.Containers != nil {
		return a.Containers.Problem()
	}
	for _, c := range a.known.View.Claims {
		if c.ManagedBy == api.ManagedByDocker {
			return "it has claims of containers, but runs without --docker"
		}
	}
	return ""
}

// withoutContainers drops the listeners of published ports. Those are about to
// be claimed, so closing their range cuts nobody off by mistake.
func (a *agent) withoutContainers(listeners []sockets.Listener) []sockets.Listener {
	if a.Containers == nil {
		return listeners
	}
	published := a.Containers.Published()
	numbers := map[api.Protocol]api.Spans{api.TCP: published.TCP, api.UDP: published.UDP}
	return slices.DeleteFunc(listeners, func(l sockets.Listener) bool { return numbers[l.Protocol].Contains(l.Port) })
}
