package nft

import (
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
)

// This file has the chains that translate forwarded ports.

const loopbackChain = "loopback_out"

func loopbackNetwork() netip.Prefix { return netip.MustParsePrefix("127.0.0.0/8") }

func (b *builder) forwarding() {
	if !b.forwards() {
		return
	}
	var lookups []step
	for _, s := range b.setsOf(firewall.KindForward) {
		lookups = append(lookups, rule(s.family.only(), fetch(s.name(), s.key()...), s.family.translate(expr.NATTypeDestNAT, s.width)))
	}
	// Ahead of other tables' NAT at -100, so that a claim decides where its port leads.
	b.hook("forward_in", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, -110, append(b.atServices(accept()), b.ifOwn(destination, goTo("from_outside"))...)...)
	b.hook("forward_local", nftables.ChainTypeNAT, nftables.ChainHookOutput, -110, slices.Concat(
		[]step{
			// A loopback source cannot leave the host: refuse at once rather than hang.
			rule(ip4.only(), ip4.saddr().within(loopbackNetwork()), accept()),
			rule(ip6.only(), ip6.daddr().is(netip.IPv6Loopback().AsSlice()...), accept()),
		},
		b.atServices(accept()),
		b.ifOwn(destination, goTo("to_target")),
	)...)
	b.chain("from_outside", append(each(b.setsOf(firewall.KindForwarded), jump(triedChain)), goTo("to_target"))...)
	b.chain("to_target", lookups...)
	b.watchForwards()
	b.sourceNAT()
	if loopback := b.setsOf(firewall.KindLoopback); len(loopback) > 0 && b.rules.ForwardsLoopback() {
		b.loopback(loopback)
	}
}

// sourceNAT sits ahead of a CNI plugin's masquerade at 100, since the first
// translation of a flow is the only one.
func (b *builder) sourceNAT() {
	translated := status().has(statusDNAT)
	rules := each(b.setsOf(firewall.KindTarget), translated, oif().isNot(native(loopbackIndex)...), jump("hairpin"))
	// A packet that the host sends, or that a bridge passes on, comes from no interface.
	rules = append(rules, rule(translated, accept()), rule(isUDP(), iif().isNot(native(0)...), jump("from_target")))
	b.hook("forward_out", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, 90, rules...)

	// These callers would be answered past the host: the host, the target itself, and its neighbours on the link.
	hairpin := b.ifOwn(source, masquerade())
	for _, f := range families() {
		self := setSelf + string(f)
		b.set(learnt(self, nftables.MustConcatSetType(f.datatype(), f.datatype()), time.Minute))
		hairpin = append(hairpin,
			rule(f.only(), remember(self, f.daddr(), f.daddr())),
			rule(f.only(), in(self, f.saddr(), f.daddr()), masquerade()))
	}
	b.chain("hairpin", append(hairpin, ifSameLink(masquerade())...)...)
	b.senders()
}

// senders makes what a target sends first leave from its host port, unless it
// is for a neighbour on the target's link.
func (b *builder) senders() {
	rules := append(ifSameLink(leave()), jump(masqueradeChain))
	toPort := chain{name: masqueradeChain, masquerades: true}
	for _, s := range b.setsOf(firewall.KindSender) {
		udp := rule(s.family.only(), isUDP())
		switch s.value() {
		case valuePort:
			toPort.rules = append(toPort.rules, rule(udp, fetch(s.name(), s.key()...)))
		case valueNone:
			rules = append(rules, rule(udp, in(s.name(), s.key()...), masquerade())) // which keeps the port
		default:
			rules = append(rules, rule(udp, fetch(s.name(), s.key()...), s.family.translate(expr.NATTypeSourceNAT, s.width)))
		}
	}
	b.chain("from_target", rules...)
	b.chains = append(b.chains, toPort)
}

// loopback forwards for callers of 127.0.0.1. They pose as the node's address
// outside connection tracking, because the usual way, route_localnet, lets
// neighbours reach everything that listens on loopback.
func (b *builder) loopback(sets []entrySet) {
	node, localhost := b.rules.Address(), netip.AddrFrom4([4]byte{127, 0, 0, 1})
	fromLocalhost := rule(ip4.only(), ip4.saddr().is(localhost.AsSlice()...))
	// Without tracking, a local server's reply to an ephemeral port looks like a
	// call to that port. Only its source tells them apart.
	calls := []step{rule(fromLocalhost, dport().span(expr.CmpOpEq, b.ephemeral), sport().span(expr.CmpOpNeq, b.ephemeral), accept())}
	var replies []step
	for _, s := range sets {
		calls = append(calls, rule(fromLocalhost, ip4.daddr().is(localhost.AsSlice()...), s.holds(), rewrite(ip4.saddr(), node)))
		replies = append(replies, rule(fromLocalhost, ip4.daddr().is(node.AsSlice()...), isReply(), in(s.name(), s.keyAt(source)...), rewrite(ip4.daddr(), localhost)))
	}
	b.hook(loopbackChain, nftables.ChainTypeFilter, nftables.ChainHookOutput, -310, calls...)
	b.hook("loopback_in", nftables.ChainTypeFilter, nftables.ChainHookInput, 110, replies...)
}
