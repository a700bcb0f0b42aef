package ports

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
)

// Changes compares two sets of ranges or policies, and returns the differences by name.
func Changes[T api.Range | api.ServicePolicy](before, after map[string]T) []api.Change[T] {
	both := maps.Clone(before)
	maps.Copy(both, after)
	list := []api.Change[T]{}
	for _, name := range slices.Sorted(maps.Keys(both)) {
		change := api.Change[T]{Name: name}
		if v, ok := before[name]; ok {
			change.Before = &v
		}
		if v, ok := after[name]; ok {
			change.After = &v
		}
		// Both types always encode, and JSON does not tell an empty list from none.
		was, _ := json.Marshal(change.Before, json.Deterministic(true))
		is, _ := json.Marshal(change.After, json.Deterministic(true))
		if !bytes.Equal(was, is) {
			list = append(list, change)
		}
	}
	return list
}

// ChangesTo returns the changes that turn these ranges into others.
func (rs Ranges) ChangesTo(next Ranges) []api.Change[api.Range] {
	byName := func(ranges Ranges) map[string]api.Range {
		named := map[string]api.Range{}
		for _, r := range ranges {
			named[r.Name] = r
		}
		return named
	}
	return Changes(byName(rs), byName(next))
}

// Effects says what changes of ranges open and close. It takes them all at
// once, since numbers may move from one range to another.
func Effects(changes []api.Change[api.Range]) (all []api.Effect) {
	for _, change := range changes {
		all = append(all, effectsOf(change, changes).list...)
	}
	return all
}

// Looser reports whether r lets in anything that than does not, on a node that has both.
func Looser(r, than api.Range) bool {
	r.Nodes = than.Nodes
	e := effectsOf(api.Change[api.Range]{Before: &than, After: &r}, nil)
	return slices.ContainsFunc(e.list, func(effect api.Effect) bool { return effect.Kind == api.EffectOpens })
}

// effects collects those of one range.
type effects struct {
	name string
	list []api.Effect
}

func (e *effects) add(kind api.EffectKind, format string, args ...any) {
	if effect := (api.Effect{Range: e.name, Kind: kind, Text: fmt.Sprintf(format, args...)}); !slices.Contains(e.list, effect) {
		e.list = append(e.list, effect)
	}
}

func opensIf(opens bool) api.EffectKind {
	if opens {
		return api.EffectOpens
	}
	return api.EffectCloses
}

func effectsOf(change api.Change[api.Range], all []api.Change[api.Range]) effects {
	e := effects{name: change.Name}
	before, after := *cmp.Or(change.Before, &api.Range{}), *cmp.Or(change.After, &api.Range{})
	gained, lost := after.Ports.Without(before.Ports), before.Ports.Without(after.Ports)
	for _, other := range all {
		if other.Before != nil && other.Name != change.Name {
			if moved := gained.Intersect(other.Before.Ports); len(moved) > 0 {
				e.add(api.EffectNote, "takes %s from range %s", moved, other.Name)
				e.compare(moved, *other.Before, after)
				gained = gained.Without(moved)
			}
		}
		if other.After != nil {
			lost = lost.Without(other.After.Ports)
		}
	}
	if len(gained) > 0 {
		e.guard(gained, after)
	}
	if len(lost) > 0 {
		e.add(api.EffectOpens, "opens %s to anyone: no longer filtered", lost)
	}
	if kept := before.Ports.Intersect(after.Ports); len(kept) > 0 {
		e.compare(kept, before, after)
	}
	if change.Before != nil && change.After != nil {
		e.otherSettings(before, after)
	}
	return e
}

// guard describes numbers that were in no range.
func (e *effects) guard(numbers api.Spans, r api.Range) {
	open := "claimed"
	if r.Open == api.OpenAlways {
		open = "all"
	}
	e.add(api.EffectCloses, "guards %s, in no range until now: %s ports are open to %s", numbers, open, r.Audience())
	// Only an agent can know where its lock-out guard makes an exception.
	exception := "a number on which another program already listens"
	if r.ManagedBy.Foreign() || r.Open == api.OpenAlways {
		exception = "where SSH, a tunnel, the kubelet or a scheduler listens"
	}
	e.add(api.EffectNote, "except %s; berth doctor lists such nodes", exception)
	if r.TargetGuard() == api.GuardsAllTargets {
		e.guardTargets(r)
	}
}

func (e *effects) guardTargets(r api.Range) {
	e.add(api.EffectCloses, "guards forwarded targets at their own addresses: open to %s", r.Audience())
}

// compare describes numbers that pass from the rules of one range to those of another.
func (e *effects) compare(numbers api.Spans, before, after api.Range) {
	if added := uncovered(after, before); added != "" {
		e.add(api.EffectOpens, "opens %s to %s", numbers, added)
	}
	if removed := uncovered(before, after); removed != "" {
		e.add(api.EffectCloses, "closes %s to %s; still allowed: %s", numbers, removed, after.Audience())
	}
	switch was, is := before.Open == api.OpenAlways, after.Open == api.OpenAlways; {
	case is && !was:
		e.add(api.EffectOpens, "opens the unclaimed ports of %s to %s", numbers, after.Audience())
	case was && !is:
		e.add(api.EffectCloses, "closes the unclaimed ports of %s", numbers)
	}
	const where = "guards %s, and no others (before: %s)"
	if !maps.Equal(before.Nodes, after.Nodes) {
		e.add(opensIf(!after.AppliesTo(before.Nodes)), where, nodesOf(after), nodesOf(before))
	}
	if before.Network != after.Network {
		e.add(opensIf(after.Network.IsValid()), where, addressesOf(after), addressesOf(before))
	}
	switch {
	case after.TargetGuard() < before.TargetGuard():
		e.add(api.EffectOpens, "opens forwarded targets at their own addresses to anyone with a route: no longer filtered")
	case after.TargetGuard() > before.TargetGuard():
		e.guardTargets(after)
	}
	if before.PerSource != after.PerSource {
		e.add(opensIf(after.PerSource.Looser(before.PerSource)), "perSource: %s (before: %s)", after.PerSource, before.PerSource)
	}
}

// otherSettings describes the settings that no firewall rule depends on.
func (e *effects) otherSettings(before, after api.Range) {
	for _, setting := range []struct{ name, was, is string }{
		{"cooldown", fmt.Sprint(before.Cooldown), fmt.Sprint(after.Cooldown)},
		{"managedBy", string(before.ManagedBy), string(after.ManagedBy)},
		{"grantable", before.Grantable.String(), after.Grantable.String()},
		{"blockSize", fmt.Sprint(max(before.BlockSize, 1)), fmt.Sprint(max(after.BlockSize, 1))},
		{"namespaces", fmt.Sprint(before.Namespaces), fmt.Sprint(after.Namespaces)},
	} {
		if setting.was != setting.is {
			e.add(api.EffectNote, "%s: %s (before: %s)", setting.name, setting.is, setting.was)
		}
	}
}

// uncovered lists the sources of a that are not wholly among those of b.
func uncovered(a, b api.Range) string {
	others := b.Sources()
	outside := func(p netip.Prefix) bool {
		return !slices.ContainsFunc(others, func(o netip.Prefix) bool { return o.Bits() <= p.Bits() && o.Contains(p.Addr()) })
	}
	var names []string
	for _, source := range a.Allow {
		if prefixes, _ := source.Prefixes(); slices.ContainsFunc(prefixes, outside) {
			if source == api.AnySource {
				return "anyone"
			}
			names = append(names, string(source))
		}
	}
	return strings.Join(names, ", ")
}

func nodesOf(r api.Range) string {
	if len(r.Nodes) == 0 {
		return "all nodes"
	}
	return "nodes with " + r.Nodes.Text()
}

func addressesOf(r api.Range) string {
	if !r.Network.IsValid() {
		return "all addresses"
	}
	return "addresses in " + r.Network.String()
}
