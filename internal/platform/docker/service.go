// Package docker holds the port rules of Docker's containers. It does no I/O.
// Package manifest feeds it Compose files, and package adapter live containers.
package docker

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// Service is the part of a Compose service that bears on ports.
type Service struct {
	Name   string
	Source yamldoc.Source
	// NetworkMode is empty for a container with a network of its own.
	NetworkMode string
	Replicas    int
	// Swarm is set for a service of a stack, whose replicas are spread over the nodes.
	Swarm bool
	// SwarmSign says in words what made it one.
	SwarmSign string
	// ExposeKey is the file's word for ports that are only exposed, if it is not Compose's.
	ExposeKey string
	// Labels need have only those that begin with [AllowLabel].
	Labels api.Labels
	// Ports are the published ones, and then those that are only exposed.
	Ports []Port
}

// Port is a container's port, or a block of them.
type Port struct {
	// Name is empty unless the long syntax gives one.
	Name   string
	Source yamldoc.Source
	Target api.TargetPort
	// Count is the size of a block, and 1 for a single port.
	Count    int
	Protocol string
	// Published is set for a port that gets a host port.
	Published bool
	// Host is the host ports. If it has more than Count numbers, Docker picks
	// among them. If it is zero, Docker picks an ephemeral port.
	Host   api.Span
	HostIP netip.Addr
	// Ingress is set for a port of a Swarm's routing mesh.
	Ingress bool
}

// Extend adds a port to the block if it comes right after it, and reports whether it did.
func (p *Port) Extend(next Port) bool {
	ephemeral := p.Host.First == 0 && next.Host.First == 0
	nextOnHost := p.Host.First != 0 && p.Host.Size() == p.Count && next.Host == api.Span{First: p.Host.Last + 1, Last: p.Host.Last + 1}
	nextTarget := next.Target == p.Target+api.TargetPort(p.Count)
	if !nextTarget || !ephemeral && !nextOnHost || next.Protocol != p.Protocol || next.HostIP != p.HostIP || next.Ingress != p.Ingress {
		return false
	}
	p.Count++
	p.Host.Last = next.Host.Last
	return true
}

// Workload returns the service as a workload.
func (s Service) Workload() model.Workload {
	w := model.Workload{Name: s.Name, Source: s.Source, Platform: model.Docker, Service: s.Name, Copies: s.Replicas}
	allowed := s.allowances()
	for _, problem := range allowed.problems {
		w.Notef(model.NotPermitted, s.Source, "%s", problem)
	}
	if s.Ports = allowed.split(s.Ports); s.Swarm {
		w.Copies = 0
	}
	for i, p := range s.Ports {
		if s.Swarm && p.address().IsValid() {
			w.Notef(model.MisplacedOption, p.Source, "%s makes this a Swarm stack, which publishes a port at every address, and ignores %s; remove the port, or put it in a range", s.SwarmSign, p.HostIP)
			p.HostIP = netip.Addr{}
		}
		if strings.EqualFold(p.Protocol, "sctp") {
			w.Notef(model.UnsupportedProtocol, p.Source, "%s", model.NoSCTP)
			continue
		}
		port, err := s.port(p, i)
		if err != nil {
			w.Notef(model.InvalidPort, p.Source, "%v", err)
			continue
		}
		if port.Policy != api.PolicyNone {
			port.Allow = allowed.of(p)
		}
		s.checkNetworkMode(&w, p)
		if slices.ContainsFunc(s.Ports[:i], p.sameInOtherFamily) {
			continue
		}
		// A port that is published is often exposed as well.
		repeats := func(o model.Port) bool {
			return o.TargetPort == port.TargetPort && o.Protocol == port.Protocol && o.Count == port.Count && (!p.Published || s.onHost())
		}
		if !slices.ContainsFunc(w.Ports, repeats) {
			w.Ports = append(w.Ports, port)
		}
	}
	if s.onHost() && len(s.Ports) == 0 {
		w.Notef(model.NotRead, s.Source, "service %q uses the host's network, and the file does not say which ports it listens on; list them under %s", s.Name, s.exposeKey())
	}
	w.Rules = rules{w.Ports, !s.onHost()}
	return w
}

func (s Service) exposeKey() string { return cmp.Or(s.ExposeKey, "expose") }

func (s Service) onHost() bool { return s.NetworkMode == "host" }

func (s Service) port(p Port, position int) (model.Port, error) {
	out := model.Port{Source: p.Source, EveryNode: p.Ingress, Port: api.Port{Name: p.Name, Protocol: api.Protocol(p.Protocol), Policy: api.PolicyNone, TargetPort: p.Target, Count: p.Count}}
	// Compose takes any text for a name.
	if api.CheckShortName("port", p.Name) != nil {
		out.Name = model.Positional(position)
	}
	switch {
	case s.onHost():
		out.Policy, out.HostPort = api.PolicyFixed, api.HostPort(p.Target)
	case !p.Published || s.NetworkMode == "none":
	case p.Host.First != 0 && p.Host.Size() == p.Count:
		out.Policy, out.HostPort, out.HostAddress = api.PolicyFixed, p.Host.First, p.address()
	default:
		out.Policy, out.Within, out.HostAddress = api.PolicyDynamic, p.Host, p.address()
	}
	var err error
	out.Port, err = out.Normalize()
	out.Range = "" // Docker knows nothing of a default range
	return out, err
}

// sameInOtherFamily reports whether two entries publish one port, at 0.0.0.0 and at [::].
func (p Port) sameInOtherFamily(o Port) bool {
	everywhere := p.HostIP.IsUnspecified() && o.HostIP.IsUnspecified()
	return everywhere && p.HostIP != o.HostIP && p.Host == o.Host && p.Target == o.Target && p.Count == o.Count && strings.EqualFold(p.Protocol, o.Protocol)
}

// address is zero for a port on every address.
func (p Port) address() netip.Addr {
	if p.HostIP.IsUnspecified() {
		return netip.Addr{}
	}
	return p.HostIP
}

// checkNetworkMode warns of a published port that the network mode has no place for.
func (s Service) checkNetworkMode(w *model.Workload, p Port) {
	mode, _, _ := strings.Cut(s.NetworkMode, ":")
	remapped := p.Host.First != api.HostPort(p.Target) || p.address().IsValid()
	switch {
	case !p.Published:
	case mode == "host" && remapped:
		w.Notef(model.MisplacedOption, p.Source, "with network_mode: host Docker ignores this mapping, and the service listens on %d of the host itself; list the port under %s", p.Target, s.exposeKey())
	case mode == "none":
		w.Notef(model.MisplacedOption, p.Source, "with network_mode: none nothing can reach this port; remove one of them")
	case mode == "service" || mode == "container":
		w.Notef(model.PlatformRejects, p.Source, "Docker publishes no port of a service with network_mode: %s; move the port to the container whose network it uses", s.NetworkMode)
	}
}

// rules are the ports of one service.
type rules struct {
	ports []model.Port
	// published is false on the host's network.
	published bool
}

// Place implements [model.Rules].
func (r rules) Place(ranges ports.Ranges) model.Placement {
	pl := model.Placement{Published: r.published}
	var other api.Range
	if r.published {
		other, _ = ranges.Other()
	}
	for _, p := range r.ports {
		var placed *model.Placed
		if p.Policy == api.PolicyDynamic && p.Within.First == 0 {
			placed = placeEphemeral(&pl, p, other)
		} else {
			placed = placeByNumber(&pl, p, ranges, other)
		}
		// Only --docker makes a claim, and such a range drops what has none.
		if in, _ := ranges.Named(placed.Range); in.Open == api.OpenClaimed && len(ports.Admitted(p.Port, in)) > 0 && !ports.Closed(p.Port) && !p.HostAddress.IsLoopback() && !strings.HasSuffix(placed.Audience, "(unguarded)") {
			placed.Audience += " (once claimed)"
		}
	}
	return pl
}

func placeEphemeral(pl *model.Placement, p model.Port, other api.Range) *model.Placed {
	if !p.HostAddress.IsLoopback() && other.Name == "" {
		pl.Notef(model.Unguarded, p.Source, "port %q: Docker picks an ephemeral host port, which Berth leaves open to anyone; publish it on a number or a span of a range", p.Name)
	}
	return pl.Add(p, other)
}

// placeByNumber places a span that Docker picks from as if all of it were taken.
func placeByNumber(pl *model.Placement, p model.Port, ranges ports.Ranges, other api.Range) *model.Placed {
	if p.Policy != api.PolicyDynamic {
		return pl.AddOrElse(p, ranges, other)
	}
	whole := p
	whole.Policy, whole.HostPort, whole.Count = api.PolicyFixed, p.Within.First, p.Within.Size()
	placed := pl.AddOrElse(whole, ranges, other)
	placed.Policy, placed.HostPort, placed.Count, placed.Pool = p.Policy, 0, p.Count, api.Spans{p.Within}
	return placed
}
