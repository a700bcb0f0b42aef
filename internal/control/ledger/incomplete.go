package ledger

import (
	"time"

	"github.com/berth/berth/api"
)

// This file has the answers that depend on whether the State may lack live claims.

// recovery is the part of the State that serves recovery from lost data.
type recovery struct {
	history versioned[historyRecord]
	// nodes are those that are recovering.
	nodes map[string]*node
	// lostReleases are the uids of the releases that [Batch.releaseLost] made.
	lostReleases map[string]bool
	// agentsInvited is when the newest token that awaits an agent was made.
	agentsInvited time.Time
}

func (s *State) applyRecovery(r Record) (err error) {
	rec := &s.recovery
	switch {
	case r.Kind == KindNode && s.nodes[r.Name].Status.Recovering:
		rec.nodes[r.Name] = s.nodes[r.Name]
	case r.Kind == KindNode:
		delete(rec.nodes, r.Name)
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

// awaitsReport reports whether others should wait for the node's claims. A report that
// was refused, or that brings nothing, must not let one node keep all proxies waiting.
func (n *nodeRecord) awaitsReport() bool {
	return n.Recovery.mayLackClaims() && n.Recovery != refused && !n.Behind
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
	case n.Recovery.mayLackClaims():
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
		if len(s.ranges) == 0 && len(n.Status.KeptRanges) > 0 || n.awaitsReport() && expected {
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
		case name != api.AnyNode && (n == nil || n.Recovery == receiving):
			return api.Errorf(api.CodeUnavailable, "this cluster is new or has lost its data, and waits up to a minute for the agent of node %s", name)
		}
	}
	return nil
}

// AwaitsAgent returns an error if a claim that the State lacks may be about to
// come back with an agent's report.
func (s *State) AwaitsAgent(claim string) error {
	for _, n := range s.recovery.nodes {
		if n.Status.Agent && !n.Status.Silent && n.awaitsReport() {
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
