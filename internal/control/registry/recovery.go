package registry

import (
	"context"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// Report stores what an agent says its node holds, or a page of that, after data was lost.
func (r *Registry) Report(ctx context.Context, caller api.Token, node string, report api.Report) (api.Node, error) {
	report, err := ledger.NormalizeReport(node, report)
	if err != nil {
		return api.Node{}, err
	}
	return r.merge(ctx, node, func(s *ledger.State) ledger.Step {
		n, _ := s.Node(node)
		contact, id := r.contact(node), ledger.AgentID(n.Status)
		if id != "" && id != report.Agent && contact.Heard && contact.Running(n.Status) {
			return ledger.Step{Err: ledger.SecondAgent(n)}
		}
		return s.AgentReport(ledger.Receipt{Report: report, NodeName: node, Caller: caller, Now: time.Now(), Head: r.revision})
	})
}

// ReportHoldings stores an adapter's claims on a node of a restored backup.
func (r *Registry) ReportHoldings(ctx context.Context, node string, h api.Holdings) (api.Node, error) {
	claims, err := ledger.NormalizeHeld(node, h.Claims)
	if err != nil {
		return api.Node{}, err
	}
	return r.merge(ctx, node, func(s *ledger.State) ledger.Step { return s.AdapterReport(node, claims, time.Now()) })
}

func (r *Registry) merge(ctx context.Context, node string, step func(*ledger.State) ledger.Step) (n api.Node, err error) {
	if err = r.transact(ctx, step); err == nil {
		r.View(func(s *ledger.State) { n, _ = s.Node(node) })
	}
	return n, err
}

// RecoverNode ends a node's wait for what was lost. Force gives up the ranges and bans that it keeps.
func (r *Registry) RecoverNode(ctx context.Context, name string, force bool) (api.Node, error) {
	d := r.submit(ctx, func(b *ledger.Batch) ledger.Decision { return b.RecoverNode(name, force) })
	return d.Node, d.Err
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
