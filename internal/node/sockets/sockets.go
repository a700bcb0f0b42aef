// Package sockets tells which ports this host's sockets listen on, and which
// the kernel hands to outbound connections.
package sockets

import (
	"net/netip"

	"github.com/berth/berth/api"
)

// Listener is a listening TCP socket, or a UDP socket that is bound and not connected.
type Listener struct {
	Protocol api.Protocol
	// Address is unspecified for a socket that listens on every address.
	Address netip.Addr
	Port    api.HostPort
	// Socket is zero on a system that does not tell.
	Socket Socket
	// Cgroup is the id of the one in which the socket was made, or zero if the system does not tell.
	Cgroup uint64
}

// Socket identifies a socket, and the user who made it.
type Socket struct{ Inode, UID uint32 }

// Role is what a listener is to the host.
type Role uint8

// The roles. All but the first two are the host's own machinery.
const (
	RoleOrdinary Role = iota
	RoleUnknown       // its program cannot be seen, and may be machinery
	RoleTunnel
	RoleSSH
	RoleScheduler // with the kubelet, and what a scheduler cannot do without
	RoleBerth
)

// Program is what has a listener.
type Program struct {
	Role Role
	// Name is empty if it is not known.
	Name string
	// Trusted says that no workload or user could pose as it: it is the kernel,
	// or root's and a child of the host's init.
	Trusted bool
}

// SSHPort is where an SSH server usually listens.
const SSHPort api.HostPort = 22

// Login is a TCP port on which operators log in to the host.
type Login struct {
	Port api.HostPort
	// Peers are the other hosts that are connected to it now.
	Peers []netip.Addr
}

// Listening returns the ports of [Listeners].
func Listening() (api.PortSet, error) {
	listeners, err := Listeners()
	return Ports(listeners), err
}

// Ports returns the numbers that the listeners have.
func Ports(listeners []Listener) api.PortSet {
	spans := map[api.Protocol][]api.Span{}
	for _, l := range listeners {
		spans[l.Protocol] = append(spans[l.Protocol], api.Span{First: l.Port, Last: l.Port})
	}
	return api.PortSet{TCP: api.MergeSpans(spans[api.TCP]...), UDP: api.MergeSpans(spans[api.UDP]...)}
}

// Ephemeral describes the ports that the kernel picks for outbound connections.
type Ephemeral struct {
	Bounds api.Span
	// Reserved are the numbers that it leaves out.
	Reserved api.Spans
}

// Exposed returns those of the ports on which an outbound connection may sit.
func (e Ephemeral) Exposed(ports api.Spans) api.Spans {
	return ports.Intersect(api.Spans{e.Bounds}).Without(e.Reserved)
}
