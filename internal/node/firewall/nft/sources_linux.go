package nft

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// This file has the sets of named sources, and the rules that match a list of sources.
// As for bans, each length of prefix has a hash set, so that a change costs the same in a list of any size.

// fewNetworks are quicker to compare than to look up.
const fewNetworks = 8

// listSet is the hash set for the networks of one length in a list.
type listSet struct {
	list   string
	family family
	bits   int
}

func listSetOf(list string, p netip.Prefix) listSet {
	return listSet{list, familyOf(p.Addr()), p.Bits()}
}

func (s listSet) name() string {
	return fmt.Sprintf("list%s_%d.%s", s.family, s.bits, shortened(s.list))
}

// shortened leaves room in the name of a set, which has at most 255 bytes.
func shortened(name string) string {
	if len(name) > 128 {
		return fmt.Sprintf("%.100s-%.8x", name, sha256.Sum256([]byte(name)))
	}
	return name
}

func (s listSet) declaration() nftables.Set {
	return nftables.Set{Name: s.name(), KeyType: s.family.datatype()}
}

func (s listSet) holds(e end) step {
	return rule(s.family.only(), in(s.name(), s.family.network(e, s.bits)))
}

// setsOfList returns the sets that a list needs, first those with the most addresses, since a packet is looked up in each until one has it.
func setsOfList(name string, networks api.NetworkSet) (sets []listSet) {
	for _, f := range families() {
		for length := 8 * int(f.size()); length >= 0; length-- {
			if networks.Count(f == ip4, length) > 0 {
				sets = append(sets, listSet{name, f, length})
			}
		}
	}
	// By orders of magnitude, so that a small change seldom rewrites a rule.
	magnitude := func(s listSet) int { return bits.Len(uint(networks.Count(s.family == ip4, s.bits))) - s.bits }
	slices.SortStableFunc(sets, func(a, b listSet) int {
		return cmp.Or(cmp.Compare(a.family, b.family), cmp.Compare(magnitude(b), magnitude(a)))
	})
	return sets
}

// namedSources declares the sets of every named source, so that a list is loaded bit by bit, before a range needs it.
func (b *builder) namedSources() {
	for _, name := range slices.Sorted(maps.Keys(b.rules.Sources)) {
		for _, s := range setsOfList(name, b.rules.Sources[name].Networks) {
			b.set(s.declaration())
		}
	}
}

// ifAmong does something to a packet whose source, or destination, is among some
// callers. Many networks get sets under the label.
func (b *builder) ifAmong(label string, c firewall.Callers, e end, then step) (rules []step) {
	if len(c.Networks) <= fewNetworks {
		for _, p := range c.Networks {
			f := familyOf(p.Addr())
			rules = append(rules, rule(f.only(), f.address(e).within(p), then))
		}
	} else {
		elements, list := listEdits{}, "/"+label // no source has such a name
		elements.note(list, c.Networks)
		for _, s := range setsOfList(list, api.NewNetworkSet(c.Networks...)) {
			if b.first(s.name()) {
				b.set(s.declaration(), elements[s]...)
			}
			rules = append(rules, rule(s.holds(e), then))
		}
	}
	for _, name := range c.Names {
		named := b.rules.Sources[name]
		if named.Interface != "" {
			rules = append(rules, rule(interfaceName(e).is(append([]byte(named.Interface), make([]byte, unix.IFNAMSIZ-len(named.Interface))...)...), then))
		}
		for _, s := range setsOfList(name, named.Networks) {
			rules = append(rules, rule(s.holds(e), then))
		}
	}
	return rules
}

// interfaceName is that of the interface by which a packet comes, or leaves.
func interfaceName(e end) field {
	if e == source {
		return meta(expr.MetaKeyIIFNAME, unix.IFNAMSIZ)
	}
	return meta(expr.MetaKeyOIFNAME, unix.IFNAMSIZ)
}

// listEdits has elements for the sets of named sources.
type listEdits map[listSet][]nftables.SetElement

func (e listEdits) note(list string, networks []netip.Prefix) {
	for _, p := range networks {
		s := listSetOf(list, p)
		e[s] = append(e[s], nftables.SetElement{Key: p.Addr().AsSlice()})
	}
}

// listChange leads from one value of the named sources to another.
type listChange struct {
	remove, add listEdits
	size        int
}

// diffLists leaves out the elements of sets that go altogether.
func diffLists(last, next api.NamedSources) listChange {
	c := listChange{remove: listEdits{}, add: listEdits{}}
	for name, s := range next {
		added, removed := last[name].Networks.Diff(s.Networks)
		c.add.note(name, added)
		c.remove.note(name, slices.DeleteFunc(removed, func(p netip.Prefix) bool { return s.Networks.Count(p.Addr().Is4(), p.Bits()) == 0 }))
		c.size += len(added) + len(removed)
	}
	return c
}

func (tx *transaction) removeNetworks(c listChange) {
	for s, els := range c.remove {
		tx.remove(s.name(), els)
	}
}

func (tx *transaction) addNetworks(c listChange) {
	for s, els := range c.add {
		tx.add(s.name(), els)
	}
}

// UpdateSources gives the named sources other values, in one transaction. It follows an Install.
func (k *Kernel) UpdateSources(next api.NamedSources) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	former := *k.rules
	k.rules.Sources = next
	k.due.NoteSources(&former)
	return k.increment(update{reshapes: true, lists: diffLists(former.Sources, next)})
}
