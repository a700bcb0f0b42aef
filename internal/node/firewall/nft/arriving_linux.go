package nft

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// This file has the chains by which a packet for the host enters the table.

const (
	// guardChain judges packets before destination NAT, so that a container's published port is no way round.
	guardChain = "guard"

	setOwn      = "own"      // and a family
	setServices = "services" // and a family
)

// route sends the packets for some numbers to a chain.
type route struct {
	api.Span
	chain string
}

// byPort returns rules that follow routes, which are in order. Many routes become
// a tree of chains. An interval map will not do: some kernels find nothing in one
// for a moment after it has been written, and the packet would pass unjudged.
// Otherwise, which may be nil, is for a packet that no route has.
func (b *builder) byPort(name string, e end, routes []route, otherwise step) (rules []step) {
	const fanOut = 8
	for part := range slices.Chunk(routes, max(1, (len(routes)+fanOut-1)/fanOut)) {
		r := part[0]
		if len(part) > 1 {
			r.Last = part[len(part)-1].Last
			r.chain = fmt.Sprintf("%s_%d_%d", name, r.First, r.Last)
			b.chain(r.chain, b.byPort(name, e, part, otherwise)...)
		}
		rules = append(rules, rule(e.port().span(expr.CmpOpEq, r.Span), goTo(r.chain)))
	}
	return append(rules, when(otherwise != nil, otherwise)...)
}

// byRange returns rules that send a packet to a chain of its range, by the host's end of
// it. A range for which chainOf gives no name is passed over.
func (b *builder) byRange(name string, host end, chainOf func(*firewall.Guard, firewall.Mode) string, otherwise step) []step {
	var routes []route
	for _, cell := range b.rules.Cells() {
		r, rules := route{Span: cell.Span}, []step(nil)
		for _, g := range cell.Guards {
			chain, scope := chainOf(g, g.ModeOf(cell.First)), scopeOf(g, host)
			if len(scope) == 0 {
				r.chain = chain // it shares its numbers with none
			} else if chain != "" {
				rules = append(rules, rule(scope, goTo(chain)))
			}
		}
		if len(rules) > 0 {
			r.chain = fmt.Sprintf("%s_at_%d", name, cell.First)
			b.chain(r.chain, append(rules, when(otherwise != nil, otherwise)...)...)
		}
		if r.chain != "" {
			routes = append(routes, r)
		}
	}
	return b.byPort(name, host, routes, otherwise)
}

// scopeOf matches the protocol and the addresses of the host that a range is for.
func scopeOf(g *firewall.Guard, host end) (scope step) {
	if g.Protocol != "" {
		scope = isProtocol(g.Protocol)
	}
	if f := familyOf(g.Network.Addr()); g.Network.IsValid() {
		scope = rule(scope, f.only(), f.address(host).within(g.Network))
	}
	return scope
}

func (b *builder) arriving() {
	ranges := b.byRange("ports", destination, func(g *firewall.Guard, mode firewall.Mode) string { return rangeChain(g.Name, mode) }, b.unranged())
	var hostPorts []step
	for _, s := range b.setsOf(firewall.KindTwin) {
		hostPorts = append(hostPorts, rule(s.holds(), jump(sourcesChain(s.rangeName))))
	}
	// Docker translates a neighbour's packet for 127.0.0.1 too.
	for _, s := range b.setsOf(firewall.KindLocalOnly) {
		hostPorts = append(hostPorts, rule(ip4.only(), ip4.daddr().within(loopbackNetwork()), s.holds(), goTo(sourcesChain(""))))
	}
	b.refuseEarly()
	b.hook(guardChain, nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -150, b.atOwnAddress(slices.Concat(hostPorts, ranges))...)

	// What is delivered to the host without being at one of its addresses: broadcasts,
	// and calls to a Service's address that IPVS, at 99, has not taken.
	judge := goTo("ranges")
	delivered := append(b.atServices(judge), rule(packetType().isNot(unix.PACKET_HOST), judge))
	if b.lacks[featureFib] {
		delivered = append(b.ifOwn(destination, accept()), judge)
	}
	b.hook("delivered", nftables.ChainTypeFilter, nftables.ChainHookInput, 105, delivered...)
	b.chain("ranges", ranges...)

	for _, f := range families() {
		if b.lacks[featureFib] {
			b.addressSet(setOwn, f, b.host.Own)
		}
		if len(b.host.Services) > 0 {
			b.addressSet(setServices, f, b.host.Services)
		}
	}
}

// addressSet declares a hash set of the single addresses among some networks.
func (b *builder) addressSet(name string, f family, networks []netip.Prefix) {
	var elements []nftables.SetElement
	for _, p := range networks {
		if p.IsSingleIP() && familyOf(p.Addr()) == f {
			elements = append(elements, nftables.SetElement{Key: p.Addr().AsSlice()})
		}
	}
	b.set(nftables.Set{Name: name + string(f), KeyType: f.datatype()}, elements...)
}

// atOwnAddress applies rules to the packets that may be for one of the host's own
// addresses. A routing lookup is dear, so for most it is left to the chain spare.
func (b *builder) atOwnAddress(rules []step) []step {
	if b.lacks[featureFib] {
		b.chain("host_ports", rules...)
		return b.ifOwn(destination, goTo("host_ports"))
	}
	// A bridge passes a broadcast on, so only the host's copy may be judged.
	broadcast := rule(packetType().isNot(unix.PACKET_HOST), addressType(destination).isNot(native(unix.RTN_LOCAL)...), accept())
	return slices.Concat(b.atServices(accept()), []step{broadcast}, rules)
}

// ifOwn does something to a packet whose source, or destination, is an address of the host.
func (b *builder) ifOwn(e end, then step) []step {
	if !b.lacks[featureFib] {
		return []step{rule(addressType(e).is(native(unix.RTN_LOCAL)...), then)}
	}
	rules := perFamily(func(f family) step { return rule(in(setOwn+string(f), f.address(e)), then) })
	for _, p := range b.host.Own {
		if f := familyOf(p.Addr()); !p.IsSingleIP() {
			rules = append(rules, rule(f.only(), f.address(e).within(p), then))
		}
	}
	return rules
}

// atServices does something to a packet for a Service's address.
func (b *builder) atServices(then step) []step {
	return when(len(b.host.Services) > 0, perFamily(func(f family) step { return rule(in(setServices+string(f), f.daddr()), then) })...)
}
