package runner

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/discovery"
	"github.com/berth/berth/internal/manifest"
)

// SetSidecar makes the claim ask for a sidecar, or lays s over the one that a
// manifest gave it. The claim must have its service and its other ports.
func (spec *Spec) SetSidecar(s config.Sidecar) error {
	c := &spec.Claim
	mesh := *cmp.Or(c.Mesh, &api.Mesh{})
	first, ok := discovery.FirstPort(*c, api.TCP)
	if !ok {
		return errors.New("a sidecar needs a TCP port to stand in front of")
	}
	mesh.Port = cmp.Or(s.For, mesh.Port, first.Name)
	mesh.Upstreams = append(slices.DeleteFunc(slices.Clone(mesh.Upstreams), func(old api.Upstream) bool {
		return slices.ContainsFunc(s.Upstreams, func(u api.Upstream) bool { return u.Service == old.Service })
	}), s.Upstreams...)

	port := s.ClaimPort(c.Service)
	c.Mesh, c.Ports = &mesh, slices.Clone(c.Ports)
	i := slices.IndexFunc(c.Ports, func(p api.Port) bool { return p.Sidecar })
	if i < 0 {
		c.Ports = append(c.Ports, port)
		return checkMesh(*c)
	}
	declared := c.Ports[i]
	port.Aliases = slices.DeleteFunc(declared.Names(), func(name string) bool { return api.EnvName(name) == api.EnvName(port.Name) })
	if s.Port == 0 && s.Range == "" {
		port.HostPort, port.Range = declared.HostPort, declared.Range
	}
	c.Ports[i] = port
	return checkMesh(*c)
}

// checkMesh refuses what a sidecar would take without a word and then get wrong.
func checkMesh(c api.Claim) error {
	if p, _ := c.Port(c.Mesh.Port); p.Count > 1 && p.HostPort == 0 && !p.Expose {
		return fmt.Errorf("port %q is a block of %d, and a sidecar leads only to the first, which would leave the rest shut; put a single port behind it, or add expose=true", p.Name, p.Count)
	}
	// The sidecar would take the program's place, and pass its callers on to the upstream as this service.
	for _, p := range spokenFor(api.Claim{Ports: c.Ports}) {
		for _, u := range c.Mesh.Upstreams {
			if p.Protocol.Overlaps(api.TCP) && p.Span().Contains(api.HostPort(u.LocalPort)) {
				return fmt.Errorf("upstream %q asks for local port %d, which port %q has; give the upstream another", u.Service, u.LocalPort, p.Name)
			}
		}
	}
	return nil
}

// manifestMesh returns what the sidecar of a workload does, or nil if it has
// none. A service whose port is a bare number gets a port of its own name,
// first among the ports, so that the program finds it in PORT.
func manifestMesh(w manifest.Workload, ports []api.Port) ([]api.Port, *api.Mesh, error) {
	meshed := slices.DeleteFunc(slices.Clone(w.Services), func(s manifest.Service) bool { return s.Sidecar == nil })
	if len(meshed) == 0 {
		return ports, nil, nil
	}
	s := meshed[0]
	if len(meshed) > 1 {
		return nil, nil, meshed[1].Source.Errorf("services %q and %q both have a sidecar, and one program has one identity; give each a group of its own", s.Name, meshed[1].Name)
	}
	mesh := &api.Mesh{Port: s.Port}
	for _, u := range s.Sidecar.Upstreams {
		mesh.Upstreams = append(mesh.Upstreams, api.Upstream{Service: qualify(u.Service, w.Namespace), LocalPort: u.LocalPort})
	}
	number := cmp.Or(s.Sidecar.LocalPort, s.Number)
	if number == 0 {
		if s.Port == "" && !slices.ContainsFunc(ports, func(p api.Port) bool { return !p.Sidecar }) {
			// A service that only calls others still needs a port for its sidecar to lead to.
			ports = slices.Insert(ports, 0, api.Port{Name: s.Name})
		}
		return ports, mesh, nil
	}
	if i := slices.IndexFunc(ports, func(p api.Port) bool { return !p.Sidecar && p.Target() == number }); i >= 0 {
		mesh.Port = ports[i].Name
		return ports, mesh, nil
	}
	mesh.Port = s.Name
	if _, taken := (api.Claim{Ports: ports}).Port(s.Name); taken {
		mesh.Port = fmt.Sprintf("%s-%d", s.Name, number)
	}
	return slices.Insert(ports, 0, api.Port{Name: mesh.Port, Protocol: api.TCP, Policy: api.PolicyNone, TargetPort: number}), mesh, nil
}

// qualify returns Berth's name for the service that a job in a namespace calls.
func qualify(service, namespace string) string {
	if namespace == "" || namespace == "default" {
		return service
	}
	if strings.Contains(service, ".") {
		return strings.TrimSuffix(service, ".default")
	}
	return service + "." + namespace
}

func upstreams(c api.Claim) []api.Upstream { return cmp.Or(c.Mesh, &api.Mesh{}).Upstreams }

// upstreamEnv tells a program where its sidecar offers other services.
func upstreamEnv(c api.Claim) (env []string) {
	for _, u := range upstreams(c) {
		env = append(env, fmt.Sprintf("BERTH_UPSTREAM_%s=127.0.0.1:%d", api.EnvName(u.Service), u.LocalPort))
	}
	return env
}

// nomadEnv returns the variables that Nomad sets for ports and upstreams.
func nomadEnv(c api.Claim, node api.Node) (env []string) {
	set := func(kind, label string, value any) {
		env = append(env, fmt.Sprintf("NOMAD_%s_%s=%v", kind, strings.ReplaceAll(label, "-", "_"), value))
	}
	for _, p := range c.Ports {
		for _, name := range p.Names() {
			if set("PORT", name, p.Target()); p.HostPort == 0 {
				continue
			}
			set("ALLOC_PORT", name, p.Target())
			set("HOST_PORT", name, p.HostPort)
			for _, prefix := range []string{"", "HOST_"} {
				set(prefix+"IP", name, p.AddressOn(node))
				set(prefix+"ADDR", name, netip.AddrPortFrom(p.AddressOn(node), uint16(p.HostPort)))
			}
		}
	}
	for _, u := range upstreams(c) {
		names := []string{u.Service}
		// The job wrote a service of its own namespace without that.
		if dot := strings.LastIndexByte(c.Service, '.'); dot >= 0 && strings.HasSuffix(u.Service, c.Service[dot:]) {
			names = append(names, strings.TrimSuffix(u.Service, c.Service[dot:]))
		}
		for _, name := range names {
			set("UPSTREAM_IP", name, "127.0.0.1")
			set("UPSTREAM_PORT", name, u.LocalPort)
			set("UPSTREAM_ADDR", name, fmt.Sprintf("127.0.0.1:%d", u.LocalPort))
		}
	}
	return env
}
