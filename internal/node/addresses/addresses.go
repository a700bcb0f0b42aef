// Package addresses tells which addresses are this host's own.
package addresses

import (
	"net/netip"
	"slices"
)

// Host is where the kernel delivers packets to this host.
type Host struct {
	// Own are its addresses, and the networks of its local routes, such as a cloud's load balancer has.
	Own []netip.Prefix
	// Services are local only because kube-proxy's IPVS mode makes them so. They are not in Own.
	Services []netip.Prefix
}

// Has reports whether an address is the host's own.
func (h Host) Has(a netip.Addr) bool {
	return slices.ContainsFunc(h.Own, func(p netip.Prefix) bool { return p.Contains(a) })
}

// Equal reports whether nothing differs.
func (h Host) Equal(o Host) bool {
	return slices.Equal(h.Own, o.Own) && slices.Equal(h.Services, o.Services)
}

// Beyond returns the host's own networks that another lacks. It passes over
// link-local ones, of which each container brings one.
func (h Host) Beyond(o Host) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(h.Own), func(p netip.Prefix) bool {
		_, found := slices.BinarySearchFunc(o.Own, p, netip.Prefix.Compare)
		return found || p.Addr().IsLinkLocalUnicast()
	})
}
