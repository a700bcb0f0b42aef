// Package ports holds the rules that every part of Berth must agree on: which
// range a port gets, and when two ports collide. The ledger acts on them, and
// the platforms' rules and `berth plan` predict with them.
package ports

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
)

// Lookup finds ranges. Two of them share a number only in different protocols or networks.
type Lookup interface {
	Named(name string) (api.Range, bool)
	// At returns a range that has any number of a fixed port, in its protocol and at its address.
	At(p api.Port) (api.Range, bool)
}

// Ranges is a [Lookup] over a list of normalized ranges.
type Ranges []api.Range

// Named implements [Lookup].
func (rs Ranges) Named(name string) (api.Range, bool) {
	return rs.first(func(r *api.Range) bool { return r.Name == name })
}

// At implements [Lookup].
func (rs Ranges) At(p api.Port) (api.Range, bool) {
	return rs.first(func(r *api.Range) bool { return Has(*r, p) })
}

// Has reports whether a range has any number of a port, in its protocol and at its address.
func Has(r api.Range, p api.Port) bool {
	return p.HostPort != 0 && r.Ports.Overlaps(p.Span()) && r.Holds(p.Protocol, p.HostAddress)
}

// Around returns the ranges that a port lies in. Several may, if it is a block,
// has both protocols, or is at every address.
func (rs Ranges) Around(p api.Port) Ranges {
	return rs.where(func(r *api.Range) bool { return Has(*r, p) })
}

// For returns the ranges that are for a protocol at an address. The zero address stands for all.
func (rs Ranges) For(protocol api.Protocol, at netip.Addr) Ranges {
	return rs.where(func(r *api.Range) bool { return r.Holds(protocol, at) })
}

// Holding returns the first range that has the number, in any protocol and at
// any address. [Ranges.For] narrows that.
func (rs Ranges) Holding(number api.HostPort) (api.Range, bool) {
	return rs.At(api.Port{HostPort: number, Protocol: api.TCPUDP})
}

// Other returns the range with ports: other.
func (rs Ranges) Other() (api.Range, bool) { return rs.first((*api.Range).IsOther) }

func (rs Ranges) where(match func(*api.Range) bool) (found Ranges) {
	for i := range rs {
		if match(&rs[i]) {
			found = append(found, rs[i])
		}
	}
	return found
}

// ManagedBy returns the first range whose numbers the manager picks.
func (rs Ranges) ManagedBy(manager api.Manager) (api.Range, bool) {
	return rs.first(func(r *api.Range) bool { return r.ManagedBy == manager })
}

func (rs Ranges) first(match func(*api.Range) bool) (api.Range, bool) {
	for i := range rs {
		if match(&rs[i]) {
			return rs[i], true
		}
	}
	return api.Range{}, false
}

// On returns the ranges that exist on a node with these labels.
func (rs Ranges) On(nodeLabels api.Labels) Ranges {
	return slices.DeleteFunc(slices.Clone(rs), func(r api.Range) bool { return !r.AppliesTo(nodeLabels) })
}

// Outside returns those of the numbers that are in no range, of any protocol or network.
func (rs Ranges) Outside(numbers api.Spans) api.Spans {
	for _, r := range rs {
		numbers = numbers.Without(r.Ports)
	}
	return numbers
}

// Unguarded returns the numbers of r that the ranges leave out in one of its
// protocols, or at one of its addresses.
func (rs Ranges) Unguarded(r api.Range) api.Spans {
	var open []api.Span
	for _, protocol := range r.Protocols().Each() {
		guards := rs.where(func(o *api.Range) bool { return o.Protocols().Overlaps(protocol) && Encloses(o.Network, r.Network) })
		open = append(open, guards.Outside(r.Ports)...)
	}
	return api.MergeSpans(open...)
}

// Exposed returns the numbers of a fixed port that no range has, in one of its protocols at its address.
func (rs Ranges) Exposed(p api.Port) api.Spans {
	var open []api.Span
	for _, protocol := range p.Protocol.Each() {
		open = append(open, rs.For(protocol, p.HostAddress).Outside(api.Spans{p.Span()})...)
	}
	return api.MergeSpans(open...)
}

// Open returns the numbers of a fixed port that the ranges leave out anywhere that
// it listens. Unlike [Ranges.Exposed], that counts the addresses outside their networks.
func (rs Ranges) Open(p api.Port) api.Spans {
	return rs.Unguarded(narrowedTo(api.Range{Ports: api.Spans{p.Span()}, Protocol: api.TCPUDP}, p))
}

// narrowedTo returns r for only the protocol and the address that a port has.
func narrowedTo(r api.Range, p api.Port) api.Range {
	if p.Protocol != api.TCPUDP {
		r.Protocol = cmp.Or(p.Protocol, api.TCP)
	}
	if p.HostAddress.IsValid() {
		r.Network = netip.PrefixFrom(p.HostAddress, p.HostAddress.BitLen())
	}
	return r
}

// Drops reports whether a port loses any of what it has in a range, if that becomes next.
func Drops(r, next api.Range, p api.Port) bool { return Ranges{next}.Drop(r, p) }

// Drop reports whether a port loses any of what it has in a range, if these take that range's place.
func (rs Ranges) Drop(r api.Range, p api.Port) bool {
	if !Has(r, p) {
		return false
	}
	r.Ports = r.Ports.Intersect(api.Spans{p.Span()})
	return len(rs.Unguarded(narrowedTo(r, p))) > 0
}

// Encloses reports whether one range's network has all of another's. No network stands for every address.
func Encloses(outer, inner netip.Prefix) bool {
	return !outer.IsValid() || inner.IsValid() && outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
}

// RangesOn returns the ranges that guard a node: those of all that are for its labels,
// and then the numbers that only its [api.NodeStatus.KeptRanges] have, without their settings.
func RangesOn(n api.Node, all Ranges) Ranges {
	ranges := all.On(n.Labels)
	for _, kept := range n.Status.KeptRanges {
		if rest := ranges.Outside(kept.Ports); len(rest) > 0 {
			ranges = append(ranges, api.Range{Name: kept.Name, Ports: rest})
		}
	}
	return ranges
}

// Names returns the name of each range.
func (rs Ranges) Names() []string {
	names := make([]string, len(rs))
	for i, r := range rs {
		names[i] = r.Name
	}
	return names
}

// RangeFor returns the range of a normalized port: the one that it names, or
// else the one that holds its fixed number. The result is zero for a port with
// no host port, and for a fixed number outside every range. An error is a
// [*RangeError].
func RangeFor(ranges Lookup, p api.Port) (api.Range, error) {
	if p.Policy == api.PolicyNone {
		return api.Range{}, nil
	}
	if p.Range == "" {
		r, found := ranges.At(p)
		if !found {
			return r, nil
		}
		return r, checkFit(r, p, CrossesEdge)
	}
	r, found := ranges.Named(p.Range)
	if !found {
		return r, &RangeError{Reason: UnknownRange, Range: api.Range{Name: p.Range}}
	}
	return r, checkFit(r, p, OutsideRange)
}

// checkFit refuses a port that is not wholly in the range. Outside is the reason if its numbers are not.
func checkFit(r api.Range, p api.Port, outside Reason) error {
	var reason Reason
	switch {
	case p.Policy == api.PolicyFixed && !r.Ports.Covers(p.Span()):
		reason = outside
	case r.Protocol != "" && r.Protocol != cmp.Or(p.Protocol, api.TCP):
		reason = WrongProtocol
	case !r.Holds(p.Protocol, p.HostAddress):
		reason = OutsideNetwork
	default:
		return nil
	}
	return &RangeError{Reason: reason, Range: r, Span: p.Span(), Protocol: cmp.Or(p.Protocol, api.TCP), Address: p.HostAddress}
}

// AddressIn returns the address that Berth gives a port of a range with a
// network: the node's own address there, or else the network's only one.
func AddressIn(r api.Range, n api.Node) (netip.Addr, bool) {
	for _, own := range [...]netip.Addr{n.Address, n.SecondAddress} {
		if r.Network.Contains(own) {
			return own, true
		}
	}
	if r.Network.IsSingleIP() {
		return r.Network.Addr(), true
	}
	return netip.Addr{}, false
}

// CheckGrantable refuses a range whose numbers another system picks, since
// that system would not know of a number that Berth granted.
func CheckGrantable(r api.Range) error {
	if r.ManagedBy.Foreign() {
		return &RangeError{Reason: ForeignRange, Range: r}
	}
	return nil
}

// CheckBlockEdge refuses to grant a fixed number that does not start whole blocks of its range.
func CheckBlockEdge(r api.Range, p api.Port) error {
	if r.BlockSize == 0 || p.Policy != api.PolicyFixed {
		return nil
	}
	for _, span := range r.Ports {
		if span.Contains(p.HostPort) && int(p.HostPort-span.First)%r.BlockSize == 0 && r.Footprint(p).Last <= span.Last {
			return nil
		}
	}
	return &RangeError{Reason: OffEdge, Range: r, Span: p.Span()}
}

// Reason is why a port cannot have a range.
type Reason int

// The reasons.
const (
	UnknownRange   Reason = iota + 1 // no range has the name
	OutsideRange                     // the fixed number is not in the named range
	CrossesEdge                      // a fixed block lies only partly in a range
	ForeignRange                     // another system picks the range's numbers
	OffEdge                          // a fixed number does not start whole blocks
	WrongProtocol                    // the port has a protocol that the range is not for
	OutsideNetwork                   // the port's address is not in the range's network
)

// RangeError says why a port cannot have a range.
type RangeError struct {
	Reason Reason
	// Range has only its name if it is unknown.
	Range api.Range
	// Span is the port's fixed numbers, where they are the cause.
	Span api.Span
	// Protocol and Address are the port's, where they are the cause.
	Protocol api.Protocol
	Address  netip.Addr
}

// Error leaves the advice for an unknown range to the caller, which knows
// where ranges are defined and which of them the port may use.
func (e *RangeError) Error() string {
	r := e.Range
	switch e.Reason {
	case OutsideRange:
		return fmt.Sprintf("host port %s is outside range %q (%s); change the number, or leave the range out", e.Span, r.Name, r.Ports)
	case CrossesEdge:
		return fmt.Sprintf("block %s is only partly in range %q (%s); a block lies wholly in one range, or in none", e.Span, r.Name, r.Ports)
	case OffEdge:
		return fmt.Sprintf("host port %s does not start a whole block of range %q (%s, in blocks of %d); use one that does, such as %d", e.Span, r.Name, r.Ports, r.BlockSize, r.Ports[0].First)
	case WrongProtocol:
		return fmt.Sprintf("it is %s, and range %q (%s) is for %s only; give it protocol=%[4]s, or use another range", e.Protocol, r.Name, r.Ports, r.Protocol)
	case OutsideNetwork:
		return fmt.Sprintf("its address %s is outside the network of range %q, %s; give one in there, or use another range", e.Address, r.Name, r.Network)
	case ForeignRange:
		return fmt.Sprintf("%s picks the numbers of range %q (%s), and would not know of this one; use a range of Berth's own", r.ManagedBy, r.Name, r.Ports)
	}
	return fmt.Sprintf("there is no range %q", r.Name)
}

// ReasonOf returns the reason of a [*RangeError], and zero for any other error.
func ReasonOf(err error) Reason {
	if e, ok := errors.AsType[*RangeError](err); ok {
		return e.Reason
	}
	return 0
}
