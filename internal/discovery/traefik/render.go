package traefik

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strconv"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
)

// maxProblems bounds the report on one service.
const maxProblems = 50

// Problems lists the labels of a service's instances that are wrong or
// unsupported, whether or not the instances are ready.
func Problems(instances []discovery.Instance) []string {
	_, problems := render(instances, discovery.Private)
	return problems
}

// Check lists what is wrong with the labels of one claim.
func Check(c api.Claim) []string { return Problems([]discovery.Instance{{Claim: c}}) }

// renderer builds the routes of one of Berth's services.
type renderer struct {
	side     discovery.Side
	config   Config
	problems map[string]struct{}
	servers  map[serverKey]struct{}
}

type serverKey struct {
	service id
	address netip.AddrPort
}

// render returns the routes of one service's instances. Every name in them
// starts with the service's, so that they cannot meet another service's.
func render(instances []discovery.Instance, side discovery.Side) (*Config, []string) {
	instances = slices.DeleteFunc(slices.Clone(instances), func(in discovery.Instance) bool { return len(in.Labels) == 0 })
	// Where labels differ, as in a rolling update, the newest instance has the say.
	slices.SortStableFunc(instances, func(a, b discovery.Instance) int { return b.Created.Compare(a.Created) })
	r := renderer{side: side, problems: map[string]struct{}{}, servers: map[serverKey]struct{}{}}
	var s spec
	for i, in := range instances {
		if i == 0 || !maps.Equal(in.Labels, instances[i-1].Labels) {
			s = parse(in.Service, in.Labels)
			for _, problem := range s.problems {
				r.problems[problem] = struct{}{}
			}
		}
		for key, router := range s.routers {
			if !router.broken && r.addServer(in, id{key.kind, router.Service}, s.services[id{key.kind, router.Service}]) {
				r.addRouter(in.Service, key, router)
			}
		}
	}
	problems := slices.Sorted(maps.Keys(r.problems))
	return &r.config, problems[:min(len(problems), maxProblems)]
}

// qualify joins with a character that neither name can hold.
func qualify(service, name string) string { return service + ":" + name }

func (r *renderer) problemf(format string, args ...any) {
	r.problems[fmt.Sprintf(format, args...)] = struct{}{}
}

// addServer reports whether the instance is now one of the service's servers.
func (r *renderer) addServer(in discovery.Instance, key id, s *serviceSpec) bool {
	if s.broken {
		return false
	}
	port, offset, err := s.port.choose(in.Claim, key.kind)
	if err != nil {
		r.problemf("%s service %q is left out: %v", key.kind, key.name, err)
		return false
	}
	to, ok := in.Dial(port, r.side)
	if !ok {
		return false
	}
	to = netip.AddrPortFrom(to.Addr(), to.Port()+uint16(offset))
	if _, known := r.servers[serverKey{key, to}]; known {
		return true
	}
	r.servers[serverKey{key, to}] = struct{}{}
	server := Server{Address: to.String()}
	if key.kind == kindHTTP {
		server = Server{URL: cmp.Or(s.scheme, "http") + "://" + to.String(), Weight: s.weight}
	}
	section, name := r.config.section(key.kind), qualify(in.Service, key.name)
	service, known := section.Services[name]
	if !known {
		service.LoadBalancer = s.LoadBalancer
	}
	service.LoadBalancer.Servers = append(service.LoadBalancer.Servers, server)
	copyInto(&section.Services, map[string]Service{name: service})
	return true
}

func (r *renderer) addRouter(service string, key id, s *routerSpec) {
	section, name := r.config.section(key.kind), qualify(service, key.name)
	router := s.Router
	router.Service = qualify(service, s.Service)
	router.Middlewares = slices.Clip(router.Middlewares)
	rewrites := map[string]Middleware{}
	for i, rewrite := range s.rewrites {
		rewriteName := qualify(name, strconv.Itoa(i))
		rewrites[rewriteName] = rewrite
		router.Middlewares = append(router.Middlewares, rewriteName)
	}
	if newer, known := section.Routers[name]; known {
		if !reflect.DeepEqual(newer, router) {
			r.problemf("the claims' labels differ on %s router %q; those of the newest ready claim hold", key.kind, key.name)
		}
		return
	}
	copyInto(&section.Routers, map[string]Router{name: router})
	copyInto(&section.Middlewares, rewrites)
}

// choose returns the port that is meant and, for a number in a block, how far
// into it. A label can only choose among the claim's ports, never name another.
func (c portChoice) choose(claim api.Claim, k kind) (port api.Port, offset int, err error) {
	protocol := api.TCP
	if k == kindUDP {
		protocol = api.UDP
	}
	var ok bool
	wanted := string(protocol) + " port"
	switch {
	case c.name != "":
		port, ok = claim.Port(c.name)
		wanted += " named " + c.name
	case c.index != nil:
		if ok = *c.index < len(claim.Ports); ok {
			port = claim.Ports[*c.index]
		}
		wanted += " at index " + strconv.Itoa(*c.index)
	case c.number != 0:
		port, offset, ok = portByNumber(claim.Ports, c.number, protocol)
		wanted += " with the number " + strconv.Itoa(c.number)
	default:
		port, ok = discovery.FirstPort(claim, protocol)
	}
	switch {
	case !ok || !port.Protocol.Overlaps(protocol):
		return port, 0, errors.New("the claim has no " + wanted)
	case claim.Shut(port):
		return port, 0, fmt.Errorf("port %q is behind a sidecar; give it expose=true", port.Name)
	}
	return port, offset, nil
}

// portByNumber takes a number as a way to say which port is meant, whichever
// of the port's three numbers it is. What is dialled does not depend on it.
func portByNumber(ports []api.Port, number int, protocol api.Protocol) (port api.Port, offset int, ok bool) {
	for _, first := range []func(api.Port) int{
		func(p api.Port) int { return int(p.TargetPort) },
		func(p api.Port) int { return int(p.HostPort) },
		func(p api.Port) int { return int(p.ServicePort) },
	} {
		for _, p := range ports {
			if offset := number - first(p); first(p) != 0 && offset >= 0 && offset < p.Size() && p.Protocol.Overlaps(protocol) {
				return p, offset, true
			}
		}
	}
	return api.Port{}, 0, false
}
