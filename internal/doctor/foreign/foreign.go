// Package foreign reads the other firewalls of a host, and works out what they do with a packet.
package foreign

import (
	"net/netip"

	"github.com/berth/berth/api"
)

// Flow is the start of a connection, as another firewall on the host sees it.
type Flow struct {
	Protocol api.Protocol // TCP or UDP
	Source   netip.Addr
	// Destination is after translation, for a flow that is forwarded.
	Destination netip.AddrPort
	Forwarded   bool
	// HostPort is the port that was called.
	HostPort uint16
}

// Culprit is where another firewall drops a flow. It is zero for a flow that gets in.
type Culprit struct {
	// Chain names a base chain and its table.
	Chain string
	// Zone is the one of firewalld's that the flow is in, if any.
	Zone string
}

// Translation is what another table does with a flow to this host.
type Translation struct {
	// Elsewhere is set if the flow gets another destination.
	Elsewhere bool
	// Container is that destination if Podman chose it.
	Container netip.Addr
}

// Zoning has the networks whose callers firewalld may put in different zones.
type Zoning struct {
	// Networks are those of the host's interfaces, and the sources that are bound to a zone.
	Networks []netip.Prefix
	// ShutOut are instead the sources of the zones drop and block.
	ShutOut []netip.Prefix
}
