package ledger

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// This file says what the clouds' firewalls mean for a node's status. Only
// questions about ranges and grants ask: a claim never waits for a cloud.

// Clouds returns the adapters whose firewall a node is behind, by name.
func (s *State) Clouds(n api.Node, now time.Time) []api.Adapter {
	return slices.DeleteFunc(s.Adapters(now), func(a api.Adapter) bool { return !a.Cloud.Covers(n) })
}

// CloudQuestion says what a cloud's firewall must have.
type CloudQuestion struct {
	// Grant, if set, is all that matters. It may have been removed.
	Grant string
	// Ranges matter otherwise, as do the ranges and grants that are gone.
	Ranges []string
	// Revision is that of the latest change that matters.
	Revision int64
}

// AskClouds returns the question for a grant, or with "" for ranges, as things stand.
func (s *State) AskClouds(grant string, ranges []string) CloudQuestion {
	q := CloudQuestion{Grant: grant, Ranges: ranges}
	g := s.access.grants[grant]
	if g == nil {
		// A removal leaves no record, so what was removed before the data was loaded counts from then.
		q.Revision = max(s.rangesChanged, s.access.openingsChanged, s.recovery.history.revision)
		return q
	}
	q.Revision = g.revision
	for e := range s.services[g.Service] {
		if g.Service != "" && slices.Contains(g.Tenants, e.tenant()) {
			q.Revision = max(q.Revision, e.ruled)
		}
	}
	return q
}

func (s *State) gapMatters(q CloudQuestion, gap api.CloudGap) bool {
	if q.Grant != "" {
		return gap.CloudSubject == api.GrantInCloud(q.Grant)
	}
	if _, exists := s.ranges[gap.Range]; exists {
		return slices.Contains(q.Ranges, gap.Range)
	}
	return gap.Closing
}

// CloudLag says why a cloud's firewall is not known to have something, or is "".
// Settled is set if waiting will not help.
func (s *State) CloudLag(a api.Adapter, q CloudQuestion) (why string, settled bool) {
	c := a.Cloud
	// After a restore, revisions start anew.
	reached := c.Position.Epoch == s.epoch.value.ID && c.Position.Revision >= q.Revision && s.History(c.Position.Revision).Contains(c.Position)
	lags := !reached || len(c.Gaps) >= api.MaxCloudGaps
	for _, gap := range c.Gaps {
		if reached && s.gapMatters(q, gap) {
			if lags = true; gap.Refused != "" {
				return fmt.Sprintf("in %s, %s", c.Firewall, gap.Refusal()), true
			}
		}
	}
	switch {
	case !lags:
		return "", false
	case a.Silent || a.Problem != "":
		return fmt.Sprintf("%s does not have the latest change, since adapter %s %s", c.Firewall, a.Name, a.Trouble()), true
	}
	return fmt.Sprintf("%s does not have the latest change yet", c.Firewall), false
}

// WithClouds adds to a node's state whether the clouds in front of it have something too.
// Where packets go round the node's own rules, a cloud that has it stands in for them.
func (s *State) WithClouds(e api.Enforcement, nodeName string, q CloudQuestion, now time.Time) api.Enforcement {
	n, _ := s.Node(nodeName)
	clouds := s.Clouds(n, now)
	if len(clouds) == 0 {
		return e
	}
	wider := slices.ContainsFunc(clouds, func(a api.Adapter) bool { return len(widerIn(a, q.Ranges)) > 0 })
	if e.Cause == api.CauseBypass && !wider {
		e = leftToClouds(e)
	}
	for _, a := range clouds {
		why, settled := s.CloudLag(a, q)
		switch lag := (api.Condition{Firewall: api.Pending, Cause: api.CauseCloudBehind, Reason: why}); {
		case why == "":
		case e.Firewall == api.Enforced:
			rest := e.Conditions
			e = only(lag, settled)
			e.Conditions = append(e.Conditions, rest...)
		default:
			e.Conditions = append(slices.Clip(e.Conditions), lag)
		}
	}
	return e
}

// leftToClouds turns a bypass into a caveat. The other conditions still count,
// since an agent cannot tell whether every packet goes round its rules.
func leftToClouds(e api.Enforcement) api.Enforcement {
	caveat := api.Condition{Firewall: api.Enforced, Cause: api.CauseCloudOnly, Reason: e.Reason}
	for _, c := range e.Conditions[1:] {
		if c.Firewall != api.Enforced {
			return only(c, c.Firewall == api.Unguarded)
		}
	}
	return only(caveat, false)
}

func widerIn(a api.Adapter, ranges []string) []api.WiderRule {
	return slices.DeleteFunc(slices.Clone(a.Cloud.Wider), func(w api.WiderRule) bool { return !slices.Contains(ranges, w.Range) })
}

// cloudGuard says, as further sentences, what the clouds still do for ranges on a node whose own rules are bypassed.
func (s *State) cloudGuard(n api.Node, ranges []string, now time.Time) string {
	var text strings.Builder
	for _, a := range s.Clouds(n, now) {
		where := "the nodes of its claims"
		if a.Cloud.Cloud == api.AWS {
			where = "every node behind it"
		}
		fmt.Fprintf(&text, ". %s still filters new connections from outside: it opens each whole range to its sources, claimed or not, and a grant's numbers on %s. It has no bans, no limits and no port's own sources", a.Cloud.Firewall, where)
		if trouble := a.Trouble(); trouble != "" {
			fmt.Fprintf(&text, ". Its rules may be stale, since adapter %s %s", a.Name, trouble)
		}
		if wider := widerIn(a, ranges); len(wider) > 0 {
			fmt.Fprintf(&text, ". But %s", wider[0])
		}
	}
	return text.String()
}
