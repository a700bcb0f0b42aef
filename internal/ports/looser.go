package ports

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
)

// Looser reports whether r lets in anything that than does not.
func Looser(r, than api.Range) bool {
	allowed := than.Sources()
	widens := func(p netip.Prefix) bool {
		return !slices.ContainsFunc(allowed, func(q netip.Prefix) bool { return q.Bits() <= p.Bits() && q.Contains(p.Addr()) })
	}
	return len(than.Ports.Without(r.Ports)) > 0 ||
		r.Open == api.OpenAlways && than.Open != api.OpenAlways ||
		r.TargetGuard() < than.TargetGuard() ||
		r.PerSource.Looser(than.PerSource) ||
		r.Network.IsValid() && r.Network != than.Network ||
		slices.ContainsFunc(r.Sources(), widens)
}

// CommonSources returns the sources that both ranges let in.
func CommonSources(a, b api.Range) (common []api.Source) {
	for _, p := range a.Sources() {
		for _, q := range b.Sources() {
			switch {
			case !p.Overlaps(q):
			case p.Bits() > q.Bits():
				common = append(common, api.Source(p.String()))
			default:
				common = append(common, api.Source(q.String()))
			}
		}
	}
	return common
}
