package nft

import (
	"slices"

	"github.com/berth/berth/internal/node/firewall"
)

// This file has the chains that keep a workload from beginning a UDP flow with a
// banned peer. The flows that are under way at a ban are the sweeper's to cut.

const toBannedChain = "to_banned"

// refuseCallsToBanned judges a datagram by its source port, as the peer's answer would be judged.
func (b *builder) refuseCallsToBanned() {
	if !b.shutsOut {
		return
	}
	chainOf := func(g *firewall.Guard, mode firewall.Mode) string { return "from_" + rangeChain(g.Name, mode) }
	for _, g := range b.rules.Guards() {
		for _, mode := range g.Modes() {
			b.chain(chainOf(&g, mode), b.ifServing(mode, goTo("callees_"+g.Name))...)
		}
		shutOut := append(b.ifBanned(slices.Concat(b.bans[""], b.bans[g.Name]), destination, "unsent"), b.ifAmong("deny_"+g.Name, g.Deny, destination, goTo("unsent"))...)
		b.chain("callees_"+g.Name, b.unlessExempt("callee_bans_"+g.Name, g, destination, shutOut)...)
	}
	var otherwise step
	if other := b.rules.Other(); other != nil {
		otherwise = goTo("from_unranged")
		b.chain("from_unranged", b.ifFrom(firewall.KindOther, goTo(chainOf(other, other.Mode)))...)
	}
	b.chain(toBannedChain, b.byRange("from_ports", source, chainOf, otherwise)...)
	b.chain("unsent",
		rule(oif().is(native(loopbackIndex)...), leave()), rule(in(setOpened, sport()), leave()),
		rule(iif().isNot(native(0)...), drop()), goTo("discard"))
}

// ifServing does something to a packet that leaves from an open port of a range.
func (b *builder) ifServing(mode firewall.Mode, then step) []step {
	if mode == firewall.ModeAlways {
		return []step{then}
	}
	return b.ifFrom(firewall.KindOpen, then)
}

// ifFrom does something to a packet that leaves from a port with an entry of a kind.
func (b *builder) ifFrom(kind firewall.Kind, then step) (rules []step) {
	for _, s := range b.setsOf(kind) {
		rules = append(rules, rule(s.family.only(), in(s.name(), s.keyAt(source)...), then))
	}
	return rules
}
