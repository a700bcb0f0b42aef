package registry

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/wait"
)

// heardKey carries heartbeats between servers. Each server overwrites it with
// those that it has had lately, and all read it from their watch, by their own
// clocks. So 10,000 agents cost a few writes a second, and no clocks need agree.
func heardKey() ledger.Key { return ledger.Key{Kind: ledger.KindMeta, Name: "heard"} }

// askKey carries the names of nodes whose agents somebody is waiting for, to
// the servers that those agents watch.
func askKey() ledger.Key { return ledger.Key{Kind: ledger.KindMeta, Name: "ask"} }

// shareLoop passes heartbeats on to the other servers twice a second, and at
// once while one of them waits for an agent.
func (r *Registry) shareLoop(ctx context.Context) {
	tick := time.NewTicker(min(time.Second/2, r.heartbeatInterval()))
	defer tick.Stop()
	// The pause bounds what any number of waiting callers cost the store.
	for wait.For(ctx, 5*time.Millisecond) {
		select {
		case <-tick.C:
		case <-r.agents.share:
		case <-ctx.Done():
			return
		}
		if r.Ready() != nil || r.Writable() != nil {
			continue
		}
		if err := r.share(ctx); err != nil && ctx.Err() == nil {
			r.cfg.Log.Debug("cannot pass heartbeats on", "error", err)
		}
	}
}

func (r *Registry) share(ctx context.Context) error {
	a := &r.agents
	a.mu.Lock()
	beats, asks := slices.Collect(maps.Values(a.unsent)), slices.Collect(maps.Keys(a.unasked))
	clear(a.unsent)
	clear(a.unasked)
	a.mu.Unlock()
	for part := range slices.Chunk(asks, 2000) {
		if err := r.broadcast(ctx, askKey(), part); err != nil {
			return err
		}
	}
	for len(beats) > 0 {
		n := 0
		for weight := 0; n < len(beats) && weight < 2000; n++ {
			weight += 1 + len(beats[n].Drops) + len(beats[n].Unlimited) + 2*len(beats[n].Queued)
		}
		if err := r.broadcast(ctx, heardKey(), beats[:n]); err != nil {
			return err
		}
		beats = beats[n:]
	}
	return nil
}

// askToConfirm has the nodes' agents send a heartbeat now. Only those that
// watch another server cost a write.
func (r *Registry) askToConfirm(nodes []string) {
	elsewhere := r.askHere(nodes)
	if len(elsewhere) == 0 || len(r.Servers()) == 1 {
		return
	}
	a := &r.agents
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, node := range elsewhere {
		a.unasked[node] = true
	}
	wait.Wake(a.share)
}

// askHere asks the agents that watch this server, and returns the other nodes.
func (r *Registry) askHere(nodes []string) (elsewhere []string) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, node := range nodes {
		agents := slices.DeleteFunc(r.watchers.of(topic{kind: ledger.KindNode, node: node}), (*watcher).guest)
		for _, w := range agents {
			w.asked.Store(true)
			wait.Wake(w.wake)
		}
		if len(agents) == 0 {
			elsewhere = append(elsewhere, node)
		}
	}
	return elsewhere
}

// observeAsks passes another server's questions on to the agents.
func (r *Registry) observeAsks(commit []ledger.Record) {
	for _, record := range commit {
		var nodes []string
		if record.Key != askKey() || json.Unmarshal(record.Value, &nodes) != nil {
			continue
		}
		r.agents.mu.Lock()
		for _, node := range nodes {
			r.agents.pulse(node).awaitedElsewhere = time.Now()
		}
		r.agents.mu.Unlock()
		r.askHere(nodes)
	}
}
