package ledger

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// recovery is the part of the State that serves recovery from lost data.
type recovery struct {
	history versioned[historyRecord]
	// nodes are those that are recovering.
	nodes map[string]*node
	// rangeRevisions says when each range was last written.
	rangeRevisions map[string]int64
	// lostReleases are the uids of the releases that [Batch.releaseLost] made.
	lostReleases map[string]bool
	// agentsInvited is when the newest token that awaits an agent was made.
	agentsInvited time.Time
}

// recoveryRecord is the part of a node's record that says why it is recovering.
type recoveryRecord struct {
	// Awaited is set by a restore, and Reported takes its place once the node's
	// holdings have been reported. A node that is registered later has neither.
	Awaited  bool `json:"awaited,omitzero"`
	Reported bool `json:"reported,omitzero"`
	// Unconfirmed is set when the data may be an older copy, until the node's
	// agent shows that it has seen nothing newer, or reports.
	Unconfirmed bool `json:"unconfirmed,omitzero"`
	// Refused is set while the agent has a report that an admin must let in.
	Refused bool `json:"refused,omitzero"`
	// Receiving is the ID of a report whose last page is still to come.
	Receiving string `json:"receiving,omitempty"`
	// Behind is set if the data had all that this report's sender has seen.
	Behind bool `json:"behind,omitzero"`
	// ReportedIn is the timeline in which a report last brought lost data.
	ReportedIn string `json:"reportedIn,omitempty"`
	// KeptSince is the revision of the newest range from before the loss that
	// the status has KeptRanges for. Any later definition ends the keeping.
	KeptSince int64 `json:"keptSince,omitzero"`
}

func (s *State) applyRecovery(r Record) (err error) {
	rec := &s.recovery
	if rec.nodes == nil {
		rec.nodes, rec.rangeRevisions, rec.lostReleases = map[string]*node{}, map[string]int64{}, map[string]bool{}
	}
	switch {
	case r.Kind == KindNode && s.nodes[r.Name].Status.Recovering:
		rec.nodes[r.Name] = s.nodes[r.Name]
	case r.Kind == KindNode:
		delete(rec.nodes, r.Name)
	case r.Kind == KindRange && r.Deleted:
		delete(rec.rangeRevisions, r.Name)
	case r.Kind == KindRange:
		rec.rangeRevisions[r.Name] = r.Revision
	case r.Kind == KindRelease && r.Deleted:
		delete(rec.lostReleases, r.Name)
	case r.Kind == KindRelease && s.releases[r.Name].node.Name == allNodes:
		rec.lostReleases[r.Name] = true
	case r.Key == HistoryKey():
		rec.history.revision = r.liveRevision()
		rec.history.value, err = decodeOrZero[historyRecord](r)
	}
	return err
}

// Restored returns a record of a backup as a restore must store it, or false
// if it must be left out. Nodes are fenced, since the backup may have missed
// claims that are live on them.
func Restored(r Record) (Record, bool, error) {
	switch r.Kind {
	case KindMeta:
		return r, false, nil
	case KindNode:
		n, err := decodeOrZero[nodeRecord](r)
		if err != nil {
			return r, false, fmt.Errorf("record %s: %w", r.Key, err)
		}
		n.recoveryRecord = recoveryRecord{Awaited: true}
		n.Status.Recovering, n.Status.KeptRanges = true, nil
		r.Value = encode(n)
	}
	return r, true, nil
}

// putNodes returns a transaction that stores node records. It has no room for
// a condition on each, so it rewrites the version key of all nodes.
func putNodes(records []nodeRecord) (txn Txn) {
	for _, n := range records {
		txn.put(Key{KindNode, n.Name}, encode(n))
	}
	if len(records) > 0 {
		txn.put(Key{KindNodeVersion, allNodes}, nil)
	}
	return txn
}

// FenceAgents returns a transaction that fences some of the nodes that have an
// agent, for data that may be an older copy. It is empty once all are fenced,
// and may be committed only if nothing else has been since the State.
func (s *State) FenceAgents() Txn {
	const perCommit = 200
	var fenced []nodeRecord
	size := 0
	for _, n := range s.nodes {
		if !n.registered || !n.Status.Agent || n.Status.Recovering {
			continue
		}
		next := n.nodeRecord
		next.Status.Recovering, next.Unconfirmed = true, true
		fenced = append(fenced, next)
		size += len(encode(next))
		if len(fenced) == perCommit || size > maxBatchBytes {
			break
		}
	}
	return putNodes(fenced)
}

// changeRecovery starts a step that rewrites a node's record.
func (s *State) changeRecovery(next nodeRecord) Step {
	var step Step
	s.requireNode(&step.Txn, next.Name)
	step.put(Key{KindNodeVersion, next.Name}, nil)
	step.put(Key{KindNode, next.Name}, encode(next))
	return step
}

// awaitsReport reports whether claims may be live on the node that the data lacks.
func (n *nodeRecord) awaitsReport() bool {
	return n.Status.Recovering && (n.Awaited || n.Unconfirmed || n.Refused || n.Receiving != "")
}

// awaitsAgentOrAdmin reports whether the node is recovering for a reason that
// only its agent knows of, so that an adapter's report says nothing about it.
func (n *nodeRecord) awaitsAgentOrAdmin() bool {
	return n.Unconfirmed || n.Refused || n.Receiving != "" || len(n.Status.KeptRanges) > 0
}

// RecoverNode decides an admin's request to stop waiting for what was lost. It
// lets in a report that was refused. Otherwise it lifts the fence, and leaves room
// for a report. Force gives up the ranges that the node keeps.
func (b *Batch) RecoverNode(name string, force bool) Decision {
	return b.changeNode(name, func(n *node) (*nodeRecord, error) {
		if n == nil {
			return nil, UnknownNode(name)
		}
		next := n.nodeRecord
		switch {
		case !next.Status.Recovering:
		case next.Refused:
			next.Refused, next.Awaited = false, true
		case len(next.Status.KeptRanges) > 0 && !force:
			return nil, n.wouldOpenKept("recovering", "berth nodes recover")
		default:
			next.Status.Recovering, next.Status.KeptRanges = false, nil
			next.Awaited = next.Awaited || next.Unconfirmed
			next.Unconfirmed, next.Receiving = false, ""
		}
		return &next, nil
	})
}

// recoveryError says why a recovering node takes no claims.
func (n *node) recoveryError() error {
	if n.Refused {
		return api.Errorf(api.CodeUnavailable, "the agent of node %s holds data that this cluster lacks, and it is too late to take its word alone; to accept its claims: berth nodes recover %s", n.Name, n.Name)
	}
	if n.awaitsReport() {
		return api.Errorf(api.CodeUnavailable, "the data was restored or copied, and node %s has not yet reported what it holds; wait for its agent or adapter, or if it has none: berth nodes recover %s", n.Name, n.Name)
	}
	var names []string
	for _, r := range n.Status.KeptRanges {
		names = append(names, r.Name)
	}
	return api.Errorf(api.CodeUnavailable, "node %s still guards ranges whose definitions this cluster has lost (%.200s); define them again with berth apply, with every number that a claim holds, and give the node the labels that they ask for, or give them up: berth nodes recover %s --force", n.Name, strings.Join(names, ", "), n.Name)
}

// absent is the answer to a request with the uid of a claim that the State
// lacks. It says "released" only if the claim cannot just have been lost,
// since a holder that hears so stops renewing.
func (s *State) absent(req api.Claim) error {
	n := s.nodes[req.Node]
	switch {
	case s.releases[req.UID] != nil:
	case n == nil:
		return api.Errorf(api.CodeUnavailable, "this cluster knows neither node %s nor claim %q; if it has lost its data, the node's agent brings them back", req.Node, req.Name)
	case n.awaitsReport():
		return n.recoveryError()
	}
	return api.Errorf(api.CodeClaimConflict, "claim %q with uid %s has been released; leave the uid out to claim anew", req.Name, req.UID)
}

// adapterPatience is how long after a restore Incomplete waits for nodes
// without an agent, of which many have nobody to report for them.
const adapterPatience = time.Minute

// Incomplete returns why live claims may be missing from the State, or nil.
// It does not wait for agents that are silent, whose claims are not published.
func (s *State) Incomplete(now time.Time) error {
	if !s.configured() {
		return api.Errorf(api.CodeUnavailable, "this cluster has no ranges and no claims yet, or has lost its data; define its ranges with berth apply")
	}
	for _, n := range s.recovery.nodes {
		expected := n.Status.Agent && !n.Status.Silent || !n.Status.Agent && now.Sub(s.epoch.value.Began) < adapterPatience
		if len(s.ranges) == 0 && len(n.Status.KeptRanges) > 0 || (n.Awaited || n.Unconfirmed) && expected {
			return n.recoveryError()
		}
	}
	return s.awaitsInvited(now)
}

// awaitsInvited covers the loss of all data, which leaves no node to wait for.
// The agents' tokens are made first, and say who is to come.
func (s *State) awaitsInvited(now time.Time) error {
	const reconnect = 6 * time.Second // an agent tries again every two
	if now.Sub(s.recovery.agentsInvited) > adapterPatience {
		return nil
	}
	for _, stored := range s.tokens {
		t := stored.value
		age := now.Sub(t.Created)
		if !t.awaitsAgent() || age > adapterPatience {
			continue
		}
		name := t.Nodes[0]
		switch n := s.registeredNode(name); {
		case name == api.AnyNode && age < reconnect:
			return api.Errorf(api.CodeUnavailable, "this cluster is new or has lost its data, and gives its agents %s to report", reconnect)
		case name != api.AnyNode && (n == nil || n.Receiving != ""):
			return api.Errorf(api.CodeUnavailable, "this cluster is new or has lost its data, and waits up to a minute for the agent of node %s", name)
		}
	}
	return nil
}

// AwaitsAgent returns an error if a claim that the State lacks may be about to
// come back with an agent's report.
func (s *State) AwaitsAgent(claim string) error {
	for _, n := range s.recovery.nodes {
		if n.Status.Agent && !n.Status.Silent && (n.Awaited || n.Unconfirmed) {
			return api.Errorf(api.CodeUnavailable, "claim %.253q is not stored, but may be among the data that is being recovered: %v", claim, n.recoveryError())
		}
	}
	return nil
}

// mayHaveLost reports whether the State knows nothing of a claim that a report
// may still bring. A server cannot tell that it has lost data before the
// report comes, so that is so for a while after every start.
func (s *State) mayHaveLost(name, uid string, now time.Time) bool {
	if api.CheckName("uid", uid) != nil || api.CheckName("claim", name) != nil || s.releases[uid] != nil {
		return false
	}
	if e := s.entry(name); e != nil && e.claim().UID == uid {
		return false
	}
	return len(s.recovery.nodes) > 0 || now.Sub(s.recovery.history.value.Began) < reportWindow
}

// releaseLost stores the release of a claim that the State may have lost, with
// no numbers and any node, so that a report does not bring the claim back.
func (b *Batch) releaseLost(caller api.Token, name, uid string) Decision {
	p, _ := b.claimPart(name, "")
	key := Key{KindRelease, uid}
	if p == nil || b.names[key.String()] {
		return Decision{Later: true}
	}
	if err := b.state.checkLostQuota(caller); err != nil {
		return p.answer(Decision{Err: err})
	}
	b.names[key.String()] = true
	p.require(key, 0)
	b.put(p, key, pack(api.Claim{Name: name, Node: allNodes, Owner: caller.Name, Created: b.now, Expires: b.now.Add(reportWindow)}))
	return p.answer(Decision{Writes: true})
}

// configured reports whether anybody has ever given the cluster a range, a
// policy or a claim. Claims that a report is bringing back do not count.
func (s *State) configured() bool {
	return s.config.revision > 0 || s.epoch.value.From != nil || len(s.ranges) > 0 ||
		s.claims.Len()+len(s.releases) > len(s.recovery.lostReleases) && len(s.recovery.nodes) == 0
}

// MarkConfigured returns a transaction that remembers that a cluster without
// ranges has had claims, so that it still answers proxies once they have ended.
func (s *State) MarkConfigured() Txn {
	if s.config.revision > 0 || len(s.ranges) > 0 || !s.configured() {
		return Txn{}
	}
	return s.configTxn(nil)
}

// stillKept returns the ranges that have not been defined again for a node with these
// labels: by their numbers, or by their names if no claim holds a number that is
// left out. isNew says whether a range's revision counts.
func (s *State) stillKept(nodeName string, kept []api.KeptRange, labels api.Labels, isNew func(name string, revision int64) bool) []api.KeptRange {
	names := map[string]bool{}
	var numbers []api.Span
	for name, revision := range s.recovery.rangeRevisions {
		if isNew(name, revision) && s.ranges[name].AppliesTo(labels) {
			names[name] = true
			numbers = append(numbers, s.ranges[name].Ports...)
		}
	}
	covered := api.MergeSpans(numbers...)
	return slices.DeleteFunc(slices.Clone(kept), func(r api.KeptRange) bool {
		leftOut := r.Ports.Without(covered)
		held := false
		if n := s.nodes[nodeName]; n != nil {
			_, _, held = n.firstHolder(leftOut)
		}
		return len(leftOut) == 0 || names[r.Name] && !held
	})
}

// KeepingNodes returns the nodes that have KeptRanges.
func (s *State) KeepingNodes() (names []string) {
	for name, n := range s.recovery.nodes {
		if len(n.Status.KeptRanges) > 0 {
			names = append(names, name)
		}
	}
	return names
}

// Redefined returns a node's KeptRanges without those that have been defined
// again, and whether there were any. Applied names ranges that an admin has
// just applied, which counts even if it changed nothing.
func (s *State) Redefined(nodeName string, applied []string) ([]api.KeptRange, bool) {
	n := s.recovery.nodes[nodeName]
	if n == nil {
		return nil, false
	}
	left := s.stillKept(nodeName, n.Status.KeptRanges, n.Labels, func(name string, revision int64) bool {
		return revision > n.KeptSince || slices.Contains(applied, name)
	})
	return left, len(left) < len(n.Status.KeptRanges)
}

// EndKeeping decides to drop a node's Redefined ranges. The node takes claims
// again once none is left.
func (b *Batch) EndKeeping(nodeName string, applied []string) Decision {
	return b.changeNode(nodeName, func(n *node) (*nodeRecord, error) {
		if n == nil {
			return nil, nil
		}
		next := n.nodeRecord
		if left, changed := b.state.Redefined(nodeName, applied); changed {
			next.Status.KeptRanges = left
			next.Status.Recovering = len(left) > 0 || n.Refused || n.Receiving != ""
		}
		return &next, nil
	})
}
