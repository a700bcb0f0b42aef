package server

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

func (s *Server) accessRoutes() []route {
	granters, readers := []api.Role{api.RoleAccess}, append(observers(), api.RoleNode)
	return []route{
		get(route{path: "/v1/grants", summary: "List the grants in force", roles: andAccess(readers), query: accessFilters(param{"claim", "Of this claim."})}, s.listGrants),
		exchange(route{method: http.MethodPut, path: "/v1/grants/{name}", summary: "Open the ports of a claim or a service to further sources, for a time", roles: granters, query: withDryRun(), creates: true}, s.putGrant),
		remove(route{path: "/v1/grants/{name}", summary: "End a grant", roles: granters, query: withDryRun()}, s.removeGrant),

		get(route{path: "/v1/bans", summary: "List the bans in force", roles: readers, query: accessFilters()}, s.listBans),
		exchange(route{method: http.MethodPut, path: "/v1/bans/{name}", summary: "Shut sources out of one range or all", query: withForce(), creates: true, takesLists: true}, s.putBan),
		remove(route{path: "/v1/bans/{name}", summary: "End a ban", query: withDryRun()}, s.removeBan),
	}
}

// maySeeGrant narrows role access to its own grants, and to those on the claims that it sees.
func (c *call) maySeeGrant(state *ledger.State, g api.Grant) bool {
	if c.caller.Role != api.RoleAccess || g.Owner == c.caller.Name {
		return true
	}
	if g.Service != "" {
		within, allowed := c.caller.Within(g.Service)
		return allowed && (len(g.Ranges) == 0 || slices.ContainsFunc(g.Ranges, within.AllowsRange))
	}
	claim, _ := state.Claim(g.Claim)
	return c.maySee(claim)
}

func (s *Server) putGrant(c *call, g api.Grant) (api.Grant, error) {
	if err := c.adoptName(&g.Name); err != nil {
		return g, err
	}
	from, err := s.resolveMe(c, g.From)
	if err != nil {
		return g, err
	}
	g, created, err := s.registry.PutGrant(c.r.Context(), c.caller, g)
	if err == nil && from.address.IsValid() {
		s.registry.View(func(state *ledger.State) { g.Warnings = doubtsAbout(state, from, g) })
	}
	c.createdIf(created)
	s.auditGrant(c, "grant made", g, err)
	return g, err
}

func (s *Server) removeGrant(c *call, name string) error {
	g, err := s.registry.RemoveGrant(c.r.Context(), c.caller, name)
	s.auditGrant(c, "grant removed", g, err)
	return err
}

func (s *Server) auditGrant(c *call, what string, g api.Grant, err error) {
	if doubt, happened := outcome(err); happened && g.Name != "" {
		s.audit(c, what+doubt, "grant", g.Name, "claim", g.Claim, "service", g.Service, "uid", g.UID, "node", g.Node, "port", g.Port, "sources", g.From, "until", g.Expires, "keepOpen", g.KeepOpen, "reason", g.Reason)
	}
}

func (s *Server) putBan(c *call, b api.Ban) (api.Ban, error) {
	if err := c.adoptName(&b.Name); err != nil {
		return b, err
	}
	force, err := c.flag("force", false)
	if err != nil {
		return b, err
	}
	b, created, err := s.registry.PutBan(c.r.Context(), c.caller, b, force)
	c.createdIf(created)
	s.auditBan(c, "ban made", b, err)
	return b, err
}

func (s *Server) removeBan(c *call, name string) error {
	b, err := s.registry.RemoveBan(c.r.Context(), name)
	s.auditBan(c, "ban removed", b, err)
	return err
}

func (s *Server) auditBan(c *call, what string, b api.Ban, err error) {
	const shown = 16
	if doubt, happened := outcome(err); happened && b.Name != "" {
		sources := cmp.Or(b.Source, fmt.Sprint(b.From[:min(shown, len(b.From))]))
		s.audit(c, what+doubt, "ban", b.Name, "range", b.Range, "sources", sources, "count", len(b.From)+b.Size, "until", api.Until(b.Expires), "reason", b.Reason)
	}
}

// outcome reports whether a change may have been made, with words for the log if that is not sure.
func outcome(err error) (doubt string, happened bool) {
	if api.CodeOf(err) == api.CodeOutcomeUnknown {
		return ", or perhaps not", true
	}
	return "", err == nil
}
