package doctor

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/internal/doctor/foreign"
	"github.com/berth/berth/internal/node/firewall"
)

// someoneIn returns an address of the network that another firewall has no
// reason to treat specially.
func someoneIn(network netip.Prefix) netip.Addr {
	for _, a := range []netip.Addr{netip.MustParseAddr("203.0.113.9"), netip.MustParseAddr("2001:db8::9"), network.Addr().Next().Next()} {
		if network.Contains(a) {
			return a
		}
	}
	return network.Addr()
}

// callers returns an address of each source in an IP family that the host has,
// and more if it takes them to be in every zone of firewalld's that the sources are in.
func callers(g firewall.Guard, z foreign.Zoning, own []netip.Addr) (all []netip.Addr) {
	parts := slices.Concat(z.Networks, z.ShutOut)
	for _, source := range g.Sources {
		sameFamily := func(a netip.Addr) bool { return a.Is4() == source.Addr().Is4() }
		if !slices.ContainsFunc(own, sameFamily) || g.Network.IsValid() && !sameFamily(g.Network.Addr()) {
			continue
		}
		all = append(all, someoneApart(source, parts))
		for _, part := range z.Networks {
			if !within(part, source) {
				continue
			}
			if a := someoneApart(part, parts); !slices.ContainsFunc(z.ShutOut, func(p netip.Prefix) bool { return p.Contains(a) }) {
				all = append(all, a)
			}
		}
	}
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all)
}

func within(part, whole netip.Prefix) bool { return part.Bits() > whole.Bits() && whole.Overlaps(part) }

// someoneApart is someoneIn that tries to keep out of the network's parts.
func someoneApart(network netip.Prefix, parts []netip.Prefix) netip.Addr {
	a := someoneIn(network)
	for {
		i := slices.IndexFunc(parts, func(part netip.Prefix) bool { return within(part, network) && part.Contains(a) })
		if i < 0 {
			return a
		}
		last := parts[i].Addr().AsSlice()
		for bit := parts[i].Bits(); bit < 8*len(last); bit++ {
			last[bit/8] |= 0x80 >> (bit % 8)
		}
		end, _ := netip.AddrFromSlice(last) // it has an address's length
		if a = end.Next(); !network.Contains(a) {
			return network.Addr()
		}
	}
}
