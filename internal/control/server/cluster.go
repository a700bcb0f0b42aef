package server

import (
	"context"
	"net"
	"net/http"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// Cluster is the server's place among the members of an embedded etcd.
type Cluster interface {
	// Listens reports whether other hosts call at a local address. Whoever calls there needs a token.
	Listens(local net.Addr) bool
	// XDS is the address at which other hosts get xDS.
	XDS() string
	// Self is what the server announces.
	Self() api.Member
	// Describe waits some seconds while the description has the tag.
	Describe(ctx context.Context, tag string) (api.Cluster, error)
	// Servers lists the members. It needs no quorum.
	Servers(ctx context.Context) []api.Server
	Has(node string) bool
	Add(ctx context.Context, host api.Token, req api.SeatRequest) (api.Seat, error)
	Remove(ctx context.Context, name string) error
	Recover(ctx context.Context) error
	ReplaceCA(ctx context.Context) (serial int, err error)
}

func (s *Server) clusterRoutes() []route {
	cluster := s.cfg.Cluster
	routes := []route{
		get(route{path: "/v1/cluster", summary: "Get the servers' addresses and CA", roles: append(andAccess(everyone()), api.RoleInvite), longLived: true,
			query: []param{{"after", "Wait up to ten seconds while the reply would have this tag."}}},
			func(c *call) (api.Cluster, error) { return cluster.Describe(c.r.Context(), c.param("after")) }),
		exchange(route{method: http.MethodPost, path: "/v1/hosts", summary: "Use up the caller's invite for a host's credential", roles: []api.Role{api.RoleInvite}}, s.redeem),
		exchange(route{method: http.MethodPost, path: "/v1/servers", summary: "Add the caller's host to the servers, as a learner", roles: []api.Role{api.RoleHost}}, s.addServer),
		remove(route{path: "/v1/servers/{name}", summary: "Take a node out of the servers"}, func(c *call, name string) error {
			return s.audited(c, cluster.Remove(c.r.Context(), name), "server removed", "node", name)
		}),
		{method: http.MethodPost, path: "/v1/cluster/recover", summary: "Make this server the only one, after the quorum is lost for good", handle: s.recoverCluster},
		get(route{method: http.MethodPost, path: "/v1/cluster/ca", summary: "Replace the cluster's CA, and get its serial"}, func(c *call) (int, error) {
			serial, err := cluster.ReplaceCA(c.r.Context())
			return serial, s.audited(c, err, "CA replaced", "serial", serial)
		}),
	}
	for i := 0; cluster == nil && i < len(routes); i++ {
		routes[i].handle = func(*call) error {
			return api.Errorf(api.CodeNotFound, "this server takes no other hosts by invite; to begin a cluster, run: berth up --cluster")
		}
	}
	return append(routes, get(route{path: "/v1/servers", summary: "List the servers", roles: append(observers(), api.RoleHost), query: paging()}, s.listServers))
}

// audited is audit for a change that may have failed with err, which it returns.
func (s *Server) audited(c *call, err error, what string, args ...any) error {
	if err == nil {
		s.audit(c, what, args...)
	}
	return err
}

func (s *Server) listServers(c *call) (api.List[api.Server], error) {
	name := func(server api.Server) string { return server.Name }
	if s.cfg.Cluster != nil {
		return page(c, s.cfg.Cluster.Servers(c.r.Context()), name)
	}
	return listing(s, func(*ledger.State) []api.Server { return s.registry.Servers() }, name)(c)
}

func (s *Server) recoverCluster(c *call) error {
	err := s.cfg.Cluster.Recover(c.r.Context())
	if err == nil {
		c.w.WriteHeader(http.StatusNoContent)
	}
	return s.audited(c, err, "recovering as the only server")
}

func (s *Server) redeem(c *call, req api.HostRequest) (api.Token, error) {
	if c.caller.Role != api.RoleInvite || req.Secret == "" {
		return api.Token{}, api.Errorf(api.CodeInvalid, "call this with an invite as the token, and give the host's new secret")
	}
	host, err := s.registry.Redeem(c.r.Context(), c.caller, req)
	return host, s.audited(c, err, "host joined", "node", req.Node, "server", req.Server)
}

func (s *Server) addServer(c *call, req api.SeatRequest) (api.Seat, error) {
	if c.caller.Role != api.RoleHost {
		return api.Seat{}, api.Errorf(api.CodeInvalid, "call this with a host's credential")
	}
	c.w.Header().Set("Cache-Control", "no-store")
	seat, err := s.cfg.Cluster.Add(c.r.Context(), c.caller, req)
	return seat, s.audited(c, err, "server added", "address", req.Address)
}

// fromCluster reports whether a connection came to the listeners for other hosts.
func (s *Server) fromCluster(local net.Addr) bool {
	return s.cfg.Cluster != nil && local != nil && s.cfg.Cluster.Listens(local)
}

func localAddress(r *http.Request) net.Addr {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return local
}
