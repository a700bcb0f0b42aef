package api

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"time"
	"unicode"
)

// Limits of grants and bans.
const (
	// MaxAccessFor is the longest that one may last, about ten years.
	MaxAccessFor = Duration(10 * 365 * 24 * time.Hour)
	// MaxGrantSources is how many networks one grant may have, and how many a
	// token of role access may have open on one claim.
	MaxGrantSources = 16
	// WidestGrant4 and WidestGrant6 are the shortest prefixes that role access may grant to.
	WidestGrant4 = 24
	WidestGrant6 = 56
	// MaxReason is in bytes.
	MaxReason = 200
)

// Grant opens the ports of one claim, or of a service's claims, to further sources, for a time.
type Grant struct {
	Name  string `json:"name,omitempty"`
	Claim string `json:"claim,omitempty"`
	// Service, in place of Claim, means every claim of the service, present and future.
	Service string `json:"service,omitempty"`
	// UID is the claim's. Left out, it is that of the claim that has the name now.
	UID string `json:"uid,omitempty"`
	// Port names one of the claim's ports. Left out, all but one behind a sidecar are meant.
	Port string   `json:"port,omitempty"`
	From []Source `json:"from"`
	For  Duration `json:"for"`
	// KeepOpen is how much longer the TCP connections may last that are open when For is over.
	KeepOpen Duration `json:"keepOpen,omitzero"`
	Reason   string   `json:"reason,omitempty"`

	// The server sets the fields below, and ignores them in a request.

	// Tenants are those who had the Service when the grant was made. It covers no other's claims.
	Tenants []string `json:"tenants,omitempty"`
	// Ranges, if set, are the only ones in which a grant for a service opens ports.
	Ranges []string `json:"ranges,omitempty"`
	// Warnings, in the reply to a request with [Me], say why the node may see another address.
	Warnings []string `json:"warnings,omitempty"`

	Node    string    `json:"node,omitempty"`
	Owner   string    `json:"owner,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`

	Status *AccessStatus `json:"status,omitempty"`
}

// Ban shuts sources out of one range or all, whatever else allows them.
type Ban struct {
	Name string `json:"name,omitempty"`
	// From has up to MaxNetworks in a request. The server stores more than MaxSources as a Source.
	From []Source `json:"from" required:"false"`
	// Source, in place of From, names a [NamedSource] that has them.
	Source string `json:"source,omitempty"`
	// Range left out means all ranges.
	Range string `json:"range,omitempty"`
	// For left out means until the ban is removed.
	For    Duration `json:"for,omitzero"`
	Reason string   `json:"reason,omitempty"`

	// The server sets the fields below, and ignores them in a request.

	// Size counts the networks of Source. A watch leaves it out.
	Size    int       `json:"size,omitzero"`
	Owner   string    `json:"owner,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`

	Status *AccessStatus `json:"status,omitempty"`
}

// Normalize checks everything that needs no knowledge of the cluster.
func (b Ban) Normalize() (Ban, error) {
	var err error
	b.Size, b.Status = 0, nil
	switch {
	case b.IsPart():
		err = invalid("name", "the name %s would be taken for a part of list %s, as earlier releases stored it; give another, and send a long list whole", b.Name, b.List())
	case b.Source == "":
		b.From, err = normalizeSources(b.From, MaxNetworks)
	case len(b.From) > 0:
		err = invalid("source", "give from or source, not both")
	default:
		err = atField("source", CheckName("source", b.Source))
	}
	if b.Range != "" {
		err = cmp.Or(err, atField("range", CheckShortName("range", b.Range)))
	}
	return b, cmp.Or(atField("name", CheckName("ban", b.Name)), err, checkTerms(b.For, b.Reason))
}

// partSuffix ends the name of each part of a long list, after the first, as earlier releases stored it.
var partSuffix = regexp.MustCompile(`\.part\d+$`)

// List returns the name of the list that the ban is, or is a part of.
func (b Ban) List() string { return partSuffix.ReplaceAllString(b.Name, "") }

// IsPart reports whether the ban is such a part. The servers merge those.
func (b Ban) IsPart() bool { return strings.Contains(b.Name, ".part") && b.List() != b.Name }

func normalizeSources(given []Source, limit int) ([]Source, error) {
	if len(given) == 0 || len(given) > limit {
		return nil, invalid("from", "from has %d sources; give from 1 to %d addresses or CIDRs", len(given), limit)
	}
	sources := make([]Source, len(given))
	for i, s := range given {
		if _, err := s.Prefixes(); err != nil {
			return nil, within(err, fmt.Sprintf("from[%d]", i), "")
		}
		sources[i] = Source(strings.ToLower(strings.TrimSpace(string(s))))
	}
	return sources, nil
}

func checkTerms(lasts Duration, reason string) error {
	if lasts != 0 && (lasts < Duration(time.Second) || lasts > MaxAccessFor) {
		return invalid("for", "for %s is not between 1s and %s", lasts, MaxAccessFor)
	}
	if len(reason) > MaxReason || strings.ContainsFunc(reason, unicode.IsControl) {
		return invalid("reason", "a reason is one line of at most %d bytes", MaxReason)
	}
	return nil
}

func atField(field string, err error) error {
	if err == nil {
		return nil
	}
	return within(err, field, "")
}

// PerSource limits what one caller may send to the ports of a range on one
// node. A caller is an IPv4 address, or an IPv6 /64. Zero means no limit.
type PerSource struct {
	// Flows counts tracked TCP connections and UDP flows.
	Flows            int `json:"flows,omitzero"`
	PacketsPerSecond int `json:"packetsPerSecond,omitzero"`
}

// String gives the limits in words.
func (p PerSource) String() string {
	var parts []string
	if p.Flows > 0 {
		parts = append(parts, fmt.Sprintf("%d flows", p.Flows))
	}
	if p.PacketsPerSecond > 0 {
		parts = append(parts, fmt.Sprintf("%d packets a second", p.PacketsPerSecond))
	}
	return cmp.Or(strings.Join(parts, " and "), "none")
}

// Looser reports whether p lets a caller send anything that than does not.
func (p PerSource) Looser(than PerSource) bool {
	looser := func(a, b int) bool { return b > 0 && (a == 0 || a > b) }
	return looser(p.Flows, than.Flows) || looser(p.PacketsPerSecond, than.PacketsPerSecond)
}

func (r Range) validateAccess() error {
	const most = 100_000_000
	switch limits := r.PerSource; {
	case min(limits.Flows, limits.PacketsPerSecond) < 0 || max(limits.Flows, limits.PacketsPerSecond) > most:
		return invalid("perSource", "a limit in perSource is not between 1 and %d", most)
	case r.Grantable != 0 && (r.Grantable < Duration(time.Second) || r.Grantable > MaxAccessFor):
		return invalid("grantable", "grantable %s is not between 1s and %s", r.Grantable, MaxAccessFor)
	}
	return nil
}

// Until says when a grant or ban ends.
func Until(expires time.Time) string {
	if expires.IsZero() {
		return "removed"
	}
	return expires.UTC().Format(time.RFC3339)
}
