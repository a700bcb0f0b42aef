package server

import (
	"context"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/discovery"
	"github.com/berth/berth/internal/discovery/prometheus"
	"github.com/berth/berth/internal/discovery/traefik"
)

// Every token may read endpoints, since a workload must find its peers. The
// answers for Traefik and Prometheus show other claims' labels too.
func (s *Server) discoveryRoutes() []route {
	public := param{"public", "Give a node's public address, where it has one."}
	onlyProblems := param{"onlyProblems", "With true: only services with clashes or problems, and no endpoints."}
	wait := param{"wait", "Hold the request for up to this long, such as 30s, while the routes are those last sent on this connection."}
	traefikQuery := []param{
		public, wait, {"label", "Only claims with these labels: KEY=VALUE or KEY!=VALUE, separated by commas."},
		{"tag", "Only claims with one of these in traefik.tags."}, {"withoutTag", "Only claims with none of these in traefik.tags."},
		{"allow", "Let labels define these middlewares: forwardauth, usersfile, redis, errors."},
	}
	filters := []param{public, {"service", "Of this service."}, {"port", "With this name or alias."}}
	return []route{
		get(route{path: "/v1/services", summary: "List services and their ready endpoints", roles: everyone(), query: append(paging(), public, onlyProblems)}, s.listServices),
		get(route{path: "/v1/services/{name}", summary: "Get a service's ready endpoints", roles: everyone(), query: []param{public}}, s.getService),
		get(route{path: "/v1/prometheus", summary: "List targets for Prometheus's HTTP discovery", roles: observers(), query: filters}, s.prometheusTargets),
		{
			method: http.MethodGet, path: "/v1/traefik", summary: "Get the routes for Traefik's HTTP provider", roles: observers(),
			query: traefikQuery, longLived: true, out: reflect.TypeFor[traefik.Config](), handle: s.traefikHandler(),
		},
	}
}

func (c *call) side() (discovery.Side, error) {
	public, err := c.flag("public", false)
	return discovery.Side(public), err
}

// services resolves the named services as the call asks.
func (s *Server) services(c *call, names ...string) ([]api.Service, error) {
	side, err := c.side()
	if err != nil {
		return nil, err
	}
	onlyProblems, err := c.flag("onlyProblems", false)
	if err != nil {
		return nil, err
	}
	var peers ledger.PublicPeers
	s.registry.View(func(state *ledger.State) { peers = state.PublicPeers() })
	services := []api.Service{}
	for _, name := range names {
		instances := discovery.Instances(s.registry, name)
		service := api.Service{Name: name, Clashes: s.publicClashes(c, instances, peers), Problems: traefik.Problems(c.labelled(instances))}
		if !onlyProblems {
			c.addEndpoints(&service, instances, side)
		} else if len(service.Clashes)+len(service.Problems) == 0 {
			continue
		}
		services = append(services, service)
	}
	return services, nil
}

func (c *call) addEndpoints(service *api.Service, instances []discovery.Instance, side discovery.Side) {
	service.Endpoints, service.Claims = discovery.Endpoints(instances, side), len(instances)
	for _, in := range instances {
		if in.Published() {
			service.Published++
		}
		if reason := in.Withheld(in.Host); reason != "" && c.maySee(in.Claim) {
			service.Missing = append(service.Missing, api.Missing{Claim: in.Name, Reason: reason})
		}
	}
}

func (s *Server) publicClashes(c *call, instances []discovery.Instance, peers ledger.PublicPeers) (clashes []string) {
	for _, in := range instances {
		if len(peers[in.Host.PublicAddress]) < 2 || !c.maySee(in.Claim) {
			continue
		}
		s.registry.View(func(state *ledger.State) {
			if clash := state.PublicClash(in.Claim, peers); clash != "" {
				clashes = append(clashes, clash)
			}
		})
	}
	slices.Sort(clashes)
	return slices.Compact(clashes)
}

// labelled keeps the instances that have labels which the caller may read.
func (c *call) labelled(instances []discovery.Instance) []discovery.Instance {
	var seen []discovery.Instance
	for _, in := range instances {
		if len(in.Labels) > 0 && c.maySee(in.Claim) {
			seen = append(seen, in)
		}
	}
	return seen
}

func (s *Server) listServices(c *call) (list api.List[api.Service], err error) {
	if err := discovery.Available(s.registry); err != nil {
		return list, err
	}
	names, err := page(c, s.registry.ServiceNames(), func(name string) string { return name })
	if err != nil {
		return list, err
	}
	list.Next = names.Next
	list.Items, err = s.services(c, names.Items...)
	return list, err
}

func (s *Server) getService(c *call) (api.Service, error) {
	if err := api.CheckName("service", c.name()); err != nil {
		return api.Service{}, err
	}
	if err := discovery.Available(s.registry); err != nil {
		return api.Service{}, err
	}
	services, err := s.services(c, c.name())
	if err != nil {
		return api.Service{}, err
	}
	return services[0], nil
}

func (s *Server) prometheusTargets(c *call) ([]prometheus.TargetGroup, error) {
	side, err := c.side()
	if err != nil {
		return nil, err
	}
	return prometheus.Targets(s.registry, prometheus.Filter{Service: c.param("service"), Port: c.param("port"), Side: side})
}

func (s *Server) traefikHandler() func(*call) error {
	providers := &traefik.Providers{Source: s.registry, Log: s.log}
	context.AfterFunc(s.stopping, providers.Close)
	return func(c *call) error {
		view, err := c.traefikView()
		if err != nil {
			return err
		}
		provider, err := providers.For(view)
		if err != nil {
			return err
		}
		wait, err := c.wait()
		if err != nil {
			return err
		}
		// Behind a proxy, one connection carries the polls of several Traefiks.
		poller := c.r.RemoteAddr + " " + c.r.Header.Get("X-Forwarded-For")
		body, err := provider.Poll(c.r.Context(), poller, wait)
		if err == nil && wait > 0 {
			_, err = s.callerOf(c.r) // it may have been revoked meanwhile
		}
		if err == nil && s.stopping.Err() != nil {
			err = api.Errorf(api.CodeUnavailable, "this server is stopping")
		}
		if err != nil {
			return err
		}
		c.w.Header().Set("Content-Type", "application/json")
		c.w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		_, _ = c.w.Write(body) // a poller that has gone comes back on a new connection
		return nil
	}
}

func (c *call) traefikView() (traefik.View, error) {
	// A variable that is not set must not put internal apps on a public Traefik.
	for _, name := range []string{"label", "tag", "withoutTag"} {
		if c.r.URL.Query().Has(name) && strings.Trim(c.param(name), ", ") == "" {
			return traefik.View{}, api.Errorf(api.CodeInvalid, "%s is empty; give it a value, or leave it out to get every claim", name).At(name)
		}
	}
	side, err := c.side()
	return traefik.View{Side: side, Labels: c.param("label"), Tags: c.param("tag"), WithoutTags: c.param("withoutTag"), Allow: c.param("allow")}, err
}

func (c *call) wait() (time.Duration, error) {
	if !c.r.URL.Query().Has("wait") {
		return 0, nil
	}
	wait, err := api.ParseDuration(c.param("wait"))
	if err != nil || wait < 0 || wait > traefik.MaxWait {
		return 0, api.Errorf(api.CodeInvalid, "wait=%.40s is not a duration such as 30s, of at most %s", c.param("wait"), api.Duration(traefik.MaxWait)).At("wait")
	}
	return wait, nil
}
