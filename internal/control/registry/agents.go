package registry

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/wait"
)

// beat is one heartbeat, as servers pass it on.
type beat struct {
	Node      string            `json:"node"`
	Agent     string            `json:"agent,omitempty"`
	Revision  int64             `json:"revision,omitzero"`
	Lag       api.Duration      `json:"lag,omitzero"`
	Drops     map[string]uint64 `json:"drops,omitempty"`
	Unlimited map[string]uint64 `json:"unlimited,omitempty"`
	Queued    []string          `json:"queued,omitempty"`
	// Checked is set if the data has all that the agent has seen.
	Checked bool `json:"checked,omitzero"`
}

// agents is what this server knows of the agents, beyond what is stored.
type agents struct {
	mu     sync.Mutex
	pulses map[string]*pulse
	// unsent and unasked wait for the share loop, which share wakes.
	unsent  map[string]beat
	unasked map[string]bool
	share   chan struct{}
	// drops and unlimited are by range, over all nodes.
	drops, unlimited map[string]uint64
	// holdUntil suspends marking nodes as silent while most of them are late.
	holdUntil time.Time
	// loaded is when the server last loaded the data.
	loaded time.Time
}

func newAgents() agents {
	return agents{pulses: map[string]*pulse{}, unsent: map[string]beat{}, unasked: map[string]bool{}, share: make(chan struct{}, 1), drops: map[string]uint64{}, unlimited: map[string]uint64{}}
}

// nextBeat returns a channel that is closed at a node's next heartbeat.
func (a *agents) nextBeat(node string) <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	p := a.pulses[node]
	if p == nil {
		return nil // callers choose the name, so it gets no entry
	}
	if p.next == nil {
		p.next = make(chan struct{})
	}
	return p.next
}

func (a *agents) reloaded(now time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.loaded = now
	for _, p := range a.pulses {
		p.checked, p.confirmed, p.oldest, p.newest = false, 0, change{}, change{}
	}
}

func (a *agents) loadedAt() time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.loaded
}

func (a *agents) hasChecked(node string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.pulses[node] != nil && a.pulses[node].checked
}

type pulse struct {
	heard            time.Time
	lag              api.Duration
	drops, unlimited map[string]uint64
	// checked is set once a beat since the data was loaded was Checked.
	checked bool
	// oldest and newest are changes that the agent has not confirmed.
	oldest, newest change
	// confirmed is the revision up to which the kernel has the rules, by the word of the agent with this ID.
	confirmed int64
	agent     string
	queued    []string
	// awaitedElsewhere is when another server last asked for a confirmation.
	awaitedElsewhere time.Time
	next             chan struct{} // nil unless somebody waits for a beat
}

// hear takes in a beat. It may be an older one that comes back from the store.
func (p *pulse) hear(b beat, now time.Time) {
	if b.Agent != p.agent {
		p.agent, p.confirmed = b.Agent, 0
	}
	p.checked = p.checked || b.Checked
	if b.Checked && b.Revision >= p.confirmed {
		p.confirmed, p.queued = b.Revision, b.Queued
	}
	p.heard, p.lag = now, b.Lag
	if p.next != nil {
		close(p.next)
		p.next = nil
	}
}

type change struct {
	revision int64
	at       time.Time
}

func (p *pulse) await(c change) {
	if p.newest = c; p.oldest.revision == 0 {
		p.oldest = c
	}
}

// confirm notes how far the agent has come, and returns how long the oldest
// change that it lacks has waited, at least.
func (p *pulse) confirm(revision int64, now time.Time) api.Duration {
	if revision >= p.newest.revision {
		p.oldest = change{}
	} else if revision >= p.oldest.revision {
		p.oldest = p.newest
	}
	if p.oldest.revision == 0 {
		return 0
	}
	return api.Duration(now.Sub(p.oldest.at).Round(time.Millisecond))
}

func (a *agents) pulse(node string) *pulse {
	if a.pulses[node] == nil {
		a.pulses[node] = &pulse{}
	}
	return a.pulses[node]
}

// quiet returns how long a node's agent has not been heard, counted from since or the
// loading of the data at the earliest, and its pulse if it has been heard after those.
// The caller holds a.mu.
func (a *agents) quiet(node string, since, now time.Time) (*pulse, time.Duration) {
	if a.loaded.After(since) {
		since = a.loaded
	}
	if p := a.pulses[node]; p != nil && p.heard.After(since) {
		return p, now.Sub(p.heard)
	}
	return nil, now.Sub(since)
}

// observe takes in a commit: the nodes that it bears on, and any heartbeats.
func (a *agents) observe(commit []ledger.Record, nodes []string, everyNode bool, now time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if everyNode {
		nodes = slices.Collect(maps.Keys(a.pulses))
	}
	for _, node := range nodes {
		if p := a.pulses[node]; p != nil {
			p.await(change{commit[0].Revision, now})
		}
	}
	for _, record := range commit {
		var beats []beat
		if record.Kind == ledger.KindNode && record.Deleted {
			delete(a.pulses, record.Name)
		} else if record.Key == heardKey() && json.Unmarshal(record.Value, &beats) == nil {
			for _, b := range beats {
				a.take(b, now)
			}
		}
	}
}

func (a *agents) take(b beat, now time.Time) {
	p := a.pulse(b.Node)
	p.confirm(b.Revision, now)
	addGrowth(a.drops, p.drops, b.Drops)
	addGrowth(a.unlimited, p.unlimited, b.Unlimited)
	p.drops, p.unlimited = b.Drops, b.Unlimited
	p.hear(b, now)
}

// addGrowth adds what a node's counters have grown by. One that is less has started again.
func addGrowth(totals, before, now map[string]uint64) {
	for name, count := range now {
		if count >= before[name] {
			count -= before[name]
		}
		totals[name] += count
	}
}

// countsOfRanges leaves out zeros, and the names that are no range's.
func countsOfRanges(s *ledger.State, counts map[string]uint64) map[string]uint64 {
	counts = maps.Clone(counts)
	maps.DeleteFunc(counts, func(name string, count uint64) bool {
		_, known := s.Range(name)
		return !known || count == 0
	})
	return counts
}

// Heartbeat takes an agent's sign of life. It writes to the node's record only
// if its status changes.
func (r *Registry) Heartbeat(ctx context.Context, node string, h api.Heartbeat) (api.HeartbeatReply, error) {
	if err := r.Ready(); err != nil {
		return api.HeartbeatReply{}, err
	}
	b := beat{Node: node, Agent: h.Agent, Queued: h.Queued, Revision: h.Revision}
	writes, nodes := false, 0
	examine := func(s *ledger.State) {
		b.Checked = s.History(r.revision).Contains(h.Position)
		writes, nodes = s.HeartbeatWrites(node, h, b.Checked), s.NodeCount()
		b.Drops, b.Unlimited = countsOfRanges(s, h.Drops), countsOfRanges(s, h.Unlimited)
	}
	r.View(examine)
	if !b.Checked {
		// The agent may have followed a server that is a moment ahead.
		if err := r.Read(ctx, examine); err != nil {
			return api.HeartbeatReply{}, err
		}
	}
	if writes {
		d := r.submit(ctx, func(batch *ledger.Batch) ledger.Decision { return batch.Heartbeat(node, h, b.Checked) })
		if d.Err != nil {
			return api.HeartbeatReply{}, d.Err
		}
	}
	r.agents.record(b, time.Now())
	// However busy its nodes are, a cluster gets at most 200 confirmations a second that nobody asked for.
	confirmAfter := time.Duration(nodes) * 5 * time.Millisecond
	return api.HeartbeatReply{Interval: api.Duration(r.heartbeatInterval()), ConfirmAfter: api.Duration(confirmAfter)}, nil
}

// record takes in a sign of life that came to this server, and queues it for the others.
func (a *agents) record(b beat, now time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	p := a.pulse(b.Node)
	b.Lag = p.confirm(b.Revision, now)
	p.hear(b, now)
	a.unsent[b.Node] = b
	if now.Sub(p.awaitedElsewhere) < time.Second {
		wait.Wake(a.share)
	}
}

func (r *Registry) heartbeatInterval() time.Duration {
	return min(api.HeartbeatInterval, r.cfg.SilentAfter/6)
}

// WithPulse adds to a node's status what heartbeats have told this server.
func (r *Registry) WithPulse(n api.Node) api.Node {
	n.Status.Enforcement = r.Enforcement(n.Name)
	r.View(func(s *ledger.State) { n.Status.InRanges, n.Status.OutsideRanges = s.HeldNumbers(n.Name) })
	r.agents.mu.Lock()
	defer r.agents.mu.Unlock()
	if p := r.agents.pulses[n.Name]; p != nil {
		n.Status.LastHeard, n.Status.Lag = p.heard.UTC(), p.lag
	}
	return n
}

// overdue returns the nodes to mark as silent. When most are late at once, the
// fault is more likely between them and the servers, and their workloads are
// fine, so it returns none. Nobody could be heard before since.
func (r *Registry) overdue(now, since time.Time) (silent []string) {
	var nodes []api.Node
	r.View(func(s *ledger.State) { nodes = s.Nodes() })
	a := &r.agents
	a.mu.Lock()
	defer a.mu.Unlock()
	watched, late := 0, 0
	for _, n := range nodes {
		if !n.Status.Agent || n.Status.Silent {
			continue
		}
		_, quiet := a.quiet(n.Name, since, now)
		watched++
		// Nodes that fall silent together pass the limit one by one, so count early.
		if quiet > r.cfg.SilentAfter/2 {
			late++
		}
		if quiet > r.cfg.SilentAfter {
			silent = append(silent, n.Name)
		}
	}
	if 2*late > watched {
		if now.After(a.holdUntil) {
			r.cfg.Log.Warn("most agents are silent; withdrawing none of their nodes", "silent", late, "agents", watched)
		}
		a.holdUntil = now.Add(r.cfg.SilentAfter) // they will also come back one by one
	}
	if now.Before(a.holdUntil) {
		return nil
	}
	return silent
}

// behind returns how long the oldest change that a node's agent has not confirmed has waited.
func (a *agents) behind(node string) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if p := a.pulses[node]; p != nil && p.oldest.revision != 0 {
		return time.Since(p.oldest.at)
	}
	return 0
}
