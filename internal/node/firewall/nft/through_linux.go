package nft

import (
	"github.com/google/nftables"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// This file has the chains for packets that the host routes or bridges.

func (b *builder) passingThrough() {
	// A translated flow has been judged at its host port.
	rules := []step{rule(status().has(statusDNAT), goTo("translated"))}
	rules = append(rules, perFamily(func(f family) step { return rule(isNew(), isCut(f), drop()) })...)
	for _, s := range b.setsOf(firewall.KindTarget, firewall.KindObservedTarget) {
		rules = append(rules, rule(s.family.only(), isOriginal(), in(s.name(), s.keyAt(source)...), setLabel(flows.LabelWorkload)))
	}
	guarded := b.setsOf(firewall.KindGuardedTarget)
	for _, s := range guarded {
		rules = append(rules, rule(s.holds(), jump(atTarget.sourcesChain(s.rangeName))))
	}
	// Last of all tables, so that a packet which comes here has passed the others.
	b.hook("through", nftables.ChainTypeFilter, nftables.ChainHookForward, 1000, rules...)

	b.chain("translated", append(b.closeUnseenContainers(), b.notePassed()...)...)
	if len(guarded) > 0 {
		b.guardTargets(guarded)
	}
}

func (b *builder) guardTargets(guarded []entrySet) {
	for _, s := range guarded {
		if name := atTarget.sourcesChain(s.rangeName); s.rangeName != "" && b.first(name) {
			b.chain(name, b.sourcesRules(atTarget, *b.rules.GuardNamed(s.rangeName))...)
		}
	}
	b.refusalsAt(atTarget)
	b.chain(atTarget.spareChain(), append(ifSameLink(accept()), rule(isReply(), goTo("target_replies")))...)
	b.chain("target_replies", replyRules()...)
}

// ifSameLink does something to a packet that leaves by the interface that it came from.
// Rules cannot compare two fields, so they put "x . x" in a set and look for "y . x".
func ifSameLink(then step) []step {
	return []step{remember(setSameLink, oif(), oif()), rule(in(setSameLink, iif(), oif()), then)}
}
