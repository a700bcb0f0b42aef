package api

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// MinTTL is the shortest ttl that a claim may ask for.
const MinTTL = Duration(time.Second)

// MaxTTL is the longest, about a century. A later expiry could not be stored.
const MaxTTL = Duration(100 * 365 * 24 * time.Hour)

// Claim is all the ports of one workload instance on one node. The same type
// is the request and the reply, and a reply may be changed and sent again.
type Claim struct {
	Name string `json:"name,omitempty"`
	// UID tells this claim from earlier and later ones of the same name. In a
	// request it makes the call an update of that claim only.
	UID     string `json:"uid,omitempty"`
	Node    string `json:"node"`
	Service string `json:"service,omitempty"`
	Labels  Labels `json:"labels,omitempty"`
	// TargetAddress is the workload's own address. The agent forwards the host
	// ports there, unless the claim is observed.
	TargetAddress netip.Addr `json:"targetAddress,omitzero"`
	// TargetAddresses is for a workload with an address in each IP family. Once
	// normalized it is empty, or has TargetAddress and then the other.
	TargetAddresses []netip.Addr `json:"targetAddresses,omitempty"`
	// Ready says whether discovery publishes the claim. Nil means true.
	Ready *bool  `json:"ready,omitzero"`
	Ports []Port `json:"ports"`
	// ManagedBy names the system that chose the numbers of an observed claim.
	ManagedBy Manager `json:"managedBy,omitempty"`
	// TTL, if set, frees the claim unless it is put again within that time.
	TTL Duration `json:"ttl,omitzero"`
	// Process, if set, lets the node's agent free the claim when it is gone.
	Process *Process `json:"process,omitzero"`
	// Mesh is set when a sidecar of Berth's stands in front of a port.
	Mesh *Mesh `json:"mesh,omitzero"`
	// Avoid lists numbers that no dynamic port of this request may get. It is
	// not stored.
	Avoid Spans `json:"avoid,omitzero"`

	// The server sets the fields below, and ignores them in a request.

	// Owner is the name of the token that made the claim.
	Owner   string    `json:"owner,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`
	// Overlaps names the claims that hold one of the same numbers. Only an
	// observed claim can bring that about.
	Overlaps []string `json:"overlaps,omitempty"`
	// Status is set in the reply to a GET of a claim or a list. Watches do not carry it.
	Status *ClaimStatus `json:"status,omitzero"`
}

// Process identifies one process for good, although its PID will be used again.
type Process struct {
	PID int `json:"pid"`
	// Started is the process's start time, in the unit of the node's system.
	Started uint64 `json:"started,omitzero"`
	// Boot identifies the boot of the node during which the process ran.
	Boot string `json:"boot,omitempty"`
	// Scope identifies the machine and PID namespace in which PID has meaning.
	Scope string `json:"scope,omitempty"`
}

// Mesh describes what a claim's sidecar does. The sidecar's own port is the
// one marked Sidecar.
type Mesh struct {
	// Port names the port behind the sidecar.
	Port      string     `json:"port"`
	Upstreams []Upstream `json:"upstreams,omitempty"`
}

// Upstream is a service that a sidecar offers on a loopback port.
type Upstream struct {
	Service   string     `json:"service"`
	LocalPort TargetPort `json:"localPort"`
}

// SidecarPortName returns the name of the port of a service's sidecar.
func SidecarPortName(service string) string { return "connect-proxy-" + service }

// IsReady reports whether the claim asks to be published.
func (c Claim) IsReady() bool { return c.Ready == nil || *c.Ready }

// Observed reports whether another system chose the claim's numbers.
func (c Claim) Observed() bool { return c.ManagedBy.Foreign() }

// Forwarded reports whether the agent forwards the claim's host ports.
func (c Claim) Forwarded() bool { return c.TargetAddress.IsValid() && !c.Observed() }

// Targets returns the workload's own addresses, of which there may be none.
func (c Claim) Targets() []netip.Addr {
	if len(c.TargetAddresses) == 0 && c.TargetAddress.IsValid() {
		return []netip.Addr{c.TargetAddress}
	}
	return c.TargetAddresses
}

// TargetFor returns the target address of a host address's IP family, or else TargetAddress.
func (c Claim) TargetFor(host netip.Addr) netip.Addr {
	if len(c.TargetAddresses) > 1 && c.TargetAddresses[1].Is4() == host.Is4() {
		return c.TargetAddresses[1]
	}
	return c.TargetAddress
}

// Shut reports whether p lies behind the claim's sidecar, and so stays closed
// to other hosts and out of discovery.
func (c Claim) Shut(p Port) bool {
	return c.Mesh != nil && c.Mesh.Port == p.Name && p.Policy != PolicyFixed && !p.Expose
}

// Port returns the port with this name or alias.
func (c Claim) Port(name string) (Port, bool) {
	for _, p := range c.Ports {
		if p.Name == name || slices.Contains(p.Aliases, name) {
			return p, true
		}
	}
	return Port{}, false
}

// Normalize checks everything that needs no knowledge of the cluster, and
// returns the claim with its defaults filled in.
func (c Claim) Normalize() (Claim, error) {
	if err := CheckName("claim", c.Name); err != nil {
		return Claim{}, within(err, "name", "")
	}
	if err := CheckName("node", c.Node); err != nil {
		return Claim{}, within(err, "node", "")
	}
	if len(c.Ports) == 0 {
		return Claim{}, invalid("ports", "a claim needs at least one port")
	}
	var err error
	if c.Ports, err = NormalizePorts(c.Ports); err != nil {
		return Claim{}, err
	}
	if !c.ManagedBy.Foreign() {
		c.ManagedBy = ""
	}
	c.Ready, c.Status = new(c.IsReady()), nil
	if err := normalizeTargets(&c); err != nil {
		return Claim{}, err
	}
	c.Avoid = MergeSpans(c.Avoid...)
	if err := cmp.Or(c.validate(), c.validateMesh(), c.Labels.validate("labels")); err != nil {
		return Claim{}, err
	}
	return c, nil
}

func (c Claim) validate() error {
	if c.Service != "" {
		if err := CheckName("service", c.Service); err != nil {
			return within(err, "service", "")
		}
	}
	if c.TTL != 0 && c.TTL < MinTTL {
		return invalid("ttl", "ttl %s is below the least, %s", c.TTL, MinTTL)
	}
	if c.TTL > MaxTTL {
		return invalid("ttl", "ttl %s is above the most, %s; leave it out for a claim that never expires", c.TTL, MaxTTL)
	}
	if c.Process != nil && (c.Process.PID < 1 || len(c.Process.Boot) > MaxName || len(c.Process.Scope) > MaxName) {
		return invalid("process", "process needs a positive pid, and a boot and scope of at most %d characters", MaxName)
	}
	if !c.Observed() {
		if i := slices.IndexFunc(c.Ports, func(p Port) bool { return p.Family != "" }); i >= 0 {
			return invalid(fmt.Sprintf("ports[%d].family", i), "port %q: only an observed claim has a family; leave it out, or give a hostAddress", c.Ports[i].Name)
		}
		return nil
	}
	if err := CheckShortName("manager", string(c.ManagedBy)); err != nil {
		return within(err, "managedBy", "")
	}
	for i, p := range c.Ports {
		if p.Sticky {
			return invalid(fmt.Sprintf("ports[%d].sticky", i), "port %q: %s chooses the numbers of this claim, so Berth cannot keep one for it; leave sticky out", p.Name, c.ManagedBy)
		}
		if p.Policy == PolicyDynamic {
			return invalid(fmt.Sprintf("ports[%d].hostPort", i), "port %q: %s chose the numbers of this claim, so give a hostPort, or policy none", p.Name, c.ManagedBy)
		}
	}
	return nil
}

func normalizeTargets(c *Claim) error {
	field := "targetAddress"
	if len(c.TargetAddresses) > 0 {
		field = "targetAddresses"
	}
	all, main := slices.Clone(c.Targets()), c.TargetAddress.Unmap()
	for i := range all {
		a := all[i].Unmap()
		all[i] = a
		if !a.IsValid() || i > 1 || i == 1 && a.Is4() == all[0].Is4() {
			return invalid(field, "targetAddresses takes at most one IPv4 and one IPv6 address, and no empty one")
		}
		if err := checkAddress(field, a); err != nil {
			return err
		}
		if !c.Observed() && (a.IsLoopback() || a.IsLinkLocalUnicast()) {
			return invalid(field, "Berth does not forward to a loopback or link-local address such as %s; have the workload listen on the host port, or give its own address", a)
		}
	}
	if main.IsValid() && !slices.Contains(all, main) {
		return invalid(field, "targetAddress %s is not among targetAddresses; change both, or leave one out", main)
	}
	if len(all) == 2 && all[1] == main {
		slices.Reverse(all)
	}
	c.TargetAddress, c.TargetAddresses = netip.Addr{}, nil
	if len(all) > 0 {
		c.TargetAddress = all[0]
	}
	if len(all) > 1 {
		c.TargetAddresses = all
	}
	return nil
}

func (c Claim) validateMesh() error {
	if c.Mesh == nil {
		return nil
	}
	if c.Service == "" {
		return invalid("service", "a claim with a sidecar needs a service")
	}
	if !slices.ContainsFunc(c.Ports, func(p Port) bool { return p.Sidecar }) {
		return invalid("ports", "mesh is set, but no port is marked as the sidecar's")
	}
	behind := func(p Port) bool { return p.Name == c.Mesh.Port && !p.Sidecar && p.Protocol.Overlaps(TCP) }
	if !slices.ContainsFunc(c.Ports, behind) {
		return invalid("mesh.port", "the sidecar is to stand in front of port %q, but the claim has no TCP port of that name", c.Mesh.Port)
	}
	if len(c.Mesh.Upstreams) > MaxClaimPorts {
		return invalid("mesh.upstreams", "there are %d upstreams; the limit is %d", len(c.Mesh.Upstreams), MaxClaimPorts)
	}
	for i, u := range c.Mesh.Upstreams {
		field := fmt.Sprintf("mesh.upstreams[%d]", i)
		if err := CheckName("service", u.Service); err != nil {
			return within(err, field, "")
		}
		if u.LocalPort < 1 || u.LocalPort > MaxPort {
			return invalid(field, "upstream %q: local port %d is not between 1 and %d", u.Service, u.LocalPort, MaxPort)
		}
		for _, other := range c.Mesh.Upstreams[:i] {
			if other.LocalPort == u.LocalPort {
				return invalid(field, "upstreams %q and %q both ask for local port %d", other.Service, u.Service, u.LocalPort)
			}
			if EnvName(other.Service) == EnvName(u.Service) {
				return invalid(field, "upstreams %q and %q would both be BERTH_UPSTREAM_%s", other.Service, u.Service, EnvName(u.Service))
			}
		}
	}
	return nil
}

// checkAddress refuses what cannot be the address of one host.
func checkAddress(field string, a netip.Addr) error {
	broadcast := netip.AddrFrom4([4]byte{255, 255, 255, 255})
	if a.IsUnspecified() || a.IsMulticast() || a == broadcast || a.Zone() != "" {
		return invalid(field, "%s %s is not the address of one host (unspecified, multicast, broadcast and zoned addresses are refused)", field, a)
	}
	return nil
}
