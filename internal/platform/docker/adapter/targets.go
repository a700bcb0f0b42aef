package adapter

import (
	"context"
	"net/netip"
	"sync"
	"time"

	moby "github.com/moby/moby/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/wait"
)

// WatchTargets tells which published ports lead to each container's own addresses,
// at once and after each event, until ctx ends. While Docker does not answer it
// tells nothing, since containers can outlive their engine.
func (a *Adapter) WatchTargets(ctx context.Context, changed func(map[netip.Addr][]api.Port)) {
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

func (e *Engine) targets(ctx context.Context, closed closedPorts) (map[netip.Addr][]api.Port, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	list, err := e.client.ContainerList(ctx, moby.ContainerListOptions{})
	targets := map[netip.Addr][]api.Port{}
	for _, s := range list.Items {
		published := docker.Container{Name: nameOf(s), Labels: s.Labels, Ports: listedPorts(s)}.AskedPorts()
		closed.apply(s.ID, published)
		if len(published) == 0 || s.NetworkSettings == nil {
			continue
		}
		for _, network := range s.NetworkSettings.Networks {
			for _, address := range []netip.Addr{network.IPAddress, network.GlobalIPv6Address} {
				if address.IsValid() {
					targets[address] = published
				}
			}
		}
	}
	return targets, err
}
