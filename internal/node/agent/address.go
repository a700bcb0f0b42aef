package agent

import (
	"cmp"
	"net"
	"net/netip"

	"github.com/berth/berth/api"
)

// DefaultAddress returns the address of the default route, else that of any
// network, else 127.0.0.1.
func DefaultAddress() netip.Addr { return lookAtAddresses().best() }

// hostAddresses are the candidates for a node's address. Each is zero if the host has none.
type hostAddresses struct{ routed, any netip.Addr }

func lookAtAddresses() hostAddresses {
	for _, far := range []string{"203.0.113.1", "2001:db8::1"} { // these are set aside for documentation
		if address := AddressTo(netip.MustParseAddr(far)); address.IsGlobalUnicast() {
			return hostAddresses{address, address}
		}
	}
	all, _ := net.InterfaceAddrs()
	for _, a := range all {
		if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr().IsGlobalUnicast() {
			return hostAddresses{any: p.Addr()}
		}
	}
	return hostAddresses{}
}

// AddressTo returns the address from which this host would call a peer, or zero.
func AddressTo(peer netip.Addr) netip.Addr {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, 9))) // that picks a route, and sends nothing
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = conn.Close() }()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

// interfaceTo returns the name of the interface that has that address, or "".
func interfaceTo(peer netip.Addr) string {
	link, _ := interfaceWith(AddressTo(peer))
	return link.Name
}

func (h hostAddresses) best() netip.Addr {
	return cmp.Or(h.any, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
}

// after returns the address for a node that has been at was. A route that is
// gone for a while must not move the node to a container's bridge, or to loopback.
func (h hostAddresses) after(was netip.Addr) netip.Addr {
	if was.IsLoopback() {
		return h.best()
	}
	return cmp.Or(h.routed, was)
}

// ownAddress returns the address that the agent chooses for its node, or zero
// if that is not for it to choose: the address was given, or somebody else has
// registered it. The caller holds a.mu.
func (a *agent) ownAddress(n api.Node) netip.Addr {
	_, registered := a.known.View.Nodes[a.Node]
	last := cmp.Or(a.known.Node.Status.AgentIdentity, &api.AgentIdentity{})
	var address netip.Addr
	switch {
	case a.Address.IsValid():
	case a.Sole && !a.isMine(n), !registered && last.ID == "":
		address = DefaultAddress()
	case last.ChosenAddress == n.Address:
		address = lookAtAddresses().after(n.Address)
	}
	if second := cmp.Or(a.SecondAddress.Unmap(), n.SecondAddress); address.IsValid() && second.IsValid() && second.Is4() == address.Is4() {
		return n.Address // the node's other family has a route, and this one has none
	}
	return address
}

// hasMoved reports whether the node is to be registered at another address. The caller holds a.mu.
func (a *agent) hasMoved(n api.Node) bool { return cmp.Or(a.ownAddress(n), n.Address) != n.Address }
