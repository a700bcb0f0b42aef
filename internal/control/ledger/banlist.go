package ledger

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// A ban with more than api.MaxSources networks keeps them in a source with OfBan,
// its list. The list is written first, and goes with the last ban that has it.

// PlanBan checks a normalized ban before anything is stored. If the ban has a
// list in place of From, it returns the source in which to store that.
func (s *State) PlanBan(b api.Ban, list api.NetworkSet, force bool, now time.Time) (source api.NamedSource, err error) {
	named := s.Sources()
	if _, known := s.ranges[b.Range]; b.Range != "" && !known {
		return source, s.unknownBanRange(b)
	}
	if !list.IsZero() {
		if node := s.oldAgent(); node != "" {
			return source, api.Errorf(api.CodeTooLarge, "the agent of node %s is too old for a ban of over %d networks, and would let them in; upgrade this agent, or ban shorter lists under several names", node, api.MaxSources)
		}
		source = s.listFor(b.Name, list, now)
		if _, replaces := named[source.Name]; !replaces && len(named) >= api.MaxNamedSources {
			return source, errTooManySources()
		}
		b.Source, named[source.Name] = source.Name, source
	}
	if !force {
		for _, r := range s.Ranges() {
			if ports.BanShutsOut(b, r, named) {
				return source, errShutsOut("this ban", r)
			}
		}
	}
	return source, nil
}

func (s *State) unknownBanRange(b api.Ban) error {
	return api.Errorf(api.CodeRangeUnknown, "%s", s.noSuchRange(b.Range)).At("range")
}

// listFor returns the source for a ban's list: the one that it has, unless a copy of the ban has that too.
func (s *State) listFor(ban string, list api.NetworkSet, now time.Time) api.NamedSource {
	taken := map[string]bool{}
	for name := range s.access.index.ofSources {
		source := s.access.bans[name].value.Source
		taken[source] = taken[source] || name != ban
	}
	name := s.access.bans[ban].value.Source
	if !s.sources.headers[name].value.OfBan {
		name = fmt.Sprintf("ban.%.240s", ban) // no admin's source has a dot
	}
	for n := 2; taken[name]; n++ {
		name = fmt.Sprintf("ban.%.240s.%d", ban, n)
	}
	return api.NamedSource{Name: name, OfBan: true, Networks: list, Status: api.SourceStatus{Refreshed: now.UTC()}}
}

// adoptList lets a list go with the ban that now has it, without further grace.
func (s *State) adoptList(txn *Txn, source string) {
	if header := s.sources.headers[source]; !header.value.KeepUntil.IsZero() {
		header.value.KeepUntil = time.Time{}
		txn.require(Key{KindSource, source}, header.revision)
		txn.put(Key{KindSource, source}, encode(header.value))
	}
}

// oldAgent names a node whose running agent knows no named sources, or is "".
func (s *State) oldAgent() (first string) {
	for name, n := range s.nodes {
		status := n.Status
		if status.Agent && !status.Silent && !status.Stopped && status.Protocol < api.SourcesProtocol && (first == "" || name < first) {
			first = name
		}
	}
	return first
}

// DropUnusedList returns a step that removes one list that no ban has, if there is any.
func (s *State) DropUnusedList(now time.Time) Step {
	var used map[string]bool
	for name, header := range s.sources.headers {
		if !header.value.OfBan || header.value.KeepUntil.After(now) {
			continue
		}
		if used == nil {
			used = map[string]bool{}
			for ban := range s.access.index.ofSources {
				used[s.access.bans[ban].value.Source] = true
			}
		}
		if !used[name] {
			step := s.RemoveSource(name, now)
			step.Again = true
			return step
		}
	}
	return Step{}
}

// BanMerge joins bans that an earlier release stored as the parts of one list, under
// names such as feed.part2. One transaction puts the whole in their place.
type BanMerge struct {
	// List, if it has a name, must be stored first.
	List  api.NamedSource
	Whole api.Ban
	parts []Condition
}

// dropParts removes the parts of a list that are yet to be merged, since the list is replaced or removed.
func (s *State) dropParts(txn *Txn, list string) {
	for name := range s.access.index.parts {
		if b := s.access.bans[name]; b.value.List() == list {
			txn.require(Key{KindBan, name}, b.revision)
			txn.delete(Key{KindBan, name})
		}
	}
}

// PlanBanMerge returns the next merge. There is none while an agent would take it for a lifted ban.
func (s *State) PlanBanMerge(now time.Time) (m BanMerge, due bool) {
	var parts []api.Ban
	for name := range s.access.index.parts {
		if b := s.access.bans[name]; !banEnded(b.value, now) {
			parts = append(parts, b.value)
		}
	}
	if len(parts) == 0 || s.oldAgent() != "" {
		return m, false
	}
	// Every server picks the same, so that one can see that another is at it.
	m.Whole = slices.MinFunc(parts, func(a, b api.Ban) int { return strings.Compare(a.Name, b.Name) })
	list, sources := m.Whole.List(), map[api.Source]bool{}
	parts = slices.DeleteFunc(append(parts, s.access.bans[list].value), func(b api.Ban) bool {
		return b.List() != list || b.Range != m.Whole.Range || b.For != m.Whole.For || b.Source != "" || banEnded(b, now)
	})
	// Parts with other terms than the list's first become a ban beside it.
	m.Whole.Name = list
	for n := 2; s.access.bans[m.Whole.Name].revision != 0 && !slices.ContainsFunc(parts, func(b api.Ban) bool { return b.Name == m.Whole.Name }); n++ {
		m.Whole.Name = fmt.Sprintf("%.240s-%d", list, n)
	}
	source := s.listFor(m.Whole.Name, api.NetworkSet{}, now)
	if _, begun := s.sources.headers[source.Name]; begun {
		return m, false // if that was cut short, the list is dropped as unused, and the merge begins anew
	}
	m.parts = []Condition{{Key{KindBan, m.Whole.Name}, s.access.bans[m.Whole.Name].revision}}
	for _, b := range parts {
		if b.Name != m.Whole.Name {
			m.parts = append(m.parts, Condition{Key{KindBan, b.Name}, s.access.bans[b.Name].revision})
		}
		if b.Expires.After(m.Whole.Expires) {
			m.Whole.Expires = b.Expires
		}
		for _, from := range b.From {
			sources[from] = true
		}
	}
	if m.Whole.From = slices.Collect(maps.Keys(sources)); len(sources) > api.MaxSources {
		source.Networks = api.NewNetworkSet(api.Networks(m.Whole.From)...)
		m.List, m.Whole.Source, m.Whole.From = source, source.Name, nil
	}
	slices.Sort(m.Whole.From)
	return m, true
}

// MergeBans decides the last step of a merge. It does nothing if a part has changed meanwhile.
func (s *State) MergeBans(m BanMerge) (step Step) {
	stored, _ := s.Source(m.List.Name)
	changed := slices.ContainsFunc(m.parts, func(part Condition) bool { return s.access.bans[part.Name].revision != part.Revision })
	if changed || s.oldAgent() != "" || !stored.Networks.Equal(m.List.Networks) {
		return step
	}
	step = s.changeBan(m.Whole)
	s.adoptList(&step.Txn, m.Whole.Source)
	step.put(Key{KindBan, m.Whole.Name}, encode(m.Whole))
	for _, part := range m.parts[1:] {
		step.Conditions = append(step.Conditions, part)
		step.delete(part.Key)
	}
	return step
}
