package server

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/web"
	"github.com/berth/berth/internal/discovery"
)

// pageRoutes answer what the web page would otherwise have to work out itself.
func (s *Server) pageRoutes() []route {
	selection := append(paging(), param{"only", "With this trouble, or with \"trouble\" any."})
	return []route{
		get(route{path: "/v1/overview", summary: "Count the nodes in trouble, and list nodes with the worst first", roles: everyone(), query: selection}, s.overview),
		get(route{path: "/v1/overview/services", summary: "Count the services in trouble, and list services with the worst first", roles: everyone(), query: selection}, s.serviceOverview),
		get(route{path: "/v1/overview/address", summary: "Tell what each range does with an address", roles: append(observers(), api.RoleNode), query: []param{{"source", "An IP address."}}}, s.address),
		get(route{path: "/v1/overview/doors", summary: "List the ports that the caller may be let in to, with its grants there", roles: []api.Role{api.RoleAccess}, query: paging()}, s.doors),
		get(route{path: "/v1/overview/visitor", summary: "Describe the server and the caller, with the routes that its role may call", roles: andAccess(everyone())}, s.visitor),
		get(route{path: "/v1/claims/{name}/access", summary: "Tell where a claim's ports are dialled, and their ranges", roles: andAccess(everyone())}, s.claimAccess),
	}
}

func (s *Server) visitor(c *call) (v web.Visitor, err error) {
	for _, rt := range s.table {
		if rt.public || c.caller.Role == api.RoleAdmin || slices.ContainsFunc(rt.roles, c.caller.Has) {
			v.May = append(v.May, rt.method+" "+rt.path)
		}
	}
	v.Info, err = s.info(c)
	return v, err
}

func (c *call) selection() (web.Selection, error) {
	limit, err := c.limit()
	return web.Selection{Only: web.Trouble(c.param("only")), Search: c.param("search"), After: c.param("after"), Limit: limit}, err
}

func (s *Server) overview(c *call) (web.Overview, error) {
	want, err := c.selection()
	if err != nil {
		return web.Overview{}, err
	}
	var nodes []api.Node
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) { nodes = state.Nodes() })
	if err != nil {
		return web.Overview{}, err
	}
	nodes = slices.DeleteFunc(nodes, func(n api.Node) bool { return !c.caller.AllowsNode(n.Name) })
	for i, n := range nodes {
		nodes[i] = s.registry.WithPulse(n)
	}
	return web.Summarize(nodes, want)
}

func (s *Server) serviceOverview(c *call) (o web.ServiceOverview, err error) {
	want, err := c.selection()
	if err := cmp.Or(err, discovery.Available(s.registry)); err != nil {
		return o, err
	}
	var counts []ledger.ServiceCount
	var hadClaims func() map[string]bool
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) {
		counts, hadClaims = state.ServiceCounts(), state.ServicesEndedSince(time.Now().Add(-web.GoneFor))
	})
	if err != nil {
		return o, err
	}
	if o, err = web.SummarizeServices(counts, hadClaims(), want); err != nil {
		return o, err
	}
	var names []string
	for _, row := range o.Items {
		names = append(names, row.Name)
	}
	services, err := s.services(c, names...)
	for i, service := range services {
		row := &o.Items[i]
		row.Problems, row.Clashes = len(service.Problems), len(service.Clashes)
		const shown = 12
		for _, e := range service.Endpoints {
			if len(row.Ports) < shown && !slices.Contains(row.Ports, e.Name) {
				row.Ports = append(row.Ports, e.Name)
			}
		}
	}
	return o, err
}

func (s *Server) address(c *call) (a web.Address, err error) {
	source, err := c.source()
	if err != nil || !source.IsSingleIP() {
		return a, api.Errorf(api.CodeInvalid, "source=%.60s is not an IP address", c.param("source")).At("source")
	}
	grants, err := s.findGrants(c, ledger.AccessFilter{Source: source})
	s.registry.View(func(state *ledger.State) {
		granted := map[string][]string{}
		for _, g := range grants {
			if !g.Expires.After(time.Now()) {
				continue // it only keeps connections open
			}
			_, ranges, _ := state.GrantStatus(g, s.registry.Confirmation)
			for _, name := range ranges {
				granted[name] = append(granted[name], g.Name)
			}
		}
		ranges := state.Ranges()
		var names []string
		for _, r := range ranges {
			names = append(names, r.Name)
		}
		for i, v := range gatesOf(state).Judge(source.Addr(), names) {
			row := web.RangeVerdict{Name: v.Range, Ports: ranges[i].Ports, Protocol: ranges[i].Protocol, Allowed: v.Allowed, ShutOut: v.ShutOut(), Why: v.Why()}
			if !v.Allowed && !v.ShutOut() {
				row.Grants = granted[v.Range]
			}
			a.Ranges = append(a.Ranges, row)
		}
	})
	return a, err
}

func (s *Server) claimAccess(c *call) (access web.Access, err error) {
	claim, err := s.claimFor(c, c.name())
	if err != nil {
		return access, err
	}
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) {
		node, _ := state.Node(claim.Node) // an unknown node has no address to dial
		access = web.AccessTo(claim, node, state.Ranges())
	})
	return access, err
}
