package nft

import (
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/sockets"
)

func loopbackNetwork() netip.Prefix { return netip.MustParsePrefix("127.0.0.0/8") }

func (tx *transaction) buildForwarding() {
	var lookups []step
	for _, at := range []bool{true, false} {
		for _, s := range entrySets() {
			if s.kind == firewall.KindForward && s.at == at {
				lookups = append(lookups, rule(s.family.only(), fetch(s.name(), s.key()...), s.family.translate(expr.NATTypeDestNAT, s.width)))
			}
		}
	}
	tx.chain("to_target", lookups...)
	toTarget := rule(addressType(false).is(native(unix.RTN_LOCAL)...), jump("to_target"))
	// Ahead of other tables' NAT at -100, so that a claim decides where its port leads.
	tx.hook("forward_in", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, -110, toTarget)
	tx.hook("forward_local", nftables.ChainTypeNAT, nftables.ChainHookOutput, -110,
		// A loopback source cannot leave the host: refuse at once rather than hang.
		rule(ip4.only(), ip4.saddr().within(loopbackNetwork()), accept()),
		rule(ip6.only(), ip6.daddr().is(netip.IPv6Loopback().AsSlice()...), accept()),
		toTarget)
}

// buildSourceNAT sits ahead of a CNI plugin's masquerade at 100, since the
// first translation of a flow is the only one.
func (tx *transaction) buildSourceNAT() {
	tx.chain("hairpin", hairpinRules()...)
	tx.chain(masqueradeChain)
	tx.chain("from_target", senderRules()...)
	translated := tracked(expr.CtKeySTATUS, 4).has(statusDNAT)
	var rules []step
	for _, s := range entrySets() {
		if s.kind == firewall.KindTarget {
			rules = append(rules, rule(translated, oif().isNot(native(loopbackIndex)...), s.family.only(), s.holds(), jump("hairpin")))
		}
	}
	// A packet that the host sends, or that a bridge passes on, comes from no interface.
	rules = append(rules, rule(translated, accept()), rule(l4proto().is(unix.IPPROTO_UDP), iif().isNot(native(0)...), jump("from_target")))
	tx.hook("forward_out", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, 90, rules...)
}

// ifSameLink does something to a packet that leaves by the interface that it came from.
// Rules cannot compare two fields, so they put "x . x" in a set and look for "y . x".
func ifSameLink(then step) []step {
	return []step{remember(setSameLink, oif(), oif()), rule(in(setSameLink, iif(), oif()), then)}
}

// hairpinRules masquerade the callers whom a target would otherwise answer
// past the host: the host, the target itself, and its neighbours on the link.
func hairpinRules() []step {
	rules := []step{rule(addressType(true).is(native(unix.RTN_LOCAL)...), masquerade())}
	for _, f := range families() {
		self := setSelf + string(f)
		rules = append(rules,
			rule(f.only(), remember(self, f.daddr(), f.daddr())),
			rule(f.only(), in(self, f.saddr(), f.daddr()), masquerade()))
	}
	return append(rules, ifSameLink(masquerade())...)
}

// senderRules make what a target sends first leave from its host port, unless
// it is for a neighbour on the target's link.
func senderRules() []step {
	rules := append(ifSameLink(leave()), jump(masqueradeChain))
	for _, s := range entrySets() {
		if s.kind != firewall.KindSender || s.value() == valuePort {
			continue
		}
		translate := rule(fetch(s.name(), s.key()...), s.family.translate(expr.NATTypeSourceNAT, s.width))
		if s.value() == valueNone {
			translate = rule(s.holds(), masquerade()) // which keeps the port
		}
		rules = append(rules, rule(s.family.only(), l4proto().is(unix.IPPROTO_UDP), translate))
	}
	return rules
}

// buildLoopback forwards for callers of 127.0.0.1. They pose as the node's
// address outside connection tracking, because the usual way, route_localnet,
// lets neighbours reach everything that listens on loopback.
func (tx *transaction) buildLoopback(node netip.Addr) {
	localhost := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	fromLocalhost := rule(ip4.only(), ip4.saddr().is(localhost.AsSlice()...))
	var calls, replies []step
	// Without tracking, a local server's reply to an ephemeral port looks like a
	// call to that port. Only its source tells them apart.
	if ephemeral, err := sockets.EphemeralPorts(); err == nil {
		calls = append(calls, rule(fromLocalhost, dport().span(expr.CmpOpEq, ephemeral.Bounds), sport().span(expr.CmpOpNeq, ephemeral.Bounds), accept()))
	}
	for _, w := range firewall.Widths() {
		s := entrySet{kind: firewall.KindLoopback, width: w}
		calls = append(calls, rule(fromLocalhost, ip4.daddr().is(localhost.AsSlice()...), s.holds(), rewrite(ip4.saddr(), node)))
		replies = append(replies, rule(fromLocalhost, ip4.daddr().is(node.AsSlice()...), isReply(),
			in(s.name(), inKeyOrder(s, field{}, l4proto(), sport().tile(w))...), rewrite(ip4.daddr(), localhost)))
	}
	tx.hook(loopbackChain, nftables.ChainTypeFilter, nftables.ChainHookOutput, -310, calls...)
	tx.hook("loopback_in", nftables.ChainTypeFilter, nftables.ChainHookInput, 110, replies...)
}
