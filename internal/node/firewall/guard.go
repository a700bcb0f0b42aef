package firewall

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// Mode says what becomes of the numbers of a range that no claim holds.
type Mode string

// The modes. Claimed numbers are open to the range's sources in all of them.
const (
	ModeClaimed  Mode = "claimed"   // closed
	ModeAlways   Mode = "always"    // open to the range's sources
	ModeHeldBack Mode = "held-back" // not filtered
)

// Guard is a range as the firewall applies it on one node.
type Guard struct {
	Name  string    `json:"name"`
	Ports api.Spans `json:"ports"`
	// Protocol is empty for both.
	Protocol api.Protocol `json:"protocol,omitempty"`
	Mode     Mode         `json:"mode"`
	// Network, if set, holds the only addresses at which the range is guarded.
	Network netip.Prefix `json:"network,omitzero"`
	// Sources are ascending and disjoint. With SourceNames, they are whom the range allows.
	Sources     []netip.Prefix `json:"sources"`
	SourceNames []string       `json:"sourceNames,omitempty"`
	// These are as in [api.Range].
	Deny        Callers       `json:"deny,omitzero"`
	Exempt      Callers       `json:"exempt,omitzero"`
	Permit      Callers       `json:"permit,omitzero"`
	GuardTarget *bool         `json:"guardTarget,omitzero"`
	PerSource   api.PerSource `json:"perSource,omitzero"`
	// Own is set in the copy of a guard that stands for ports with these sources of their own.
	Own *Callers `json:"-"`

	// heldBack are the numbers that have ModeHeldBack whatever Mode says.
	heldBack api.Spans
	// ofSidecars are the sources of a sidecar that has none of its own, if they are not the range's.
	ofSidecars string
	// ownKey tells such a copy from others, and uses counts the entries that refer to it.
	ownKey string
	uses   int
}

func guardOf(r api.Range, heldBack api.Spans) Guard {
	allowed := CallersOf(r.Allow)
	g := Guard{
		Name: r.Name, Ports: r.Ports, Protocol: r.Protocol, Mode: ModeClaimed, Network: r.Network, Sources: append([]netip.Prefix{}, allowed.Networks...), SourceNames: allowed.Names,
		Deny: CallersOf(r.Deny), Exempt: CallersOf(r.Exempt), Permit: CallersOf(r.Permit), GuardTarget: r.GuardTarget, PerSource: r.PerSource,
	}
	if r.Open == api.OpenAlways {
		g.Mode = ModeAlways
	}
	if r.OpensSidecars() {
		g.Permit, g.ofSidecars = CallersOf(r.Permitted()), ownText(ports.Admitted(api.Port{Sidecar: true}, r))
	}
	if len(heldBack) > 0 && len(r.Ports.Without(heldBack)) == 0 {
		g.Mode = ModeHeldBack
	} else {
		g.heldBack = r.Ports.Intersect(heldBack)
	}
	return g
}

// Range returns a range, for any node, that leads to the guard.
func (g *Guard) Range() api.Range {
	r := api.Range{
		Name: g.Name, Ports: g.Ports, Protocol: g.Protocol, Open: api.OpenClaimed, Network: g.Network, GuardTarget: g.GuardTarget, PerSource: g.PerSource,
		Allow: g.Allowed().List(), Deny: g.Deny.List(), Exempt: g.Exempt.List(), Permit: g.Permit.List(),
	}
	if g.Mode == ModeAlways {
		r.Open = api.OpenAlways
	}
	return r
}

// Key is the range's name, and for ports with their own sources that name, a slash and a hash of those.
func (g *Guard) Key() string { return cmp.Or(g.ownKey, g.Name) }

// RangeOfKey returns the name of the range that a [Guard.Key] is for.
func RangeOfKey(key string) string {
	name, _, _ := strings.Cut(key, "/")
	return name
}

// Allowed returns whom the range allows.
func (g *Guard) Allowed() Callers { return Callers{g.Sources, g.SourceNames} }

// Permitted returns the most that a port's own sources let in.
func (g *Guard) Permitted() Callers {
	if g.Permit.IsZero() {
		return g.Allowed()
	}
	return g.Permit
}

// Targets says whose own addresses the range guards.
func (g *Guard) Targets() api.TargetGuard { return api.Range{GuardTarget: g.GuardTarget}.TargetGuard() }

// AllowsAll reports whether the sources are every address of a family.
func (g *Guard) AllowsAll(is4 bool) bool { return g.Allowed().hasAll(is4) }

// ModeOf returns the mode of one of the range's numbers.
func (g *Guard) ModeOf(port api.HostPort) Mode {
	if g.heldBack.Contains(port) {
		return ModeHeldBack
	}
	return g.Mode
}

// Modes returns the modes that the range's numbers have.
func (g *Guard) Modes() []Mode {
	if len(g.heldBack) > 0 {
		return []Mode{g.Mode, ModeHeldBack}
	}
	return []Mode{g.Mode}
}

func (g *Guard) covers(destination netip.Addr) bool {
	return !g.Network.IsValid() || g.Network.Contains(destination)
}

func (g *Guard) carries(protocol api.Protocol) bool {
	return g.Protocol == "" || g.Protocol.Overlaps(protocol)
}

// Callers is a list of sources, as the rules use it.
type Callers struct {
	// Networks are ascending and disjoint.
	Networks []netip.Prefix `json:"networks,omitempty"`
	Names    []string       `json:"names,omitempty"`
}

// CallersOf sorts sources, and drops the networks that lie inside another.
func CallersOf(sources []api.Source) Callers {
	return Callers{Disjoint(api.Networks(sources)), api.Names(sources)}
}

// Disjoint sorts networks, and returns those that lie inside no other.
func Disjoint(networks []netip.Prefix) (outer []netip.Prefix) {
	slices.SortFunc(networks, func(a, b netip.Prefix) int {
		return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.Bits(), b.Bits()))
	})
	for _, p := range networks {
		if n := len(outer); n == 0 || !outer[n-1].Contains(p.Addr()) {
			outer = append(outer, p)
		}
	}
	return outer
}

// IsZero reports whether the list has nobody.
func (c Callers) IsZero() bool { return len(c.Networks)+len(c.Names) == 0 }

// Anyone reports whether the list has every address.
func (c Callers) Anyone() bool { return c.hasAll(true) && c.hasAll(false) }

func (c Callers) hasAll(is4 bool) bool {
	return slices.ContainsFunc(c.Networks, func(p netip.Prefix) bool { return p.Bits() == 0 && p.Addr().Is4() == is4 })
}

// List returns the names, and then the networks.
func (c Callers) List() (sources []api.Source) {
	for _, name := range c.Names {
		sources = append(sources, api.Source(name))
	}
	for _, p := range c.Networks {
		sources = append(sources, api.Source(p.String()))
	}
	return sources
}

// Find returns the source that has a caller.
func (c Callers) Find(named api.NamedSources, caller api.Caller) api.Match {
	i, exact := slices.BinarySearchFunc(c.Networks, caller.Address, func(p netip.Prefix, a netip.Addr) int { return p.Addr().Compare(a) })
	if !exact {
		i--
	}
	if i >= 0 && c.Networks[i].Contains(caller.Address) {
		return api.Match{Network: c.Networks[i]}
	}
	return named.Find(c.Names, caller)
}

// withOwn returns the guard for a port of a range that has these sources, which are separated by spaces.
func (r *Rules) withOwn(g *Guard, sources string) *Guard {
	if sources == "" {
		return g
	}
	key := fmt.Sprintf("%s/%.8x", g.Name, sha256.Sum256([]byte(sources)))
	if r.own[key] == nil {
		var list []api.Source
		for text := range strings.FieldsSeq(sources) {
			list = append(list, api.Source(text))
		}
		own := *g
		own.Own, own.ownKey = new(CallersOf(list)), key
		r.own[key] = &own
	}
	return r.own[key]
}

// OwnGuards returns the guards of the ports that have their own sources, by key.
func (r *Rules) OwnGuards() []*Guard {
	all := slices.SortedFunc(maps.Values(r.own), func(a, b *Guard) int { return cmp.Compare(a.ownKey, b.ownKey) })
	return slices.DeleteFunc(all, func(g *Guard) bool { return g.uses == 0 })
}

// GuardNamed returns the guard with a [Guard.Key], or nil.
func (r *Rules) GuardNamed(key string) *Guard {
	if i, found := slices.BinarySearchFunc(r.guards, key, func(g Guard, name string) int { return cmp.Compare(g.Name, name) }); found {
		return &r.guards[i]
	}
	return r.own[key]
}
