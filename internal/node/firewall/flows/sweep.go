package flows

import (
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Sweep is what changes to the rules mean for tracked flows.
type Sweep struct {
	// touched has the host and target ports whose flows may contradict the rules.
	touched portSet
	// vacated has the host ports that lost a holder, by kind of entry, protocol and address.
	vacated map[firewall.Key]api.Spans
	// forwarded has those that gained a target.
	forwarded portSet
	// ungranted has the keys of grants that have ended.
	ungranted map[firewall.AccessClass]map[firewall.AccessKey]bool
	// opened has the host ports at which cut flows may be allowed again.
	opened portSet
	// former has the rules that were replaced by others with other ranges.
	former []*firewall.Rules
	// newRanges asks for the ports from which calls are under way.
	newRanges bool
}

// portSet has numbers by protocol. They may repeat until merge is called.
type portSet map[api.Protocol]api.Spans

func (s *portSet) add(protocol api.Protocol, spans ...api.Span) {
	if len(spans) == 0 {
		return
	}
	if *s == nil {
		*s = portSet{}
	}
	(*s)[protocol] = append((*s)[protocol], spans...)
}

func (s portSet) merge() {
	for protocol, spans := range s {
		s[protocol] = api.MergeSpans(spans...)
	}
}

func (s portSet) has(protocol api.Protocol, port uint16) bool {
	return s[protocol].Contains(api.HostPort(port))
}

// Note records a change of entries.
func (s *Sweep) Note(c firewall.Change) {
	removed, added := spansByPlace(c.Remove), spansByPlace(c.Add)
	for at, spans := range removed {
		s.touched.add(at.Protocol, spans...)
		if at.Kind == firewall.KindOpen || at.Kind == firewall.KindForward {
			// Numbers that only move to other tiles have lost nothing.
			s.vacate(at, spans.Without(added[at]))
		}
		if slices.Contains([]firewall.Kind{firewall.KindShut, firewall.KindTwin, firewall.KindForward, firewall.KindGuardedTarget, firewall.KindOwn, firewall.KindOther}, at.Kind) {
			s.opened.add(at.Protocol, spans...)
		}
	}
	for at, spans := range added {
		if at.Kind != firewall.KindOpen {
			s.touched.add(at.Protocol, spans...)
		}
		if at.Kind == firewall.KindForward {
			s.forwarded.add(at.Protocol, spans.Without(removed[at])...)
		}
		if at.Kind == firewall.KindOpen || at.Kind == firewall.KindForward {
			s.opened.add(at.Protocol, spans...)
		}
	}
}

// NoteAccess records a change of grants or bans.
func (s *Sweep) NoteAccess(edits firewall.AccessEdits) {
	bans := false
	for key, was := range edits {
		if !key.Grant {
			bans = true
			continue
		}
		if was != nil {
			s.ungrant(key)
		}
		span := firewall.Key{Port: key.Port, Width: key.Width}.Span()
		s.touched.add(key.Protocol(), span)
		s.opened.add(key.Protocol(), span)
	}
	if bans {
		s.NoteAll()
	}
}

// NoteFormerForward records a forward of a table that is about to be replaced.
func (s *Sweep) NoteFormerForward(p firewall.ListedPort) {
	for _, protocol := range p.Protocol.Each() {
		s.vacate(firewall.Key{Kind: firewall.KindForward, Protocol: protocol, Address: p.Address}, p.Ports)
	}
}

func (s *Sweep) vacate(at firewall.Key, spans api.Spans) {
	if s.vacated == nil {
		s.vacated = map[firewall.Key]api.Spans{}
	}
	s.vacated[at] = append(s.vacated[at], spans...)
}

func (s *Sweep) ungrant(key firewall.AccessKey) {
	if s.ungranted == nil {
		s.ungranted = map[firewall.AccessClass]map[firewall.AccessKey]bool{}
	}
	if s.ungranted[key.AccessClass] == nil {
		s.ungranted[key.AccessClass] = map[firewall.AccessKey]bool{}
	}
	s.ungranted[key.AccessClass][key] = true
}

// lostGrant reports whether a grant that has ended let a packet in.
func (s *Sweep) lostGrant(p firewall.Packet) bool {
	for class, keys := range s.ungranted {
		if keys[class.KeyFor(p)] {
			return true
		}
	}
	return false
}

// NoteRanges records that rules were replaced by others with other ranges.
func (s *Sweep) NoteRanges(former *firewall.Rules) {
	s.former, s.newRanges = append(s.former, former), true
	s.NoteAll()
}

// NoteSources records that named sources have changed. Former has their old values.
func (s *Sweep) NoteSources(former *firewall.Rules) {
	s.former = append(s.former, former)
	s.NoteAll()
}

// NoteAll records that any flow's verdict may have changed.
func (s *Sweep) NoteAll() {
	for _, protocol := range api.TCPUDP.Each() {
		s.touched.add(protocol, api.Span{First: 1, Last: api.MaxPort})
		s.opened.add(protocol, api.Span{First: 1, Last: api.MaxPort})
	}
}

// NoteRebuild records that for a time there may have been no rules at all.
func (s *Sweep) NoteRebuild() {
	s.NoteAll()
	s.newRanges = true
	s.forwarded.add(api.UDP, api.Span{First: 1, Last: api.MaxPort})
}

// Retry takes back the work of a sweep that failed.
func (s *Sweep) Retry(failed Sweep) {
	s.NoteAll()
	s.former = append(s.former, failed.former...)
	for _, protocol := range api.TCPUDP.Each() {
		s.forwarded.add(protocol, failed.forwarded[protocol]...)
	}
	for at, spans := range failed.vacated {
		s.vacate(at, spans)
	}
	for _, keys := range failed.ungranted {
		for key := range keys {
			s.ungrant(key)
		}
	}
	s.newRanges = s.newRanges || failed.newRanges
}

// HasNewRanges reports whether the ranges have changed, or the table has been built anew.
func (s *Sweep) HasNewRanges() bool { return s.newRanges }

// merge readies the sweep for judging.
func (s *Sweep) merge() {
	s.touched.merge()
	for at, spans := range s.vacated {
		s.vacated[at] = api.MergeSpans(spans...)
	}
	s.forwarded.merge()
	s.opened.merge()
}

// concerns reports whether a flow needs to be judged at all.
func (s *Sweep) concerns(t trackedFlow) bool {
	return s.touched.has(t.protocol, t.original.to.Port()) || s.touched.has(t.protocol, t.original.from.Port()) || s.touched.has(t.protocol, t.reply.to.Port())
}

// spansByPlace groups the entries' numbers by the rest of their keys.
func spansByPlace(entries []firewall.Entry) map[firewall.Key]api.Spans {
	places := map[firewall.Key]api.Spans{}
	for _, e := range entries {
		at := firewall.Key{Kind: e.Kind, Protocol: e.Protocol, Address: e.Address}
		places[at] = append(places[at], e.Span())
	}
	for at, spans := range places {
		places[at] = api.MergeSpans(spans...)
	}
	return places
}
