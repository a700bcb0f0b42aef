// Package signin is the servers' side of OpenID Connect's code flow. It keeps
// nothing about an attempt: the state, the nonce and the PKCE verifier all follow
// from one secret that the caller holds. So any server can finish what another
// began, and a stranger has nothing to fill.
package signin

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/oauth2"
	"golang.org/x/sync/semaphore"

	"github.com/berth/berth/api"
)

const (
	// mostCalls is how many requests may be talking to the provider at once.
	mostCalls = 32
	// patience is less than the page's and the client's, so that they hear whose fault it is.
	patience = 7 * time.Second
	// rediscoverAfter is how long the provider's description of itself is used.
	rediscoverAfter = 10 * time.Minute
)

// Provider talks to whichever provider a call's settings name.
type Provider struct {
	calls *semaphore.Weighted
	last  atomic.Pointer[discovered]
}

// discovered is a provider's description of itself. It keeps the keys, and fetches them again for a token that none fits.
type discovered struct {
	*oidc.Provider
	issuer, ca string
	client     *http.Client
	at         time.Time
}

// New returns a Provider that has asked nobody yet.
func New() *Provider { return &Provider{calls: semaphore.NewWeighted(mostCalls)} }

// derive returns one of the values of an attempt. None gives the secret away.
func derive(purpose, secret string) string {
	sum := sha256.Sum256([]byte(purpose + " " + secret))
	return base64.RawURLEncoding.EncodeToString(sum[:])
}

// PortOf returns the loopback port that waits for the answer with this state, or 0 if the page does.
func PortOf(state string) uint16 {
	_, text, _ := strings.Cut(state, ".")
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0
	}
	return uint16(port)
}

func stateOf(secret string, port uint16) string {
	return fmt.Sprintf("%s.%d", derive("state", secret), port)
}

// Begin starts an attempt.
func (p *Provider) Begin(ctx context.Context, settings api.Provider, port uint16) (attempt api.SignInAttempt, err error) {
	err = p.with(ctx, settings, func(_ context.Context, d *discovered) error {
		attempt.Secret = rand.Text()
		attempt.State = stateOf(attempt.Secret, port)
		attempt.URL = d.config(settings).AuthCodeURL(attempt.State, oidc.Nonce(derive("nonce", attempt.Secret)), oauth2.S256ChallengeOption(derive("verifier", attempt.Secret)))
		return nil
	})
	return attempt, err
}

// Finish redeems the provider's answer, and returns who has signed in.
func (p *Provider) Finish(ctx context.Context, settings api.Provider, answer api.SignInAnswer) (person Person, err error) {
	if answer.Secret == "" || answer.State != stateOf(answer.Secret, PortOf(answer.State)) {
		return person, refused("the provider's answer has the state of another attempt")
	}
	err = p.with(ctx, settings, func(ctx context.Context, d *discovered) error {
		token, err := d.config(settings).Exchange(ctx, answer.Code, oauth2.VerifierOption(derive("verifier", answer.Secret)))
		if denied, ok := errors.AsType[*oauth2.RetrieveError](err); ok && denied.ErrorCode != "" && denied.Response.StatusCode < http.StatusInternalServerError {
			return refused("the provider refused the code: %.60s: %.200s", denied.ErrorCode, denied.ErrorDescription)
		} else if err != nil {
			return unreachable(settings, err)
		}
		raw, _ := token.Extra("id_token").(string) // a missing one fails the check
		id, err := d.Verifier(&oidc.Config{ClientID: settings.ClientID}).Verify(ctx, raw)
		if err != nil {
			return refused("the provider's ID token is not valid: %.300v", err)
		}
		if id.Nonce != derive("nonce", answer.Secret) {
			return refused("the provider's ID token has the nonce of another attempt")
		}
		all, err := d.claims(ctx, settings, id, token)
		if err == nil {
			person, err = all.person(settings)
		}
		return err
	})
	return person, err
}

// claims returns those of an ID token. Many providers give the name and the groups only when asked for them.
func (d *discovered) claims(ctx context.Context, settings api.Provider, id *oidc.IDToken, token *oauth2.Token) (all claims, err error) {
	if err := id.Claims(&all); err != nil {
		return nil, refused("the provider's ID token cannot be read: %v", err)
	}
	if all[settings.NameClaim] != nil && all[settings.GroupsClaim] != nil || d.UserInfoEndpoint() == "" {
		return all, nil
	}
	info, err := d.UserInfo(ctx, oauth2.StaticTokenSource(token))
	if err != nil {
		return nil, unreachable(settings, err)
	}
	if info.Subject != id.Subject {
		return nil, refused("the provider describes another person than its ID token does")
	}
	if err := info.Claims(&all); err != nil {
		return nil, refused("the provider's description of the person cannot be read: %v", err)
	}
	return all, nil
}

// with runs a conversation with the provider, within the limits of time and number.
func (p *Provider) with(ctx context.Context, settings api.Provider, talk func(context.Context, *discovered) error) error {
	if !p.calls.TryAcquire(1) {
		return api.Errorf(api.CodeUnavailable, "this server has %d sign-ins under way; try again in a moment", mostCalls)
	}
	defer p.calls.Release(1)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	d := p.last.Load()
	if d == nil || d.issuer != settings.Issuer || d.ca != settings.CA || time.Since(d.at) > rediscoverAfter {
		d = &discovered{issuer: settings.Issuer, ca: settings.CA, client: clientFor(settings.CA), at: time.Now()}
		var err error
		if d.Provider, err = oidc.NewProvider(oidc.ClientContext(ctx, d.client), settings.Issuer); err != nil {
			d.client.CloseIdleConnections()
			return unreachable(settings, err)
		}
		p.last.Store(d)
	}
	return talk(oidc.ClientContext(ctx, d.client), d)
}

func clientFor(ca string) *http.Client {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: time.Minute, TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12}}
	if ca != "" {
		transport.TLSClientConfig.RootCAs = x509.NewCertPool()
		transport.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(ca))
	}
	return &http.Client{Transport: transport, Timeout: patience}
}

func (d *discovered) config(settings api.Provider) *oauth2.Config {
	var offered struct {
		Scopes []string `json:"scopes_supported"`
	}
	_ = d.Claims(&offered) // a provider need not list any
	scopes := settings.Scopes
	if len(scopes) == 0 {
		if scopes = []string{"email", "profile"}; slices.Contains(offered.Scopes, "groups") {
			scopes = append(scopes, "groups")
		}
	}
	return &oauth2.Config{
		ClientID: settings.ClientID, ClientSecret: settings.ClientSecret, Endpoint: d.Endpoint(),
		RedirectURL: settings.URL + api.SignedInPath, Scopes: append([]string{oidc.ScopeOpenID}, scopes...),
	}
}

func refused(format string, args ...any) error {
	return api.Errorf(api.CodeUnauthenticated, "the sign-in failed: "+format, args...)
}

func unreachable(settings api.Provider, err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return api.Errorf(api.CodeUnavailable, "the sign-in provider %s did not answer within %s", settings.Issuer, patience)
	}
	return api.Errorf(api.CodeUnavailable, "the sign-in provider %s cannot be used now: %.300v", settings.Issuer, err)
}
