package firewall

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// Found is what a table that was left in the kernel enforces, in the terms
// from which rules are made.
type Found struct {
	// Stamp is the table's [Kernel.Stamp]. It is 0 for a table that has none.
	Stamp uint64
	// Node has at most an address, which is all of a node that a table holds.
	Node api.Node
	// Ranges have no node labels, so they apply to any node.
	Ranges []api.Range
	// HeldBack are the numbers of those ranges that are not closed.
	HeldBack api.Spans
	// Claims are made up, since a table holds numbers and no names. They are
	// good for rules only. No real claim can have one of their names.
	Claims []api.Claim
	// Bans end by this host's clock. Grants are left out, so a repair ends them.
	Bans []api.Ban
}

// Rules returns the rules that the table held.
func (f Found) Rules() *Rules {
	r := NewRules(f.Node, f.Ranges, f.HeldBack)
	r.Update(nil, f.Claims)
	r.UpdateAccess(Access{Bans: f.Bans})
	return r
}

// FoundIn works back from a listing to ranges and claims that would give it.
func FoundIn(listing Listing) Found {
	var f Found
	for _, r := range listing.Ranges {
		f.addRange(r.Guard)
	}
	f.addBans(listing.Access)
	opened := openedPorts(listing.Ports)
	for _, p := range listing.Ports {
		switch p.Action {
		case ActionOpen:
			f.addOpen(p)
		case ActionShut:
			f.addClaim(p.port(p.Ports[0]), netip.Addr{}, true)
		case ActionTwin:
			f.addTwins(p)
		case ActionForward:
			f.addForward(p, opened[place{p.Protocol, p.Address}])
		}
	}
	return f
}

// addRange adds a range, or the second part of one that is partly held back.
func (f *Found) addRange(g Guard) {
	i := slices.IndexFunc(f.Ranges, func(r api.Range) bool { return r.Name == g.Name })
	if i < 0 {
		i = len(f.Ranges)
		f.Ranges = append(f.Ranges, api.Range{Name: g.Name, Open: api.OpenClaimed, Network: g.Network, GuardTarget: g.GuardTarget, PerSource: g.PerSource})
		for _, source := range g.Sources {
			f.Ranges[i].Allow = append(f.Ranges[i].Allow, api.Source(source.String()))
		}
	}
	r := &f.Ranges[i]
	r.Ports = api.MergeSpans(slices.Concat(r.Ports, g.Ports)...)
	if g.Mode == ModeAlways {
		r.Open = api.OpenAlways
	}
	if g.Mode == ModeHeldBack {
		f.HeldBack = api.MergeSpans(slices.Concat(f.HeldBack, g.Ports)...)
	}
}

// addBans joins the networks that one ban has put there. They are listed side by side.
func (f *Found) addBans(listed []ListedAccess) {
	for _, a := range listed {
		if a.Action != actionBan {
			continue
		}
		if len(f.Bans) == 0 || f.Bans[len(f.Bans)-1].Name != a.Note {
			f.Bans = append(f.Bans, api.Ban{Name: a.Note, Range: a.Range})
		}
		b := &f.Bans[len(f.Bans)-1]
		b.From = append(b.From, api.Source(a.Source.String()))
		if a.Left > 0 {
			b.Expires = time.Now().Add(time.Duration(a.Left))
		}
	}
}

// place is where numbers are open.
type place struct {
	protocol api.Protocol
	address  netip.Addr
}

func openedPorts(ports []ListedPort) map[place]api.Spans {
	opened := map[place]api.Spans{}
	for _, p := range ports {
		if p.Action != ActionOpen {
			continue
		}
		for _, address := range addressesOf(p.Address) {
			at := place{p.Protocol, address}
			opened[at] = append(opened[at], p.Ports...)
		}
	}
	for at, spans := range opened {
		opened[at] = api.MergeSpans(spans...)
	}
	return opened
}

// addressesOf returns the address, or those that stand for all if there is none.
func addressesOf(a netip.Addr) []netip.Addr {
	if a.IsValid() {
		return []netip.Addr{a}
	}
	return []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
}

// addOpen keeps a row's address as it is. The unspecified one then opens the
// numbers in its own family only.
func (f *Found) addOpen(row ListedPort) {
	port := row.port(row.Ports[0])
	port.HostAddress = row.Address
	f.addClaim(port, netip.Addr{}, false)
}

// addForward takes the numbers that are forwarded but not open for shut ones.
func (f *Found) addForward(row ListedPort, opened api.Spans) {
	add := func(spans api.Spans, shut bool) {
		for _, span := range spans {
			port := row.port(span)
			port.TargetPort = api.TargetPort(row.To.Port()) + api.TargetPort(span.First-row.Ports[0].First)
			if !row.Address.IsUnspecified() {
				port.HostAddress = row.Address
			}
			f.addClaim(port, row.To.Addr(), shut)
		}
	}
	add(row.Ports.Intersect(opened), false)
	add(row.Ports.Without(opened), true)
}

// addTwins ties each twin to its range through a port on loopback, which opens nothing.
func (f *Found) addTwins(row ListedPort) {
	var port api.Port
	if i := slices.IndexFunc(f.Ranges, func(r api.Range) bool { return r.Name == row.Range }); i >= 0 {
		port.HostPort = f.Ranges[i].Ports[0].First
		port.HostAddress = netip.IPv6Loopback()
	}
	for twin := row.Ports[0].First; twin <= row.Ports[0].Last; twin++ {
		port.TwinPort = twin
		f.addClaim(port, netip.Addr{}, false)
	}
}

func (f *Found) addClaim(port api.Port, target netip.Addr, shut bool) {
	port.Name = "found"
	c := api.Claim{Name: fmt.Sprintf("(found %d)", len(f.Claims)+1), TargetAddress: target, Ports: []api.Port{port}}
	if shut {
		c.Mesh = &api.Mesh{Port: port.Name}
	}
	f.Claims = append(f.Claims, c)
}

func (row ListedPort) port(span api.Span) api.Port {
	return api.Port{Protocol: row.Protocol, HostPort: span.First, Count: span.Size()}
}
