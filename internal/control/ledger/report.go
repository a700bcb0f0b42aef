package ledger

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports/alloc"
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
	if len(report.ID) > api.MaxName || len(report.History) > 2*api.MaxHistory || len(report.KeptRanges) > api.MaxRanges {
		return report, api.Errorf(api.CodeInvalid, "a report may have an id of %d characters, %d timelines and %d ranges", api.MaxName, 2*api.MaxHistory, api.MaxRanges)
	}
	for i, r := range report.KeptRanges {
		if _, err := (api.Range{Name: r.Name, Ports: r.Ports}).Normalize(); err != nil {
			return report, api.Errorf(api.CodeInvalid, "%v", err).At(fmt.Sprintf("keptRanges[%d]", i))
		}
	}
	report.Claims = slices.Clone(report.Claims)
	names, uids := map[string]bool{}, map[string]bool{}
	for i, given := range report.Claims {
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
			return report, api.Errorf(api.CodeInvalid, "claim %.253q: %v", given.Name, err).At(fmt.Sprintf("claims[%d]", i))
		}
		names[c.Name], uids[c.UID], report.Claims[i] = true, true, c
	}
	return report, nil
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

// Recover decides the next step of a report: it fences the node, drops the
// claims that the report shows to have ended, takes in the reported ones, and
// after the last page lifts the fence.
func (s *State) Recover(r Receipt) Step {
	m := merge{State: s, Receipt: r, node: s.registeredNode(r.NodeName)}
	m.behind = s.History(r.Head).Contains(m.position())
	n := m.node
	if n != nil && r.ID != "" && n.Receiving == r.ID {
		m.behind = n.Behind // the head has moved on since the first page
	}
	switch {
	case n == nil && r.ID == "" && s.epoch.value.From != nil && !m.soonAfter(s.epoch.value.Began):
		return Step{Err: api.Errorf(api.CodeNodeUnknown, "the restored backup did not know node %s, and it is too late to take its word for its claims; stop its workloads, then: berth nodes add %s --address IP", r.NodeName, r.NodeName)}
	case n == nil && (r.Node == nil || r.ID == "" && !m.believed()):
		return Step{Err: UnknownNode(r.NodeName)}
	case n != nil && r.ID == "" && n.awaitsAgentOrAdmin():
		return Step{}
	case n != nil && r.ID == "" && r.Epoch == "" && len(r.Claims) == 0:
		return m.liftFence()
	case n != nil && r.ID != "" && r.ID == n.Status.LastReport && !n.Awaited, r.ID == "" && !m.believed():
		return Step{}
	case !m.believed():
		return m.refuse()
	case n == nil || n.Receiving != r.ID:
		next := m.record()
		next.Status.Recovering, next.Receiving, next.Behind, next.Refused = true, r.ID, m.behind, false
		next.Awaited = next.Awaited || r.ID == ""
		step := s.changeRecovery(next)
		step.Again = true
		return step
	}
	step := Step{Again: true}
	s.requireNode(&step.Txn, r.NodeName)
	step.put(Key{KindNodeVersion, r.NodeName}, nil)
	if !m.behind && (m.dropEnded(&step) || m.adopt(&step) || m.dropEndedGrants(&step)) {
		return step
	}
	step = Step{}
	if !r.More {
		step = m.finish()
	}
	step.Displaced = slices.DeleteFunc(slices.Clone(r.Claims), func(c api.Claim) bool {
		return m.behind || c.Observed() || m.stored(c) != nil || s.releases[c.UID] != nil || len(m.rivals(c)) == 0
	})
	return step
}

// merge is one step of taking in a report.
type merge struct {
	*State
	Receipt
	node *node // nil if it is not registered
	// behind is set if the data has all that the reporter has seen. What the
	// report has beyond the data has then ended.
	behind bool
}

func (m merge) position() api.Position {
	p := api.Position{Epoch: m.Report.Epoch, Revision: m.Revision}
	// An agent that knows no timelines gives the epoch's ID for one.
	if id := m.Report.History.End().Timeline; id != p.Epoch {
		p.Timeline = id
	}
	return p
}

// fromTable reports whether the report comes from a kernel's table, and so has no position.
func (m merge) fromTable() bool { return m.ID != "" && m.Report.Epoch == "" }

func (m merge) record() nodeRecord {
	if m.node == nil {
		return nodeRecord{Node: *m.Report.Node}
	}
	return m.node.nodeRecord
}

func (m merge) soonAfter(t time.Time) bool { return m.Now.Sub(t) < reportWindow }

// believed reports whether the caller's word is enough.
func (m merge) believed() bool {
	var n recoveryRecord
	if m.node != nil {
		n = m.node.recoveryRecord
	}
	switch {
	case n.Awaited:
		return true
	case m.ID == "":
		return m.epoch.value.From != nil && m.soonAfter(m.epoch.value.Began) && !n.Reported
	case m.behind || n.Unconfirmed || n.Receiving == m.ID || m.Caller.Role == api.RoleAdmin:
		return true
	}
	return n.ReportedIn != m.timelines().End().Timeline && (m.soonAfter(m.recovery.history.value.Began) || m.soonAfter(m.Caller.Created))
}

// refuse fences the node, since the report may be true.
func (m merge) refuse() Step {
	next := m.record()
	var step Step
	if !next.Refused {
		next.Status.Recovering, next.Refused = true, true
		step = m.changeRecovery(next)
	}
	step.Err = api.Errorf(api.CodeClaimConflict, "%v", (&node{nodeRecord: next}).recoveryError())
	return step
}

// liftFence decides an adapter's report of no claims. It leaves room for a later one.
func (m merge) liftFence() Step {
	next := m.record()
	if !next.Status.Recovering {
		return Step{}
	}
	next.Status.Recovering = false
	return m.changeRecovery(next)
}

func (m merge) finish() Step {
	next := m.record()
	next.Awaited, next.Unconfirmed, next.Reported, next.Receiving = false, false, true, ""
	next.Status.LastReport, next.Behind = m.ID, false
	if !m.behind {
		next.ReportedIn = m.timelines().End().Timeline
		next.Labels = m.labels()
	}
	if len(m.KeptRanges) > 0 || !m.behind {
		next.Status.KeptRanges = m.stillKept(next.Name, m.KeptRanges, next.Labels, func(_ string, revision int64) bool { return !m.predates(revision) })
		for _, revision := range m.recovery.rangeRevisions {
			if m.predates(revision) {
				next.KeptSince = max(next.KeptSince, revision)
			}
		}
	}
	next.Status.Recovering = len(next.Status.KeptRanges) > 0
	return m.changeRecovery(next)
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

// saw reports whether the reporter has seen the write at a revision, and
// whatever became of it later in the history that was lost.
func (m merge) saw(revision int64) bool {
	written := m.writtenAt(revision)
	if len(m.Report.History) == 0 {
		return m.Report.Epoch == written.Epoch && m.Revision >= written.Revision
	}
	return m.Report.History.Contains(written)
}

// predates reports whether a write was made before the data was lost. A table
// cannot say what it has seen, so all that a copy came with counts.
func (m merge) predates(revision int64) bool {
	fromCopy := m.fromTable() && m.record().Unconfirmed && revision < m.recovery.history.revision
	return fromCopy || m.fromBackup(revision) || m.saw(revision)
}

// onPage reports whether the report's page would list a claim of this name.
func (m merge) onPage(name string) bool {
	return name > m.After && (!m.More || len(m.Claims) > 0 && name <= m.Claims[len(m.Claims)-1].Name)
}

// stored returns the entry that has a reported claim's uid, or nil.
func (m merge) stored(c api.Claim) *entry {
	for _, name := range []string{c.Name, recoveredName(c)} {
		if e := m.entry(name); e != nil && e.claim().UID == c.UID {
			return e
		}
	}
	return nil
}

// rivals returns the names of the granted claims that have any of c's numbers.
func (m merge) rivals(c api.Claim) (names []string) {
	for p := range numbered(c.Ports) {
		for holder := range m.node.holders(p.Protocol, p.Span()) {
			if !holder.Observed() && holder.UID != c.UID {
				names = append(names, holder.Name)
			}
		}
	}
	return names
}

// dropEnded removes claims that the report shows to have ended, and reports
// whether there were any.
func (m merge) dropEnded(step *Step) bool {
	listed, displaced := map[*entry]bool{}, map[string]bool{}
	for _, c := range m.Claims {
		e := m.stored(c)
		listed[e] = true
		displaced[c.Name] = true
		// An adapter lists only its own claims, so their numbers must decide.
		if e == nil && !c.Observed() || m.ID == "" {
			for _, name := range m.rivals(c) {
				displaced[name] = true
			}
		}
	}
	before := len(step.Writes)
	for e := range m.node.claims {
		ended := m.onPage(e.name) && m.saw(e.revision) || displaced[e.name] && m.predates(e.revision)
		if listed[e] || !ended {
			continue
		}
		step.require(Key{KindClaim, e.name}, e.revision)
		step.delete(Key{KindClaim, e.name})
		step.Ended = append(step.Ended, e.claim())
		if len(step.Writes) == maxPartOps {
			break
		}
	}
	return len(step.Writes) > before
}

// adopt stores reported claims that the State lacks or has in an older
// version, and reports whether there were any.
func (m merge) adopt(step *Step) bool {
	var granted alloc.Space // by this transaction
	written := map[string]bool{}
	size := 0
	for _, reported := range m.Claims {
		c, ok := m.adopted(reported, &granted)
		if !ok || written[c.Name] {
			continue
		}
		written[c.Name] = true
		data := pack(c)
		step.require(Key{KindClaim, c.Name}, m.entry(c.Name).revisionOrZero())
		step.require(Key{KindRelease, c.UID}, 0)
		step.put(Key{KindClaim, c.Name}, data)
		if m.stored(c) == nil {
			step.Made = append(step.Made, c)
		}
		size += len(data)
		if len(step.Conditions) >= maxPartOps || size > maxBatchBytes {
			break
		}
	}
	return len(written) > 0
}

// adopted returns a reported claim as it is to be stored, or false if there is
// nothing to store. It adds a new claim's numbers to granted.
func (m merge) adopted(c api.Claim, granted *alloc.Space) (api.Claim, bool) {
	if have := m.stored(c); have != nil {
		next := have.claim()
		next.TargetAddress, next.TargetAddresses, next.Ready, next.Labels = c.TargetAddress, c.TargetAddresses, c.Ready, c.Labels
		return next, m.releases[c.UID] == nil && m.predates(have.revision) && string(pack(next)) != have.data
	}
	// The claims of a kernel's table have made-up uids.
	if m.releases[c.UID] != nil || m.fromTable() && m.releasedSinceLoss(c) {
		return c, false
	}
	if !c.Observed() {
		if len(m.rivals(c)) > 0 || clashes(granted, c) {
			return c, false
		}
		for p := range numbered(c.Ports) {
			granted.Add(p.Protocol, p.Span())
		}
	}
	if c.TTL != 0 {
		c.Expires = m.Now.UTC().Add(time.Duration(c.TTL))
	}
	// It gets its own name unless a claim that may be live has that. Its numbers matter more.
	other := m.entry(c.Name)
	if other == nil || m.superseded(other, c) {
		return c, true
	}
	c.Name = recoveredName(c)
	return c, m.entry(c.Name) == nil
}

// releasedSinceLoss reports whether all of a claim's numbers have been released
// since the data was lost. One that was released before may have been granted again.
func (m merge) releasedSinceLoss(c api.Claim) bool {
	if !clashes(&m.node.cooling, c) {
		return false
	}
	for p := range numbered(c.Ports) {
		left := api.Spans{p.Span()}
		for _, r := range m.node.lastName {
			for _, q := range r.ports() {
				if q.Protocol.Overlaps(p.Protocol) && !m.predates(r.revision) {
					left = left.Without(api.Spans{q.Span()})
				}
			}
		}
		if len(left) > 0 {
			return false
		}
	}
	return true
}

// superseded reports whether a stored claim had ended when c got its name.
func (m merge) superseded(e *entry, c api.Claim) bool {
	unreported := m.saw(e.revision) || m.fromBackup(e.revision) && e.node.Status.Recovering
	return unreported && e.claim().Created.Before(c.Created)
}

func recoveredName(c api.Claim) string { return fmt.Sprintf("%.200s.recovered-%.32s", c.Name, c.UID) }

func clashes(taken *alloc.Space, c api.Claim) bool {
	for p := range numbered(c.Ports) {
		if _, hit := taken.First(p.Protocol, p.Span()); hit {
			return true
		}
	}
	return false
}
