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
	if len(b.bans) == 0 {
		return
	}
	var routes []route
	for _, s := range b.rules.Spans() {
		routes = append(routes, route{s.Span, "from_" + rangeChain(s.Guard.Name, s.Guard.ModeOf(s.First))})
	}
	for _, g := range b.rules.Guards() {
		for _, mode := range g.Modes() {
			b.chain("from_"+rangeChain(g.Name, mode), b.ifServing(g, mode, goTo("callees_"+g.Name))...)
		}
		var rules []step
		for _, class := range slices.Concat(b.bans[""], b.bans[g.Name]) {
			f := accessFamily(class)
			rules = append(rules, rule(f.only(), in(accessSet(class), f.network(destination, int(class.Bits))), goTo("unsent")))
		}
		b.chain("callees_"+g.Name, rules...)
	}
	b.chain(toBannedChain, b.byPort("from_ports", source, routes)...)
	b.chain("unsent",
		rule(oif().is(native(loopbackIndex)...), leave()), rule(in(setOpened, sport()), leave()),
		rule(iif().isNot(native(0)...), drop()), goTo("discard"))
}

// ifServing does something to a packet that leaves from an open port of a range.
func (b *builder) ifServing(g firewall.Guard, mode firewall.Mode, then step) []step {
	rules := outsideNetwork(g, source)
	if mode == firewall.ModeAlways {
		return append(rules, then)
	}
	for _, s := range b.setsOf(firewall.KindOpen) {
		rules = append(rules, rule(s.family.only(), in(s.name(), s.keyAt(source)...), then))
	}
	return rules
}
