package server

import (
	"context"
	"crypto/subtle"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/gate"
	"github.com/berth/berth/internal/loopback"
)

// Authenticate returns the token that has this secret. On a server without an
// admin token, a caller who shows no known token has the rights of its user.
func (s *Server) Authenticate(ctx context.Context, secret string, from Peer) (api.Token, error) {
	token, err := s.identify(ctx, secret, from)
	if token.Role == api.RoleInvite {
		return api.Token{}, api.Errorf(api.CodeForbidden, "an invite is good only for joining")
	}
	return token, err
}

// identify is Authenticate for callers who may have an invite.
func (s *Server) identify(ctx context.Context, secret string, from Peer) (api.Token, error) {
	token, err := s.tokenOf(ctx, secret, from)
	if err == nil {
		gate.Know(from.remote, token)
	}
	return token, err
}

func (s *Server) tokenOf(ctx context.Context, secret string, from Peer) (api.Token, error) {
	open := s.goesByUser(from.local)
	if s.isAdminSecret(secret) || secret == "" && from.isThisProcess() {
		return adminToken(), nil
	}
	if secret != "" {
		if token, ok, err := s.registry.Authenticate(ctx, secret); ok || err != nil {
			return token, err
		}
	}
	switch {
	case open && from.token != nil:
		return from.token(), nil
	case open:
		return unknownUser(), nil
	case strings.HasPrefix(secret, signInSecretPrefix):
		return api.Token{}, api.Errorf(api.CodeUnauthenticated, "your sign-in has ended: its time is over, or an admin has revoked it or changed who may sign in; sign in again: berth login")
	case secret != "" && s.fromCluster(from.local):
		return api.Token{}, api.Errorf(api.CodeUnauthenticated, "the token is unknown or has been revoked, or its time is over; a host joins again with the line of berth invite --node NODE, and others get one with berth token create")
	case secret == "":
		return api.Token{}, api.Errorf(api.CodeUnauthenticated, "this server needs a token; give --token-file FILE, set BERTH_TOKEN, or send the header Authorization: Bearer TOKEN")
	}
	return api.Token{}, api.Errorf(api.CodeUnauthenticated, "the token is unknown or has been revoked, or its time is over; check what --token-file or BERTH_TOKEN holds, or ask an admin for a new one: berth token create")
}

func (s *Server) isAdminSecret(secret string) bool {
	return s.cfg.AdminSecret != nil && subtle.ConstantTimeCompare([]byte(secret), []byte(s.cfg.AdminSecret())) == 1
}

// goesByUser reports whether callers at a local address need no token.
func (s *Server) goesByUser(local net.Addr) bool {
	return s.cfg.AdminSecret == nil && !s.fromCluster(local)
}

// callerOf authenticates a request.
func (s *Server) callerOf(r *http.Request) (api.Token, error) {
	from, known := r.Context().Value(peerKey{}).(Peer)
	if local := localAddress(r); !known && local != nil {
		// Another http.Server than Serve's has the connection.
		remote, _ := netip.ParseAddrPort(r.RemoteAddr) // without one, no user is found
		from = PeerAt(local, net.TCPAddrFromAddrPort(remote))
	}
	return s.identify(r.Context(), bearer(r), from)
}

func bearer(r *http.Request) string {
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(secret)
}

// admit authenticates a call, and checks its role against the route.
func (s *Server) admit(rt route, c *call) (err error) {
	if c.caller, err = s.callerOf(c.r); err != nil {
		return err
	}
	if c.caller.Role != api.RoleAdmin && !slices.ContainsFunc(rt.roles, c.caller.Has) {
		if isLocalReader(c.caller) {
			return onlyReads(c.caller, rt)
		}
		if c.caller.Role == api.RoleHost {
			return api.Errorf(api.CodeForbidden, "this host's token, %s, covers only its own node; run this on a server, or give --token-file one that may %s %s", c.caller.Name, rt.method, rt.path)
		}
		return api.Errorf(api.CodeForbidden, "token %q has role %s, and %s %s takes one of %v", c.caller.Name, c.caller.Role, rt.method, rt.path, append([]api.Role{api.RoleAdmin}, rt.roles...))
	}
	return nil
}

// mayUseNode checks the limits of node and workload tokens.
func (c *call) mayUseNode(name string) error {
	if !c.caller.AllowsNode(name) {
		return api.Errorf(api.CodeForbidden, "token %q is limited to the nodes %v", c.caller.Name, c.caller.Nodes)
	}
	return nil
}

// maySee reports whether the caller may read a claim.
func (c *call) maySee(claim api.Claim) bool {
	switch c.caller.Role {
	case api.RoleWorkload:
		return c.caller.Keeps(claim)
	case api.RoleNode, api.RoleHost:
		return c.caller.AllowsNode(claim.Node)
	case api.RoleAccess:
		within, allowed := c.caller.Within(claim.Service)
		return allowed && slices.ContainsFunc(claim.Ports, func(p api.Port) bool { return within.AllowsRange(p.Range) })
	}
	return true
}

// checkLocal protects a server without a token from web pages. A page can make
// a browser call loopback, directly or by pointing its own name there, but it
// cannot hide its Origin or choose another Host.
func checkLocal(r *http.Request) error {
	if !loopback.Is((&url.URL{Host: r.Host}).Hostname()) {
		return api.Errorf(api.CodeForbidden, "this server has no token, so it answers only as localhost or a loopback address, not as %.100q; to serve others, give it --token-file", r.Host)
	}
	if origin := r.Header.Get("Origin"); origin != "" {
		if u, err := url.Parse(origin); err != nil || u.Host != r.Host {
			return api.Errorf(api.CodeForbidden, "this server has no token, so it refuses requests from the web page at %.100q", origin)
		}
	}
	return nil
}
