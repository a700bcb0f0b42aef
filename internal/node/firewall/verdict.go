package firewall

import (
	"fmt"
	"net/netip"

	"github.com/berth/berth/api"
)

// Packet is the first packet of a flow to one of the node's own addresses, or
// to a target that it forwards to.
type Packet struct {
	Source netip.Addr
	// Local says that the node itself sends it. A loopback Source implies that.
	Local bool
	// Established says that it belongs to a TCP connection that is open already.
	Established bool
	// SameLink says that it comes from the link of the target that it is for.
	SameLink bool
	// Interface is the one on which it arrives, if that is known.
	Interface string
	// Destination is the node's address or a target's. Left out, it is the registered one,
	// or any other if that is not of Source's family.
	Destination netip.Addr
	Protocol    api.Protocol // TCP or UDP
	Port        api.HostPort
}

func (p Packet) caller() api.Caller { return api.Caller{Address: p.Source, Interface: p.Interface} }

// Reason is why a packet is let in or dropped.
type Reason string

// The reasons. The first seven let a packet in.
const (
	ReasonLocal         Reason = "local"
	ReasonUnguarded     Reason = "unguarded"
	ReasonHeldBack      Reason = "held_back"
	ReasonClaimed       Reason = "claimed"
	ReasonAlways        Reason = "always_open"
	ReasonTarget        Reason = "target"
	ReasonGranted       Reason = "granted"
	ReasonBanned        Reason = "banned"
	ReasonDenied        Reason = "denied"
	ReasonSource        Reason = "source_not_allowed"
	ReasonUnclaimed     Reason = "unclaimed"
	ReasonShut          Reason = "shut"
	ReasonTwin          Reason = "twin"
	ReasonGuardedTarget Reason = "guarded_target"
)

// Verdict is what the rules do with a packet.
type Verdict struct {
	Allowed bool   `json:"allowed"`
	Reason  Reason `json:"reason"`
	// Range is the range that decided, if one did.
	Range string `json:"range,omitempty"`
	// Claim and Port name the holder of the number, if it has one.
	Claim string `json:"claim,omitempty"`
	Port  string `json:"port,omitempty"`
	// Grant or Ban names the one that has the packet's source, if that decided.
	Grant string `json:"grant,omitempty"`
	Ban   string `json:"ban,omitempty"`
	// Source is the allowed, granted or banned network that the packet's source lies in.
	// For an interface it is the packet's own address.
	Source netip.Prefix `json:"source,omitzero"`
	// Match is that source with its name, if it has one.
	Match api.Match `json:"-"`
	// Denied says that the range's deny decided, and Own that the port has sources of its own.
	Denied bool `json:"-"`
	Own    bool `json:"-"`
	// Forward is where an allowed packet goes, unless it stays on the node.
	Forward netip.AddrPort `json:"forward,omitzero"`
}

func (v *Verdict) decidedBy(m api.Match, p Packet) {
	if v.Match, v.Source = m, m.Network; m.Interface != "" {
		v.Source = netip.PrefixFrom(p.Source, p.Source.BitLen())
	}
}

// ShutOut reports whether a ban or the range's deny decided.
func (v Verdict) ShutOut() bool { return v.Ban != "" || v.Denied }

// String gives the verdict in words.
func (v Verdict) String() string {
	var text string
	allows, refuses := fmt.Sprintf("range %q allows %s", v.Range, v.Match), fmt.Sprintf("range %q does not allow this source", v.Range)
	if v.Own {
		allows, refuses = fmt.Sprintf("the port's own sources have %s", v.Match), fmt.Sprintf("own sources, within what range %q permits, do not have this one", v.Range)
	}
	switch v.Reason {
	case ReasonLocal:
		text = "allowed: the host's own packets are not filtered"
	case ReasonUnguarded:
		text = "not filtered: no range guards this port at this address"
	case ReasonHeldBack:
		text = fmt.Sprintf("not filtered: this number of range %q is held back, and no claim holds it", v.Range)
	case ReasonClaimed:
		text = fmt.Sprintf("allowed: claim %q holds it as port %q, and %s", v.Claim, v.Port, allows)
	case ReasonAlways:
		text = fmt.Sprintf("allowed: range %q is always open to %s", v.Range, v.Match)
	case ReasonTarget:
		text = fmt.Sprintf("allowed: it is the target of port %q of claim %q, and %s", v.Port, v.Claim, allows)
	case ReasonGranted:
		text = fmt.Sprintf("allowed: grant %q opens port %q of claim %q to %s", v.Grant, v.Port, v.Claim, v.Source)
	case ReasonBanned:
		text = fmt.Sprintf("dropped: ban %q shuts %s out of range %q", v.Ban, v.Match, v.Range)
	case ReasonDenied:
		text = fmt.Sprintf("dropped: range %q denies %s", v.Range, v.Match)
	case ReasonGuardedTarget:
		text = fmt.Sprintf("dropped: it is the target of port %q of claim %q, whose %s; only callers on the target's own link are spared", v.Port, v.Claim, refuses)
	case ReasonSource:
		if text = "dropped: " + refuses; v.Own {
			text = fmt.Sprintf("dropped: claim %q holds it as port %q, whose %s", v.Claim, v.Port, refuses)
		}
	case ReasonUnclaimed:
		text = fmt.Sprintf("dropped: no claim holds this port of range %q at this address", v.Range)
	case ReasonShut:
		text = fmt.Sprintf("dropped: port %q of claim %q is closed to other hosts", v.Port, v.Claim)
	case ReasonTwin:
		text = fmt.Sprintf("dropped: it leads to port %q of claim %q, whose %s", v.Port, v.Claim, refuses)
	}
	if v.Forward.IsValid() {
		text += "; forwarded to " + v.Forward.String()
	}
	return text
}

// Verdict says whether the packet gets in, where it goes, and why.
func (r *Rules) Verdict(p Packet) Verdict {
	p.Source, p.Destination = p.Source.Unmap().WithZone(""), p.Destination.Unmap().WithZone("")
	if !p.Destination.IsValid() {
		if p.Destination = r.address; !r.address.IsValid() || r.address.Is4() != p.Source.Is4() {
			p.Destination = EveryAddress(p.Source)
		}
	}
	v := Verdict{Allowed: true, Reason: ReasonLocal}
	local := p.Local || p.Source.IsLoopback()
	if !local && !p.SameLink {
		v = r.filterTarget(p).withAccess()
	}
	if !v.Allowed || r.PassesThrough(p) {
		return v
	}
	if !local {
		v = r.filter(p).withAccess()
	}
	if h, ok := r.findAtHost(KindForward, p); ok && v.Allowed && (!p.Destination.IsLoopback() || p.Destination.Is4() && r.ForwardsLoopback()) {
		v.Forward, v.Claim, v.Port = h.translate(uint16(p.Port)), h.claim, h.port
	}
	return v
}

// withAccess gives the reason of a grant or ban that decided.
func (v Verdict) withAccess() Verdict {
	switch {
	case v.Grant != "" && v.Allowed:
		v.Reason = ReasonGranted
	case v.Ban != "":
		v.Reason = ReasonBanned
	case v.Denied:
		v.Reason = ReasonDenied
	}
	return v
}

// ForwardsLoopback reports whether the node has an address that can stand in
// for 127.0.0.1 on the way to a target.
func (r *Rules) ForwardsLoopback() bool { return r.address.Is4() && !r.address.IsLoopback() }

// PassesThrough reports whether the packet is for a target, and not for the node.
func (r *Rules) PassesThrough(p Packet) bool {
	to := netip.AddrPortFrom(p.Destination.Unmap(), uint16(p.Port))
	return (r.Has(KindTarget, p.Protocol, to) || r.Has(KindGuardedTarget, p.Protocol, to)) && to.Addr() != r.address
}

// Has reports whether there is an entry of a kind for a port at exactly this address.
func (r *Rules) Has(kind Kind, protocol api.Protocol, at netip.AddrPort) bool {
	_, ok := r.find(kind, protocol, at.Addr(), at.Port())
	return ok
}

// filterTarget judges a packet by the ranges that guard its destination as a
// target. As in the kernel, each width of tile has a say.
func (r *Rules) filterTarget(p Packet) Verdict {
	v := Verdict{Allowed: true, Reason: ReasonUnguarded}
	for _, width := range Widths() {
		h, guarded := r.at(Key{KindGuardedTarget, p.Protocol, p.Destination, width.TileOf(uint16(p.Port)), width})
		if !guarded {
			continue
		}
		v = Verdict{Reason: ReasonShut, Range: RangeOfKey(h.Range), Claim: h.claim, Port: h.port}
		if h.Range == "" {
			return v
		}
		v.Allowed = r.admit(r.GuardNamed(h.Range), p, &v)
		if !v.Allowed {
			v.Reason = ReasonGuardedTarget
			return v
		}
		v.Reason = ReasonTarget
	}
	return v
}

func (r *Rules) filter(p Packet) Verdict {
	if twin, ok := r.at(Key{Kind: KindTwin, Protocol: p.Protocol, Port: uint16(p.Port)}); ok {
		v := Verdict{Reason: ReasonShut, Range: RangeOfKey(twin.Range), Claim: twin.claim, Port: twin.port}
		if twin.Range == "" {
			return v
		}
		if !r.admit(r.GuardNamed(twin.Range), p, &v) {
			v.Reason = ReasonTwin
			return v
		}
	}
	guard := r.GuardFor(p)
	if guard == nil {
		if h, closed := r.findAtHost(KindOther, p); closed {
			return Verdict{Reason: ReasonShut, Claim: h.claim, Port: h.port}
		}
		return Verdict{Allowed: true, Reason: ReasonUnguarded}
	}
	if shut, ok := r.find(KindShut, p.Protocol, netip.Addr{}, uint16(p.Port)); ok {
		return Verdict{Reason: ReasonShut, Range: guard.Name, Claim: shut.claim, Port: shut.port}
	}
	guard = r.forPort(guard, p)
	holder, claimed := r.findAtHost(KindOpen, p)
	v := Verdict{Range: guard.Name, Claim: holder.claim, Port: holder.port}
	switch {
	case !claimed && guard.ModeOf(p.Port) == ModeHeldBack:
		v.Allowed, v.Reason = true, ReasonHeldBack
	case !r.admit(guard, p, &v):
		v.Reason = ReasonSource
	case claimed:
		v.Allowed, v.Reason = true, ReasonClaimed
	case guard.Mode == ModeAlways:
		v.Allowed, v.Reason = true, ReasonAlways
	default:
		v.Reason = ReasonUnclaimed
	}
	return v
}

// forPort returns the guard with the own sources of a packet's port, if that has any.
func (r *Rules) forPort(guard *Guard, p Packet) *Guard {
	if own, ok := r.findAtHost(KindOwn, p); ok {
		return r.own[own.Range]
	}
	return guard
}

// findAtHost looks for an entry at the packet's destination, then at every address.
func (r *Rules) findAtHost(kind Kind, p Packet) (holding, bool) {
	if h, ok := r.find(kind, p.Protocol, p.Destination, uint16(p.Port)); ok {
		return h, true
	}
	return r.find(kind, p.Protocol, EveryAddress(p.Destination), uint16(p.Port))
}

// Admitted reports whether the ranges let a packet's source in to a program
// that serves on its port. inUse says that one is known to serve there.
func (r *Rules) Admitted(p Packet, inUse bool) bool {
	guard := r.GuardFor(p)
	if guard == nil {
		return inUse
	}
	if r.allowedBy(r.forPort(guard, p), p).Found() && !guard.Deny.Find(r.Sources, p.caller()).Found() {
		return inUse || guard.Mode == ModeAlways
	}
	return inUse && guard.ModeOf(p.Port) == ModeHeldBack
}

// SendsFrom returns the host port from which a target's UDP leaves, if it is forwarded.
func (r *Rules) SendsFrom(target netip.AddrPort) (hostPort uint16, ok bool) {
	sender, ok := r.find(KindSender, api.UDP, target.Addr(), target.Port())
	return sender.translate(target.Port()).Port(), ok
}
