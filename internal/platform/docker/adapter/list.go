package adapter

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"
	moby "github.com/moby/moby/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/docker"
)

// stateStopping is Podman's state of a container that was told to stop, and still serves.
const stateStopping container.ContainerState = "stopping"

// running is a container that runs or is paused, or a service of Swarm's routing mesh.
type running struct {
	docker.Container
	id      string
	created time.Time
	ready   bool
	// addresses are its own, to which its ports lead.
	addresses []netip.Addr
	// routed are the ports that are published only at those addresses. Each has the host port that it asked for.
	routed []docker.Port
}

// Containers returns those that run, and the services of Swarm's routing mesh.
func (e *Engine) Containers(ctx context.Context) (all []docker.Container, err error) {
	list, err := e.containers(ctx)
	if err != nil {
		return nil, err
	}
	m, err := e.readMesh(ctx)
	for _, c := range slices.Concat(list, m.services) {
		all = append(all, c.Container)
	}
	return all, err
}

func (e *Engine) containers(ctx context.Context) ([]running, error) {
	podman, err := e.identify(ctx)
	if err != nil {
		return nil, err
	}
	// Podman's short list leaves out those that are paused or stopping.
	list, err := e.client.ContainerList(ctx, moby.ContainerListOptions{All: podman})
	if err != nil {
		return nil, err
	}
	var all []running
	inspected := map[string]details{}
	for _, s := range list.Items {
		if !slices.Contains([]container.ContainerState{container.StateRunning, container.StatePaused, stateStopping}, s.State) {
			continue // one that waits for a restart has no ports meanwhile
		}
		c := listed(s)
		if podman || c.mayHidePorts() {
			d, found, err := e.detailsOf(ctx, s, podman)
			if err != nil {
				return nil, err
			}
			if !found { // it has ended since the list was made
				continue
			}
			inspected[s.ID] = d
			c.complete(d, podman)
			c.ready = c.ready && (s.Health != nil || passes(d.health))
		}
		all = append(all, c)
	}
	e.inspected.Store(&inspected)
	if podman {
		all = withoutPodMembers(all)
	}
	return all, nil
}

func listed(s container.Summary) running {
	c := running{
		Container: docker.Container{Name: nameOf(s), Labels: s.Labels, NetworkMode: s.HostConfig.NetworkMode},
		id:        s.ID, created: time.Unix(s.Created, 0), ready: isReady(s), addresses: addressesOf(s),
	}
	for _, p := range s.Ports {
		c.Ports = append(c.Ports, portOf(p.Type, p.PrivatePort, p.IP, p.PublicPort))
	}
	return c
}

// portOf returns a single port. It is only exposed if it has no host port.
func portOf(protocol string, target uint16, at netip.Addr, host uint16) docker.Port {
	number := api.HostPort(host)
	return docker.Port{Target: api.TargetPort(target), Count: 1, Protocol: protocol, Published: number != 0, Host: api.Span{First: number, Last: number}, HostIP: at}
}

// nameOf passes over the names that links give a container, such as /web/db.
func nameOf(s container.Summary) string {
	for _, name := range s.Names {
		if name = strings.TrimPrefix(name, "/"); !strings.Contains(name, "/") {
			return name
		}
	}
	return s.ID
}

// isReady also reads the status's text, since the field for health came only with API 1.52.
func isReady(s container.Summary) bool {
	if s.Health != nil {
		return s.State == container.StateRunning && passes(s.Health.Status)
	}
	return s.State == container.StateRunning && !strings.HasSuffix(s.Status, "(unhealthy)") && !strings.HasSuffix(s.Status, "starting)")
}

func passes(health container.HealthStatus) bool {
	return health != container.Unhealthy && health != container.Starting
}

// addressesOf leaves out networks without a gateway, such as overlays. The host
// does not route to those, so the same address may be another machine's.
func addressesOf(s container.Summary) (all []netip.Addr) {
	if s.NetworkSettings == nil {
		return nil
	}
	for _, n := range s.NetworkSettings.Networks {
		if n != nil && (n.Gateway.IsValid() || n.IPv6Gateway.IsValid()) {
			all = append(all, n.IPAddress, n.GlobalIPv6Address)
		}
	}
	return slices.DeleteFunc(all, func(a netip.Addr) bool { return !a.IsValid() })
}

// mayHidePorts reports whether Docker's list may lack some of a container's ports. It has none
// on the host's network, nor those that a routed network publishes without a host port.
func (c running) mayHidePorts() bool {
	publishes := slices.ContainsFunc(c.Ports, func(p docker.Port) bool { return p.Published })
	return c.OnHost() || len(c.addresses) > 0 && !publishes || slices.ContainsFunc(c.addresses, netip.Addr.Is6)
}

// complete adds what the list lacks. Podman's has no true network mode, and may have only the first port of a span.
func (c *running) complete(d details, podman bool) {
	switch c.NetworkMode = d.networkMode; {
	case c.OnHost():
		c.Ports = d.exposed
	case podman:
		c.Ports = d.asked
	default:
		c.routed = slices.DeleteFunc(slices.Clone(d.asked), func(asked docker.Port) bool {
			return slices.ContainsFunc(c.Ports, func(p docker.Port) bool {
				return p.Published && p.Target == asked.Target && p.Protocol == asked.Protocol
			})
		})
	}
}
