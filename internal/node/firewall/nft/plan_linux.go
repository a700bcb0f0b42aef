package nft

import (
	"cmp"
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/addresses"
	"github.com/berth/berth/internal/node/firewall"
)

// plan is all that a layout depends on.
type plan struct {
	rules *firewall.Rules
	// entries and access are the sets in use. One that empties stays until the
	// ranges change, so that claims which come and go change only elements.
	entries map[entrySet]bool
	access  map[firewall.AccessClass]bool
	// own are the guards of the ports with their own sources. Their chains and sets go with their last port.
	own []*firewall.Guard

	host addresses.Host
	// ephemeral are the ports from which the host's programs call.
	ephemeral api.Span
	lacks     map[feature]bool
	// early is set once the set of calling ports has those of older calls too.
	early bool
}

// take starts over with new rules.
func (p *plan) take(rules *firewall.Rules) {
	p.rules, p.entries, p.access = rules, map[entrySet]bool{}, map[firewall.AccessClass]bool{}
	for _, f := range families() {
		p.entries[entrySet{kind: firewall.KindOpen, family: f}] = true
	}
	p.useEntries(rules.Entries())
	for _, class := range rules.AccessClasses() {
		p.useClass(class)
	}
}

// useEntries reports whether the entries need a set that was not in use, or the rules other chains for ports' own sources.
func (p *plan) useEntries(entries []firewall.Entry) bool {
	before := len(p.entries)
	for _, e := range entries {
		p.entries[setOf(e)] = true
	}
	had := p.own
	if p.own = p.rules.OwnGuards(); slices.Equal(had, p.own) {
		return len(p.entries) > before
	}
	maps.DeleteFunc(p.entries, func(s entrySet, _ bool) bool {
		return s.rangeName != firewall.RangeOfKey(s.rangeName) && !slices.Contains(p.own, p.rules.GuardNamed(s.rangeName))
	})
	return true
}

// useClass passes over the bans of a range that the node does not have.
func (p *plan) useClass(class firewall.AccessClass) {
	if class.RangeName == "" || p.rules.GuardNamed(class.RangeName) != nil {
		p.access[class] = true
	}
}

// setsOf returns the sets in use for some kinds of entry. Those at one address
// go first, and then those of single ports.
func (p *plan) setsOf(kinds ...firewall.Kind) []entrySet {
	sets := slices.DeleteFunc(slices.Collect(maps.Keys(p.entries)), func(s entrySet) bool { return len(kinds) > 0 && !slices.Contains(kinds, s.kind) })
	slices.SortFunc(sets, func(a, b entrySet) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(b.place(), a.place()), cmp.Compare(a.width, b.width), cmp.Compare(a.name(), b.name()))
	})
	return sets
}

// classesByRange returns the classes of grants or of bans that are in use.
func (p *plan) classesByRange(grant bool) map[string][]firewall.AccessClass {
	byRange := map[string][]firewall.AccessClass{}
	for _, class := range p.classes() {
		if class.Grant == grant {
			byRange[class.RangeName] = append(byRange[class.RangeName], class)
		}
	}
	return byRange
}

func (p *plan) classes() []firewall.AccessClass {
	return slices.SortedFunc(maps.Keys(p.access), func(a, b firewall.AccessClass) int { return cmp.Compare(accessSet(a), accessSet(b)) })
}

// forwards reports whether there is anything to translate, and the kernel can.
func (p *plan) forwards() bool {
	return !p.lacks[featureNAT] && len(p.setsOf(firewall.KindForward, firewall.KindTarget)) > 0
}

// builder makes the layout of a plan. Its files follow the way of a packet.
type builder struct {
	*plan
	layout
	grants, bans map[string][]firewall.AccessClass
	private      []api.Span
	// shutsOut is set if there is any ban or deny.
	shutsOut bool
	declared map[string]bool
}

func (p *plan) build() layout {
	b := &builder{plan: p, grants: p.classesByRange(true), bans: p.classesByRange(false), private: privateSpans(p.rules), declared: map[string]bool{}}
	b.shutsOut = len(b.bans) > 0 || slices.ContainsFunc(p.rules.Guards(), func(g firewall.Guard) bool { return !g.Deny.IsZero() })
	b.arriving()
	b.ranges()
	b.refusals()
	b.passingThrough()
	b.leaving()
	b.forwarding()
	for _, s := range p.setsOf() {
		b.set(s.declaration())
	}
	for _, class := range p.classes() {
		b.set(accessDeclaration(class))
	}
	b.namedSources()
	b.describe()
	return b.layout
}

// first reports whether a chain or set of this name has yet to be declared.
func (b *builder) first(name string) bool {
	defer func() { b.declared[name] = true }()
	return !b.declared[name]
}

// isPrivate reports whether some source can be refused before connection tracking.
func isPrivate(g *firewall.Guard, mode firewall.Mode) bool {
	return mode != firewall.ModeHeldBack && !g.Network.IsValid() && !g.Allowed().Anyone() && !g.Permit.Anyone()
}

// privateSpans returns the numbers at which that is so, in order.
func privateSpans(r *firewall.Rules) (spans []api.Span) {
	for _, cell := range r.Cells() {
		if slices.ContainsFunc(cell.Guards, func(g *firewall.Guard) bool { return isPrivate(g, g.ModeOf(cell.First)) }) {
			spans = append(spans, cell.Span)
		}
	}
	return spans
}

// boundsOf returns the least span that holds some, which are in order.
func boundsOf(spans []api.Span) api.Span {
	return api.Span{First: spans[0].First, Last: spans[len(spans)-1].Last}
}

// each returns a rule for each set: that it holds the packet, and then the steps.
func each(sets []entrySet, then ...step) (rules []step) {
	for _, s := range sets {
		rules = append(rules, rule(s.holds(), rule(then...)))
	}
	return rules
}

// when returns the rules if a condition holds.
func when(condition bool, rules ...step) []step {
	if condition {
		return rules
	}
	return nil
}
