// Package replica is what a node knows of the cluster, and what it decides from
// that: which rules follow from an event, and what to do when the servers have
// lost data. It is pure; the agent does the I/O.
package replica

import (
	"maps"
	"reflect"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/ports"
)

// State is saved by the agent, and is what servers that have lost data get back.
type State struct {
	// Node is the node as last registered. It outlasts a removal, so that the
	// ranges that its labels select stay guarded.
	Node api.Node `json:"node"`
	View api.View `json:"view"`
	// Earlier are the timelines that the agent has seen, beyond what View's
	// history has of them. Data from one of those may turn up again.
	Earlier api.History `json:"earlier,omitempty"`
	// ClaimSeen says, by uid, when each claim first came. Data that has passed
	// that point and lacks the claim has not lost it: somebody released it.
	ClaimSeen map[string]api.Position `json:"claimSeen,omitempty"`
	// Frozen is what the node enforced before the servers lost data, as far as
	// their policy does not enforce it too.
	Frozen Policy `json:"frozen,omitzero"`
	// Forgotten makes the node follow the next snapshot, whatever it has.
	Forgotten bool `json:"forgotten,omitzero"`

	// Inherited is set while the kernel has a table whose claims the agent does not
	// know. Frozen stands for that table, which must be left alone until its ranges thaw.
	Inherited bool `json:"-"`
	// FreezesNoRanges is for a node whose ranges come from a file of its own.
	FreezesNoRanges bool `json:"-"`

	// grantsOf has the names of the grants for each claim's name. Those for a service are under "".
	grantsOf map[string]map[string]bool
}

// Change is what an event means for the rules.
type Change struct {
	// Anew says to make the rules from the whole state. The other fields are then empty.
	Anew bool
	// Sources says that the values of named sources have changed.
	Sources bool
	// Access goes before the claims, so that the next holder of a number inherits no grant.
	Access       firewall.Access
	Removed, Put []api.Claim
}

// Empty reports whether the rules stay as they are.
func (c Change) Empty() bool {
	a := c.Access
	return !c.Anew && !c.Sources && len(c.Removed)+len(c.Put)+len(a.Grants)+len(a.Bans)+len(a.RemovedGrants)+len(a.RemovedBans) == 0
}

// WithoutRepeats drops the claims that an event does not change, such as renewed ones.
func (s *State) WithoutRepeats(e api.Event) api.Event {
	if e.Type == api.EventChange && len(e.Removed.Claims) == 0 {
		e.Claims = slices.DeleteFunc(slices.Clone(e.Claims), func(c api.Claim) bool { return reflect.DeepEqual(c, s.View.Claims[c.Name]) })
	}
	return e
}

// Apply brings the state up to an event. A snapshot may be applied only once
// [State.Report] has no report for it.
func (s *State) Apply(e api.Event) Change {
	snapshot, was, frozenBefore := e.Type == api.EventSnapshot, s.Node, s.Frozen.size()
	sourcesBefore := s.Sources()
	s.Frozen = s.stillFrozen(e)
	if snapshot {
		earlier := slices.DeleteFunc(s.history(), func(t api.Timeline) bool { return e.History.Contains(api.History{t}.End()) })
		s.Earlier, s.Forgotten, s.grantsOf = earlier[max(0, len(earlier)-api.MaxHistory):], false, nil
	}
	s.View.Apply(e)
	s.noteClaims(e)
	if node, registered := s.View.Nodes[was.Name]; registered {
		s.Node = node
	}
	rangesChanged := len(e.Ranges)+len(e.Removed.Ranges) > 0 || !maps.Equal(was.Labels, s.Node.Labels)
	if snapshot || rangesChanged || len(e.Bans)+len(e.Sources) > 0 {
		// Older data may have a range's numbers under an earlier name, which is no reason to thaw it.
		s.Frozen = s.Frozen.Beyond(s.served(), !snapshot && len(e.Ranges) > 0)
	}
	if e.Type != api.EventChange {
		s.dropUnusedSources()
	}
	s.Inherited = s.Inherited && len(s.Frozen.Ranges) > 0
	access := s.changedAccess(e)
	if snapshot || rangesChanged || was.Address != s.Node.Address || s.Frozen.size() != frozenBefore {
		return Change{Anew: true}
	}
	return Change{Sources: !api.SameValues(sourcesBefore, s.Sources()), Access: access, Removed: e.Removed.Claims, Put: e.Claims}
}

// noteClaims updates ClaimSeen for an event that View has applied.
func (s *State) noteClaims(e api.Event) {
	before := s.ClaimSeen
	if before == nil || e.Type == api.EventSnapshot {
		s.ClaimSeen = map[string]api.Position{}
	}
	for _, c := range e.Removed.Claims {
		delete(s.ClaimSeen, c.UID)
	}
	for _, c := range e.Claims {
		first, known := before[c.UID]
		if !known || !s.View.History.Contains(first) {
			first = s.View.Position()
		}
		s.ClaimSeen[c.UID] = first
	}
}

// history returns all that the agent has seen. It ends with the view's position.
func (s *State) history() api.History { return slices.Concat(s.Earlier, s.View.History) }

// served returns the servers' policy for the node.
func (s *State) served() Policy {
	return Policy{Ranges: ports.Ranges(slices.Collect(maps.Values(s.View.Ranges))).On(s.Node.Labels), Bans: s.View.Bans, Sources: s.View.Sources}
}

// Ranges returns the ranges that the node enforces, by name.
func (s *State) Ranges() ports.Ranges { return s.Frozen.rangesOver(s.served().Ranges) }

// Sources returns the named sources that the node goes by. The caller must not change them.
func (s *State) Sources() api.NamedSources {
	if len(s.Frozen.Sources) == 0 {
		return s.View.Sources
	}
	all := api.NamedSources{}
	maps.Copy(all, s.View.Sources)
	maps.Copy(all, s.Frozen.Sources)
	return all
}

// Policy returns all that the node enforces.
func (s *State) Policy() Policy {
	bans := maps.Clone(s.Frozen.Bans)
	if bans == nil {
		bans = map[string]api.Ban{}
	}
	maps.Copy(bans, s.View.Bans)
	return Policy{Ranges: s.Ranges(), Bans: bans, Sources: s.Sources()}
}
