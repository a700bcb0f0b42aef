package adapter

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/moby/moby/api/types/network"
	moby "github.com/moby/moby/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/platform/docker"
)

const (
	// meshID begins the id of a service of the routing mesh. No container's id has a slash.
	meshID = "ingress/"
	// meshWithin bounds the wait for a manager that has lost its quorum, which must not hold up its containers' claims.
	meshWithin = 3 * time.Second
)

// mesh is Swarm's routing mesh, as one node has it.
type mesh struct {
	// joined is set on a node of a Swarm. No event tells a worker of a change to the mesh.
	joined   bool
	services []running
	// entrance is the address to which the node translates every port of the mesh, under the same number.
	entrance netip.Addr
}

func (c running) inMesh() bool { return strings.HasPrefix(c.id, meshID) }

// readMesh returns what it read last along with an error. Only a manager can list services,
// but every node learns those of the ingress network by gossip, and shows them on request.
func (e *Engine) readMesh(ctx context.Context) (mesh, error) {
	if e.podman.Load() {
		return mesh{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, meshWithin)
	defer cancel()
	m, err := e.askMesh(ctx)
	if err != nil && !isWithheld(err) {
		return *e.mesh.Load(), fmt.Errorf("asking %s for Swarm's ports: %w", e, err)
	}
	e.mesh.Store(&m)
	return m, nil
}

func (e *Engine) askMesh(ctx context.Context) (m mesh, err error) {
	overlays, err := e.client.NetworkList(ctx, moby.NetworkListOptions{Filters: moby.Filters{}.Add("driver", "overlay")})
	i := slices.IndexFunc(overlays.Items, func(n network.Summary) bool { return n.Ingress })
	if m.joined = i >= 0; !m.joined {
		return m, err
	}
	var ingress struct{ Services map[string]meshService }
	if err := e.read(ctx, "/networks/"+url.PathEscape(overlays.Items[i].ID)+"?verbose=true", &ingress); err != nil {
		return m, err
	}
	services := ingress.Services
	maps.DeleteFunc(services, func(_ string, s meshService) bool { return len(s.Ports) == 0 })
	if len(services) == 0 {
		return m, nil
	}
	if m.services, err = meshServices(services); err != nil {
		return m, err
	}
	bridge, err := e.client.NetworkInspect(ctx, "docker_gwbridge", moby.NetworkInspectOptions{})
	m.entrance = bridge.Network.Containers["ingress-sbox"].IPv4Address.Addr()
	return m, err
}

// meshService stands in for the client's type, which fails on the VIP "<nil>" that Docker gives the nodes' own endpoints.
type meshService struct {
	VIP   string
	Ports []string
}

func meshServices(services map[string]meshService) (all []running, err error) {
	for _, name := range slices.Sorted(maps.Keys(services)) {
		// A service that takes another's name gets the next virtual address.
		c := running{id: meshID + name + "/" + services[name].VIP, ready: true}
		c.Name, c.Labels = name+".ingress", api.Labels{docker.SwarmServiceLabel: name}
		for _, text := range services[name].Ports {
			var target, host uint16
			if _, err := fmt.Sscanf(text, "Target: %d, Publish: %d", &target, &host); err != nil {
				return nil, fmt.Errorf("service %s has the port %q: %w", name, text, err)
			}
			c.Ports = append(c.Ports, portOf(string(api.TCP), target, netip.IPv4Unspecified(), host))
		}
		all = append(all, c)
	}
	held, err := heldByDocker(all)
	findProtocols(all, held)
	return all, err
}

// heldByDocker returns the numbers of the mesh on which Docker listens, as it does to keep them from other programs.
func heldByDocker(services []running) (api.PortSet, error) {
	numbers := map[api.HostPort]bool{}
	for _, c := range services {
		for _, p := range c.Ports {
			numbers[p.Host.First] = true
		}
	}
	listeners, err := sockets.Listeners()
	listeners = slices.DeleteFunc(listeners, func(l sockets.Listener) bool { return !numbers[l.Port] || !l.Address.IsUnspecified() })
	if held := sockets.Ports(listeners); len(held.TCP.Intersect(held.UDP)) == 0 {
		return held, err
	}
	// One of the two may be another program's. Finding that out reads every process.
	programs := sockets.Programs(listeners, func(sockets.Listener) bool { return true })
	return sockets.Ports(slices.DeleteFunc(listeners, func(l sockets.Listener) bool {
		name := programs[l.Socket].Name
		return name != "" && name != "dockerd"
	})), err
}

// findProtocols turns ports into UDP ones, since Docker shows no protocol: those
// whose number it holds only for UDP, and the second of two with one number.
func findProtocols(services []running, held api.PortSet) {
	seen := map[api.HostPort]bool{}
	for _, c := range services {
		for i, p := range c.Ports {
			number := p.Host.First
			if seen[number] || held.UDP.Contains(number) && !held.TCP.Contains(number) {
				c.Ports[i].Protocol = string(api.UDP)
			}
			seen[number] = true
		}
	}
}

// atEntrance returns the mesh as one container, at the address to which its ports lead.
func (m mesh) atEntrance() (c running) {
	if m.entrance.IsValid() {
		c.addresses = []netip.Addr{m.entrance}
	}
	for _, s := range m.services {
		for _, p := range s.Ports {
			p.Target = api.TargetPort(p.Host.First)
			c.Ports = append(c.Ports, p)
		}
	}
	return c
}

// labelsAstray reports whether one of a mesh service's tasks on this node has a label for own sources that can only be
// meant for the mesh. Nodes without a task cannot see that label, so none honours it.
func labelsAstray(service running, all []running) bool {
	return service.inMesh() && slices.ContainsFunc(all, func(task running) bool {
		_, asks := docker.NamedIn(task.Labels)
		return asks && task.Labels[docker.SwarmServiceLabel] == service.Labels[docker.SwarmServiceLabel] &&
			!slices.ContainsFunc(task.Ports, func(p docker.Port) bool { return p.Published })
	})
}
