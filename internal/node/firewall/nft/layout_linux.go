package nft

import (
	"reflect"
	"slices"

	"github.com/google/nftables"
)

// layout is all of a table but the elements of claims, grants and bans. It has
// rules only for what is in use, since each costs every packet that passes it.
type layout struct {
	chains   []chain
	sets     []set
	counters []string
}

type chain struct {
	name  string
	hook  *hook // nil unless packets enter the table here
	rules []step
	// masquerades says that each rule is to end in a masquerade to the port that it has fetched.
	masquerades bool
}

type hook struct {
	kind     nftables.ChainType
	at       *nftables.ChainHook
	priority nftables.ChainPriority
}

type set struct {
	nftables.Set
	// elements are those of a set that only the layout fills.
	elements []nftables.SetElement
}

func (l *layout) chain(name string, rules ...step) {
	l.chains = append(l.chains, chain{name: name, rules: rules})
}

func (l *layout) hook(name string, kind nftables.ChainType, at *nftables.ChainHook, priority nftables.ChainPriority, rules ...step) {
	l.chains = append(l.chains, chain{name: name, hook: &hook{kind, at, priority}, rules: rules})
}

func (l *layout) set(s nftables.Set, elements ...nftables.SetElement) {
	l.sets = append(l.sets, set{s, elements})
}

// difference leads from one layout to another. What both have stays as it is,
// with the counts, limits and records that the kernel keeps in it.
type difference struct {
	added, changed, removed layout
}

func (l layout) diff(next layout) (d difference) {
	d.added.chains, d.changed.chains, d.removed.chains = compare(l.chains, next.chains, func(c chain) string { return c.name })
	d.added.sets, d.changed.sets, d.removed.sets = compare(l.sets, next.sets, func(s set) string { return s.Name })
	d.added.counters, _, d.removed.counters = compare(l.counters, next.counters, func(name string) string { return name })
	return d
}

func compare[T any](last, next []T, name func(T) string) (added, changed, removed []T) {
	left := make(map[string]T, len(last))
	for _, each := range last {
		left[name(each)] = each
	}
	for _, each := range next {
		if was, had := left[name(each)]; !had {
			added = append(added, each)
		} else if !reflect.DeepEqual(was, each) {
			changed = append(changed, each)
		}
		delete(left, name(each))
	}
	for _, each := range last {
		if _, gone := left[name(each)]; gone {
			removed = append(removed, each)
		}
	}
	return added, changed, removed
}

// written returns the chains that get rules.
func (d difference) written() []chain { return slices.Concat(d.added.chains, d.changed.chains) }

// migrate makes a difference. The kernel takes no reference to what is not
// there yet, and deletes nothing that is still referred to, hence the order.
func (tx *transaction) migrate(d difference) {
	for _, name := range d.added.counters {
		tx.conn.AddObj(&nftables.CounterObj{Table: table(), Name: name})
	}
	for _, c := range d.added.chains {
		tx.addChain(c)
	}
	for _, s := range d.added.sets {
		tx.addSet(s.Set)
	}
	for _, c := range slices.Concat(d.changed.chains, d.removed.chains) {
		tx.conn.FlushChain(chainNamed(c.name))
	}
	for _, s := range d.changed.sets {
		tx.flushSet(s.Name)
	}
	for _, s := range d.removed.sets {
		if s.DataType == nftables.TypeVerdict {
			tx.flushSet(s.Name) // older kernels let go of a deleted map's chains only afterwards
		}
	}
	for _, s := range slices.Concat(d.added.sets, d.changed.sets) {
		tx.add(s.Name, s.elements)
	}
	for _, c := range d.written() {
		if !c.masquerades {
			tx.addRules(c)
		}
	}
	for _, s := range d.removed.sets {
		tx.conn.DelSet(setNamed(s.Name))
	}
	for _, c := range d.removed.chains {
		tx.conn.DelChain(chainNamed(c.name))
	}
	for _, name := range d.removed.counters {
		tx.conn.DeleteObject(&nftables.CounterObj{Table: table(), Name: name})
	}
}
