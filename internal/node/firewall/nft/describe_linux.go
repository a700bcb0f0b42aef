package nft

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// This file writes and reads the sets that describe the ranges, so that a listing need not read rules.

// setLists has an element for each item of a guard's further lists, with the comment "KEY LIST SOURCE".
const setLists = "lists"

// rangesSet has the numbers of ranges. Those that share a number are in different layers.
func rangesSet(layer int) string {
	return strings.TrimSuffix(fmt.Sprint("ranges_", layer), "_0")
}

// These start the optional parts of a span's comment.
const (
	targetsComment  = " targets="
	limitsComment   = " limits="
	protocolComment = " protocol="
)

func (b *builder) describe() {
	cells := b.rules.Cells()
	if other := b.rules.Other(); other != nil {
		cells = append([]firewall.Cell{{Guards: []*firewall.Guard{other}}}, cells...)
	}
	layers := [][]nftables.SetElement{nil}
	for _, cell := range cells {
		for i, g := range cell.Guards {
			if i == len(layers) {
				layers = append(layers, nil)
			}
			layers[i] = append(layers[i], spanElements(cell.Span, g)...)
		}
	}
	for i, els := range layers {
		b.set(nftables.Set{Name: rangesSet(i), KeyType: nftables.TypeInetService, Interval: true}, els...)
	}

	var items []nftables.SetElement
	note := func(key, list string, c firewall.Callers) {
		for _, source := range c.List() {
			items = append(items, nftables.SetElement{Key: native(uint32(len(items))), Comment: fmt.Sprint(key, " ", list, " ", source)})
		}
	}
	for _, g := range b.rules.Guards() {
		note(g.Name, "allow", firewall.Callers{Names: g.SourceNames})
		note(g.Name, "deny", g.Deny)
		note(g.Name, "exempt", g.Exempt)
		note(g.Name, "permit", g.Permit)
	}
	for _, own := range b.own {
		note(own.Key(), "allow", *own.Own)
	}
	if len(items) > 0 {
		b.set(nftables.Set{Name: setLists, KeyType: nftables.TypeMark}, items...)
	}
}

func spanElements(span api.Span, g *firewall.Guard) []nftables.SetElement {
	comment := fmt.Sprintf("%s %s", g.Name, g.ModeOf(span.First))
	if g.Network.IsValid() {
		comment += " " + g.Network.String()
	}
	if g.GuardTarget != nil {
		comment += fmt.Sprint(targetsComment, *g.GuardTarget)
	}
	if limits := g.PerSource; limits != (api.PerSource{}) {
		comment += fmt.Sprintf("%s%d/%d", limitsComment, limits.Flows, limits.PacketsPerSecond)
	}
	if g.Protocol != "" {
		comment += protocolComment + string(g.Protocol)
	}
	els := []nftables.SetElement{{Key: portBytes(uint16(span.First))[:2], Comment: comment}}
	if span.Last < api.MaxPort {
		els = append(els, nftables.SetElement{Key: portBytes(uint16(span.Last + 1))[:2], IntervalEnd: true})
	}
	return els
}

// describedGuard reads a span's comment.
func describedGuard(comment string) firewall.Guard {
	comment, protocol, _ := strings.Cut(comment, protocolComment)
	comment, limits, _ := strings.Cut(comment, limitsComment)
	comment, targets, hasTargets := strings.Cut(comment, targetsComment)
	name, rest, _ := strings.Cut(comment, " ")
	mode, network, _ := strings.Cut(rest, " ")
	g := firewall.Guard{Name: name, Mode: firewall.Mode(mode), Protocol: api.Protocol(protocol)}
	if hasTargets {
		g.GuardTarget = new(targets == "true")
	}
	g.Network, _ = netip.ParsePrefix(network)                                             // most have none
	_, _ = fmt.Sscanf(limits, "%d/%d", &g.PerSource.Flows, &g.PerSource.PacketsPerSecond) // nor these
	return g
}

// describedLists returns the guards' further lists, by "KEY LIST".
func (l *link) describedLists() map[string][]api.Source {
	items, _ := l.elements(setLists) // no set, no lists
	lists := map[string][]api.Source{}
	for _, item := range items {
		if at := strings.LastIndexByte(item.Comment, ' '); at > 0 {
			lists[item.Comment[:at]] = append(lists[item.Comment[:at]], api.Source(item.Comment[at+1:]))
		}
	}
	return lists
}

func (l *link) listRanges() ([]firewall.ListedRange, error) {
	var spans []interval
	for layer := 0; ; layer++ {
		els, err := l.elements(rangesSet(layer))
		if err != nil && layer == 0 {
			return nil, Explain(err)
		} else if err != nil {
			break
		}
		spans = append(spans, intervalsOf(els)...)
	}
	drops, _, err := l.counters()
	if err != nil {
		return nil, err
	}
	ranges, lists := []firewall.ListedRange{}, l.describedLists()
	for _, span := range spans {
		g := describedGuard(span.Comment)
		g.Ports = api.Spans{{First: api.HostPort(binary.BigEndian.Uint16(span.Key)), Last: api.MaxPort}}
		if span.after != nil {
			g.Ports[0].Last = api.HostPort(binary.BigEndian.Uint16(span.after)) - 1
		}
		if i := slices.IndexFunc(ranges, func(r firewall.ListedRange) bool { return r.Name == g.Name && r.Mode == g.Mode }); i >= 0 {
			ranges[i].Ports = append(ranges[i].Ports, g.Ports...)
			continue
		}
		list := func(name string) firewall.Callers { return firewall.CallersOf(lists[g.Name+" "+name]) }
		g.SourceNames, g.Deny, g.Exempt, g.Permit = list("allow").Names, list("deny"), list("exempt"), list("permit")
		if g.Sources, err = l.listSources(g.Name); err != nil {
			return nil, err
		}
		ranges = append(ranges, firewall.ListedRange{Guard: g, Drops: drops[g.Name]})
	}
	for i, r := range ranges {
		if len(r.Ports) > 1 {
			ranges[i].Ports = api.MergeSpans(r.Ports...)
		}
	}
	return ranges, nil
}
