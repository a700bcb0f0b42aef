package server

import (
	"cmp"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

func (s *Server) nodeRoutes() []route {
	keepers := []api.Role{api.RoleAdapter, api.RoleNode}
	force := withDryRun(param{"force", "With true, from an admin: go ahead even though that opens ports which the node guards."})
	routes := []route{
		get(route{path: "/v1/nodes/{name}", summary: "Get a node", roles: everyone()}, s.getNode),
		exchange(route{method: http.MethodPut, path: "/v1/nodes/{name}", summary: "Register or replace a node", roles: adapters(), query: force, creates: true}, s.putNode),
		remove(route{path: "/v1/nodes/{name}", summary: "Remove a node and free its claims", roles: adapters(), query: force}, s.removeNode),
		get(route{method: http.MethodPut, path: "/v1/nodes/{name}/drain", summary: "Take no new claims on a node, and withdraw its endpoints", roles: adapters()}, s.drain),
		get(route{method: http.MethodDelete, path: "/v1/nodes/{name}/drain", summary: "End the draining of a node", roles: adapters()}, s.drain),
		get(route{path: "/v1/nodes/{name}/ports", summary: "List a node's held and cooling numbers", roles: append(observers(), api.RoleNode)}, s.nodePorts),
		exchange(route{method: http.MethodPost, path: "/v1/nodes/{name}/join", summary: "Register a node and become its one agent", roles: keepers}, s.join),
		exchange(route{method: http.MethodPost, path: "/v1/nodes/{name}/heartbeat", summary: "Report that a node's agent is alive", roles: keepers}, s.heartbeat),
		exchange(route{method: http.MethodPost, path: "/v1/nodes/{name}/report", summary: "Report what a node holds, after the cluster has lost data", roles: keepers}, s.report),
		exchange(route{method: http.MethodPost, path: "/v1/nodes/{name}/holdings", summary: "Report an adapter's claims on a node without an agent, after a restore", roles: adapters()}, s.reportHoldings),
		get(route{method: http.MethodPost, path: "/v1/nodes/{name}/recover", summary: "Let a node take claims again, without waiting for what was lost", query: force}, s.recoverNode),
	}
	for i, rt := range routes {
		routes[i].handle = func(c *call) error {
			if err := c.mayUseNode(c.name()); err != nil {
				return err
			}
			return rt.handle(c)
		}
	}
	return append(routes, get(route{path: "/v1/nodes", summary: "List nodes", roles: everyone(), query: append(paging(), param{"address", "That have this IP address."})}, s.listNodes))
}

func (s *Server) listNodes(c *call) (api.List[api.Node], error) {
	address, err := netip.ParseAddr(c.param("address"))
	if err != nil && c.r.URL.Query().Has("address") {
		return api.List[api.Node]{}, api.Errorf(api.CodeInvalid, "address=%.60s is not an IP address", c.param("address")).At("address")
	}
	list, err := listing(s, func(state *ledger.State) []api.Node {
		return slices.DeleteFunc(state.Nodes(), func(n api.Node) bool { return !c.caller.AllowsNode(n.Name) || address.IsValid() && !n.Has(address) })
	}, func(n api.Node) string { return n.Name })(c)
	for i, n := range list.Items {
		list.Items[i] = s.registry.WithPulse(n)
	}
	return list, err
}

func (s *Server) getNode(c *call) (api.Node, error) {
	n, err := lookUp(s, c, "node", (*ledger.State).Node)
	return s.registry.WithPulse(n), err
}

func (s *Server) putNode(c *call, n api.Node) (api.Node, error) {
	if err := c.adoptName(&n.Name); err != nil {
		return n, err
	}
	force, err := c.force()
	if err != nil {
		return n, err
	}
	n, created, err := s.registry.PutNode(c.r.Context(), c.caller, n, force)
	if c.createdIf(created); err == nil && force {
		s.audit(c, "node replaced by force", "node", n.Name, "labels", n.Labels.Text())
	}
	return n, err
}

func (s *Server) removeNode(c *call, name string) error {
	if s.cfg.Cluster != nil && s.cfg.Cluster.Has(name) {
		return api.Errorf(api.CodeExists, "node %s is one of the servers; first run: berth servers remove %[1]s", name)
	}
	force, err := c.force()
	if err == nil {
		err = s.registry.RemoveNode(c.r.Context(), name, force)
	}
	if err == nil {
		err = s.registry.RevokeHost(c.r.Context(), name)
	}
	return s.audited(c, err, "node removed", "node", name, "force", force)
}

// force reads the parameter with which an admin lets a change open ports.
func (c *call) force() (bool, error) {
	force, err := c.flag("force", false)
	if force && c.caller.Role != api.RoleAdmin {
		return false, api.Errorf(api.CodeForbidden, "token %q has role %s, and only an admin may force a change that opens ports", c.caller.Name, c.caller.Role).At("force")
	}
	return force, err
}

func (s *Server) drain(c *call) (api.Node, error) {
	drain := c.r.Method == http.MethodPut
	if err := api.CheckName("node", c.name()); err != nil {
		return api.Node{}, err
	}
	n, err := s.registry.Drain(c.r.Context(), c.name(), drain)
	if err == nil {
		s.audit(c, "node draining set", "node", n.Name, "draining", drain)
	}
	return n, err
}

func (s *Server) nodePorts(c *call) (api.NodePorts, error) {
	return lookUp(s, c, "node", func(state *ledger.State, name string) (api.NodePorts, bool) { return state.NodePorts(name, time.Now()) })
}

func (s *Server) join(c *call, j api.Join) (api.JoinReply, error) {
	if err := c.adoptName(&j.Node.Name); err != nil {
		return api.JoinReply{}, err
	}
	reply, err := s.registry.Join(c.r.Context(), j)
	if api.CodeOf(err) == api.CodeExists {
		s.log.Warn("refused a second agent for a node", "node", j.Node.Name, "host", j.Agent.Host, "from", c.r.RemoteAddr)
	}
	return reply, err
}

func (s *Server) heartbeat(c *call, h api.Heartbeat) (api.HeartbeatReply, error) {
	if err := api.CheckName("node", c.name()); err != nil {
		return api.HeartbeatReply{}, err
	}
	if h.Agent == "" {
		return api.HeartbeatReply{}, errAgentTooOld(0)
	}
	if err := cmp.Or(api.CheckShortName("agent", h.Agent), ledger.CheckKeptRanges(h.KeptRanges)); err != nil {
		return api.HeartbeatReply{}, err
	}
	h.AgentStatus = h.Shortened()
	h.Queued = h.Queued[:min(len(h.Queued), api.MaxQueued+1)]
	for _, claim := range h.Queued {
		if err := api.CheckName("claim", claim); err != nil {
			return api.HeartbeatReply{}, err
		}
	}
	return s.registry.Heartbeat(c.r.Context(), c.name(), h)
}

func (s *Server) report(c *call, r api.Report) (api.Node, error) {
	n, err := s.registry.Report(c.r.Context(), c.caller, c.name(), r)
	if err == nil {
		s.audit(c, "node reported", "node", n.Name, "claims", len(r.Claims), "epoch", r.Epoch, "revision", r.Revision)
	}
	return n, err
}

func (s *Server) reportHoldings(c *call, h api.Holdings) (api.Node, error) {
	n, err := s.registry.ReportHoldings(c.r.Context(), c.name(), h)
	if err == nil {
		s.audit(c, "adapter reported", "node", n.Name, "claims", len(h.Claims))
	}
	return n, err
}

func (s *Server) recoverNode(c *call) (api.Node, error) {
	force, err := c.force()
	if err := cmp.Or(err, api.CheckName("node", c.name())); err != nil {
		return api.Node{}, err
	}
	n, err := s.registry.RecoverNode(c.r.Context(), c.name(), force)
	if err == nil {
		s.audit(c, "node recovered", "node", n.Name, "force", force)
	}
	return n, err
}
