package nft

import (
	"slices"

	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// This file has the chains that judge a packet for a number of a range.

const (
	dropsPrefix = "drops_"
	admitChain  = "admit"
)

func allowSet(f family, name string) string { return "allow" + string(f) + "_" + name }

// sourcesChain returns for a range's sources, and refuses the rest. That of no range refuses all.
func sourcesChain(name string) string { return atHost.sourcesChain(name) }

func rangeChain(name string, mode firewall.Mode) string {
	if mode == firewall.ModeHeldBack {
		return "held_" + name
	}
	return "range_" + name
}

func (b *builder) ranges() {
	open, shut, forwarded := b.setsOf(firewall.KindOpen), b.setsOf(firewall.KindShut), b.setsOf(firewall.KindForwarded)
	if b.lacks[featureNAT] {
		shut = append(shut, forwarded...) // or they would lead to the host itself
	}
	for _, g := range b.rules.Guards() {
		b.counters = append(b.counters, dropsPrefix+g.Name)
		for _, f := range families() {
			b.set(networkSet(allowSet(f, g.Name), f), networkElements(f, g.Sources)...)
		}
		for _, mode := range g.Modes() {
			b.chain(rangeChain(g.Name, mode), b.rangeRules(g, mode, open, shut)...)
		}
		if len(shut) > 0 {
			b.chain("shut_"+g.Name, atHost.refusal(firewall.DropShut, g.Name)...)
		}
		sources := b.sourcesRules(atHost, g)
		b.chain("open_"+g.Name, slices.Concat(
			when(len(sources) > 0, jump(sourcesChain(g.Name))),
			b.limitRules(g),
			[]step{rule(isOriginal(), accept()), goTo(admitChain)},
		)...)
		b.chain(sourcesChain(g.Name), sources...)
	}
	// Only replies and untracked packets come here.
	b.chain(admitChain, slices.Concat(
		[]step{jump(atHost.spareChain())},
		when(b.forwards(), each(forwarded, isUntracked(), goTo(untrackedChain))...),
		[]step{rule(isReply(), setLabel(flows.LabelServed)), accept()},
	)...)
}

// outsideNetwork returns for a packet whose host address is not in the range's network.
func outsideNetwork(g firewall.Guard, host end) []step {
	if !g.Network.IsValid() {
		return nil
	}
	f := familyOf(g.Network.Addr())
	return []step{rule(pick(f, ip6, ip4).only(), leave()), rule(f.only(), f.address(host).outside(g.Network), leave())}
}

func (b *builder) rangeRules(g firewall.Guard, mode firewall.Mode, open, shut []entrySet) []step {
	rules := append(outsideNetwork(g, destination), each(shut, goTo("shut_"+g.Name))...)
	opened := goTo("open_" + g.Name)
	if mode == firewall.ModeAlways {
		return append(rules, opened)
	}
	rules = append(rules, each(open, opened)...)
	if mode == firewall.ModeHeldBack {
		return rules
	}
	// Nothing serves here, so a reply is to somebody's own call, even that of a banned peer.
	rules = append(rules, rule(isReply(), jump(atHost.excuseChain())), rule(isReply(), isTCP(), unlabelled(flows.LabelServed), accept()))
	if g.Ports.Overlaps(b.ephemeral) {
		rules = append(rules, rule(isReply(), dport().span(expr.CmpOpEq, b.ephemeral), unlabelled(flows.LabelServed), accept()))
	}
	return slices.Concat(rules, []step{jump(sourcesChain(g.Name))}, atHost.refusal(firewall.DropUnclaimed, g.Name))
}

// sourcesRules return for the callers that a range or a grant allows and no ban has, and refuse the rest.
func (b *builder) sourcesRules(s side, g firewall.Guard) []step {
	if allowsAnyone(&g) {
		return b.banRules(s, g)
	}
	return slices.Concat(b.banRules(s, g), b.allowRules(s, g), s.refusal(firewall.DropSource, g.Name))
}

func (b *builder) banRules(s side, g firewall.Guard) []step {
	return append(when(len(b.bans[""]) > 0, jump(s.bansChain())), s.dropBanned(b.bans[g.Name])...)
}

// allowRules return for a range's sources and grants.
func (b *builder) allowRules(s side, g firewall.Guard) (rules []step) {
	const few = 8 // are quicker to compare than to look up
	if len(g.Sources) > few {
		rules = perFamily(func(f family) step { return rule(in(allowSet(f, g.Name), f.saddr()), leave()) })
	} else {
		for _, p := range g.Sources {
			f := familyOf(p.Addr())
			rules = append(rules, rule(f.only(), f.saddr().within(p), leave()))
		}
	}
	for _, class := range b.grants[g.Name] {
		// A grant at every address of the host is none for another claim's target on the same number.
		if s == atHost || class.At {
			rules = append(rules, rule(accessHolds(class), leave()))
		}
	}
	return rules
}
