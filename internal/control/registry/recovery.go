package registry

import (
	"context"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// Report takes in what a node holds, or a page of that, after data was lost.
func (r *Registry) Report(ctx context.Context, caller api.Token, node string, report api.Report) (n api.Node, err error) {
	report, err = ledger.NormalizeReport(node, report)
	if err != nil {
		return n, err
	}
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		n, _ := s.Node(node)
		contact, id := r.contact(node), ledger.AgentID(n.Status)
		if report.Agent != "" && id != "" && id != report.Agent && contact.Heard && contact.Running(n.Status) {
			return ledger.Step{Err: ledger.SecondAgent(n)}
		}
		return s.Recover(ledger.Receipt{Report: report, NodeName: node, Caller: caller, Now: time.Now(), Head: r.revision})
	})
	if err == nil {
		r.View(func(s *ledger.State) { n, _ = s.Node(node) })
	}
	return n, err
}

// RecoverNode ends a node's wait for what was lost. Force gives up the ranges that it keeps.
func (r *Registry) RecoverNode(ctx context.Context, name string, force bool) (api.Node, error) {
	d := r.submit(ctx, func(b *ledger.Batch) ledger.Decision { return b.RecoverNode(name, force) })
	return d.Node, d.Err
}

// endKeeping lets nodes drop the ranges that they kept, once those are defined
// again. Applied names the ranges of a request that has just succeeded.
func (r *Registry) endKeeping(ctx context.Context, applied []string) error {
	var nodes []string
	r.View(func(s *ledger.State) {
		for _, node := range s.KeepingNodes() {
			if _, changed := s.Redefined(node, applied); changed {
				nodes = append(nodes, node)
			}
		}
	})
	return inParallel(nodes, func(node string) error {
		return r.submit(ctx, func(b *ledger.Batch) ledger.Decision { return b.EndKeeping(node, applied) }).Err
	})
}

// uidOf returns the uid of the claim that has a name, or "" if none has. It
// fails for a claim that an agent's report may be about to bring back.
func (r *Registry) uidOf(ctx context.Context, name string) (uid string, err error) {
	r.awaitAgents(ctx, func(s *ledger.State) (nodes []string) {
		if _, _, live := s.Placement(name); !live {
			for _, n := range s.Nodes() {
				nodes = append(nodes, n.Name)
			}
		}
		return nodes
	})
	var awaited error
	err = r.Read(ctx, func(s *ledger.State) {
		c, _ := s.Claim(name)
		uid, awaited = c.UID, s.AwaitsAgent(name)
	})
	if err == nil && uid == "" {
		err = awaited
	}
	return uid, err
}
