// Package ports holds the rules that every part of Berth must agree on: which
// range a port gets, and when two ports collide. The ledger acts on them, and
// the platforms' rules and `berth plan` predict with them.
package ports

import (
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
)

// Lookup finds ranges, which never overlap each other.
type Lookup interface {
	Named(name string) (api.Range, bool)
	// Overlapping returns a range that has any number of the span.
	Overlapping(span api.Span) (api.Range, bool)
}

// Ranges is a [Lookup] over a list of normalized ranges.
type Ranges []api.Range

// Named implements [Lookup].
func (rs Ranges) Named(name string) (api.Range, bool) {
	return rs.first(func(r *api.Range) bool { return r.Name == name })
}

// Overlapping implements [Lookup].
func (rs Ranges) Overlapping(span api.Span) (api.Range, bool) {
	return rs.first(func(r *api.Range) bool { return r.Ports.Overlaps(span) })
}

// Holding returns the range that has the number.
func (rs Ranges) Holding(number api.HostPort) (api.Range, bool) {
	return rs.Overlapping(api.Span{First: number, Last: number})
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

// Outside returns those of the numbers that are in no range.
func (rs Ranges) Outside(numbers api.Spans) api.Spans {
	for _, r := range rs {
		numbers = numbers.Without(r.Ports)
	}
	return numbers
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
		r, found := ranges.Overlapping(p.Span())
		if found && !r.Ports.Covers(p.Span()) {
			return r, &RangeError{Reason: CrossesEdge, Range: r, Span: p.Span()}
		}
		return r, nil
	}
	r, found := ranges.Named(p.Range)
	if !found {
		return r, &RangeError{Reason: UnknownRange, Range: api.Range{Name: p.Range}}
	}
	if p.Policy == api.PolicyFixed && !r.Ports.Covers(p.Span()) {
		return r, &RangeError{Reason: OutsideRange, Range: r, Span: p.Span()}
	}
	return r, nil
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
	UnknownRange Reason = iota + 1 // no range has the name
	OutsideRange                   // the fixed number is not in the named range
	CrossesEdge                    // a fixed block lies only partly in a range
	ForeignRange                   // another system picks the range's numbers
	OffEdge                        // a fixed number does not start whole blocks
)

// RangeError says why a port cannot have a range.
type RangeError struct {
	Reason Reason
	// Range has only its name if it is unknown.
	Range api.Range
	// Span is the port's fixed numbers, where they are the cause.
	Span api.Span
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
