package foreign

import (
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// attachment is an address of one of the host's interfaces, with its network.
type attachment struct {
	link    net.Interface
	network netip.Prefix
}

type attachments []attachment

// readAttachments leaves out loopback and link-local networks, from which no
// caller comes, and what it cannot read: rules on such an interface do not match.
func readAttachments() (all attachments) {
	links, _ := net.Interfaces()
	for _, link := range links {
		addresses, _ := link.Addrs()
		for _, address := range addresses {
			if p, err := netip.ParsePrefix(address.String()); err == nil && link.Flags&net.FlagLoopback == 0 && !p.Addr().IsLinkLocalUnicast() {
				all = append(all, attachment{link, p})
			}
		}
	}
	return all
}

// Addresses returns those at which other hosts can call this one.
func Addresses() (all []netip.Addr) {
	for _, each := range readAttachments() {
		all = append(all, each.network.Addr())
	}
	return all
}

// facing returns the interface whose network has the address, or the zero one.
func (all attachments) facing(a netip.Addr) net.Interface {
	for _, each := range all {
		if each.network.Contains(a) {
			return each.link
		}
	}
	return net.Interface{}
}

// arrival returns the interface on which a flow comes in: that of the way back to
// its source, and without one that of the host's address which it calls.
func (all attachments) arrival(flow Flow) net.Interface {
	if link := all.facing(flow.Source); link.Index != 0 {
		return link
	}
	if routes, err := netlink.RouteGet(flow.Source.AsSlice()); err == nil && len(routes) > 0 {
		if link, err := net.InterfaceByIndex(routes[0].LinkIndex); err == nil && link.Flags&net.FlagLoopback == 0 {
			return *link
		}
	}
	if flow.Forwarded {
		return net.Interface{}
	}
	return all.facing(flow.Destination.Addr())
}
