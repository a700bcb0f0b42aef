package firewall

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
)

// holdings returns what a demand asks of the rules. It goes by numbers, since
// the range that a port names may have changed since the claim was made.
func (r *Rules) holdings(d demand) (all []holding) {
	add := func(guard *Guard, entries []Entry) {
		for _, e := range entries {
			if d.notOnHost && !e.Kind.AtTarget() {
				continue
			}
			h := holding{e, d.claim, d.port, guard}
			if e.Kind == KindTarget || e.Kind == KindObservedTarget {
				h = holding{Entry: e} // any number of claims may share one
			}
			all = append(all, h)
		}
	}
	if d.span == (api.Span{}) {
		add(nil, twinEntries(d.twin, ""))
		return all
	}
	for _, cell := range r.cellsIn(d.span) {
		part := d
		if part.span = cell.Span; cell.First != d.span.First {
			part.twin = 0 // it goes with the first number
		}
		guards := r.guardsOf(part, cell)
		// Own sources need a range. A container runs whether or not Berth agrees, so its port is closed.
		closed := len(guards) == 0 && d.container && d.own != ""
		if closed {
			add(nil, part.tiledAt(KindOther, part.addresses(), ""))
		}
		if len(guards) == 0 && d.part == partTarget && (closed || d.hostAddress.IsLoopback()) {
			add(nil, guardedTarget(part, &Guard{})) // it is for this host only, and needs no range to say so
		}
		// One set of entries cannot give a port its own sources in two ranges.
		part.shut = part.shut || d.own != "" && len(guards) > 1
		for _, guard := range guards {
			if guard == r.other {
				add(guard, part.tiledAt(KindOther, part.addresses(), ""))
			}
			if guard == r.other && len(guards) > 1 && d.part == partTarget {
				continue // the target goes by the range that has its number
			}
			own := d.own
			if own == "" && d.sidecar && len(guards) == 1 {
				own = guard.ofSidecars
			}
			add(guard, r.entries(part, r.withOwn(guard, own)))
		}
	}
	return all
}

// guardsOf returns the ranges in which a demand lies, at the numbers of one cell.
func (r *Rules) guardsOf(d demand, cell Cell) []*Guard {
	guards := slices.DeleteFunc(slices.Clone(cell.Guards), func(g *Guard) bool { return !g.carries(d.protocol) })
	whole := slices.IndexFunc(guards, func(g *Guard) bool { return g.covers(d.hostAddress) })
	switch {
	case whole >= 0:
		return guards[whole : whole+1]
	case !d.container || r.other == nil || d.hostAddress.IsLoopback():
		return guards
	case d.hostAddress.IsValid():
		return []*Guard{r.other}
	}
	return append(guards, r.other)
}

// entries returns the entries of a demand that lies in one range.
func (r *Rules) entries(d demand, guard *Guard) []Entry {
	switch {
	case !d.target.IsValid():
		return accessEntries(d, guard, d.addresses())
	case d.part == partTarget && d.hostAddress.IsValid() && !d.shut && !guard.covers(d.hostAddress):
		return nil
	case d.part == partTarget:
		return append(d.tiled(KindObservedTarget, d.target, ""), guardedTarget(d, guard)...)
	}
	// Only what is forwarded is opened. The rest would reach the host itself.
	at, err := r.forwardedAt(d.hostAddress, d.target, guard)
	var entries []Entry
	switch {
	case d.part == partTranslations:
	case err != nil:
		entries = accessEntries(d, guard, nil)
	default:
		entries = append(accessEntries(d, guard, []netip.Addr{at}), targetEntries(d, guard, at)...)
	}
	if d.part != partAccess && err == nil {
		entries = append(entries, translations(d, at)...)
	}
	return entries
}

// addresses returns where the host port is: at its one address, or at all of one or both families.
func (d demand) addresses() []netip.Addr {
	return slices.DeleteFunc(addressesOf(d.hostAddress), func(a netip.Addr) bool { return d.family != "" && api.FamilyOf(a) != d.family })
}

// accessEntries opens a port at the addresses, or shuts it, and does the like for its twin.
func accessEntries(d demand, guard *Guard, addresses []netip.Addr) []Entry {
	if d.shut {
		return append(d.tiled(KindShut, netip.Addr{}, ""), twinEntries(d.twin, "")...)
	}
	entries := append(twinEntries(d.twin, guard.Key()), d.tiledAt(KindOpen, addresses, "")...)
	if guard.Own != nil {
		entries = append(entries, d.tiledAt(KindOwn, addresses, guard.Key())...)
	}
	return entries
}

// tiledAt is tiled for each of the addresses that other hosts can reach.
func (d demand) tiledAt(kind Kind, addresses []netip.Addr, rangeName string) (entries []Entry) {
	for _, address := range addresses {
		if !address.IsLoopback() {
			entries = append(entries, d.tiled(kind, address, rangeName)...)
		}
	}
	return entries
}

// targetEntries returns what a forwarded port needs besides its translations.
func targetEntries(d demand, guard *Guard, at netip.Addr) []Entry {
	entries := append(d.tiled(KindTarget, d.target, ""), d.tiled(KindForwarded, at, "")...)
	if at.Is4() && (at.IsUnspecified() || at.IsLoopback()) {
		entries = append(entries, d.tiled(KindLoopback, netip.Addr{}, "")...)
	}
	return append(entries, guardedTarget(d, guard)...)
}

// guardedTarget limits a target's own address to the range's sources, or for a shut port to none.
func guardedTarget(d demand, guard *Guard) []Entry {
	switch {
	case guard.Targets() == api.GuardsNoTargets, d.routed && guard.Targets() != api.GuardsAllTargets:
		return nil
	case d.part == partTarget && d.hostAddress.IsLoopback():
		return append(d.tiled(KindGuardedTarget, d.target, ""), d.tiled(KindLocalOnly, netip.Addr{}, "")...)
	case d.shut:
		return d.tiled(KindGuardedTarget, d.target, "")
	}
	return d.tiled(KindGuardedTarget, d.target, guard.Key())
}

// tiled covers the demand's host ports, or its target ports, with entries of one kind.
func (d demand) tiled(kind Kind, address netip.Addr, rangeName string) (entries []Entry) {
	span := d.span
	if kind.AtTarget() {
		span = api.Span{First: span.First + d.shift, Last: span.Last + d.shift}
	}
	for port, width := range tiles(span) {
		entries = append(entries, Entry{Key: Key{kind, d.protocol, address, port, width}, Range: rangeName})
	}
	return entries
}

// translations lead from the host ports to the target, and for UDP back again:
// a peer answers the number that it has heard from.
func translations(d demand, at netip.Addr) (entries []Entry) {
	cover := tiles
	if d.shift != 0 {
		cover = numbers
	}
	for port, width := range cover(d.span) {
		host, target := netip.AddrPortFrom(at, port), netip.AddrPortFrom(d.target, port+uint16(d.shift))
		entries = append(entries, Entry{Key: Key{KindForward, d.protocol, at, port, width}, To: target})
		if d.protocol == api.UDP && !d.shut {
			entries = append(entries, Entry{Key: Key{KindSender, d.protocol, d.target, target.Port(), width}, To: host})
		}
	}
	return entries
}

// twinEntries limits a port's twin, if it has one, to the sources of a range,
// or with no range shuts it. Nomad maps its host port in both protocols,
// whichever the workload asked for.
func twinEntries(twin api.HostPort, rangeName string) (entries []Entry) {
	if twin == 0 {
		return nil
	}
	for _, protocol := range api.TCPUDP.Each() {
		entries = append(entries, Entry{Key: Key{Kind: KindTwin, Protocol: protocol, Port: uint16(twin)}, Range: rangeName})
	}
	return entries
}

// forwardedAt returns the host's address at which a port is forwarded. It is
// never one at which the range is not guarded.
func (r *Rules) forwardedAt(hostAddress, target netip.Addr, guard *Guard) (netip.Addr, error) {
	at := hostAddress
	if !at.IsValid() {
		if !guard.Network.IsValid() {
			return EveryAddress(target), nil
		}
		at = r.address
	}
	if !guard.covers(at) {
		return at, fmt.Errorf("range %q is guarded only in %s, and %s is not in there; give the port a hostAddress that is", guard.Name, guard.Network, at)
	}
	if at.Is4() != target.Is4() {
		return at, familyError(at, target)
	}
	return at, nil
}

func familyError(host, target netip.Addr) error {
	return fmt.Errorf("the kernel cannot translate between %s and %s; give a targetAddress of the host address's family", host, target)
}

// EveryAddress returns the address that stands for all of a's family.
func EveryAddress(a netip.Addr) netip.Addr {
	if a.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Unforwarded says why a claim that asks for forwarding is not forwarded at
// the address where it is published. It returns nil if all is well.
func (r *Rules) Unforwarded(c api.Claim) error {
	for _, p := range c.Ports {
		if !c.Forwarded() || p.HostPort == 0 {
			continue
		}
		guards := r.guardsOf(demand{protocol: p.Protocol, hostAddress: cmp.Or(p.HostAddress, r.address)}, Cell{Guards: r.guardsAt(p.HostPort)})
		if len(guards) == 0 {
			return fmt.Errorf("port %q: %d lies in no range of this node; check the ranges' node labels", p.Name, p.HostPort)
		}
		target := c.TargetFor(cmp.Or(p.HostAddress, r.address))
		at, err := r.forwardedAt(p.HostAddress, target, guards[0])
		if err == nil && at.IsUnspecified() && r.address.IsValid() && at.Is4() != r.address.Is4() {
			err = familyError(r.address, target)
		}
		if err != nil {
			return fmt.Errorf("port %q: %w", p.Name, err)
		}
	}
	return nil
}

// Forwarded returns the host ports that lead to a target.
func (r *Rules) Forwarded() api.PortSet {
	spans := map[api.Protocol][]api.Span{}
	for key := range r.held {
		if key.Kind == KindForwarded {
			spans[key.Protocol] = append(spans[key.Protocol], key.Span())
		}
	}
	return api.PortSet{TCP: api.MergeSpans(spans[api.TCP]...), UDP: api.MergeSpans(spans[api.UDP]...)}
}

// addressesOf returns the address, or those that stand for all if there is none.
func addressesOf(a netip.Addr) []netip.Addr {
	if a.IsValid() {
		return []netip.Addr{a}
	}
	return []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
}
