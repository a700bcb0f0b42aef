package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// A ban names a range, but is meant for its numbers. So the transaction that
// gives numbers to another range gives it their bans too.

// The most that one such transaction has room for.
const (
	maxMovedBans  = 2000
	maxMovedBytes = 1 << 20
)

// rangeBansKey is rewritten with each change to a ban of one range, or of a named source.
func rangeBansKey() Key { return Key{KindMeta, "range-bans"} }

// banMove is what a change of ranges does to the bans.
type banMove struct {
	state *State
	now   time.Time
	// next has the bans that are written, and nil for those that are removed.
	next  map[string]*api.Ban
	moved []api.MovedBans
	// vacated is the configuration's Vacated after the change.
	vacated map[string]api.Spans
}

// moveBans works out where the bans go when ranges change.
func (s *State) moveBans(changes []api.Change[api.Range], now time.Time) *banMove {
	m := &banMove{state: s, now: now, next: map[string]*api.Ban{}, vacated: map[string]api.Spans{}}
	byRange := map[string][]api.Ban{}
	for _, b := range s.Bans(now) {
		if b.Range != "" {
			byRange[b.Range] = append(byRange[b.Range], b)
		}
	}
	for _, from := range slices.Sorted(maps.Keys(byRange)) {
		old, stays := s.ranges[from]
		vacated, next := s.config.value.Vacated[from], old
		if i := slices.IndexFunc(changes, func(c api.Change[api.Range]) bool { return c.Name == from }); i >= 0 {
			stays, next = changes[i].After != nil, *cmp.Or(changes[i].After, &api.Range{})
			vacated = vacated.Without(next.Ports.Without(old.Ports))
		}
		var heirs []string
		var successors ports.Ranges
		for _, c := range changes {
			if c.After != nil && c.Name != from && inherits(c, old, vacated) {
				heirs, successors = append(heirs, c.Name), append(successors, *c.After)
			}
		}
		lost := api.MergeSpans(slices.Concat(successors.Outside(vacated), append(successors, next).Unguarded(old))...)
		m.handOn(byRange[from], heirs, stays)
		keeper := from
		if !stays && len(heirs) > 0 {
			keeper = heirs[0]
		}
		if len(lost) > 0 {
			m.vacated[keeper] = api.MergeSpans(slices.Concat(m.vacated[keeper], lost)...)
		}
	}
	return m
}

// inherits reports whether a change gives a range any of what old has, or of the numbers that it has vacated.
func inherits(c api.Change[api.Range], old api.Range, vacated api.Spans) bool {
	gained := ports.Ranges{*cmp.Or(c.Before, &api.Range{})}.Unguarded(*c.After)
	return len(gained.Intersect(vacated)) > 0 || !old.Apart(*c.After) && len(gained.Intersect(old.Ports)) > 0
}

// handOn gives one range's bans to each of its heirs. If the range is gone, the
// first heir gets the bans themselves, and the others get copies.
func (m *banMove) handOn(bans []api.Ban, heirs []string, rangeStays bool) {
	for i, heir := range heirs {
		m.moved = append(m.moved, api.MovedBans{From: bans[0].Range, To: heir, Count: len(bans)})
		for _, b := range bans {
			part := strings.TrimPrefix(b.Name, b.List())
			// berth ban ends a name in its range's, and must find the ban again under the new one.
			list, namedForRange := strings.CutSuffix(b.List(), "-"+b.Range)
			isCopy := rangeStays || i > 0
			if !isCopy {
				m.next[b.Name] = nil
			}
			if isCopy || namedForRange {
				list = fmt.Sprintf("%.150s-%s", list, heir)
			}
			b.Range = heir
			m.add(b, list, part)
		}
	}
}

// add stores a ban under the first free name, unless one of those has the same ban.
func (m *banMove) add(b api.Ban, list, part string) {
	b.Name = list + part
	for n := 2; ; n++ {
		other := m.ban(b.Name)
		if other == nil {
			m.next[b.Name] = &b
			return
		}
		if other.Range == b.Range && other.Source == b.Source && other.Expires.Equal(b.Expires) && slices.Equal(other.From, b.From) {
			return
		}
		b.Name = fmt.Sprintf("%.220s-%d%s", list, n, part)
	}
}

// ban returns the one that has a name so far, or nil.
func (m *banMove) ban(name string) *api.Ban {
	if b, changed := m.next[name]; changed {
		return b
	}
	if b, exists := m.state.Ban(name); exists && !banEnded(b, m.now) {
		return &b
	}
	return nil
}

// txn returns the writes, which fail if a range's ban has changed meanwhile.
func (m *banMove) txn() (txn Txn, err error) {
	txn.Conditions = append(txn.Conditions, m.state.MetaCondition(rangeBansKey()))
	size := 0
	for name, b := range m.next {
		if b == nil {
			txn.delete(Key{KindBan, name})
			continue
		}
		data := encode(b)
		txn.put(Key{KindBan, name}, data)
		size += len(data)
	}
	if len(txn.Writes) > maxMovedBans || size > maxMovedBytes {
		return txn, api.Errorf(api.CodeTooLarge, "the bans of range %q must follow its numbers into range %q, and are too many for one change; make them again without --range, remove the old ones, and repeat this",
			m.moved[0].From, m.moved[0].To)
	}
	return txn, nil
}
