package adapter

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	moby "github.com/moby/moby/client"

	"github.com/berth/berth/internal/platform/docker"
)

// details are what only an inspection tells of a container. All but health stay as they are while it runs.
type details struct {
	networkMode string
	// asked are the ports that it was told to publish. Podman, unlike Docker, has filled in the numbers that it picked.
	asked []docker.Port
	// exposed is set only on the host's network.
	exposed []docker.Port
	// health is empty without a check, and for Docker, whose list tells it.
	health container.HealthStatus
}

// detailsOf inspects a container once, unless that is the only way to its health.
func (e *Engine) detailsOf(ctx context.Context, s container.Summary, podman bool) (d details, found bool, err error) {
	if d, known := (*e.inspected.Load())[s.ID]; known && (d.health == "" || s.Health != nil) {
		return d, true, nil
	}
	d, err = e.inspect(ctx, s.ID, podman)
	if errdefs.IsNotFound(err) {
		return d, false, nil
	}
	return d, err == nil, err
}

func (e *Engine) inspect(ctx context.Context, id string, podman bool) (d details, err error) {
	answer, err := e.client.ContainerInspect(ctx, id, moby.ContainerInspectOptions{})
	c := answer.Container
	if err != nil || c.Config == nil || c.HostConfig == nil {
		return d, err
	}
	d.networkMode, d.asked = string(c.HostConfig.NetworkMode), portsOf(c.HostConfig.PortBindings)
	if podman {
		d.health = healthOf(c)
	}
	if !c.HostConfig.NetworkMode.IsHost() {
		return d, nil
	}
	exposed := c.Config.ExposedPorts
	if podman && len(exposed) == 0 {
		exposed, err = e.exposedAtCreation(ctx, c)
	}
	for p := range exposed {
		d.exposed = append(d.exposed, portOf(string(p.Proto()), p.Num(), netip.Addr{}, 0))
	}
	return d, err
}

// portsOf gives a port that names no host port the container's own number.
func portsOf(bindings network.PortMap) (list []docker.Port) {
	for p, all := range bindings {
		for _, b := range all {
			host, _ := network.ParsePortRange(b.HostPort) // zero if it is empty
			list = append(list, portOf(string(p.Proto()), p.Num(), b.HostIP, cmp.Or(host.Start(), p.Num())))
		}
	}
	return list
}
