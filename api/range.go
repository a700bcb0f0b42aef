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

// Range is a named set of port numbers, and the sources that may reach them.
type Range struct {
	Name string `json:"name,omitempty"`
	// Ports may be [OtherPorts].
	Ports Spans `json:"ports"`
	// Protocol is TCP or UDP. Empty means both.
	Protocol Protocol `json:"protocol,omitempty"`
	// Allow lists who may reach the ports. Empty means this host only.
	Allow []Source `json:"allow" required:"false"`
	// Deny shuts sources out, as a [Ban] does.
	Deny []Source `json:"deny,omitempty"`
	// Exempt spares sources from bans, Deny and PerSource. It allows nobody by itself.
	Exempt []Source `json:"exempt,omitempty"`
	// Permit is the most that a port's own sources may let in. Empty means Allow.
	Permit []Source `json:"permit,omitempty"`
	// Cooldown is how long a released number is avoided. Nil means DefaultCooldown.
	Cooldown *Duration `json:"cooldown,omitzero"`
	// Nodes limits the range to nodes with these labels.
	Nodes     Labels  `json:"nodes,omitempty"`
	ManagedBy Manager `json:"managedBy,omitempty"`
	// Open defaults to claimed, or to always where a system other than Docker picks.
	Open Open `json:"open,omitempty"`
	// Network, if set, is where the range has an address of its own on each
	// node. The range is guarded on that address only, and another range may
	// have its numbers in another network.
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

// Sources returns the addresses and CIDRs of Allow, as networks.
func (r Range) Sources() []netip.Prefix { return Networks(r.Allow) }

// Audience says in words who may reach the range.
func (r Range) Audience() string { return Audience(r.Allow) }

// Permitted returns the most that a port's own sources may let in.
func (r Range) Permitted() []Source {
	switch {
	case len(r.Permit) == 0:
		return r.Allow
	case r.OpensSidecars():
		return slices.Concat(r.Allow, r.Permit) // or its sidecars would lose the callers of Allow
	}
	return r.Permit
}

// SidecarCallers is the named source that reaches the sidecars of each range whose Permit names it.
const SidecarCallers Source = "sidecar-callers"

// OpensSidecars reports whether [SidecarCallers] reach the range's sidecars, besides those in Allow.
func (r Range) OpensSidecars() bool { return slices.Contains(r.Permit, SidecarCallers) }

// SourceNames returns the named sources that the range refers to.
func (r Range) SourceNames() []string {
	return Names(slices.Concat(r.Allow, r.Deny, r.Exempt, r.Permit))
}

// OtherPorts stands for every port that a container publishes and no other range
// has. It is written "other", and overlaps no real number.
func OtherPorts() Spans { return Spans{{}} }

// IsOther reports whether the range has [OtherPorts].
func (r Range) IsOther() bool { return slices.Equal(r.Ports, OtherPorts()) }

// Protocols returns the range's protocol, or TCPUDP.
func (r Range) Protocols() Protocol { return cmp.Or(r.Protocol, TCPUDP) }

// Holds reports whether the range is for a protocol at an address of a node.
// The zero address stands for all of them.
func (r Range) Holds(protocol Protocol, at netip.Addr) bool {
	return r.Protocols().Overlaps(protocol) && (!r.Network.IsValid() || !at.IsValid() || r.Network.Contains(at))
}

// Apart reports whether two ranges may share numbers, because their protocols or their networks are disjoint.
func (r Range) Apart(o Range) bool {
	return !r.Protocols().Overlaps(o.Protocols()) || r.Network.IsValid() && o.Network.IsValid() && !r.Network.Overlaps(o.Network)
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
	r.Allow, r.Deny, r.Exempt, r.Permit = append([]Source{}, lowered(r.Allow)...), lowered(r.Deny), lowered(r.Exempt), lowered(r.Permit)
	if r.Protocol = Protocol(strings.ToLower(string(r.Protocol))); r.Protocol == TCPUDP {
		r.Protocol = ""
	}
	return r
}

// Normalize checks the range and returns it with its defaults filled in.
func (r Range) Normalize() (Range, error) {
	if err := CheckShortName("range", r.Name); err != nil {
		return Range{}, within(err, "name", "")
	}
	r = r.withDefaults()
	var err error
	if !r.IsOther() {
		r.Ports, err = r.Ports.checked()
	}
	if err != nil {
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
	case r.Protocol != "" && r.Protocol != TCP && r.Protocol != UDP:
		return invalid("protocol", "protocol %.40q is not tcp or udp; leave it out for both", r.Protocol)
	case r.IsOther() && (r.ManagedBy != ManagedByDocker || r.Open != OpenClaimed || r.Network.IsValid() || r.Protocol != "" || r.BlockSize != 0):
		return invalid("ports", "ports: other is for what containers publish, so it needs managedBy: docker, and takes no open: always, network, protocol or blockSize")
	case *r.Cooldown < 0:
		return invalid("cooldown", "cooldown %s is negative", r.Cooldown)
	case !slices.Contains([]Manager{ManagedByBerth, ManagedByAgones, ManagedByNomad, ManagedByMarathon, ManagedByDocker}, r.ManagedBy):
		return invalid("managedBy", "managedBy %.40q is not berth, agones, nomad, marathon or docker", r.ManagedBy)
	case r.Open != OpenClaimed && r.Open != OpenAlways:
		return invalid("open", "open %.40q is not claimed or always", r.Open)
	}
	if err := cmp.Or(checkSources("allow", r.Allow, MaxSources), checkSources("deny", r.Deny, MaxSources), checkSources("exempt", r.Exempt, MaxSources), checkSources("permit", r.Permit, MaxSources)); err != nil {
		return err
	}
	if r.Network.IsValid() {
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
	var open []owned // the earlier spans that reach the next
	for _, b := range spans {
		open = slices.DeleteFunc(open, func(a owned) bool { return a.Last < b.First })
		for _, a := range open {
			if !out[a.index].Apart(out[b.index]) {
				late := max(a.index, b.index)
				return nil, overlapError(out[min(a.index, b.index)], out[late], Span{b.First, min(a.Last, b.Last)}).At(fmt.Sprintf("ranges[%d].ports", late))
			}
		}
		open = append(open, b)
	}
	return out, nil
}

func overlapError(early, late Range, at Span) *Error {
	fix := "both ends of a span are included, so move one of them, or give each a protocol or a network of its own"
	if late.IsOther() {
		return Errorf(CodeRangeOverlap, "ranges %q and %q both have ports: other; keep one", early.Name, late.Name)
	}
	if max(early.Ports.Size(), late.Ports.Size()) > MaxPort-1024 {
		fix = "for all else that containers publish, write ports: other"
	}
	return Errorf(CodeRangeOverlap, "range %q (%s) overlaps range %q (%s) at %s; %s", late.Name, late.Ports, early.Name, early.Ports, at, fix)
}
