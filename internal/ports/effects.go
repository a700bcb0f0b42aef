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
	// protocol is the one being described.
	protocol api.Protocol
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
	// Givers had something that the range has now, and takers have something that it had.
	var givers, takers Ranges
	for _, other := range all {
		if other.Name != change.Name && meet(other.Before, after) {
			givers = append(givers, *other.Before)
		}
		if other.Name != change.Name && meet(other.After, before) {
			takers = append(takers, *other.After)
		}
	}
	protocols := []api.Protocol{api.TCPUDP}
	if slices.ContainsFunc(slices.Concat(givers, takers, Ranges{before, after}), func(r api.Range) bool { return r.Protocol != "" }) {
		protocols = api.TCPUDP.Each()
	}
	for _, e.protocol = range protocols {
		e.move(before, after, givers, takers)
	}
	if change.Before != nil && change.After != nil {
		e.otherSettings(before, after)
	}
	return e
}

// meet reports whether two ranges have a number in common, in one protocol and at one address.
func meet(a *api.Range, b api.Range) bool {
	return a != nil && !a.Apart(b) && len(a.Ports.Intersect(b.Ports)) > 0
}

// move describes what becomes of a range's numbers in one protocol.
func (e *effects) move(before, after api.Range, givers, takers Ranges) {
	had, has := e.numbersOf(before), e.numbersOf(after)
	gained, lost := has.Without(had), had.Without(has)
	for _, giver := range givers {
		if moved := has.Intersect(e.numbersOf(giver)); len(moved) > 0 {
			e.add(api.EffectNote, "takes %s from range %s", e.text(moved), giver.Name)
			e.compare(e.text(moved), giver, after)
			gained = gained.Without(moved)
		}
	}
	if len(gained) > 0 {
		e.guard(e.text(gained), after)
	}
	if lost = takers.For(e.protocol, netip.Addr{}).Outside(lost); len(lost) > 0 && before.ManagedBy == api.ManagedByDocker && !before.IsOther() {
		e.add(api.EffectOpens, "opens %s to anyone: no longer filtered, unless a range has ports: other", e.text(lost))
	} else if len(lost) > 0 {
		e.add(api.EffectOpens, "opens %s to anyone: no longer filtered", e.text(lost))
	}
	if kept := had.Intersect(has); len(kept) > 0 {
		e.compare(e.text(kept), before, after)
	}
}

func (e *effects) numbersOf(r api.Range) api.Spans {
	if !r.Protocols().Overlaps(e.protocol) {
		return nil
	}
	return r.Ports
}

func (e *effects) text(numbers api.Spans) string {
	switch {
	case slices.Equal(numbers, api.OtherPorts()):
		return "all else that containers publish"
	case e.protocol == api.TCPUDP:
		return numbers.String()
	}
	return fmt.Sprintf("%s/%s", numbers, e.protocol)
}

// guard describes numbers that were in no range.
func (e *effects) guard(numbers string, r api.Range) {
	open := "claimed"
	if r.Open == api.OpenAlways {
		open = "all"
	}
	e.add(api.EffectCloses, "guards %s, in no range until now: %s ports are open to %s", numbers, open, r.Audience())
	if r.OpensSidecars() {
		e.add(api.EffectNote, "its sidecars are also open to %s", api.SidecarCallers)
	}
	if r.Network.IsValid() {
		e.add(api.EffectNote, "only at %s", addressesOf(r))
	}
	if r.IsOther() {
		return
	}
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
func (e *effects) compare(numbers string, before, after api.Range) {
	if added := beyond(after.Allow, before.Allow); added != "" {
		e.add(api.EffectOpens, "opens %s to %s", numbers, added)
	}
	if removed := beyond(before.Allow, after.Allow); removed != "" {
		e.add(api.EffectCloses, "closes %s to %s; still allowed: %s", numbers, removed, after.Audience())
	}
	e.compareExceptions(numbers, before, after)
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
		e.add(opensIf(!Encloses(after.Network, before.Network)), where, addressesOf(after), addressesOf(before))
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

// compareExceptions describes changes to deny, exempt and permit.
func (e *effects) compareExceptions(numbers string, before, after api.Range) {
	note := func(kind api.EffectKind, format string, a, b []api.Source) {
		if who := beyond(a, b); who != "" {
			e.add(kind, format, numbers, who)
		}
	}
	note(api.EffectOpens, "no longer denies %s to %s", before.Deny, after.Deny)
	note(api.EffectCloses, "denies %s to %s", after.Deny, before.Deny)
	note(api.EffectOpens, "lifts the bans and limits of %s for %s", after.Exempt, before.Exempt)
	note(api.EffectCloses, "applies the bans and limits of %s to %s", before.Exempt, after.Exempt)
	switch was, is := before.OpensSidecars(), after.OpensSidecars(); {
	case is && !was:
		e.add(api.EffectOpens, "opens the sidecars of %s to %s", numbers, api.SidecarCallers)
	case was && !is:
		e.add(api.EffectCloses, "closes the sidecars of %s to %s", numbers, api.SidecarCallers)
	}
	if len(before.Permit)+len(after.Permit) > 0 {
		note(api.EffectOpens, "lets workloads open their ports of %s to %s", after.Permitted(), before.Permitted())
		note(api.EffectCloses, "no longer lets workloads open their ports of %s to %s", before.Permitted(), after.Permitted())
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

// beyond lists the sources of a that are not wholly among those of b.
func beyond(a, b []api.Source) string {
	var names []string
	for _, source := range uncovered(a, b) {
		if source == api.AnySource {
			return "anyone"
		}
		names = append(names, string(source))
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
