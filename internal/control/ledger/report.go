package ledger

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// reportWindow is how long after a restore, a server's start or the making of
// its token a node may report unasked. A report is believed, whatever claims
// it has, so a node token must not keep that power for ever.
const reportWindow = time.Hour

// NormalizeReport checks a report for a node.
func NormalizeReport(nodeName string, report api.Report) (api.Report, error) {
	if report.Node != nil {
		spec := *report.Node
		spec.Name = nodeName
		spec, err := spec.Normalize()
		if err != nil {
			return report, err
		}
		report.Node = &spec
	}
	if report.ID == "" || len(report.ID) > api.MaxName || len(report.History) > 2*api.MaxHistory {
		return report, api.Errorf(api.CodeInvalid, "a report needs an id of up to %d characters, and may have %d timelines; an admin who means to go on without one runs: berth nodes recover", api.MaxName, 2*api.MaxHistory)
	}
	var err error
	report.Claims, err = NormalizeHeld(nodeName, report.Claims)
	return report, cmp.Or(err, CheckKeptRanges(report.KeptRanges))
}

// CheckKeptRanges checks the ranges that an agent says it keeps.
func CheckKeptRanges(kept []api.KeptRange) error {
	if len(kept) > api.MaxRanges {
		return api.Errorf(api.CodeInvalid, "there are %d ranges; the limit is %d", len(kept), api.MaxRanges).At("keptRanges")
	}
	for i, r := range kept {
		if _, err := (api.Range{Name: r.Name, Ports: r.Ports, ManagedBy: api.ManagedByDocker}).Normalize(); err != nil {
			return api.Errorf(api.CodeInvalid, "%v", err).At(fmt.Sprintf("keptRanges[%d]", i))
		}
	}
	return nil
}

// NormalizeHeld checks the claims that a node is said to hold.
func NormalizeHeld(nodeName string, claims []api.Claim) ([]api.Claim, error) {
	claims = slices.Clone(claims)
	names, uids := map[string]bool{}, map[string]bool{}
	for i, given := range claims {
		given.TTL = min(given.TTL, api.MaxTTL) // stored data may have a longer one
		c, err := given.Normalize()
		switch {
		case err != nil:
		case c.Node != nodeName:
			err = fmt.Errorf("it is on node %s, not %s", c.Node, nodeName)
		case api.CheckName("uid", c.UID) != nil || names[c.Name] || uids[c.UID]:
			err = errors.New("it needs a name and a uid of its own")
		case slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.Policy != api.PolicyNone && p.HostPort == 0 }):
			err = errors.New("a port lacks its hostPort")
		}
		if err != nil {
			return nil, api.Errorf(api.CodeInvalid, "claim %.253q: %v", given.Name, err).At(fmt.Sprintf("claims[%d]", i))
		}
		names[c.Name], uids[c.UID], claims[i] = true, true, c
	}
	return claims, nil
}

// Receipt is a normalized report, and the circumstances in which it came.
type Receipt struct {
	api.Report
	NodeName string
	Caller   api.Token
	Now      time.Time
	// Head is the latest revision in the State.
	Head int64
}

// AgentReport decides the next step of an agent's report: it stops the node
// from taking claims, merges the report into the data, and after the last page lets the node go on.
func (s *State) AgentReport(r Receipt) Step {
	m := merge{State: s, Receipt: r, node: s.registeredNode(r.NodeName)}
	if m.node == nil && r.Node == nil {
		return Step{Err: UnknownNode(r.NodeName)}
	}
	next, behind := m.record(), s.History(r.Head).Contains(r.History.End())
	switch {
	case next.Receiving == r.ID:
	case next.Status.LastReport == r.ID && next.Recovery != awaiting:
		return Step{} // a repeat
	case !behind && !m.believed():
		next.move(reportRefused)
		step := m.rewrite(next)
		step.Err = api.Errorf(api.CodeClaimConflict, "%v", next.recoveryError())
		return step
	default:
		next.move(reportBegan)
		next.Receiving, next.Behind = r.ID, behind
		step := m.rewrite(next)
		step.Again = true
		return step
	}
	// If the data has all that the agent has seen, what the report has beyond it has ended.
	var step Step
	if !next.Behind {
		if step = m.step(); step.Again {
			return step
		}
		next.ReportedIn, next.Labels = s.timelines().End().Timeline, m.labels()
	}
	if !r.More {
		next.Status.LastReport, next.Status.KeptRanges = r.ID, r.KeptRanges
		next.move(reportEnded)
		step.Txn = m.rewrite(next).Txn
	}
	return step
}

// AdapterReport decides the next step of an adapter's account of its claims. That
// counts only on a node of a restored backup that has no agent to speak for it.
func (s *State) AdapterReport(nodeName string, claims []api.Claim, now time.Time) Step {
	m := merge{State: s, Receipt: Receipt{Report: api.Report{Claims: claims}, NodeName: nodeName, Now: now}, node: s.registeredNode(nodeName), partial: true}
	if m.node == nil {
		return Step{Err: UnknownNode(nodeName)}
	}
	next := m.record()
	if next.move(adapterReported); next.Recovery == m.node.Recovery || next.Status.Agent {
		return Step{}
	}
	step := m.step()
	if !step.Again {
		step.Txn = m.rewrite(next).Txn
	}
	return step
}

func (m merge) record() nodeRecord {
	if m.node == nil {
		return nodeRecord{Node: *m.Report.Node}
	}
	return m.node.nodeRecord
}

// rewrite returns a step that stores the node's record, unless that is stored already.
func (m merge) rewrite(next nodeRecord) (step Step) {
	if data := encode(next); m.node == nil || !bytes.Equal(data, encode(m.node.nodeRecord)) {
		step = m.changeNumbers()
		step.put(Key{KindNode, next.Name}, data)
	}
	return step
}

// believed reports whether the agent's word is enough to bring lost data back.
func (m merge) believed() bool {
	n := m.record()
	if m.Caller.Role == api.RoleAdmin || n.awaitsReport() || n.Recovery == unreported {
		return true
	}
	recent := m.Now.Sub(m.recovery.history.value.Began) < reportWindow || m.Now.Sub(m.Caller.Created) < reportWindow
	return recent && n.ReportedIn != m.timelines().End().Timeline
}

// labels returns the stored labels, with the reporter's laid over them. Without
// one that the data has lost, the node would lose a range, and its ports would open.
func (m merge) labels() api.Labels {
	stored := m.record().Labels
	if m.Report.Node == nil || len(m.Report.Node.Labels) == 0 {
		return stored
	}
	labels := api.Labels{}
	maps.Copy(labels, stored)
	maps.Copy(labels, m.Report.Node.Labels)
	return labels
}
