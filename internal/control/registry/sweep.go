package registry

import (
	"context"
	"errors"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/wait"
)

// sweepLoop does what only the passing of time calls for. Every server runs
// it; the conditions make the work of the second to try a no-op.
func (r *Registry) sweepLoop(ctx context.Context) {
	for wait.For(ctx, min(time.Second/2, r.heartbeatInterval())) {
		since, err := r.readySince()
		if err != nil {
			r.leases.pause()
			continue
		}
		r.checkTimeline(ctx)
		if r.Writable() != nil {
			r.leases.pause()
			continue
		}
		err = errors.Join(r.markSilent(ctx, since), r.expire(ctx), r.forgetEndedAccess(ctx), r.tidy(ctx), r.trimHistory(ctx), r.dropUnusedLists(ctx), r.mergeBanParts(ctx))
		if err != nil && ctx.Err() == nil {
			r.cfg.Log.Debug("a sweep was cut short", "error", err)
		}
	}
}

func (r *Registry) markSilent(ctx context.Context, since time.Time) error {
	return inParallel(r.overdue(time.Now(), since), func(node string) error {
		r.cfg.Log.Warn("an agent is silent; its node's claims leave discovery and keep their ports", "node", node)
		_, err := r.setStatus(ctx, node, func(s *api.NodeStatus) { s.Silent = true })
		return err
	})
}

func (r *Registry) expire(ctx context.Context) error {
	// A holder may be waiting on a server that hangs.
	if r.servers.anyJustStopped(time.Now()) {
		r.leases.pause()
		return nil
	}
	var due []ledger.Lease
	r.View(func(s *ledger.State) { due = r.leases.due(s, time.Now()) })
	if len(due) == 0 {
		return nil
	}
	// A store that is full or slow takes releases, but no renewals. This
	// server may not know of that yet, so it tries a write of its own.
	began := time.Now()
	if err := r.broadcast(ctx, heardKey(), []beat{}); err != nil || time.Since(began) > longestSweepGap {
		r.leases.pause()
		return err
	}
	return inParallel(due, func(lease ledger.Lease) error {
		return r.submitLogged(ctx, claimEnded, "", "its ttl ran out", func(b *ledger.Batch) ledger.Decision { return b.Expire(lease) }).Err
	})
}

// tidy forgets releases that have cooled down, tokens and sign-ins that have ended, and marks of abandoned shrinks.
func (r *Registry) tidy(ctx context.Context) error {
	const perCommit = 3000
	for _, plan := range []func(*ledger.State) ledger.Txn{
		func(s *ledger.State) ledger.Txn { return s.AbandonedShrink(time.Now()) },
		(*ledger.State).MarkConfigured,
		func(s *ledger.State) ledger.Txn { return s.EndedTokens(time.Now()) },
		func(s *ledger.State) ledger.Txn { return s.EndedSignIns(time.Now()) },
		func(s *ledger.State) ledger.Txn { return s.Cooled(time.Now(), perCommit) },
	} {
		due := false
		if r.View(func(s *ledger.State) { due = len(plan(s).Writes) > 0 }); !due {
			continue
		}
		err := r.transact(ctx, func(s *ledger.State) ledger.Step {
			txn := plan(s)
			return ledger.Step{Txn: txn, Again: len(txn.Writes) >= perCommit}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
