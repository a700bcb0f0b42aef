// Package flows ends the tracked flows that a change of the rules has made wrong.
package flows

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Flow is a connection as the rules judge it, whichever side began: the peer,
// the address that the peer sends to, and the workload's own, after NAT.
type Flow struct {
	Protocol               api.Protocol
	Peer, Dialled, Reached netip.AddrPort
}

func (f Flow) packet() firewall.Packet {
	return firewall.Packet{Source: f.Peer.Addr(), Destination: f.Dialled.Addr(), Protocol: f.Protocol, Port: api.HostPort(f.Dialled.Port())}
}

// tuple is the addresses of one direction of a tracked flow.
type tuple struct{ from, to netip.AddrPort }

// trackedFlow is an entry of the kernel's connection tracking.
type trackedFlow struct {
	protocol api.Protocol
	// original is the direction of the first packet that tracking saw.
	original, reply tuple
	// called says that the rules saw the flow begin, and served that a port has
	// let a reply in because it allowed the peer.
	called, served bool
	// live is false for TCP that is not, or no longer, established.
	live bool
}

// inbound takes the sender of the first packet for the peer.
func (t trackedFlow) inbound() Flow {
	return Flow{Protocol: t.protocol, Peer: t.original.from, Dialled: t.original.to, Reached: t.reply.from}
}

// outbound takes the sender of the first packet for the workload.
func (t trackedFlow) outbound() Flow {
	return Flow{Protocol: t.protocol, Peer: t.reply.from, Dialled: t.reply.to, Reached: t.original.from}
}

// fate is what becomes of a tracked flow after a change.
type fate uint8

const (
	fateKeep   fate = iota
	fateForget      // its tracking is deleted, so that its next packet is translated anew
	fateCut         // the same, and the workload is kept from beginning it again
)

// Sweep is what changes to the rules mean for tracked flows.
type Sweep struct {
	// touched has the host and target ports whose flows may contradict the rules.
	touched portSet
	// vacated has the host ports that lost a holder, and forwarded those that gained a target.
	vacated, forwarded portSet
	// opened has the host ports at which cut flows may be allowed again.
	opened portSet
	// former has the rules that were replaced by others with other ranges.
	former []*firewall.Rules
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
			s.vacated.add(at.Protocol, spans.Without(added[at])...)
		}
		if at.Kind == firewall.KindShut || at.Kind == firewall.KindTwin || at.Kind == firewall.KindForward || at.Kind == firewall.KindGuardedTarget {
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
	for key := range edits {
		if !key.Grant {
			s.noteAll()
			return
		}
		span := firewall.Key{Port: key.Port, Width: key.Width}.Span()
		s.touched.add(key.Protocol(), span)
		s.opened.add(key.Protocol(), span)
	}
}

// NoteRanges records that rules were replaced by others with other ranges.
func (s *Sweep) NoteRanges(former *firewall.Rules) {
	s.former = append(s.former, former)
	s.noteAll()
}

// noteAll records that any flow's verdict may have changed.
func (s *Sweep) noteAll() {
	for _, protocol := range api.TCPUDP.Each() {
		s.touched.add(protocol, api.Span{First: 1, Last: api.MaxPort})
		s.opened.add(protocol, api.Span{First: 1, Last: api.MaxPort})
	}
}

// NoteRebuild records that for a time there may have been no rules at all.
func (s *Sweep) NoteRebuild() {
	s.noteAll()
	s.forwarded.add(api.UDP, api.Span{First: 1, Last: api.MaxPort})
}

// Retry takes back the work of a sweep that failed.
func (s *Sweep) Retry(failed Sweep) {
	s.noteAll()
	s.former = append(s.former, failed.former...)
	for _, protocol := range api.TCPUDP.Each() {
		s.vacated.add(protocol, failed.vacated[protocol]...)
		s.forwarded.add(protocol, failed.forwarded[protocol]...)
	}
}

// merge readies the sweep for judging.
func (s *Sweep) merge() {
	s.touched.merge()
	s.vacated.merge()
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

// judge decides the fates of tracked flows.
type judge struct {
	rules *firewall.Rules
	due   *Sweep
	local map[netip.Addr]bool // the host's addresses
}

func (j judge) fateOf(t trackedFlow) (Flow, fate) {
	in, out := t.inbound(), t.outbound()
	switch {
	case j.local[in.Dialled.Addr()] || j.rules.GuardsTarget(in.packet()):
		return in, j.ofVisit(in, t.live)
	case j.leavesFromAnotherPort(t):
		return out, fateForget
	case !j.local[out.Dialled.Addr()]:
		return out, fateKeep
	case t.protocol == api.TCP && t.called:
		return out, fateKeep
	case t.protocol == api.TCP || t.served:
		return out, j.ofVisit(out, t.live)
	}
	return out, j.ofCall(out, t.called)
}

// ofVisit judges a flow whose peer gets in only as long as it is allowed.
func (j judge) ofVisit(f Flow, live bool) fate {
	packet := f.packet()
	packet.Local = j.local[packet.Source]
	v := j.rules.Verdict(packet)
	barred := !v.Allowed || v.Forward.IsValid() && v.Forward != f.Reached
	switch {
	case barred && live && !packet.Local:
		return fateCut
	case barred || j.outlivesForward(f, v):
		return fateForget
	}
	return fateKeep
}

// ofCall judges UDP that the workload began, and that its peer has not answered
// while it was allowed. That is a program's own call, unless a change has just
// taken the peer's access away. Without called, it is older than the rules.
func (j judge) ofCall(f Flow, called bool) fate {
	v := j.rules.Verdict(f.packet())
	guard := j.rules.GuardOf(api.HostPort(f.Dialled.Port()))
	vacated := j.due.vacated.has(f.Protocol, f.Dialled.Port())
	inUse := vacated || v.Claim != "" || guard != nil && guard.Mode == firewall.ModeAlways
	lostAccess := func(former *firewall.Rules) bool { return former.Admitted(f.packet(), inUse) }
	switch {
	case v.Allowed && !j.outlivesForward(f, v):
		return fateKeep
	case v.Allowed:
		return fateForget
	case vacated && v.Source.IsValid(), inUse && v.Ban != "", inUse && !called, slices.ContainsFunc(j.due.former, lostAccess):
		return fateCut
	case !called || j.outlivesForward(f, v):
		return fateForget
	}
	return fateKeep
}

// outlivesForward reports whether a flow is still translated for a port's former holder.
func (j judge) outlivesForward(f Flow, v firewall.Verdict) bool {
	return f.Reached != f.Dialled && f.Reached != v.Forward && j.due.vacated.has(f.Protocol, f.Dialled.Port())
}

// leavesFromAnotherPort reports whether a target began a flow before its port
// was forwarded, and so goes on sending from the wrong number.
func (j judge) leavesFromAnotherPort(t trackedFlow) bool {
	if t.protocol != api.UDP || len(j.due.forwarded) == 0 || t.original.to != t.reply.from {
		return false
	}
	hostPort, ok := j.rules.SendsFrom(t.original.from)
	if !ok {
		return false
	}
	leavesRightly := j.local[t.reply.to.Addr()] && t.reply.to.Port() == hostPort
	return !leavesRightly && j.due.forwarded.has(api.UDP, hostPort)
}

// allows reports whether the rules let a flow's peer in, and to the same workload.
func allows(r *firewall.Rules, f Flow) bool {
	v := r.Verdict(f.packet())
	if v.Forward.IsValid() {
		return v.Forward == f.Reached
	}
	return v.Allowed && f.Dialled == f.Reached
}

// Label is one of the 128 bits that connection tracking keeps for each flow.
// Unlike a mark, one is set without touching what other programs store there.
type Label uint8

const LabelBytes = 16

func (l Label) Bytes() []byte {
	bits := make([]byte, LabelBytes)
	bits[l/8] = 1 << (l % 8)
	return bits
}

func (l Label) in(labels []byte) bool {
	return len(labels) == LabelBytes && labels[l/8]&(1<<(l%8)) != 0
}

// Connection tracking takes whoever it hears first for a flow's caller. That
// may be a server in mid-flow, so the direction alone lets no reply in.
const (
	// LabelCalled marks a flow that was seen to begin: by its SYN, for TCP.
	LabelCalled Label = 126
	// LabelServed marks a flow whose peer has been let in as an allowed source.
	// It gets in for as long as it is one, whichever side began.
	LabelServed Label = 127
)
