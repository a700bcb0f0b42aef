package ports

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
)

// BanShutsOut reports whether a ban leaves a private range none of its sources.
func BanShutsOut(b api.Ban, r api.Range, named api.NamedSources) bool {
	if b.Range != "" && b.Range != r.Name {
		return false
	}
	return shutsOut(append(setsOf(b.From, nil), named[b.Source].Networks), r, named)
}

// ShutsOut reports whether a deny list leaves a private range none of its sources.
func ShutsOut(deny []api.Source, r api.Range, named api.NamedSources) bool {
	return len(deny) > 0 && shutsOut(setsOf(deny, named), r, named)
}

func shutsOut(banned networkSets, r api.Range, named api.NamedSources) bool {
	byInterface := func(s api.Source) bool { return named[string(s)].Interface != "" }
	if slices.Contains(r.Allow, api.AnySource) || slices.ContainsFunc(r.Allow, byInterface) {
		return false
	}
	allowed, somebody := setsOf(r.Allow, named), false
	for _, set := range allowed {
		for p := range set.All() {
			if somebody = true; !banned.cover(p) {
				return false
			}
		}
	}
	exempt := setsOf(r.Exempt, named)
	return somebody && !slices.ContainsFunc(r.Exempt, byInterface) && !allowed.holdAnyOf(exempt) && !exempt.holdAnyOf(allowed)
}

type networkSets []api.NetworkSet

func setsOf(sources []api.Source, named api.NamedSources) networkSets {
	sets := networkSets{api.NewNetworkSet(api.Networks(sources)...)}
	for _, name := range api.Names(sources) {
		sets = append(sets, named[name].Networks)
	}
	return sets
}

// hold reports whether one network of the sets has all of p.
func (sets networkSets) hold(p netip.Prefix) bool {
	return slices.ContainsFunc(sets, func(set api.NetworkSet) bool {
		_, found := set.Covering(p)
		return found
	})
}

func (sets networkSets) holdAnyOf(others networkSets) bool {
	for _, other := range others {
		for p := range other.All() {
			if sets.hold(p) {
				return true
			}
		}
	}
	return false
}

// cover reports whether the sets have every address of p, in one network or several.
func (sets networkSets) cover(p netip.Prefix) bool {
	if sets.hold(p) {
		return true
	}
	if p.IsSingleIP() {
		return false
	}
	upper := p.Addr().AsSlice()
	upper[p.Bits()/8] |= 0x80 >> (p.Bits() % 8)
	second, _ := netip.AddrFromSlice(upper)
	return sets.cover(netip.PrefixFrom(p.Addr(), p.Bits()+1)) && sets.cover(netip.PrefixFrom(second, p.Bits()+1))
}
