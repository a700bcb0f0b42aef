package docker

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
)

// ServiceLabel is the label of a container that names its service.
const ServiceLabel = "berth.service"

// SwarmServiceLabel is the label that Swarm gives a task's container, with the name of its service.
const SwarmServiceLabel = "com.docker.swarm.service.name"

// The labels that Compose gives its containers.
const (
	composeProject = "com.docker.compose.project"
	composeService = "com.docker.compose.service"
	composeOneOff  = "com.docker.compose.oneoff"
)

// shortestBlock is the fewest ports in a row that become a block. Fewer keep
// names of their own, which must not depend on whether Docker happened to pick neighbours.
const shortestBlock = 8

// Container is the part of a running container that bears on ports.
type Container struct {
	Name        string
	Labels      api.Labels
	NetworkMode string
	// Ports are single ones in any order, with the numbers that Docker has picked.
	Ports []Port
}

// ServiceName returns the label's service, else SERVICE.PROJECT for a container
// of Compose's, else its Swarm service, else the container's name.
func (c Container) ServiceName() string {
	project, service := c.Labels[composeProject], c.Labels[composeService]
	switch {
	case c.Labels[ServiceLabel] != "":
		return c.Labels[ServiceLabel]
	// What "compose run" starts is no replica of its service.
	case project != "" && service != "" && !strings.EqualFold(c.Labels[composeOneOff], "true"):
		return service + "." + project
	case c.Labels[SwarmServiceLabel] != "":
		return c.Labels[SwarmServiceLabel]
	}
	return c.Name
}

// OnHost reports whether the container uses the host's network.
func (c Container) OnHost() bool { return Service{NetworkMode: c.NetworkMode}.onHost() }

// Target has the ports that lead to one of a container's own addresses.
type Target struct {
	// Published are at a host port too.
	Published []api.Port
	// Routed are only there. The host port of each says which range guards it.
	Routed []api.Port
}

// Problems says what is wrong with a container's ports.
type Problems struct {
	// Labels are about those that give own sources, and cannot be honoured.
	Labels []string
	Others []string
}

// HostPorts returns the ports of the container's claim, and what is wrong with
// them. They come of the rules that a Compose service is planned with. Own is the
// family of the node's address: only a port that does not answer there names its own.
func (c Container) HostPorts(ranges ports.Ranges, sources api.NamedSources, own api.Family) (claimed []api.Port, problems Problems) {
	s := c.service(ranges, own)
	w := s.Workload()
	placement := w.Place(ranges)
	placement.CheckAllow(sources)
	for _, f := range slices.Concat(w.Findings, placement.Findings) {
		if f.Code == model.NotPermitted && len(s.Ports) > 0 {
			problems.Labels = append(problems.Labels, f.Message)
		} else if !slices.Contains([]model.Code{model.NotPermitted, model.Unguarded, model.NotRead}, f.Code) {
			problems.Others = append(problems.Others, f.Message)
		}
	}
	if _, asks := NamedIn(c.Labels); asks && c.OnHost() && len(s.Ports) == 0 {
		problems.Others = append(problems.Others, fmt.Sprintf("its label %s does nothing, since it uses the host's network and exposes no port; give it --expose PORT, and a range that holds the port", AllowLabel))
	}
	claimed = s.claimed(placement)
	if unguarded := Unguarded(claimed, !c.OnHost(), ranges); len(unguarded) > 0 {
		problems.Others = append(problems.Others, fmt.Sprintf("host port %[1]s is in no range, so it is unguarded; add the range {name: %.63[2]s, ports: '%[1]s', allow: [SOURCES], managedBy: docker}",
			unguarded, c.ServiceName()))
	}
	return claimed, problems
}

// AskedPorts is HostPorts where the ranges are not known. The ports have the own sources that their labels ask for.
func (c Container) AskedPorts() []api.Port {
	s := c.service(nil, api.IPv4)
	return s.claimed(s.Workload().Place(nil))
}

func (c Container) service(ranges ports.Ranges, own api.Family) Service {
	s := Service{Name: c.Name, NetworkMode: c.NetworkMode, Replicas: 1, Labels: c.Labels}
	s.Ports = joinBlocks(s.onHostPorts(c.Ports, own), ranges)
	s.Ports = named(s.allowances().split(s.Ports))
	return s
}

// claimed returns the service's placed ports as a claim has them.
func (s Service) claimed(placement model.Placement) (claimed []api.Port) {
	families := map[string]api.Family{}
	for _, p := range s.Ports {
		if p.HostIP.IsUnspecified() {
			families[p.Name] = api.FamilyOf(p.HostIP)
		}
	}
	for _, p := range placement.Ports {
		p.Range = "" // the server finds it, also after the ranges have changed
		p.Family = families[p.Name]
		claimed = append(claimed, p.Port.Port)
	}
	return claimed
}

// Unguarded returns the numbers of a container's ports that are neither in a range nor on
// loopback, and that nothing else closes. Published is false on the host's network.
func Unguarded(claimed []api.Port, published bool, ranges ports.Ranges) api.Spans {
	if _, closesAll := ranges.Other(); closesAll && published {
		return nil
	}
	var exposed []api.Span
	for _, p := range claimed {
		if closed := published && len(p.Allow) > 0; !closed && !p.HostAddress.IsLoopback() {
			exposed = append(exposed, ranges.Exposed(p)...)
		}
	}
	return api.MergeSpans(exposed...)
}

// onHostPorts returns the ports that have a number on the host, in order and once
// each. One that is at every address of the node's own family loses its HostIP.
func (s Service) onHostPorts(all []Port, own api.Family) []Port {
	var list []Port
	for _, p := range all {
		if s.onHost() {
			p.Host = api.Span{First: api.HostPort(p.Target), Last: api.HostPort(p.Target)}
		}
		if p.Host.First != 0 {
			list = append(list, p)
		}
	}
	// IPv4 goes first: where Docker has picked another number for IPv6, that one gets the second name.
	slices.SortFunc(list, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP), cmp.Compare(a.Target, b.Target), cmp.Compare(a.Host.First, b.Host.First))
	})
	var distinct []Port
	position := map[Port]int{}
	for _, p := range list {
		key := p
		key.HostIP = p.address()
		if _, seen := position[key]; !seen {
			position[key] = len(distinct)
			distinct = append(distinct, p)
		}
		if api.FamilyOf(p.HostIP) == own {
			distinct[position[key]] = key
		}
	}
	return distinct
}

// joinBlocks makes a block of each long run of ports within one range, since
// Docker lists a span number by number.
func joinBlocks(list []Port, ranges ports.Ranges) (joined []Port) {
	rangeOf := func(p Port) string {
		r, _ := ranges.At(api.Port{HostPort: p.Host.First, Protocol: api.Protocol(p.Protocol), HostAddress: p.address()})
		return r.Name
	}
	for len(list) > 0 {
		block, n := list[0], 1
		for n < len(list) && rangeOf(list[n]) == rangeOf(block) && block.Extend(list[n]) {
			n++
		}
		if n >= shortestBlock {
			joined = append(joined, block)
		} else {
			joined = append(joined, list[:n]...)
		}
		list = list[n:]
	}
	return joined
}

// named names each port after its target, such as tcp-80. The engine does not know the names in a Compose file.
func named(list []Port) []Port {
	uses := map[string]int{}
	for i, p := range list {
		name := fmt.Sprintf("%s-%d", p.Protocol, p.Target)
		uses[name]++
		if uses[name] > 1 {
			name = fmt.Sprintf("%s-%d", name, uses[name])
		}
		list[i].Name = name
	}
	return list
}
