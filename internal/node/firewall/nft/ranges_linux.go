package nft

import (
	"slices"

	"github.com/google/nftables"

	"github.com/berth/berth/internal/node/firewall"
)

// Each range has a counter, two sets of sources, and chains for its sources, its
// grants and bans, each cause of refusal, and each of its modes.

const dropsPrefix = "drops_"

func allowSet(f family, name string) string { return "allow" + string(f) + "_" + name }

func refuseChain(cause firewall.DropCause, name string) string {
	return "refuse_" + string(cause) + "_" + name
}

func refusals() []firewall.DropCause {
	return []firewall.DropCause{firewall.DropSource, firewall.DropUnclaimed, firewall.DropShut}
}

// sourcesChain returns for a range's sources, and refuses the rest. That of no range refuses all.
func sourcesChain(name string) string {
	if name == "" {
		return "no_sources"
	}
	return "sources_" + name
}

func rangeChain(name string, mode firewall.Mode) string {
	if mode == firewall.ModeHeldBack {
		return "held_" + name
	}
	return "range_" + name
}

// changeTable turns the table of last into that of next. It touches only the
// ranges that differ, so its cost does not grow with the others' sources.
func (tx *transaction) changeTable(last, next *firewall.Rules, change firewall.Change) {
	// The kernel deletes no chain that an element still leads to.
	sameSpans := last.SameSpans(next)
	if !sameSpans {
		tx.flushSet(setRanges)
	}
	tx.change(firewall.Change{Remove: change.Remove})
	for _, g := range last.Guards() {
		if next.GuardNamed(g.Name) == nil {
			tx.deleteGuard(g)
		}
	}
	for _, g := range next.Guards() {
		if was := last.GuardNamed(g.Name); was == nil {
			tx.addGuard(g)
		} else {
			tx.changeGuard(*was, g)
		}
	}
	if !sameSpans {
		tx.add(setRanges, spanElements(next.Spans()))
	}
	tx.change(firewall.Change{Add: change.Add})
}

func (tx *transaction) addGuard(g firewall.Guard) {
	tx.conn.AddObj(&nftables.CounterObj{Table: table(), Name: dropsPrefix + g.Name})
	for _, cause := range refusals() {
		tx.chain(refuseChain(cause, g.Name), refusal(cause, tally(dropsPrefix+g.Name))...)
	}
	tx.chain(bansChain(g.Name))
	tx.chain(grantsChain(g.Name), jump(refuseChain(firewall.DropSource, g.Name)))
	admit := []step{jump(bansChain("")), jump(bansChain(g.Name))}
	for _, f := range families() {
		tx.set(nftables.Set{Name: allowSet(f, g.Name), KeyType: f.datatype(), Interval: true})
		tx.add(allowSet(f, g.Name), sourceElements(f, g.Sources))
		admit = append(admit, rule(f.only(), in(allowSet(f, g.Name), f.saddr()), leave()))
	}
	tx.chain(sourcesChain(g.Name), append(admit, goTo(grantsChain(g.Name)))...)
	tx.addModes(g)
}

func (tx *transaction) addModes(g firewall.Guard) {
	for _, set := range limitSets(g) {
		tx.set(set)
	}
	for _, mode := range g.Modes() {
		tx.chain(rangeChain(g.Name, mode), rangeRules(g, mode)...)
	}
}

func (tx *transaction) deleteModes(g firewall.Guard) {
	for _, mode := range g.Modes() {
		tx.deleteChain(rangeChain(g.Name, mode))
	}
	for _, set := range limitSets(g) {
		tx.deleteSet(set.Name)
	}
}

func (tx *transaction) changeGuard(was, g firewall.Guard) {
	if !slices.Equal(was.Sources, g.Sources) {
		for _, f := range families() {
			tx.flushSet(allowSet(f, g.Name))
			tx.add(allowSet(f, g.Name), sourceElements(f, g.Sources))
		}
	}
	if !was.SameButSources(&g) {
		tx.deleteModes(was)
		tx.addModes(g)
	}
}

func (tx *transaction) deleteGuard(g firewall.Guard) {
	tx.deleteModes(g)
	for _, chain := range []string{sourcesChain(g.Name), grantsChain(g.Name), bansChain(g.Name)} {
		tx.deleteChain(chain)
	}
	for _, cause := range refusals() {
		tx.deleteChain(refuseChain(cause, g.Name))
	}
	tx.deleteAccess(g.Name)
	for _, f := range families() {
		tx.deleteSet(allowSet(f, g.Name))
	}
	tx.conn.DeleteObject(&nftables.CounterObj{Table: table(), Name: dropsPrefix + g.Name})
}

func rangeRules(g firewall.Guard, mode firewall.Mode) (rules []step) {
	sources := jump(sourcesChain(g.Name))
	if g.Network.IsValid() {
		f := familyOf(g.Network.Addr())
		rules = append(rules, rule(pick(f, ip6, ip4).only(), leave()), rule(f.only(), f.daddr().outside(g.Network), leave()))
	}
	for _, w := range firewall.Widths() {
		rules = append(rules, rule(entrySet{kind: firewall.KindShut, width: w}.holds(), jump(refuseChain(firewall.DropShut, g.Name))))
	}
	switch mode {
	case firewall.ModeClaimed:
		rules = slices.Concat(rules, []step{sources}, limitRules(g), []step{jump(claimedChain), jump(refuseChain(firewall.DropUnclaimed, g.Name))})
	case firewall.ModeAlways:
		rules = slices.Concat(rules, []step{sources}, limitRules(g), []step{goTo(admitChain)})
	case firewall.ModeHeldBack:
		for _, match := range claimedMatches() {
			rules = append(rules, rule(match, sources))
		}
		rules = append(rules, jump(claimedChain))
	}
	return rules
}
