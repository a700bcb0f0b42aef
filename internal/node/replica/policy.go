package replica

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// Policy is all that keeps sources out of a node.
type Policy struct {
	Ranges ports.Ranges `json:"ranges,omitempty"`
	// Bans are by the name that they have in the kernel.
	Bans map[string]api.Ban `json:"bans,omitempty"`
	// Sources has the values of the names in those, and in the ports' own sources.
	Sources api.NamedSources `json:"sources,omitempty"`
}

// frozenSuffix tells a frozen ban in the kernel from the servers' ban of its name.
const frozenSuffix = "+kept"

func (p Policy) size() int { return len(p.Ranges) + len(p.Bans) }

// Closed returns a policy for ranges of which only the numbers are known. It lets nobody in.
func Closed(kept []api.KeptRange) (p Policy) {
	for _, r := range kept {
		p.Ranges = append(p.Ranges, api.Range{Name: r.Name, Ports: r.Ports, Open: api.OpenClaimed})
	}
	return p
}

// Freeze returns the policy as [State.Frozen] has it: for a node with any labels,
// and with names for its bans that no ban of the servers can have.
func (p Policy) Freeze() Policy {
	frozen := Policy{Ranges: slices.Clone(p.Ranges), Bans: map[string]api.Ban{}, Sources: p.Sources}
	for i := range frozen.Ranges {
		frozen.Ranges[i].Nodes = nil
	}
	for name, b := range p.Bans {
		for name == b.Name || frozen.Bans[name].Name != "" {
			name += frozenSuffix
		}
		frozen.Bans[name] = b
	}
	return frozen
}

// Beyond returns the part of p that other does not enforce. It is empty if other
// is no looser, and its sources no older. With anyName, ranges of other names may enforce one of p.
func (p Policy) Beyond(other Policy, anyName bool) (rest Policy) {
	banned := map[string]bool{} // the ranges that a ban of rest is for
	if len(p.Bans) > 0 {
		rest.Bans = maps.Clone(p.Bans)
		index, ranges := indexBans(other.Bans), slices.Concat(p.Ranges, other.Ranges).Names()
		for name, b := range p.Bans {
			if b.Range != "" && !slices.Contains(ranges, b.Range) || index.covers(b) {
				delete(rest.Bans, name)
			} else {
				banned[b.Range] = true
			}
		}
	}
	rest.Sources = maps.Clone(p.Sources)
	maps.DeleteFunc(rest.Sources, func(name string, s api.NamedSource) bool {
		theirs := other.Sources[name]
		return theirs.SameValue(s) || theirs.Status.Refreshed.After(s.Status.Refreshed)
	})
	for _, r := range p.Ranges {
		named, _ := other.Ranges.Named(r.Name)
		if ports.Looser(named, r) && (!anyName || banned[r.Name] || looserAnywhere(other.Ranges, r)) {
			rest.Ranges = append(rest.Ranges, r)
		}
	}
	return rest
}

// looserAnywhere reports whether ranges let in, at any number of r, something that r does not.
func looserAnywhere(ranges ports.Ranges, r api.Range) bool {
	return len(ranges.Outside(r.Ports)) > 0 || slices.ContainsFunc(ranges, func(other api.Range) bool {
		part := r
		part.Ports = r.Ports.Intersect(other.Ports)
		return len(part.Ports) > 0 && ports.Looser(other, part)
	})
}

// rangesOver returns p's ranges, and what they leave of others, by name.
func (p Policy) rangesOver(others ports.Ranges) ports.Ranges {
	all := slices.Clone(p.Ranges)
	for _, r := range others {
		_, taken := p.Ranges.Named(r.Name)
		rivals := slices.DeleteFunc(slices.Clone(p.Ranges), r.Apart)
		if r.Ports = rivals.Outside(r.Ports); !taken && len(r.Ports) > 0 {
			all = append(all, r)
		}
	}
	slices.SortFunc(all, func(a, b api.Range) int { return strings.Compare(a.Name, b.Name) })
	return all
}

// Kept returns the names and numbers of the ranges. It is never nil.
func (p Policy) Kept() []api.KeptRange {
	kept := []api.KeptRange{}
	for _, r := range p.Ranges {
		kept = append(kept, api.KeptRange{Name: r.Name, Ports: r.Ports})
	}
	return kept
}

// BanNames names the first few bans, or the lists of which they are parts.
func (p Policy) BanNames() string {
	lists := map[string]bool{}
	for _, b := range p.Bans {
		lists[b.List()] = true
	}
	return firstFew(slices.Sorted(maps.Keys(lists)))
}

// SourceNames names the first few sources.
func (p Policy) SourceNames() string { return firstFew(slices.Sorted(maps.Keys(p.Sources))) }

func firstFew(names []string) string {
	const shown = 8
	if len(names) > shown {
		names = append(names[:shown], fmt.Sprintf("and %d more, which berth firewall show lists on the node", len(names)-shown))
	}
	return strings.Join(names, ", ")
}

// KernelBans returns the bans under the names that they have in the kernel.
func (p Policy) KernelBans() (bans []api.Ban) {
	for name, b := range p.Bans {
		b.Name = name
		bans = append(bans, b)
	}
	return bans
}

// banIndex has the bans that list each network.
type banIndex map[netip.Prefix][]*api.Ban

// networksOf gives a ban of a named source every address, since the source is compared by itself.
func networksOf(b api.Ban) []netip.Prefix {
	if b.Source != "" {
		return api.Networks([]api.Source{api.AnySource})
	}
	return api.Networks(b.From)
}

func indexBans(bans map[string]api.Ban) banIndex {
	index := banIndex{}
	for _, b := range bans {
		for _, network := range networksOf(b) {
			index[network] = append(index[network], &b)
		}
	}
	return index
}

// covers reports whether the bans of b's list shut out all that b does, for as long. Another
// list does not count: older data may have brought it back, and an admin may remove it again.
func (index banIndex) covers(b api.Ban) bool {
	asStrict := func(other *api.Ban) bool {
		outlasts := other.Expires.IsZero() || !b.Expires.IsZero() && !other.Expires.Before(b.Expires)
		return other.List() == b.List() && other.Source == b.Source && outlasts && (other.Range == "" || other.Range == b.Range)
	}
	return !slices.ContainsFunc(networksOf(b), func(network netip.Prefix) bool {
		for bits := network.Bits(); bits >= 0; bits-- {
			if slices.ContainsFunc(index[netip.PrefixFrom(network.Addr(), bits).Masked()], asStrict) {
				return false
			}
		}
		return true
	})
}
