package flows

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/addresses"
	"github.com/berth/berth/internal/node/firewall"
)

// fate is what becomes of a tracked flow after a change.
type fate uint8

const (
	fateKeep   fate = iota
	fateForget      // its tracking is deleted, so that its next packet is translated anew
	fateCut         // the same, and the workload is kept from beginning it again
)

// Host is what judging flows needs to know of the host.
type Host struct {
	addresses.Host
	// Former are addresses that it has had. A floating one may come back.
	Former addresses.Host
	// Ephemeral are the ports from which its programs call.
	Ephemeral api.Span
	// Opened are the numbers that an operator has opened by hand.
	Opened api.Spans
	// LinkTo returns the interface by which it reaches an address, or 0.
	LinkTo func(netip.Addr) int
	// InterfaceTo returns that interface's name. It is nil unless a source is an interface.
	InterfaceTo func(netip.Addr) string
}

// judge decides the fates of tracked flows.
type judge struct {
	rules *firewall.Rules
	due   *Sweep
	host  Host
}

func (j judge) fateOf(t trackedFlow) (Flow, fate) {
	in, out := t.inbound(), t.outbound()
	switch {
	case j.atHostPort(in) || j.atGuardedTarget(in):
		return in, j.ofVisit(in, t.live)
	case j.leavesFromAnotherPort(t):
		return out, fateForget
	case !j.atHostPort(out), j.isByChance(t, out), t.protocol == api.TCP && t.called:
		return out, fateKeep
	case t.protocol == api.TCP || t.served:
		return out, j.ofVisit(out, t.live)
	}
	return out, j.ofCall(out, t.called)
}

// packet returns what a flow's peer sends. Connection tracking does not record
// the interface, so it is taken to be the one that leads back to the peer.
func (j judge) packet(f Flow) firewall.Packet {
	p := f.packet()
	if j.host.InterfaceTo != nil {
		p.Interface = j.host.InterfaceTo(p.Source)
	}
	return p
}

// atHostPort reports whether a flow's peer sends to a port of the host. A flow
// that was translated stays so while its address is away.
func (j judge) atHostPort(f Flow) bool {
	at := f.Dialled.Addr()
	return (j.host.Has(at) || f.translated() && j.host.Former.Has(at)) && !j.host.Opened.Contains(api.HostPort(f.Dialled.Port()))
}

func (j judge) atGuardedTarget(f Flow) bool {
	if f.translated() || !j.rules.Has(firewall.KindGuardedTarget, f.Protocol, f.Dialled) {
		return false
	}
	return j.host.LinkTo(f.Peer.Addr()) != j.host.LinkTo(f.Dialled.Addr())
}

// isByChance reports whether a call has a range's number for no reason of Berth's:
// a masquerade or the kernel picked it, or it is TCP from where nothing serves.
func (j judge) isByChance(t trackedFlow, out Flow) bool {
	switch {
	case t.served || t.fromWorkload:
		return false
	case out.translated():
		return !j.rules.Has(firewall.KindTarget, t.protocol, out.Reached) && !j.rules.Has(firewall.KindObservedTarget, t.protocol, out.Reached)
	}
	return (t.protocol == api.TCP || j.host.Ephemeral.Contains(api.HostPort(out.Dialled.Port()))) && !j.inUse(out, j.rules.Verdict(j.packet(out)))
}

// inUse reports whether a workload serves, or has just served, where a flow's peer sends to.
func (j judge) inUse(f Flow, v firewall.Verdict) bool {
	guard := j.rules.GuardFor(f.packet())
	return j.vacated(f) || v.Claim != "" || guard != nil && guard.Mode == firewall.ModeAlways
}

// vacated reports whether a flow's port has lost its holder, in its protocol and at its address.
func (j judge) vacated(f Flow) bool {
	return j.lost(firewall.KindOpen, f) || j.lost(firewall.KindForward, f)
}

func (j judge) lost(kind firewall.Kind, f Flow) bool {
	at := func(address netip.Addr) bool {
		return j.due.vacated[firewall.Key{Kind: kind, Protocol: f.Protocol, Address: address}].Contains(api.HostPort(f.Dialled.Port()))
	}
	return at(f.Dialled.Addr()) || at(firewall.EveryAddress(f.Dialled.Addr()))
}

// ofVisit judges a flow whose peer gets in only as long as it is allowed.
func (j judge) ofVisit(f Flow, live bool) fate {
	packet := j.packet(f)
	packet.Local, packet.Established = j.host.Has(packet.Source), live && f.Protocol == api.TCP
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
	v := j.rules.Verdict(j.packet(f))
	inUse := j.inUse(f, v)
	lostAccess := func(former *firewall.Rules) bool { return former.Admitted(j.packet(f), inUse) }
	switch {
	case !called && !f.translated() && v.Forward.IsValid():
		return fateCut // it would keep the peer from the forward
	case v.Allowed && !j.outlivesForward(f, v):
		return fateKeep
	case v.Allowed:
		return fateForget
	case j.vacated(f) && v.Source.IsValid(), inUse && v.ShutOut(), inUse && !called, j.due.lostGrant(j.packet(f)), slices.ContainsFunc(j.due.former, lostAccess):
		return fateCut
	case !called || j.outlivesForward(f, v):
		return fateForget
	}
	return fateKeep
}

// outlivesForward reports whether a flow is still translated for a port's former holder.
func (j judge) outlivesForward(f Flow, v firewall.Verdict) bool {
	if !f.translated() || f.Reached == v.Forward {
		return false
	}
	return j.lost(firewall.KindForward, f) || j.lost(firewall.KindOpen, f) && !j.rules.Has(firewall.KindObservedTarget, f.Protocol, f.Reached)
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
	leavesRightly := j.host.Has(t.reply.to.Addr()) && t.reply.to.Port() == hostPort
	return !leavesRightly && j.due.forwarded.has(api.UDP, hostPort)
}

// allows reports whether the rules let a flow's peer in, and to the same workload.
func (j judge) allows(f Flow) bool {
	v := j.rules.Verdict(j.packet(f))
	if v.Forward.IsValid() {
		return v.Forward == f.Reached
	}
	return v.Allowed && f.Dialled == f.Reached
}
