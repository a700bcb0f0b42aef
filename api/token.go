package api

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Role says what a token may do.
type Role string

// The roles.
const (
	RoleAdmin    Role = "admin"    // everything
	RoleAdapter  Role = "adapter"  // nodes, and its own claims, observed ones too
	RoleWorkload Role = "workload" // its own claims
	RoleNode     Role = "node"     // its own node
	RoleHost     Role = "host"     // its own node, with the workloads and containers there
	RoleInvite   Role = "invite"   // becoming a host, once
	RoleAccess   Role = "access"   // grants, in grantable ranges
	RoleReader   Role = "reader"   // reading, but not tokens or backups
)

// AdminToken is the name of the token in a server's token file, and on a
// server without that file, of root and the server's own user.
const AdminToken = "admin"

// AnyNode, as the node of a node token, lets many agents share that token.
const AnyNode = "*"

// MinSecret is the least length of a secret that the caller chooses.
const MinSecret = 32

// Limits of a workload token. Past one, the answer is CodeQuotaExceeded.
const (
	// DefaultQuotaMiB is how much its claims may take, unless QuotaMiB is set.
	DefaultQuotaMiB = 64
	// MaxQuotaMiB is the largest QuotaMiB.
	MaxQuotaMiB = 1 << 20
	// MaxTokenWatches is how many watches it may have open on one server.
	MaxTokenWatches = 1000
)

// Token is a named credential.
type Token struct {
	Name string `json:"name"`
	Role Role   `json:"role"`
	// Nodes, Ranges and Services limit a workload token; empty means any. A
	// node token has exactly one node, or AnyNode. The last two limit role access too.
	Nodes    []string `json:"nodes,omitempty"`
	Ranges   []string `json:"ranges,omitempty"`
	Services []string `json:"services,omitempty"`
	// ForwardTo, if set, limits where a workload token forwards. The address must
	// also be in the node's own ForwardTo.
	ForwardTo []netip.Prefix `json:"forwardTo,omitempty"`
	// Hosts, if set, are the only host names for which a workload token's claims
	// may have Traefik routers. "*.example.com" stands for all below that name.
	Hosts []string `json:"hosts,omitempty"`
	// ManagedBy, which only ManagedByDocker may be, is for a workload token of one
	// node. It then makes that system's observed claims there, and no others.
	ManagedBy Manager `json:"managedBy,omitempty"`
	// QuotaMiB is how much a workload token's claims may take. Zero means DefaultQuotaMiB.
	QuotaMiB int `json:"quotaMiB,omitzero"`
	// Server marks an invite, or the host that has used it, that may become a server.
	Server bool `json:"server,omitzero"`
	// For, in a request, is how long the token lasts. The server turns it into Expires.
	For     Duration  `json:"for,omitzero"`
	Expires time.Time `json:"expires,omitzero"`
	Created time.Time `json:"created,omitzero"`
	// CreatedBy, which the server sets, names who made the token, or the invite with which its host joined.
	CreatedBy string `json:"createdBy,omitempty"`
	// SignIn is set for a person. It names the sign-in, and Name the person.
	SignIn string `json:"signIn,omitempty"`
	// Groups are a person's groups of role access. Each gives its ranges for its own services only.
	Groups []Group `json:"groups,omitempty"`
	// Secret is set only in the reply that creates the token, or in a request
	// that puts one. It must be random: the store keeps a plain hash of it.
	Secret string `json:"secret,omitempty"`
}

// HostToken returns the name of the credential of a node that has joined by an invite.
func HostToken(node string) string { return "host-" + node }

// Has reports whether the token may do what a role may. A host has two, and a person may.
func (t Token) Has(role Role) bool {
	return t.Role == role || t.Role == RoleHost && (role == RoleNode || role == RoleWorkload) || role == RoleAccess && len(t.Groups) > 0
}

// Keeps reports whether the token may read and change a claim. A host keeps all of its
// node's, and Docker's token also those that berth up made before there were tokens.
func (t Token) Keeps(c Claim) bool {
	inherited := t.ManagedBy != "" && c.ManagedBy == t.ManagedBy && c.Owner == AdminToken
	return t.Role == RoleAdmin || c.Owner == t.Name || (t.Role == RoleHost || inherited) && t.AllowsNode(c.Node)
}

// Ended reports whether the token's time is over.
func (t Token) Ended(now time.Time) bool { return !t.Expires.IsZero() && now.After(t.Expires) }

// AllowsNode reports whether the token's limits include the node.
func (t Token) AllowsNode(name string) bool { return allows(t.Nodes, name) || t.Nodes[0] == AnyNode }

// AllowsRange reports whether the token's limits include the range.
func (t Token) AllowsRange(name string) bool { return allows(t.Ranges, name) }

// AllowsService reports whether the token's limits include the service.
func (t Token) AllowsService(name string) bool { return allows(t.Services, name) }

// AllowsTarget reports whether the token's limits include forwarding to the address.
func (t Token) AllowsTarget(a netip.Addr) bool {
	return len(t.ForwardTo) == 0 || slices.ContainsFunc(t.ForwardTo, func(p netip.Prefix) bool { return p.Contains(a) })
}

// AllowsHost reports whether the token's limits include the host name.
func (t Token) AllowsHost(name string) bool {
	name = strings.ToLower(name)
	return len(t.Hosts) == 0 || slices.ContainsFunc(t.Hosts, func(limit string) bool {
		suffix, wild := strings.CutPrefix(limit, "*")
		return name == limit || wild && hostName.MatchString(name) && strings.HasSuffix(name, suffix)
	})
}

// hostName matches one in lower case, which may start with "*.".
var hostName = regexp.MustCompile(`^(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*$`)

func allows(limit []string, name string) bool { return len(limit) == 0 || slices.Contains(limit, name) }

// Validate checks a request for a token.
func (t Token) Validate() error {
	if err := CheckName("token", t.Name); err != nil {
		return within(err, "name", "")
	}
	if t.Name == AdminToken {
		return invalid("name", "the name %q belongs to the token in the servers' token file; choose another", t.Name)
	}
	if t.Secret != "" && (len(t.Secret) < MinSecret || len(t.Secret) > MaxName || strings.ContainsFunc(t.Secret, func(r rune) bool { return r <= ' ' || r > '~' })) {
		return invalid("secret", "a secret must have %d to %d random characters of ASCII, and no spaces", MinSecret, MaxName)
	}
	if err := t.validateWorkloadLimits(); err != nil {
		return err
	}
	switch {
	case t.For < 0 || t.For > MaxAccessFor:
		return invalid("for", "a token cannot last for %s; the most is %s", t.For, MaxAccessFor)
	case t.SignIn != "" || len(t.Groups) > 0:
		return invalid("groups", "only a person who has signed in has groups; limit a token with ranges and services")
	case t.Server && t.Role != RoleInvite && t.Role != RoleHost:
		return invalid("server", "role %.40q cannot become a server; make an invite: berth invite --as server", t.Role)
	}
	switch t.Role {
	case RoleWorkload:
	case RoleHost:
		if len(t.Nodes) != 1 || len(t.Ranges)+len(t.Services) > 0 {
			return invalid("nodes", "a host token names exactly one node, and no ranges or services")
		}
	case RoleInvite:
		if len(t.Nodes) > 1 || len(t.Ranges)+len(t.Services) > 0 || t.For == 0 || t.For > MaxInvite {
			return invalid("for", "an invite lasts for up to %s, and names at most one node, and no ranges or services", MaxInvite)
		}
	case RoleAccess:
		if len(t.Nodes) > 0 {
			return invalid("nodes", "role access can be limited to ranges and services, but not to nodes")
		}
	case RoleNode:
		if len(t.Nodes) != 1 || len(t.Ranges)+len(t.Services) > 0 {
			return invalid("nodes", "a node token names exactly one node, or %s, and no ranges or services", AnyNode)
		}
		if t.Nodes[0] == AnyNode {
			return nil
		}
	case RoleAdmin, RoleAdapter, RoleReader:
		if len(t.Nodes)+len(t.Ranges)+len(t.Services) > 0 {
			return invalid("role", "role %s cannot be limited to nodes, ranges or services; role workload can", t.Role)
		}
	default:
		return invalid("role", "role %.40q is not admin, adapter, workload, node, host, access or reader", t.Role)
	}
	return cmp.Or(checkNames("node", t.Nodes), checkNames("range", t.Ranges), checkNames("service", t.Services))
}

func (t Token) validateWorkloadLimits() error {
	switch {
	case t.Role != RoleWorkload && (len(t.ForwardTo) > 0 || t.QuotaMiB != 0):
		return invalid("role", "role %.40q has no quota and no limit on forwarding; role workload has", t.Role)
	case t.ManagedBy != "" && (t.ManagedBy != ManagedByDocker || t.Role != RoleWorkload || len(t.Nodes) != 1):
		return invalid("managedBy", "managedBy can only be %s, for a token of role workload with exactly one node", ManagedByDocker)
	case len(t.Hosts) > 0 && (t.Role != RoleWorkload || len(t.Services) == 0):
		return invalid("hosts", "a token that is limited to host names needs role workload, and a limit on services too, or it could join another service's router")
	case t.QuotaMiB < 0 || t.QuotaMiB > MaxQuotaMiB:
		return invalid("quotaMiB", "a quota of %d MiB is not between 1 and %d", t.QuotaMiB, MaxQuotaMiB)
	case len(t.ForwardTo) > MaxSources:
		return invalid("forwardTo", "forwardTo has %d networks; the limit is %d", len(t.ForwardTo), MaxSources)
	}
	for i, host := range t.Hosts {
		if len(host) > MaxName || !hostName.MatchString(host) {
			return invalid(fmt.Sprintf("hosts[%d]", i), "%.60q is not a host name in lower case, such as shop.example.com or *.example.com", host)
		}
	}
	for i, p := range t.ForwardTo {
		if err := checkNetwork(p); err != nil {
			return within(err, fmt.Sprintf("forwardTo[%d]", i), "")
		}
	}
	return nil
}

func checkNames(kind string, names []string) error {
	for i, name := range names {
		if err := CheckName(kind, name); err != nil {
			return within(err, fmt.Sprintf("%ss[%d]", kind, i), "")
		}
	}
	return nil
}

// NewSecret returns a token's secret. The prefix lets scanners find leaked ones.
func NewSecret() string { return "berth_" + rand.Text() }
