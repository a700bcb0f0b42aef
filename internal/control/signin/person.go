package signin

import (
	"net/url"
	"strings"
	"unicode"

	"github.com/berth/berth/api"
)

// Person is somebody whom the provider has vouched for.
type Person struct {
	// Name has an @, so it is no token's.
	Name   string
	Groups []string
}

// claims are what a provider says of a person, as JSON has it.
type claims map[string]any

func (c claims) person(settings api.Provider) (p Person, err error) {
	p.Name, _ = c[settings.NameClaim].(string)
	// Some providers write the flag as text.
	unverified := c["email_verified"] == false || c["email_verified"] == "false"
	switch {
	case p.Name == "":
		return p, refused("the provider gives no claim %q to name the person by; an admin can set scopes or nameClaim", settings.NameClaim)
	case settings.NameClaim == "email" && unverified:
		return p, refused("the provider has not verified the address %.100q", p.Name)
	case len(p.Name) > api.MaxName || strings.ContainsFunc(p.Name, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }):
		return p, refused("the name %.100q is too long, or has a space or a hidden character; an admin can set another nameClaim", p.Name)
	case !strings.Contains(p.Name, "@"):
		issuer, _ := url.Parse(settings.Issuer) // it has been checked
		p.Name += "@" + issuer.Hostname()
	}
	switch groups := c[settings.GroupsClaim].(type) {
	case string:
		p.Groups = []string{groups}
	case []any:
		for _, group := range groups {
			if name, ok := group.(string); ok {
				p.Groups = append(p.Groups, name)
			}
		}
	}
	return p, nil
}
