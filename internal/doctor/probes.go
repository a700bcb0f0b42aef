package doctor

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor/foreign"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/ports"
)

// heldPort is a port that Berth opens. One without a claim stands in for a range that has no claims.
type heldPort struct {
	claim api.Claim
	api.Port
}

func (p heldPort) claimed() bool  { return p.claim.Name != "" }
func (p heldPort) ofDocker() bool { return p.claim.ManagedBy == api.ManagedByDocker }

// foreign reports whether another system may translate the port, to who knows where.
func (p heldPort) foreign() bool { return p.claim.Observed() && !p.ofDocker() }

// heldIn returns those of a claim's ports that are open in a range.
func (h Host) heldIn(r api.Range, c api.Claim, some []api.Port) (held []heldPort) {
	for _, p := range some {
		isOther := r.IsOther() && c.DockerPublishes() && len(ports.Ranges(h.Ranges).Open(p)) > 0
		if (ports.Has(r, p) || isOther) && !c.Shut(p) && !p.HostAddress.IsLoopback() {
			held = append(held, heldPort{c, p})
		}
	}
	return held
}

// standIns returns the two ends of a range.
func standIns(r api.Range) (held []heldPort) {
	for _, number := range []api.HostPort{r.Ports[0].First, r.Ports[len(r.Ports)-1].Last} {
		p := api.Port{Protocol: api.TCPUDP, HostPort: number}
		if r.ManagedBy == api.ManagedByDocker {
			p.Family = api.IPv6 // the engine will translate IPv4
		}
		held = append(held, heldPort{Port: p})
	}
	return held
}

// probe is a flow to a port that Berth opens.
type probe struct {
	foreign.Flow
	port heldPort
}

// ownAddresses returns the host's addresses, the registered ones first.
func (h Host) ownAddresses() []netip.Addr {
	own := append([]netip.Addr{h.Node.Address, h.Node.SecondAddress}, foreign.Addresses()...)
	return slices.DeleteFunc(own, func(a netip.Addr) bool { return !a.IsValid() })
}

// probesFrom returns a caller's flows to those of the ports that are in its IP family.
func probesFrom(caller netip.Addr, held []heldPort, g firewall.Guard, own []netip.Addr) (probes []probe) {
	if g.Network.IsValid() {
		own = append(slices.DeleteFunc(slices.Clone(own), func(a netip.Addr) bool { return !g.Network.Contains(a) }), g.Network.Addr())
	}
	sameFamily := func(a netip.Addr) bool { return a.Is4() == caller.Is4() }
	for _, p := range held {
		addresses, number := own, uint16(p.HostPort)
		if p.HostAddress.IsValid() {
			addresses = []netip.Addr{p.HostAddress}
		}
		if p.claim.Forwarded() && slices.ContainsFunc(addresses, sameFamily) {
			addresses, number = p.claim.Targets(), uint16(p.Target())
		}
		i := slices.IndexFunc(addresses, sameFamily)
		if i < 0 || p.Family != "" && p.Family != api.FamilyOf(caller) {
			continue
		}
		for _, protocol := range p.Protocol.Each() {
			probes = append(probes, probe{Flow: foreign.Flow{Protocol: protocol, Source: caller, Destination: netip.AddrPortFrom(addresses[i], number), Forwarded: p.claim.Forwarded(), HostPort: uint16(p.HostPort)}, port: p})
		}
	}
	return probes
}

// heardBy reports whether a listener of this host could get the probe.
func (p probe) heardBy(l sockets.Listener) bool {
	dualStack := l.Address == netip.IPv6Unspecified()
	return l.Protocol == p.Protocol && l.Port == p.port.HostPort && (l.Address.Is4() == p.Source.Is4() || dualStack)
}

func flowsOf(probes []probe) (flows []foreign.Flow) {
	for _, p := range probes {
		flows = append(flows, p.Flow)
	}
	return flows
}
