package api

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// The ranges that a port uses when it names none.
const (
	DefaultRange = "default"
	SidecarRange = "sidecar"
)

// DefaultCooldown applies to a range that sets none.
const DefaultCooldown = Duration(time.Minute)

// Manager is the system that picks port numbers.
type Manager string

// The managers that a range may name. An observed claim may name any other.
const (
	ManagedByBerth    Manager = "berth"
	ManagedByAgones   Manager = "agones"
	ManagedByNomad    Manager = "nomad"
	ManagedByMarathon Manager = "marathon"
	ManagedByDocker   Manager = "docker"
)

// DefaultOpen returns what a range of the manager's has if it does not set Open.
// Docker's ports are claimed on their own node as their containers start.
func (m Manager) DefaultOpen() Open {
	if m.Foreign() && m != ManagedByDocker {
		return OpenAlways
	}
	return OpenClaimed
}

// Foreign reports whether m is a system other than Berth.
func (m Manager) Foreign() bool { return m != "" && m != ManagedByBerth }

// Open says which of a range's ports its sources may reach.
type Open string

// The values of Open.
const (
	OpenClaimed Open = "claimed"
	OpenAlways  Open = "always"
)

// Source is an IP address, a CIDR, or "any".
type Source string

// AnySource is every IPv4 and IPv6 address.
const AnySource Source = "any"

// Prefixes returns the networks that the source stands for.
func (s Source) Prefixes() ([]netip.Prefix, error) {
	text := strings.TrimSpace(string(s))
	if strings.EqualFold(text, string(AnySource)) {
		return []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}, nil
	}
	if a, err := netip.ParseAddr(text); err == nil && a.Zone() == "" {
		return []netip.Prefix{netip.PrefixFrom(a.Unmap(), a.Unmap().BitLen())}, nil
	}
	p, err := netip.ParsePrefix(text)
	if err != nil {
		return nil, Errorf(CodeInvalid, "source %.60q is not an address, a CIDR such as 10.0.0.0/8, or any", text)
	}
	if err := checkNetwork(p); err != nil {
		return nil, err
	}
	return []netip.Prefix{p}, nil
}

// checkNetwork refuses a CIDR with host bits: 10.1.0.5/8 may mean one host or
// sixteen million, and a firewall must not guess.
func checkNetwork(p netip.Prefix) error {
	switch {
	case !p.IsValid():
		return Errorf(CodeInvalid, "a network is empty; write a CIDR such as 10.0.0.0/8")
	case p.Addr().Is4In6():
		return Errorf(CodeInvalid, "%s is an IPv4 network in IPv6 form; write it as IPv4", p)
	case p != p.Masked():
		return Errorf(CodeInvalid, "%s has host bits set; write %s for the network or %s for the one address", p, p.Masked(), netip.PrefixFrom(p.Addr(), p.Addr().BitLen()))
	}
	return nil
}

// Range is a named set of port numbers, and the sources that may reach them.
type Range struct {
	Name  string `json:"name,omitempty"`
	Ports Spans  `json:"ports"`
	// Allow lists who may reach the ports. Empty means this host only.
	Allow []Source `json:"allow" required:"false"`
	// Cooldown is how long a released number is avoided. Nil means DefaultCooldown.
	Cooldown *Duration `json:"cooldown,omitzero"`
	// Nodes limits the range to nodes with these labels.
	Nodes     Labels  `json:"nodes,omitempty"`
	ManagedBy Manager `json:"managedBy,omitempty"`
	// Open defaults to claimed, or to always where a system other than Docker picks.
	Open Open `json:"open,omitempty"`
	// Network, if set, is where the range has an address of its own on each
	// node. The range is guarded on that address only.
	Network netip.Prefix `json:"network,omitzero"`
	// GuardTarget says whether other hosts need the range's sources also at a
	// workload's own address. Nil means yes for Berth's forwards and for
	// containers, and no for Pods and other systems' workloads, which are routed on purpose.
	GuardTarget *bool `json:"guardTarget,omitzero"`
	// Grantable is the longest [Grant] that a token of role access may make in
	// the range. Zero leaves grants to admins.
	Grantable Duration `json:"grantable,omitzero"`
	// PerSource limits what one caller may send.
	PerSource PerSource `json:"perSource,omitzero"`
	// BlockSize, if above 1, divides each span into blocks from its first number.
	// Every port then starts on a block's edge, and keeps whole blocks from others.
	BlockSize int `json:"blockSize,omitzero"`
	// Namespaces, if set, are the only Kubernetes namespaces that may use it.
	Namespaces []string `json:"namespaces,omitempty"`
}

// DefaultRanges returns the ranges that stand in where none are configured.
func DefaultRanges() []Range {
	return []Range{
		Range{Name: DefaultRange, Ports: Spans{{7000, 8000}}}.withDefaults(),
		Range{Name: SidecarRange, Ports: Spans{{21000, 21255}}}.withDefaults(),
	}
}

// AppliesTo reports whether the range exists on a node with these labels.
func (r Range) AppliesTo(nodeLabels Labels) bool { return nodeLabels.Matches(r.Nodes) }

// TargetGuard says whose own addresses a range guards. A greater one guards more.
type TargetGuard int

// The values of TargetGuard, for a GuardTarget that is false, nil and true.
const (
	GuardsNoTargets TargetGuard = iota - 1
	GuardsLocalTargets
	GuardsAllTargets
)

// TargetGuard reads GuardTarget.
func (r Range) TargetGuard() TargetGuard {
	switch {
	case r.GuardTarget == nil:
		return GuardsLocalTargets
	case *r.GuardTarget:
		return GuardsAllTargets
	}
	return GuardsNoTargets
}

// Setting returns the GuardTarget of a range that guards so.
func (g TargetGuard) Setting() *bool {
	if g == GuardsLocalTargets {
		return nil
	}
	return new(g == GuardsAllTargets)
}

// Sources returns the networks of Allow. It passes over invalid ones, which a
// normalized range does not have.
func (r Range) Sources() []netip.Prefix { return Networks(r.Allow) }

// Audience says in words who may reach the range.
func (r Range) Audience() string {
	const shown = 4
	if len(r.Allow) == 0 {
		return "this host only"
	}
	if slices.Contains(r.Allow, AnySource) {
		return "anyone"
	}
	var parts []string
	for _, s := range r.Allow[:min(shown, len(r.Allow))] {
		parts = append(parts, string(s))
	}
	if more := len(r.Allow) - shown; more > 0 {
		parts = append(parts, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(parts, ", ")
}

func (r Range) withDefaults() Range {
	r.ManagedBy = cmp.Or(Manager(strings.ToLower(string(r.ManagedBy))), ManagedByBerth)
	r.Open = Open(strings.ToLower(string(r.Open)))
	if r.Open == "" {
		r.Open = r.ManagedBy.DefaultOpen()
	}
	if r.BlockSize == 1 {
		r.BlockSize = 0
	}
	r.Cooldown = cmp.Or(r.Cooldown, new(DefaultCooldown))
	allow := make([]Source, len(r.Allow))
	for i, s := range r.Allow {
		allow[i] = Source(strings.ToLower(strings.TrimSpace(string(s))))
	}
	r.Allow = allow
	return r
}

// Normalize checks the range and returns it with its defaults filled in.
func (r Range) Normalize() (Range, error) {
	if err := CheckShortName("range", r.Name); err != nil {
		return Range{}, within(err, "name", "")
	}
	r = r.withDefaults()
	var err error
	if r.Ports, err = r.Ports.checked(); err != nil {
		err = within(err, "ports", "")
	} else {
		err = r.validate()
	}
	if err != nil {
		return Range{}, within(err, "", fmt.Sprintf("range %q", r.Name))
	}
	return r, nil
}

func (r Range) validate() error {
	switch {
	case len(r.Ports) == 0:
		return invalid("ports", "ports is missing; write a span such as 7000-7099")
	case len(r.Allow) > MaxSources:
		return invalid("allow", "allow has %d sources; the limit is %d", len(r.Allow), MaxSources)
	case *r.Cooldown < 0:
		return invalid("cooldown", "cooldown %s is negative", r.Cooldown)
	case !slices.Contains([]Manager{ManagedByBerth, ManagedByAgones, ManagedByNomad, ManagedByMarathon, ManagedByDocker}, r.ManagedBy):
		return invalid("managedBy", "managedBy %.40q is not berth, agones, nomad, marathon or docker", r.ManagedBy)
	case r.Open != OpenClaimed && r.Open != OpenAlways:
		return invalid("open", "open %.40q is not claimed or always", r.Open)
	}
	for i, s := range r.Allow {
		if _, err := s.Prefixes(); err != nil {
			return within(err, fmt.Sprintf("allow[%d]", i), "")
		}
	}
	if r.Network.IsValid() {
		if !r.ManagedBy.Foreign() {
			return invalid("network", "network is for a range whose address another system picks; add managedBy: nomad, or leave network out")
		}
		if err := checkNetwork(r.Network); err != nil {
			return within(err, "network", "")
		}
	}
	for i, ns := range r.Namespaces {
		if err := CheckName("namespace", ns); err != nil {
			return within(err, fmt.Sprintf("namespaces[%d]", i), "")
		}
	}
	return cmp.Or(r.validateBlocks(), r.validateAccess(), r.Nodes.validate("nodes"))
}

// NormalizeRanges normalizes each range, and refuses repeated names and
// overlaps. An error's Field starts with "ranges[i]".
func NormalizeRanges(ranges []Range) ([]Range, error) {
	if len(ranges) > MaxRanges {
		return nil, invalid("ranges", "there are %d ranges; the limit is %d", len(ranges), MaxRanges)
	}
	type owned struct {
		Span
		index int
	}
	var spans []owned
	out := make([]Range, len(ranges))
	seen := make(map[string]bool, len(ranges))
	for i, r := range ranges {
		field := fmt.Sprintf("ranges[%d]", i)
		var err error
		if out[i], err = r.Normalize(); err != nil {
			return nil, within(err, field, "")
		}
		if seen[r.Name] {
			return nil, invalid(field+".name", "range %q is defined twice; give one range several spans instead", r.Name)
		}
		seen[r.Name] = true
		for _, s := range out[i].Ports {
			spans = append(spans, owned{s, i})
		}
	}
	slices.SortFunc(spans, func(a, b owned) int { return cmp.Compare(a.First, b.First) })
	for i := 1; i < len(spans); i++ {
		if a, b := spans[i-1], spans[i]; a.Overlaps(b.Span) {
			early, late := min(a.index, b.index), max(a.index, b.index)
			return nil, Errorf(CodeRangeOverlap, "range %q (%s) overlaps range %q (%s) at %s; both ends of a span are included, so move one of them",
				out[late].Name, out[late].Ports, out[early].Name, out[early].Ports, Span{b.First, min(a.Last, b.Last)}).At(fmt.Sprintf("ranges[%d].ports", late))
		}
	}
	return out, nil
}
