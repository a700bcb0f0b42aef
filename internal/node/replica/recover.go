package replica

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// NodeOf returns the node of an event, or a zero one. A node's watch has no other.
func NodeOf(e api.Event) api.Node {
	if len(e.Nodes) == 0 {
		return api.Node{}
	}
	return e.Nodes[0]
}

// Lost reports whether a snapshot lacks something that the node has seen.
func (s *State) Lost(snapshot api.Event) bool {
	if s.Inherited { // a table does not say which data it came from
		status := NodeOf(snapshot).Status
		return !status.Agent || status.Recovering
	}
	return s.View.Epoch != "" && !snapshot.History.Contains(s.View.Position())
}

// stillFrozen returns what is frozen after an event, before the servers' policy is
// taken into account. Lost data is no evidence that anybody loosened a rule, so it freezes all.
func (s *State) stillFrozen(e api.Event) Policy {
	snapshot, status, frozen := e.Type == api.EventSnapshot, NodeOf(e).Status, s.Frozen
	_, wasRegistered := s.View.Nodes[s.Node.Name]
	switch {
	case s.Forgotten:
		frozen = Policy{}
	case snapshot && s.Lost(e):
		frozen = s.Policy().Freeze()
	case snapshot && s.Inherited:
		frozen = Policy{}
	case snapshot && s.View.Epoch == "": // an agent that froze these has lost its files
		frozen = Closed(status.KeptRanges)
	case !status.GivenUp.IsZero() && !status.GivenUp.Equal(s.Node.Status.GivenUp):
		frozen = Policy{}
	case wasRegistered && (snapshot && len(e.Nodes) == 0 || len(e.Removed.Nodes) > 0):
		frozen.Ranges = nil // a node that keeps any is removed only by force
	}
	if s.FreezesNoRanges {
		frozen.Ranges = nil
	}
	frozen.Bans = s.withoutEnded(frozen.Bans, e)
	return frozen
}

// withoutEnded drops the frozen bans that have run out, and those under whose name,
// or whose list's name, an admin has just made or removed a ban.
func (s *State) withoutEnded(frozen map[string]api.Ban, e api.Event) map[string]api.Ban {
	if len(frozen) == 0 || e.Type == api.EventChange && len(e.Bans)+len(e.Removed.Bans) == 0 {
		return frozen
	}
	ranOut := func(b api.Ban) bool { return !b.Expires.IsZero() && !b.Expires.After(e.Time) }
	replaced := map[string]bool{}
	for _, b := range e.Bans {
		replaced[b.Name] = e.Type == api.EventChange
	}
	for _, b := range e.Removed.Bans {
		had, inForce := s.View.Bans[b.Name] // one that ran out before the snapshot is not in it
		replaced[b.Name] = inForce && !ranOut(had)
	}
	frozen = maps.Clone(frozen)
	maps.DeleteFunc(frozen, func(_ string, b api.Ban) bool { return ranOut(b) || replaced[b.Name] || replaced[b.List()] })
	return frozen
}

// Report returns the report that the servers must have before a snapshot of theirs
// is applied, if there is one. Without it, they would free numbers that are in use.
// Self describes the node, in case they lack it.
func (s *State) Report(snapshot api.Event, self api.Node) (report api.Report, due bool) {
	node, lost := NodeOf(snapshot), s.Lost(snapshot)
	awaited := node.Status.Recovering && len(node.Status.KeptRanges) == 0 && s.View.Epoch != ""
	// A backup may hold the ID of an earlier report from the same position, so the epoch is part of it.
	report = api.Report{ID: "table/" + snapshot.Epoch, Node: &self}
	if !s.Inherited {
		at := s.View.Position()
		report.ID = fmt.Sprint(at.Timeline, "/", at.Revision, "/", snapshot.Epoch)
		report.Epoch, report.Revision, report.History = at.Epoch, at.Revision, s.history()
	}
	if node.Status.LastReport == report.ID || !lost && !awaited {
		return api.Report{}, false
	}
	labels := api.Labels{}
	maps.Copy(labels, node.Labels)
	if lost {
		maps.Copy(labels, self.Labels) // as the servers will
	}
	if lost && !s.Inherited {
		report.Claims, report.Grants = s.claimsToReport(snapshot), slices.Collect(maps.Values(s.View.Grants))
	}
	frozen := Policy{Ranges: s.stillFrozen(snapshot).Ranges}
	report.KeptRanges = frozen.Beyond(Policy{Ranges: ports.Ranges(snapshot.Ranges).On(labels)}, false).Kept()
	return report, true
}

// claimsToReport returns the node's claims by name, without those that the snapshot knows to have ended.
func (s *State) claimsToReport(snapshot api.Event) []api.Claim {
	present := map[string]bool{}
	for _, c := range snapshot.Claims {
		present[c.UID] = true
	}
	claims := slices.DeleteFunc(slices.Collect(maps.Values(s.View.Claims)), func(c api.Claim) bool {
		seen, known := s.ClaimSeen[c.UID]
		return known && !present[c.UID] && snapshot.History.Contains(seen)
	})
	slices.SortFunc(claims, func(x, y api.Claim) int { return strings.Compare(x.Name, y.Name) })
	return claims
}

// dropUnusedSources thaws the named sources that no range, ban or port refers to.
func (s *State) dropUnusedSources() {
	if len(s.Frozen.Sources) == 0 {
		return
	}
	policy, used := s.Policy(), []string(nil)
	for _, r := range policy.Ranges {
		used = append(used, r.SourceNames()...)
	}
	for _, b := range policy.Bans {
		used = append(used, b.Source)
	}
	for _, c := range s.View.Claims {
		for _, p := range c.Ports {
			used = append(used, api.Names(p.Allow)...)
		}
	}
	s.Frozen.Sources = maps.Clone(s.Frozen.Sources)
	maps.DeleteFunc(s.Frozen.Sources, func(name string, _ api.NamedSource) bool { return !slices.Contains(used, name) })
}
