package api

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"net/netip"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"time"
)

// Limits of sign-ins.
const (
	// DefaultSignInFor is how long one lasts, unless the [Provider] says otherwise.
	DefaultSignInFor = Duration(12 * time.Hour)
	// MaxSignIns is how many one person may have. A further one ends the oldest.
	MaxSignIns = 8
	// SignedInPath is where on a server the provider sends a person back to.
	SignedInPath = "/signed-in"
)

// Settings are what a cluster has besides its sources, ranges and service policies.
type Settings struct {
	SignIn *Provider `json:"signIn,omitzero"`
	// TrustedProxies are those whose X-Forwarded-For says who is calling.
	TrustedProxies []Source `json:"trustedProxies,omitzero"`
}

// Provider says how people sign in through OpenID Connect, and what they may then do.
type Provider struct {
	Issuer   string `json:"issuer"`
	ClientID string `json:"clientID"`
	// ClientSecret is in no reply. A public client has none.
	ClientSecret string `json:"clientSecret,omitempty"`
	// CA, in PEM, replaces the system's for calls to the provider.
	CA string `json:"ca,omitempty"`
	// URL is where people reach the servers.
	URL string `json:"url"`
	// Scopes are asked for besides openid. Left out, they are email, profile, and groups if the provider has that.
	Scopes []string `json:"scopes,omitempty"`
	// NameClaim and GroupsClaim are email and groups if left out.
	NameClaim   string `json:"nameClaim,omitempty"`
	GroupsClaim string `json:"groupsClaim,omitempty"`
	// For is how long a sign-in lasts.
	For    Duration `json:"for,omitzero"`
	Groups []Group  `json:"groups"`
}

// Group says what the members of one of the provider's groups may do. A group may be listed more than once.
type Group struct {
	Name string `json:"name"`
	// Role is admin, access or reader.
	Role Role `json:"role"`
	// Ranges and Services limit role access; empty means any.
	Ranges   []string `json:"ranges,omitempty"`
	Services []string `json:"services,omitempty"`
}

// SignIn is one time that a person has signed in.
type SignIn struct {
	Person string `json:"person"`
	Issuer string `json:"issuer"`
	// Groups are those of the person's groups that were mapped at the time.
	Groups  []string  `json:"groups"`
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires"`
	// Role, in a listing, is what it gives under the present settings. If it gives none, Problem says why.
	Role    Role   `json:"role,omitempty"`
	Problem string `json:"problem,omitempty"`
}

// SignInOffer says whether people can sign in, and at which address of the servers.
type SignInOffer struct {
	// Both are empty where they cannot.
	Issuer string `json:"issuer,omitempty"`
	URL    string `json:"url,omitempty"`
}

// SignInStart asks to begin a sign-in.
type SignInStart struct {
	// Port, if set, is where on the browser's 127.0.0.1 the provider's answer is passed on to. Otherwise it goes to the page.
	Port int `json:"port,omitzero"`
}

// SignInAttempt is a sign-in that has begun. Only the caller remembers it.
type SignInAttempt struct {
	// URL is for the browser.
	URL string `json:"url"`
	// State comes back with the provider's answer.
	State string `json:"state"`
	// Secret proves later that the answer is for this caller.
	Secret string `json:"secret"`
}

// SignInAnswer finishes an attempt, on any server.
type SignInAnswer struct {
	// Secret is the attempt's. State and Code are from the provider's answer.
	Secret string `json:"secret"`
	State  string `json:"state"`
	Code   string `json:"code"`
}

// Normalize checks the settings, and fills in their defaults.
func (s Settings) Normalize() (Settings, error) {
	for i, proxy := range s.TrustedProxies {
		networks, err := proxy.Prefixes()
		if err == nil && networks[0].Bits() == 0 {
			err = Errorf(CodeInvalid, "to trust %s would let every caller choose its address; name the proxies", proxy)
		}
		if err != nil {
			return s, within(err, fmt.Sprintf("trustedProxies[%d]", i), "trustedProxies")
		}
	}
	if s.SignIn == nil {
		return s, nil
	}
	p := *s.SignIn
	p.URL, p.For = strings.TrimSuffix(p.URL, "/"), cmp.Or(p.For, DefaultSignInFor)
	p.NameClaim, p.GroupsClaim = cmp.Or(p.NameClaim, "email"), cmp.Or(p.GroupsClaim, "groups")
	s.SignIn = &p
	return s, atField("signIn", p.validate())
}

func (p Provider) validate() error {
	if err := cmp.Or(checkWebAddress("issuer", p.Issuer), checkWebAddress("url", p.URL)); err != nil {
		return err
	}
	switch {
	case strings.Count(p.URL, "/") > 2:
		return invalid("url", "url %.200q has a path, but the servers answer at the root; write only the scheme and the host", p.URL)
	case p.ClientID == "":
		return invalid("clientID", "clientID is missing; register Berth with the provider, with the redirect URI %s", p.URL+SignedInPath)
	case p.CA != "" && !x509.NewCertPool().AppendCertsFromPEM([]byte(p.CA)):
		return invalid("ca", "the provider's CA has no certificate in PEM")
	case p.For < Duration(time.Second) || p.For > MaxAccessFor:
		return invalid("for", "for %s is not between 1s and %s", p.For, MaxAccessFor)
	case len(p.Groups) == 0:
		return invalid("groups", "groups is empty, so nobody could sign in; map one, as in {name: developers, role: access}")
	}
	for i, g := range p.Groups {
		if err := g.validate(); err != nil {
			return within(err, fmt.Sprintf("groups[%d]", i), fmt.Sprintf("group %.100q", g.Name))
		}
	}
	return nil
}

func checkWebAddress(field, text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Host == "" || u.User != nil || strings.ContainsAny(text, "?#") {
		return invalid(field, "%s %.200q is not an address such as https://example.com", field, text)
	}
	address, _ := netip.ParseAddr(u.Hostname()) // zero for a name
	if local := address.IsLoopback() || u.Hostname() == "localhost"; u.Scheme != "https" && (u.Scheme != "http" || !local) {
		return invalid(field, "%s %.200q must start with https://; http is only for loopback", field, text)
	}
	return nil
}

func (g Group) validate() error {
	switch {
	case g.Name == "":
		return invalid("name", "the name is missing")
	case g.Role != RoleAdmin && g.Role != RoleAccess && g.Role != RoleReader:
		return invalid("role", "role %.40q is not admin, access or reader", g.Role)
	case g.Role != RoleAccess && len(g.Ranges)+len(g.Services) > 0:
		return invalid("role", "role %s cannot be limited to ranges or services; role access can", g.Role)
	}
	return cmp.Or(checkNames("range", g.Ranges), checkNames("service", g.Services))
}

// Changes says how next differs from s.
func (s Settings) Changes(next Settings) (changes []Change[string]) {
	if !reflect.DeepEqual(s.SignIn, next.SignIn) {
		changes = append(changes, Change[string]{"signIn", s.SignIn.describe(), next.SignIn.describe()})
	}
	list := func(proxies []Source) *string {
		if len(proxies) == 0 {
			return nil
		}
		return new(fmt.Sprintf("X-Forwarded-For is believed from %v", proxies))
	}
	if !slices.Equal(s.TrustedProxies, next.TrustedProxies) {
		changes = append(changes, Change[string]{"trustedProxies", list(s.TrustedProxies), list(next.TrustedProxies)})
	}
	return changes
}

func (p *Provider) describe() *string {
	if p == nil {
		return nil
	}
	text := fmt.Sprintf("people sign in at %s for %s, and come back to %s", p.Issuer, p.For, p.URL+SignedInPath)
	for _, g := range p.Groups {
		text += fmt.Sprintf("; group %s has role %s", g.Name, g.Role)
		if len(g.Ranges) > 0 {
			text += fmt.Sprintf(" in %v", g.Ranges)
		}
		if len(g.Services) > 0 {
			text += fmt.Sprintf(" for %v", g.Services)
		}
	}
	return &text
}

// Mapped returns those of a person's groups that give anything.
func (p Provider) Mapped(groups []string) (mapped []string) {
	for _, g := range p.Groups {
		if slices.Contains(groups, g.Name) && !slices.Contains(mapped, g.Name) {
			mapped = append(mapped, g.Name)
		}
	}
	return mapped
}

// TokenOf returns what a sign-in may do under the present mapping, and whether that is anything.
func (p Provider) TokenOf(in SignIn) (Token, bool) {
	t, roles := Token{Name: in.Person, Created: in.Created, Expires: in.Expires}, map[Role]bool{}
	for _, g := range p.Groups {
		if in.Issuer == p.Issuer && slices.Contains(in.Groups, g.Name) {
			if roles[g.Role] = true; g.Role == RoleAccess {
				t.Groups = append(t.Groups, g)
			}
		}
	}
	switch {
	case roles[RoleAdmin]:
		t.Role, t.Groups = RoleAdmin, nil
	case roles[RoleReader]:
		t.Role = RoleReader
	case roles[RoleAccess]:
		t.Role, t.Ranges, t.Services = RoleAccess, widest(t.Groups, func(g Group) []string { return g.Ranges }), t.GrantServices()
	}
	return t, t.Role != ""
}

// widest joins one limit of several groups. Empty means any.
func widest(groups []Group, limit func(Group) []string) (names []string) {
	for _, g := range groups {
		if len(limit(g)) == 0 {
			return nil
		}
		names = append(names, limit(g)...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// GrantServices returns the services for which the token may make grants. Empty means any.
func (t Token) GrantServices() []string {
	if len(t.Groups) == 0 {
		return t.Services
	}
	return widest(t.Groups, func(g Group) []string { return g.Services })
}

// Within returns the token with only the ranges that it has for a service, and whether it has the service.
func (t Token) Within(service string) (Token, bool) {
	if len(t.Groups) == 0 {
		return t, t.AllowsService(service)
	}
	groups := slices.DeleteFunc(slices.Clone(t.Groups), func(g Group) bool { return !allows(g.Services, service) })
	t.Ranges = widest(groups, func(g Group) []string { return g.Ranges })
	return t, len(groups) > 0
}
