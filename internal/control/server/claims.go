package server

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/discovery/traefik"
)

func (s *Server) claimRoutes() []route {
	claimants := []api.Role{api.RoleAdapter, api.RoleWorkload}
	uid := []param{{"uid", "Act only on the claim with this uid."}}
	filters := append(paging(), param{"node", "On this node."}, param{"service", "Of this service."}, param{"range", "With a port in this range."},
		param{"managedBy", "Observed from this system, or berth."}, param{"port", "That hold this number."}, param{"protocol", "With such a port in tcp, or in udp."})
	reason := param{"reason", "Why, for the servers' log."}
	return []route{
		get(route{path: "/v1/claims", summary: "List claims", roles: andAccess(everyone()), query: filters}, s.listClaims),
		get(route{path: "/v1/claims/{name}", summary: "Get a claim", roles: andAccess(everyone())}, s.getClaim),
		exchange(route{method: http.MethodPut, path: "/v1/claims/{name}", summary: "Make, repeat or update a claim", roles: claimants, query: withDryRun(uid...), creates: true}, s.putClaim),
		remove(route{path: "/v1/claims/{name}", summary: "Release a claim", roles: append(claimants, api.RoleNode), query: withDryRun(append(uid, reason)...)}, s.release),
	}
}

func (s *Server) listClaims(c *call) (api.List[api.Claim], error) {
	f := api.ClaimFilter{Node: c.param("node"), Service: c.param("service"), Range: c.param("range"), ManagedBy: api.Manager(c.param("managedBy")), Search: c.param("search")}
	if err := c.narrowToNode(&f.Node); err != nil {
		return api.List[api.Claim]{}, err
	}
	limit, err := c.limit()
	if err != nil {
		return api.List[api.Claim]{}, err
	}
	f.Port, err = c.port("port")
	if err != nil {
		return api.List[api.Claim]{}, err
	}
	if f.Protocol = api.Protocol(c.param("protocol")); f.Protocol != "" && f.Protocol != api.TCP && f.Protocol != api.UDP {
		return api.List[api.Claim]{}, api.Errorf(api.CodeInvalid, "protocol=%.40s is not tcp or udp", f.Protocol).At("protocol")
	}
	list, err := s.registry.Claims(c.r.Context(), c.caller, f, c.param("after"), limit)
	list.Items = slices.DeleteFunc(list.Items, func(claim api.Claim) bool { return !c.maySee(claim) })
	return list, err
}

// narrowToNode checks a filter's node, and gives a token of one node its own.
func (c *call) narrowToNode(node *string) error {
	if *node != "" {
		return c.mayUseNode(*node)
	}
	if (c.caller.Has(api.RoleNode) || c.caller.ManagedBy != "") && c.caller.Nodes[0] != api.AnyNode {
		*node = c.caller.Nodes[0]
	}
	return nil
}

func (s *Server) getClaim(c *call) (api.Claim, error) {
	claim, err := s.claimFor(c, c.name())
	if err != nil {
		return claim, err
	}
	claims := []api.Claim{claim}
	s.registry.WithStatus(claims)
	return claims[0], nil
}

// claimFor returns a claim that the caller may see.
func (s *Server) claimFor(c *call, name string) (claim api.Claim, err error) {
	var found bool
	var awaited error
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) {
		claim, found = state.Claim(name)
		if !found {
			awaited = state.AwaitsAgent(name)
		}
	})
	switch {
	case err != nil || awaited != nil:
		return claim, cmp.Or(err, awaited)
	case !found:
		return claim, notFound("claim", name)
	case !c.maySee(claim):
		return claim, api.Errorf(api.CodeForbidden, "claim %q is not one that token %q may see", name, c.caller.Name)
	}
	return claim, nil
}

func (s *Server) putClaim(c *call, claim api.Claim) (api.Claim, error) {
	if err := c.adoptName(&claim.Name); err != nil {
		return claim, err
	}
	if uid := c.param("uid"); uid != "" {
		if claim.UID != "" && claim.UID != uid {
			return claim, api.Errorf(api.CodeInvalid, "the body and the query give different uids").At("uid")
		}
		claim.UID = uid
	}
	if err := traefik.CheckHosts(c.caller, claim); err != nil {
		return claim, err
	}
	claim, created, err := s.registry.PutClaim(c.r.Context(), c.caller, claim)
	c.createdIf(created)
	return claim, err
}

func (s *Server) release(c *call, name string) error {
	uid := c.param("uid")
	if uid == "" && c.r.ContentLength != 0 {
		var body api.Claim
		if err := readJSON(c, &body, api.MaxRequestBytes); err != nil {
			return err
		}
		uid = body.UID
	}
	cause := "released"
	if reason := c.param("reason"); reason != "" {
		cause = fmt.Sprintf("released: %.200s", reason)
	}
	return s.registry.ReleaseBecause(c.r.Context(), c.caller, name, uid, cause)
}
