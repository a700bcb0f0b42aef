// Package flows ends the tracked flows that a change of the rules has made wrong.
package flows

import (
	"net/netip"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Flow is a connection as the rules judge it, whichever side began: the peer,
// the address that the peer sends to, and the workload's own, after NAT.
type Flow struct {
	Protocol               api.Protocol
	Peer, Dialled, Reached netip.AddrPort
}

func (f Flow) packet() firewall.Packet {
	return firewall.Packet{Source: f.Peer.Addr(), Destination: f.Dialled.Addr(), Protocol: f.Protocol, Port: api.HostPort(f.Dialled.Port())}
}

func (f Flow) translated() bool { return f.Dialled != f.Reached }

// tuple is the addresses of one direction of a tracked flow.
type tuple struct{ from, to netip.AddrPort }

// trackedFlow is an entry of the kernel's connection tracking.
type trackedFlow struct {
	protocol api.Protocol
	// original is the direction of the first packet that tracking saw.
	original, reply tuple
	// These are its labels.
	called, served, fromWorkload bool
	// live is false for TCP that is not, or no longer, established.
	live bool
}

// inbound takes the sender of the first packet for the peer.
func (t trackedFlow) inbound() Flow {
	return Flow{Protocol: t.protocol, Peer: t.original.from, Dialled: t.original.to, Reached: t.reply.from}
}

// outbound takes the sender of the first packet for the workload.
func (t trackedFlow) outbound() Flow {
	return Flow{Protocol: t.protocol, Peer: t.reply.from, Dialled: t.reply.to, Reached: t.original.from}
}
