package registry

import (
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// Join registers a node and makes the caller its agent, unless it has a running one.
func (r *Registry) Join(ctx context.Context, j api.Join) (api.JoinReply, error) {
	j, err := j.Normalize()
	if err != nil {
		return api.JoinReply{}, err
	}
	node := j.Node.Name
	d := r.submit(ctx, func(b *ledger.Batch) ledger.Decision { return b.Join(j, r.contact(node)) })
	if d.Err != nil {
		return api.JoinReply{}, d.Err
	}
	if d.Node.Name == "" {
		return api.JoinReply{Reason: fmt.Sprintf("node %s has had another agent, which must first stay silent for %s", node, r.takeoverAfter())}, nil
	}
	r.agents.record(beat{Node: node, Agent: j.Agent.ID}, time.Now())
	return api.JoinReply{Joined: true}, nil
}

// takeoverAfter is how long an agent must be silent before another may take its node.
func (r *Registry) takeoverAfter() time.Duration { return max(3*r.heartbeatInterval(), 3*time.Second) }

// contact says what this server has heard of a node's agent.
func (r *Registry) contact(node string) ledger.Contact {
	// Nobody could be heard while this server was not ready.
	since, _ := r.readySince()
	r.agents.mu.Lock()
	defer r.agents.mu.Unlock()
	p, quiet := r.agents.quiet(node, since, time.Now())
	return ledger.Contact{Heard: p != nil, Quiet: quiet, Limit: r.takeoverAfter()}
}
