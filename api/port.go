package api

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// HostPort is a number on a node.
type HostPort int

// TargetPort is a number that a workload listens on.
type TargetPort int

// ServicePort is a load balancer's front number. It is never a backend.
type ServicePort int

// Protocol is the transport of a port. TCP and UDP are separate spaces of numbers.
type Protocol string

// The protocols. TCPUDP takes one number in both spaces.
const (
	TCP    Protocol = "tcp"
	UDP    Protocol = "udp"
	TCPUDP Protocol = "tcp+udp"
)

// ParseProtocol reads a protocol in any letter case. Empty means TCP.
func ParseProtocol(text string) (Protocol, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "", "tcp":
		return TCP, nil
	case "udp":
		return UDP, nil
	case "tcp+udp", "udp+tcp", "tcpudp":
		return TCPUDP, nil
	}
	return "", Errorf(CodeInvalid, "protocol %.40q is not tcp, udp or tcp+udp", text)
}

// Each returns the single protocols that p stands for.
func (p Protocol) Each() []Protocol {
	if p == TCPUDP {
		return []Protocol{TCP, UDP}
	}
	return []Protocol{cmp.Or(p, TCP)}
}

// Overlaps reports whether the protocols share a space of numbers.
func (p Protocol) Overlaps(o Protocol) bool {
	return p == TCPUDP || o == TCPUDP || cmp.Or(p, TCP) == cmp.Or(o, TCP)
}

// Policy says how a port gets its host port.
type Policy string

// The policies.
const (
	PolicyDynamic Policy = "dynamic" // chosen from a range
	PolicyFixed   Policy = "fixed"   // exactly HostPort
	PolicyNone    Policy = "none"    // no host port
)

// Port is one named port of a claim, or a contiguous block of them.
type Port struct {
	Name    string   `json:"name,omitempty"`
	Aliases []string `json:"aliases,omitempty"`
	// Range is where the number comes from. In a reply it is the range that
	// holds the number, and empty if there is none.
	Range    string   `json:"range,omitempty"`
	Protocol Protocol `json:"protocol,omitempty"`
	// Policy defaults to fixed if HostPort is set, and else to dynamic.
	Policy Policy `json:"policy,omitempty"`
	// HostPort is the number on the node; the first, for a block.
	HostPort HostPort `json:"hostPort,omitzero"`
	// TargetPort is the number that the workload listens on. Zero means the host port.
	TargetPort  TargetPort  `json:"targetPort,omitzero"`
	ServicePort ServicePort `json:"servicePort,omitzero"`
	// Count is the size of a block. Zero means one port.
	Count int `json:"count,omitzero"`
	// HostAddress is where the host port is, if not at the node's address. Berth
	// sets it for a port that it grants in a range with a network.
	HostAddress netip.Addr `json:"hostAddress,omitzero"`
	// Family is set for a port of an observed claim that answers in one IP family
	// only. It is published at the node's address of that family, or not at all.
	Family Family `json:"family,omitempty"`
	// Allow, if set, takes the place of the range's Allow for this port. A caller
	// must also be among what the range permits. [NoSource] closes the port.
	Allow []Source `json:"allow,omitempty"`
	// Sidecar marks the port of the claim's mesh sidecar.
	Sidecar bool `json:"sidecar,omitzero"`
	// Expose keeps the port behind a sidecar open and published.
	Expose bool `json:"expose,omitzero"`
	// Sticky keeps the number for the claim's name on its node after the
	// cooldown too, until nothing else fits.
	Sticky bool `json:"sticky,omitzero"`
	// TwinPort is a host port that another system opened to the same target.
	// The agent limits it, in both protocols, to the sources of this port's
	// range, so that it is no way round them; with policy none it admits nobody.
	// Only admin and adapter tokens may set it.
	TwinPort HostPort `json:"twinPort,omitzero"`
}

// Size returns how many numbers the port takes.
func (p Port) Size() int { return max(p.Count, 1) }

// Span returns the host ports of a port that has been given a number.
func (p Port) Span() Span { return Span{p.HostPort, p.HostPort + HostPort(p.Size()) - 1} }

// Target returns the number that the workload listens on.
func (p Port) Target() TargetPort { return cmp.Or(p.TargetPort, TargetPort(p.HostPort)) }

// Names returns the port's name, then its aliases.
func (p Port) Names() []string { return append([]string{p.Name}, p.Aliases...) }

// Satisfies reports whether a granted port is what a normalized request asks
// for. The request may be the original one, or an earlier reply.
func (p Port) Satisfies(want Port) bool {
	sameNumber := want.HostPort == p.HostPort
	if want.Range != "" && !want.HostAddress.IsValid() {
		want.HostAddress = p.HostAddress // a range with a network gives one
	}
	switch want.Policy {
	case PolicyDynamic:
		sameNumber = p.Policy == PolicyDynamic && want.Range == p.Range && (sameNumber || want.HostPort == 0)
	case PolicyFixed:
		sameNumber = sameNumber && (want.Range == "" || want.Range == p.Range)
	}
	return sameNumber && p.Name == want.Name && slices.Equal(p.Aliases, want.Aliases) && p.Protocol == want.Protocol && p.Count == want.Count &&
		p.TargetPort == want.TargetPort && p.ServicePort == want.ServicePort && p.HostAddress == want.HostAddress && p.Family == want.Family &&
		p.Sidecar == want.Sidecar && p.Expose == want.Expose && p.Sticky == want.Sticky && p.TwinPort == want.TwinPort && slices.Equal(p.Allow, want.Allow)
}

// Normalize checks the port and returns it with its defaults filled in.
func (p Port) Normalize() (Port, error) {
	if err := CheckShortName("port", p.Name); err != nil {
		return Port{}, within(err, "name", "")
	}
	p.Policy = Policy(strings.ToLower(string(p.Policy)))
	if p.Policy == "" {
		p.Policy = PolicyDynamic
		if p.HostPort != 0 {
			p.Policy = PolicyFixed
		}
	}
	if p.Policy == PolicyDynamic && p.Range == "" {
		p.Range = DefaultRange
		if p.Sidecar {
			p.Range = SidecarRange
		}
	}
	if p.Count == 1 {
		p.Count = 0
	}
	p.HostAddress, p.Allow = p.HostAddress.Unmap(), lowered(p.Allow)
	var err error
	if p.Protocol, err = ParseProtocol(string(p.Protocol)); err != nil {
		err = within(err, "protocol", "")
	} else {
		err = cmp.Or(p.validateNumbers(), p.validatePolicy(), p.validateFamily(), p.validateNames(), checkSources("allow", p.Allow, MaxPortSources))
	}
	if err != nil {
		return Port{}, within(err, "", fmt.Sprintf("port %q", p.Name))
	}
	return p, nil
}

func (p Port) validateNumbers() error {
	if p.Count < 0 || p.Count > MaxPort {
		return invalid("count", "count %d is not between 1 and %d", p.Count, MaxPort)
	}
	for _, n := range [...]struct {
		field       string
		first, size int
	}{
		{"hostPort", int(p.HostPort), p.Size()},
		{"targetPort", int(p.TargetPort), p.Size()},
		{"servicePort", int(p.ServicePort), 1},
		{"twinPort", int(p.TwinPort), 1},
	} {
		if n.first < 0 || n.first > MaxPort {
			return invalid(n.field, "%s %d is out of bounds: ports go from 1 to %d", n.field, n.first, MaxPort)
		}
		if n.first+n.size-1 > MaxPort {
			return invalid(n.field, "a block of %d from %s %d runs past %d", n.size, n.field, n.first, MaxPort)
		}
	}
	if p.HostAddress.IsValid() {
		return checkAddress("hostAddress", p.HostAddress)
	}
	return nil
}

func (p Port) validatePolicy() error {
	switch p.Policy {
	case PolicyDynamic:
	case PolicyFixed:
		if p.HostPort == 0 {
			return invalid("hostPort", "policy fixed needs a hostPort")
		}
	case PolicyNone:
		if p.HostPort != 0 || p.Range != "" || p.Sticky || len(p.Allow) > 0 {
			return invalid("policy", "policy none has no host port, so it takes no hostPort, range, sticky or allow")
		}
		if p.TargetPort == 0 {
			return invalid("targetPort", "policy none needs a targetPort")
		}
	default:
		return invalid("policy", "policy %.40q is not dynamic, fixed or none", p.Policy)
	}
	if p.Sidecar && (p.Protocol != TCP || p.Count != 0) {
		return invalid("sidecar", "a sidecar has one TCP port")
	}
	return nil
}

func (p Port) validateNames() error {
	if len(p.Aliases) > MaxAliases {
		return invalid("aliases", "there are %d aliases; the limit is %d", len(p.Aliases), MaxAliases)
	}
	for i, alias := range p.Aliases {
		if err := CheckShortName("alias", alias); err != nil {
			return within(err, fmt.Sprintf("aliases[%d]", i), "")
		}
	}
	if p.Range != "" {
		if err := CheckShortName("range", p.Range); err != nil {
			return within(err, "range", "")
		}
	}
	return nil
}

// NormalizePorts normalizes the ports of one workload. It names an unnamed
// port by its position, and refuses names that would share an environment
// variable. An error's Field starts with "ports[i]".
func NormalizePorts(ports []Port) ([]Port, error) {
	if len(ports) > MaxClaimPorts {
		return nil, invalid("ports", "there are %d named ports; the limit is %d (use count for a block)", len(ports), MaxClaimPorts)
	}
	out := make([]Port, len(ports))
	seen := make(map[[MaxShortName]byte]string, len(ports)) // an array, unlike a string, costs no allocation
	for i, p := range ports {
		if p.Name == "" {
			p.Name = fmt.Sprintf("port%d", i)
		}
		var err error
		if out[i], err = p.Normalize(); err != nil {
			return nil, within(err, fmt.Sprintf("ports[%d]", i), "")
		}
		for _, name := range p.Names() {
			var env [MaxShortName]byte
			for j := range len(name) {
				env[j] = byte(envRune(rune(name[j])))
			}
			if other, taken := seen[env]; taken {
				field := fmt.Sprintf("ports[%d].name", i)
				if other == name {
					return nil, invalid(field, "port name %q is used twice; rename one", name)
				}
				return nil, invalid(field, "port names %q and %q would both be BERTH_PORT_%s; rename one", other, name, EnvName(name))
			}
			seen[env] = name
		}
	}
	return out, nil
}

// Has reports whether a number on the node leads to the port.
func (p Port) Has(number HostPort) bool {
	return p.HostPort != 0 && p.Span().Contains(number) || p.TwinPort == number
}
