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
		sources := append(b.toOwnSources(g), b.sourcesRules(atHost, g)...)
		b.chain("open_"+g.Name, slices.Concat(
			when(len(sources) > 0, jump(sourcesChain(g.Name))),
			b.unlessExempt("limits_"+g.Name, g, source, b.limitRules(g)),
			[]step{rule(isOriginal(), accept()), goTo(admitChain)},
		)...)
		b.chain(sourcesChain(g.Name), sources...)
	}
	for _, own := range b.own {
		b.chain(sourcesChain(own.Key()), b.sourcesRules(atHost, *own)...)
	}
	// Only replies and untracked packets come here.
	b.chain(admitChain, slices.Concat(
		[]step{jump(atHost.spareChain())},
		when(b.forwards(), each(forwarded, isUntracked(), goTo(untrackedChain))...),
		[]step{rule(isReply(), setLabel(flows.LabelServed)), accept()},
	)...)
}

func (b *builder) rangeRules(g firewall.Guard, mode firewall.Mode, open, shut []entrySet) []step {
	rules := each(shut, goTo("shut_"+g.Name))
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

// toOwnSources sends a packet for a port with its own sources to their chain.
func (b *builder) toOwnSources(g firewall.Guard) (rules []step) {
	for _, s := range b.setsOf(firewall.KindOwn) {
		if firewall.RangeOfKey(s.rangeName) == g.Name {
			rules = append(rules, rule(s.holds(), goTo(sourcesChain(s.rangeName))))
		}
	}
	return rules
}

// sourcesRules return for the callers that a range, a port or a grant allows and no ban has, and refuse the rest.
func (b *builder) sourcesRules(s side, g firewall.Guard) []step {
	refusal := s.refusal(firewall.DropSource, g.Name)
	switch {
	case g.Own != nil:
		permitted := leave()
		if name := string(s) + "permit_" + g.Name; !g.Permitted().Anyone() {
			if permitted = goTo(name); b.first(name) {
				b.chain(name, append(b.ifAmong("permit_"+g.Name, g.Permitted(), source, leave()), refusal...)...)
			}
		}
		return slices.Concat(b.banRules(s, g), b.grantRules(s, g), b.ifAmong(g.Key(), *g.Own, source, permitted), refusal)
	case g.Allowed().Anyone():
		return b.banRules(s, g)
	}
	return slices.Concat(b.banRules(s, g), b.allowRules(s, g), refusal)
}

// banRules drop what a ban or the range's deny has, and count it for the range.
func (b *builder) banRules(s side, g firewall.Guard) []step {
	if len(b.bans[""])+len(b.bans[g.Name]) == 0 && g.Deny.IsZero() {
		return nil
	}
	bans, banned := string(s)+"bans_"+g.Name, string(s)+"banned_"+g.Name
	if b.first(bans) {
		b.chain(bans, slices.Concat(
			b.ifAmong("exempt_"+g.Name, g.Exempt, source, leave()),
			b.ifBanned(slices.Concat(b.bans[""], b.bans[g.Name]), source, banned),
			b.ifAmong("deny_"+g.Name, g.Deny, source, goTo(banned)),
		)...)
		// A ban holds also where the workload has sent first.
		b.chain(banned, jump(s.spareChain()), rule(tally(dropsPrefix+g.Name), goTo(dropChain(firewall.DropBanned))))
	}
	return []step{jump(bans)}
}

// ifBanned sends a packet whose peer is in a class of bans to a chain.
func (b *builder) ifBanned(classes []firewall.AccessClass, peer end, to string) (rules []step) {
	for _, class := range classes {
		f, next := accessFamily(class), goTo(to)
		if name := to + "/if_" + shortened(class.List); class.List != "" {
			if next = jump(name); b.first(name) {
				b.chain(name, b.ifAmong("", firewall.Callers{Names: []string{class.List}}, peer, goTo(to))...)
			}
		}
		rules = append(rules, rule(f.only(), in(accessSet(class), f.network(peer, int(class.Bits))), next))
	}
	return rules
}

// unlessExempt applies rules only to the peers that the range does not exempt, through a chain of this name.
func (b *builder) unlessExempt(name string, g firewall.Guard, peer end, rules []step) []step {
	if g.Exempt.IsZero() || len(rules) == 0 {
		return rules
	}
	if b.first(name) {
		b.chain(name, append(b.ifAmong("exempt_"+g.Name, g.Exempt, peer, leave()), rules...)...)
	}
	return []step{jump(name)}
}

// allowRules return for a range's sources and grants.
func (b *builder) allowRules(s side, g firewall.Guard) (rules []step) {
	allowed := g.Allowed()
	if len(allowed.Networks) > fewNetworks {
		rules, allowed.Networks = perFamily(func(f family) step { return rule(in(allowSet(f, g.Name), f.saddr()), leave()) }), nil
	}
	return slices.Concat(rules, b.ifAmong("", allowed, source, leave()), b.grantRules(s, g))
}

func (b *builder) grantRules(s side, g firewall.Guard) (rules []step) {
	for _, class := range b.grants[g.Name] {
		// A grant at every address of the host is none for another claim's target on the same number.
		if s == atHost || class.At {
			rules = append(rules, rule(accessHolds(class), leave()))
		}
	}
	return rules
}
