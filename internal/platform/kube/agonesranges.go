package kube

import (
	"fmt"
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// AgonesRanges are those from which Agones picks numbers, by name. It always has "default".
type AgonesRanges map[string]api.Span

// AgonesRangesOf returns the ranges that Agones must have to agree with Berth.
func AgonesRangesOf(ranges ports.Ranges) (AgonesRanges, error) {
	theirs := AgonesRanges{}
	for _, r := range ranges {
		if r.ManagedBy != api.ManagedByAgones {
			continue
		}
		if len(r.Ports) != 1 {
			return nil, fmt.Errorf("range %q has the spans %s, and Agones takes one for each name; make a range of each", r.Name, r.Ports)
		}
		theirs[r.Name] = r.Ports[0]
	}
	if _, ok := theirs[api.DefaultRange]; !ok {
		return nil, fmt.Errorf("no range %q has managedBy: agones, but Agones always has one, and nothing would guard it; add it", api.DefaultRange)
	}
	return theirs, nil
}

// Compare returns what differs, by the name of Berth's range. What concerns none of
// them is under Agones's name. A Berth with no range for Agones need only keep clear of it.
func (theirs AgonesRanges) Compare(ranges ports.Ranges) map[string]error {
	const fix = "give both the same ranges: berth ranges export prints Agones's values"
	differences := map[string]error{}
	_, guardsAgones := ranges.ManagedBy(api.ManagedByAgones)
	for _, r := range ranges {
		span, has := theirs[r.Name]
		switch {
		case r.ManagedBy != api.ManagedByAgones:
		case !has:
			differences[r.Name] = fmt.Errorf("the running Agones has no range %q; %s", r.Name, fix)
		case !slices.Equal(r.Ports, api.Spans{span}):
			differences[r.Name] = fmt.Errorf("range %q is %s in the running Agones, and %s in Berth; %s", r.Name, span, r.Ports, fix)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(theirs)) {
		own, known := ranges.Named(name)
		if own.ManagedBy == api.ManagedByAgones {
			continue
		}
		if guardsAgones && !known && name != api.DefaultRange {
			differences[name] = fmt.Errorf("the running Agones has a range %q (%s) that Berth lacks; %s", name, theirs[name], fix)
		}
		for _, r := range ranges {
			if !r.IsOther() && r.Ports.Overlaps(theirs[name]) {
				differences[r.Name] = fmt.Errorf("the running Agones picks numbers of range %q (%s) for its range %q (%s); move one of them", r.Name, r.Ports, name, theirs[name])
			}
		}
	}
	return differences
}
