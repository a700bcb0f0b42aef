package server

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/signin"
)

// signInBytes limits the body of a caller who has no token yet.
const signInBytes = 16 << 10

// signInSecretPrefix tells the secret of a sign-in from a token's, also once the sign-in is forgotten.
const signInSecretPrefix = "berth_person_"

func (s *Server) signInRoutes() []route {
	return []route{
		get(route{path: "/v1/sign-in", summary: "Tell whether people can sign in, and where", public: true}, s.offerSignIn),
		exchange(route{method: http.MethodPost, path: "/v1/sign-in", summary: "Begin to sign in", public: true}, s.beginSignIn),
		{method: http.MethodGet, path: api.SignedInPath, public: true, handle: passAnswerOn},
		exchange(route{method: http.MethodPost, path: "/v1/sign-ins", summary: "Finish signing in; only this reply has the secret", public: true, creates: true}, s.finishSignIn),
		{method: http.MethodDelete, path: "/v1/sign-in", summary: "End the caller's own sign-in", roles: []api.Role{api.RoleAccess, api.RoleReader}, handle: s.signOut},
		get(route{path: "/v1/sign-ins", summary: "List who is signed in"}, s.listSignIns),
		{method: http.MethodDelete, path: "/v1/sign-ins/{name}", summary: "End all of a person's sign-ins", query: withGrants(), handle: s.endSignIns},
	}
}

// settings returns the cluster's, as far as this server knows. A caller without a token cannot make it ask the store.
func (s *Server) settings() (settings api.Settings) {
	s.registry.View(func(state *ledger.State) { settings = state.Settings() })
	return settings
}

func (s *Server) signInSettings() (api.Provider, error) {
	if err := s.registry.Ready(); err != nil {
		return api.Provider{}, err
	}
	if p := s.settings().SignIn; p != nil {
		return *p, nil
	}
	return api.Provider{}, api.Errorf(api.CodeNotFound, "nobody can sign in here; an admin can add signIn to berth.yaml, or make you a token")
}

func (s *Server) offerSignIn(*call) (offer api.SignInOffer, err error) {
	if p := s.settings().SignIn; p != nil {
		offer = api.SignInOffer{Issuer: p.Issuer, URL: p.URL}
	}
	return offer, s.registry.Ready()
}

func (s *Server) beginSignIn(c *call, start api.SignInStart) (api.SignInAttempt, error) {
	if start.Port < 0 || start.Port > api.MaxPort {
		return api.SignInAttempt{}, api.Errorf(api.CodeInvalid, "port %d is not a number from 1 to %d", start.Port, api.MaxPort).At("port")
	}
	settings, err := s.signInSettings()
	if err != nil {
		return api.SignInAttempt{}, err
	}
	c.w.Header().Set("Cache-Control", "no-store")
	attempt, err := s.provider.Begin(c.r.Context(), settings, uint16(start.Port))
	s.logProviderTrouble(err)
	return attempt, err
}

// logProviderTrouble writes at most a line a second, since callers without a token cause these.
func (s *Server) logProviderTrouble(err error) {
	if now := time.Now().Unix(); api.CodeOf(err) == api.CodeUnavailable && s.providerLogged.Swap(now) != now {
		s.log.Warn("a sign-in failed", "error", err)
	}
}

// passAnswerOn sends the browser on to whoever began the attempt: the page, or
// berth login on the browser's own host. The code is useless without their secret.
func passAnswerOn(c *call) error {
	answer := url.Values{}
	for _, name := range []string{"code", "state", "error", "error_description"} {
		if value := c.param(name); value != "" {
			answer.Set(name, value)
		}
	}
	to := "/#signed-in?"
	if port := signin.PortOf(answer.Get("state")); port != 0 {
		to = fmt.Sprintf("http://127.0.0.1:%d%s?", port, api.SignedInPath)
	}
	c.w.Header().Set("Cache-Control", "no-store")
	c.w.Header().Set("Location", to+answer.Encode())
	c.w.WriteHeader(http.StatusSeeOther)
	return nil
}

func (s *Server) finishSignIn(c *call, answer api.SignInAnswer) (api.Token, error) {
	settings, err := s.signInSettings()
	if err != nil {
		return api.Token{}, err
	}
	person, err := s.provider.Finish(c.r.Context(), settings, answer)
	if err != nil {
		s.logProviderTrouble(err)
		return api.Token{}, err
	}
	now := time.Now().UTC()
	in := api.SignIn{Person: person.Name, Issuer: settings.Issuer, Groups: settings.Mapped(person.Groups), Created: now, Expires: now.Add(time.Duration(settings.For))}
	token, mapped := settings.TokenOf(in)
	if c.caller = token; !mapped {
		s.audit(c, "sign-in refused: no group is mapped", "groups", fmt.Sprintf("%.500s", strings.Join(person.Groups, ",")))
		if len(person.Groups) == 0 {
			return api.Token{}, api.Errorf(api.CodeForbidden, "%s is in no group, by the provider's claim %q; ask an admin to check the account, and groupsClaim", person.Name, settings.GroupsClaim)
		}
		return api.Token{}, api.Errorf(api.CodeForbidden, "%s is in no group that may use Berth; ask an admin, who finds your groups in the server's log", person.Name)
	}
	token.Secret = signInSecretPrefix + rand.Text()
	if err := s.registry.PutSignIn(c.r.Context(), in, token.Secret); err != nil {
		return api.Token{}, err
	}
	s.audit(c, "signed in", "role", token.Role, "groups", in.Groups, "until", in.Expires)
	c.createdIf(true)
	c.w.Header().Set("Cache-Control", "no-store")
	return token, nil
}

func (s *Server) signOut(c *call) error {
	if c.caller.SignIn == "" {
		return api.Errorf(api.CodeInvalid, "%q is a token, and no sign-in; an admin can revoke it", c.caller.Name)
	}
	if _, err := s.registry.EndSignIns(c.r.Context(), c.caller.Name, c.caller.SignIn); err != nil {
		return err
	}
	s.audit(c, "signed out")
	c.w.WriteHeader(http.StatusNoContent)
	return nil
}

func (s *Server) listSignIns(c *call) (list api.List[api.SignIn], err error) {
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) { list.Items = state.SignIns(time.Now()) })
	return list, err
}

func (s *Server) endSignIns(c *call) error {
	person := c.name()
	if !strings.Contains(person, "@") {
		return api.Errorf(api.CodeInvalid, "%.100q is no person's name, since it has no @; list them with: berth sign-ins", person).At("name")
	}
	err := s.endWithGrants(c, person, func() error {
		existed, err := s.registry.EndSignIns(c.r.Context(), person, "")
		if err == nil && existed {
			s.audit(c, "sign-ins ended", "person", person)
		}
		return err
	})
	if err == nil {
		c.w.WriteHeader(http.StatusNoContent)
	}
	return err
}
