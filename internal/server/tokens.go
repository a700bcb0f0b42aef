package server

import (
	"net/http"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ledger"
)

func (s *Server) tokenRoutes() []route {
	return []route{
		get(route{path: "/v1/tokens", summary: "List tokens, without their secrets", query: paging()},
			listing(s, (*ledger.State).Tokens, func(t api.Token) string { return t.Name })),
		exchange(route{method: http.MethodPost, path: "/v1/tokens", summary: "Create a token; only this reply has its secret", creates: true}, s.createToken),
		remove(route{path: "/v1/tokens/{name}", summary: "Revoke a token"}, s.revokeToken),
	}
}

func (s *Server) createToken(c *call, t api.Token) (api.Token, error) {
	t, err := s.registry.CreateToken(c.r.Context(), t)
	if err == nil {
		c.createdIf(true)
		c.w.Header().Set("Cache-Control", "no-store")
		s.audit(c, "token created", "token", t.Name, "role", t.Role, "nodes", t.Nodes, "ranges", t.Ranges, "services", t.Services)
	}
	return t, err
}

func (s *Server) revokeToken(c *call, name string) error {
	if name == api.AdminToken {
		return api.Errorf(api.CodeInvalid, "the admin token is the one in each server's token file; replace that file and restart the server")
	}
	// Only a name that exists is logged: a mistaken one may be a secret.
	existed, err := s.registry.RevokeToken(c.r.Context(), name)
	if err == nil && existed {
		s.audit(c, "token revoked", "token", name)
	}
	return err
}
