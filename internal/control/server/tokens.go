package server

import (
	"net/http"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

func (s *Server) tokenRoutes() []route {
	return []route{
		get(route{path: "/v1/tokens", summary: "List tokens, without their secrets", query: paging()},
			listing(s, (*ledger.State).Tokens, func(t api.Token) string { return t.Name })),
		exchange(route{method: http.MethodPost, path: "/v1/tokens", summary: "Create a token; only this reply has its secret", creates: true}, s.createToken),
		exchange(route{method: http.MethodPut, path: "/v1/tokens/{name}", summary: "Create or replace a token with a secret of the caller's choosing"}, s.putToken),
		remove(route{path: "/v1/tokens/{name}", summary: "Revoke a token", query: withGrants()}, s.revokeToken),
	}
}

func (s *Server) createToken(c *call, t api.Token) (api.Token, error) {
	if t.Secret != "" {
		return api.Token{}, api.Errorf(api.CodeInvalid, "here the server chooses the secret; to give your own, PUT /v1/tokens/NAME").At("secret")
	}
	t.Secret = api.NewSecret()
	stored, err := s.storeToken(c, t, false)
	stored.Secret = t.Secret
	c.createdIf(true)
	c.w.Header().Set("Cache-Control", "no-store")
	return stored, err
}

func (s *Server) putToken(c *call, t api.Token) (api.Token, error) {
	if t.Secret == "" || s.isAdminSecret(t.Secret) {
		return api.Token{}, api.Errorf(api.CodeInvalid, "give a secret other than the admin token's, or POST /v1/tokens to have one made").At("secret")
	}
	if err := c.adoptName(&t.Name); err != nil {
		return api.Token{}, err
	}
	return s.storeToken(c, t, true)
}

func (s *Server) storeToken(c *call, t api.Token, replace bool) (api.Token, error) {
	t.CreatedBy = c.caller.Name
	t, changed, err := s.registry.PutToken(c.r.Context(), t, replace)
	if err == nil && changed {
		s.audit(c, "token created", "token", t.Name, "role", t.Role, "managedBy", t.ManagedBy, "nodes", t.Nodes, "ranges", t.Ranges, "services", t.Services, "hosts", t.Hosts, "forwardTo", t.ForwardTo, "quotaMiB", t.QuotaMiB, "until", api.Until(t.Expires))
	}
	return t, err
}

func (s *Server) revokeToken(c *call, name string) error {
	if name == api.AdminToken {
		return api.Errorf(api.CodeInvalid, "the admin token is the one in each server's token file; replace that file")
	}
	return s.endWithGrants(c, name, func() error {
		// Only a name that exists is logged: a mistaken one may be a secret.
		existed, err := s.registry.RevokeToken(c.r.Context(), name)
		if err == nil && existed {
			s.audit(c, "token revoked", "token", name)
		}
		return err
	})
}

func withGrants() []param { return []param{{"grants", "With true, end its grants too."}} }

// endWithGrants ends an owner's credentials, and then, if the call asks for that, its grants.
func (s *Server) endWithGrants(c *call, owner string, end func() error) error {
	grantsToo, err := c.flag("grants", false)
	if err == nil {
		err = end()
	}
	if err != nil || !grantsToo {
		return err
	}
	ended, err := s.registry.EndGrantsOf(c.r.Context(), owner)
	for _, g := range ended {
		s.auditGrant(c, "grant removed", g, nil)
	}
	if err != nil {
		return api.Errorf(api.CodeOutcomeUnknown, "%s can do no more, but may still have grants; repeat this: %v", owner, err)
	}
	return nil
}
