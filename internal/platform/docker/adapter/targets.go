package adapter

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/wait"
)

// WatchTargets tells which published ports lead to each container's own addresses,
// at once and after each event, until ctx ends. While the engine does not answer it
// tells nothing, since containers can outlive their engine.
func (a *Adapter) WatchTargets(ctx context.Context, changed func(map[netip.Addr]docker.Target)) {
	heard := make(chan struct{}, 1)
	hear := func() { wait.Wake(heard) }
	var listening sync.WaitGroup
	defer listening.Wait()
	listening.Go(func() {
		for more := true; more; more = wait.For(ctx, time.Second) {
			_ = a.Engine.events(ctx, hear, hear) // Run tells of a failure
		}
	})
	var again <-chan time.Time
	for {
		select {
		case <-heard:
			again = time.After(lookAgainAfter)
		case <-again:
		case <-a.judged:
		case <-ctx.Done():
			return
		}
		if targets, err := a.Engine.targets(ctx, *a.closed.Load()); err == nil {
			changed(targets)
		} else {
			again = time.After(a.Poll)
		}
	}
}

// targets takes the routing mesh as it was last read.
func (e *Engine) targets(ctx context.Context, closed closedPorts) (map[netip.Addr]docker.Target, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	// A rootless engine's addresses are in a namespace of its own. On the host they may be another machine's.
	if rootless, err := e.isRootless(ctx); rootless || err != nil {
		return nil, err
	}
	list, err := e.containers(ctx)
	targets := map[netip.Addr]docker.Target{}
	for _, c := range append(list, e.mesh.Load().atEntrance()) {
		target := c.target()
		closed.apply(c.id, target.Published)
		for _, address := range c.addresses {
			if len(target.Published)+len(target.Routed) > 0 {
				targets[address] = target
			}
		}
	}
	return targets, err
}

// target judges all the ports together, since a label may name one of either kind.
func (c running) target() (t docker.Target) {
	c.Ports = slices.Concat(c.Ports, c.routed)
	for _, p := range c.AskedPorts() {
		if slices.ContainsFunc(c.routed, func(r docker.Port) bool { return r.Target == p.Target() && api.Protocol(r.Protocol) == p.Protocol }) {
			t.Routed = append(t.Routed, p)
		} else {
			t.Published = append(t.Published, p)
		}
	}
	return t
}
