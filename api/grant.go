package api

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// Me, as a source of a grant, is the address from which the server gets the request.
const Me Source = "me"

// IsMe reports whether the source is [Me], however it is spelt.
func (s Source) IsMe() bool { return strings.EqualFold(strings.TrimSpace(string(s)), string(Me)) }

// Tenant returns whom a claim is held for. That is its owner, except that the
// hosts of a cluster all run the admin's workloads, each under its own token.
func Tenant(owner, node string) string {
	if owner == HostToken(node) {
		return AdminToken
	}
	return owner
}

// Covers reports whether the grant is for a claim. It is not for a later holder
// of the claim's name, nor for another tenant's claim of the service.
func (g Grant) Covers(c Claim) bool {
	if g.Service == "" {
		return c.Name == g.Claim && c.UID == g.UID
	}
	return c.Service == g.Service && slices.Contains(g.Tenants, Tenant(c.Owner, c.Node))
}

// Ports returns those of a claim that the grant opens.
func (g Grant) Ports(c Claim) []Port {
	if !g.Covers(c) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(c.Ports), func(p Port) bool {
		return p.HostPort == 0 || c.Shut(p) || !g.HoldsIn(p.Range) || g.Port != "" && !slices.Contains(p.Names(), g.Port)
	})
}

// HoldsIn reports whether the grant may open ports of a range.
func (g Grant) HoldsIn(rangeName string) bool { return allows(g.Ranges, rangeName) }

// InRanges gives the grant's limit as words to put after its port, as in " in tools". Without one, it is empty.
func (g Grant) InRanges() string {
	if len(g.Ranges) == 0 {
		return ""
	}
	return " in " + strings.Join(g.Ranges, ",")
}

// Ends returns when the last of the grant's connections is cut.
func (g Grant) Ends() time.Time { return g.Expires.Add(time.Duration(g.KeepOpen)) }

// Subject says what the grant is for, as in "arena-1" or "service arena".
func (g Grant) Subject() string {
	if g.Service != "" {
		return "service " + g.Service
	}
	return g.Claim
}

// DefaultName is the same whenever a request is repeated. [Me] is another source for each caller and address.
func (g Grant) DefaultName(caller string, address netip.Addr) string {
	identity := fmt.Append(nil, g.From)
	if slices.ContainsFunc(g.From, Source.IsMe) {
		identity = fmt.Append(identity, caller, address)
	}
	sum := sha256.Sum256(append(identity, g.Service...))
	return fmt.Sprintf("%.170s.%s.%x", g.Claim+g.Service, cmp.Or(g.Port, "all"), sum[:3])
}

// Normalize checks everything that needs no knowledge of the cluster. The server has replaced [Me] by then.
func (g Grant) Normalize() (Grant, error) {
	var err error
	g.Tenants, g.Ranges, g.Warnings, g.Status = nil, nil, nil, nil
	g.From, err = normalizeSources(g.From, MaxGrantSources)
	if err == nil && g.For == 0 {
		err = invalid("for", "a grant must end; give it a time, such as 2h")
	}
	if g.Port != "" {
		err = cmp.Or(err, atField("port", CheckShortName("port", g.Port)))
	}
	if err == nil && g.KeepOpen != 0 && (g.KeepOpen < Duration(time.Second) || g.KeepOpen > MaxAccessFor) {
		err = invalid("keepOpen", "keepOpen %s is not between 1s and %s", g.KeepOpen, MaxAccessFor)
	}
	return g, cmp.Or(atField("name", CheckName("grant", g.Name)), g.checkSubject(), err, checkTerms(g.For, g.Reason))
}

func (g Grant) checkSubject() error {
	switch {
	case g.Service == "":
		return atField("claim", CheckName("claim", g.Claim))
	case g.Claim != "" || g.UID != "":
		return invalid("service", "a grant is for a claim or for a service; give one of them, and a uid only with a claim")
	}
	return atField("service", CheckName("service", g.Service))
}
