package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/wait"
)

// commitLoop has one batch in flight at a time. What arrives meanwhile forms
// the next, so batches grow with the load and a lone request never waits.
func (r *Registry) commitLoop(ctx context.Context) {
	var waiting []*request
	for ctx.Err() == nil {
		if len(waiting) == 0 {
			select {
			case req := <-r.queue:
				waiting = append(waiting, req)
			case <-ctx.Done():
				return
			}
		}
		for len(r.queue) > 0 {
			waiting = append(waiting, <-r.queue)
		}
		takeTurns(waiting)
		waiting = r.runBatch(ctx, waiting)
	}
}

// runBatch decides and commits one batch, and returns the requests that still wait.
func (r *Registry) runBatch(ctx context.Context, waiting []*request) []*request {
	p, decided, later := r.decide(waiting)
	var again []*request
	allowed, err := r.roomFor(ctx, p.effect)
	if err == nil {
		again = r.settle(ctx, p, decided)
	} else {
		again = r.refuseBeyond(allowed, err, decided)
	}
	// Where some of its requests spoiled the batch, the others go again by
	// themselves. A flood of such requests would otherwise spoil every batch.
	if err != nil || slices.ContainsFunc(again, func(req *request) bool { return req.gaveUp != nil }) {
		again = r.runBatch(ctx, again)
	}
	return append(again, later...)
}

// refuseBeyond fails the requests that have a larger effect than is allowed. It
// returns the others, whose answers may have counted on the refused writes.
func (r *Registry) refuseBeyond(allowed ledger.Effect, cause error, decided []*request) (others []*request) {
	for _, req := range decided {
		if req.effect > allowed {
			r.fail(req, cause)
		} else {
			others = append(others, req)
		}
	}
	return others
}

// proposal is a batch that no longer needs the state.
type proposal struct {
	conditions []ledger.Condition
	parts      []ledger.Txn
	// whole is set if the batch's parts have been joined into one.
	whole bool
	// effect is the largest of its writes.
	effect ledger.Effect
	// abandoned returns an error if any of its callers has given up.
	abandoned func() error
}

// How long a server stays off the single-writer fast path.
const (
	// afterOwnLoss follows a fast-path commit that failed.
	afterOwnLoss = 100 * time.Millisecond
	// afterOthersLoss follows a commit in which every part failed. Another server's fast path may
	// have caused that, and would otherwise shut a slower server out for good.
	afterOthersLoss = 10 * time.Second
)

// propose takes the single-writer fast path where it can. If nobody has committed since the
// batch was decided, all its conditions hold, and etcd need check just that one fact.
func (r *Registry) propose(batch *ledger.Batch, f fences) proposal {
	if time.Since(r.ownLoss) < afterOwnLoss || time.Since(r.othersLoss) < afterOthersLoss {
		return proposal{conditions: append(batch.Conditions(), f.conditions()...), parts: batch.Parts()}
	}
	return proposal{conditions: []ledger.Condition{store.Unchanged(r.revision)}, parts: []ledger.Txn{batch.Whole()}, whole: true}
}

// holds reports whether a decision of the proposed batch was committed.
func (p proposal) holds(out store.Outcome, d ledger.Decision) bool {
	if p.whole {
		return out.Committed[0]
	}
	return out.Committed[d.Part]
}

// decide fills one batch from the waiting requests, in their order.
func (r *Registry) decide(waiting []*request) (p proposal, decided, later []*request) {
	const lookAhead = 128                // requests that may be passed over in search of one that fits
	const longest = 5 * time.Millisecond // costly requests must not hold up the release ahead of them, or behind
	now, notReady := time.Now(), r.Ready()
	r.mu.RLock()
	defer r.mu.RUnlock()
	began := time.Now()
	batch, f := r.state.NewBatch(now), fencesOf(r.state)
	effect := ledger.Closes
	for i, req := range waiting {
		if batch.Full() || len(later) == lookAhead || i > 0 && time.Since(began) > longest {
			later = append(later, waiting[i:]...)
			break
		}
		err := cmp.Or(notReady, req.gaveUp, req.ctx.Err())
		if err == nil && now.After(req.deadline) {
			err = r.tooLate()
		}
		if err != nil {
			r.fail(req, err)
			continue
		}
		if req.caller.DryRun {
			// It gets a batch of its own, so that no other decision counts on its writes.
			req.decision, req.effect = r.state.NewBatch(now).Decide(req.decide)
			r.finish(req)
			continue
		}
		req.decision, req.effect = batch.Decide(req.decide)
		if req.decision.Later {
			later = append(later, req)
			continue
		}
		decided, effect = append(decided, req), max(effect, req.effect)
	}
	p = r.propose(batch, f)
	p.effect = effect
	p.abandoned = func() (first error) {
		for _, req := range decided {
			req.gaveUp = r.abandoned(req.ctx)
			first = cmp.Or(first, req.gaveUp)
		}
		return first
	}
	return p, decided, later
}

// tooLate is the cause for a request that has passed its deadline.
func (r *Registry) tooLate() error {
	return cmp.Or(r.Writable(), errors.New("the store did not take the change in time"))
}

// settle answers the requests whose decisions hold, and returns the others.
func (r *Registry) settle(ctx context.Context, p proposal, decided []*request) (again []*request) {
	writes := func(req *request) bool { return req.decision.Writes }
	if !slices.ContainsFunc(decided, writes) {
		return r.confirm(ctx, decided)
	}
	out, err := r.commit(ctx, decided[0].deadline, p)
	if err == nil && p.whole && !out.Committed[0] {
		r.ownLoss = time.Now()
	}
	r.metrics.batchSize.Observe(float64(len(decided)))
	for _, req := range decided {
		switch {
		case errors.Is(err, store.ErrTooLarge), errors.Is(err, errUnknownOutcome) && writes(req):
			r.fail(req, err)
		case err == nil && p.holds(out, req.decision):
			r.finish(req)
		default:
			again = append(again, req)
		}
	}
	return again
}

// confirm settles a batch that writes nothing. "Already yours" and "full" can
// come from a stale mirror, so they are given only from a confirmed one.
func (r *Registry) confirm(ctx context.Context, decided []*request) (again []*request) {
	for _, req := range decided {
		if req.fresh {
			r.finish(req)
		} else {
			again = append(again, req)
		}
	}
	if len(again) == 0 {
		return nil
	}
	err := r.Sync(ctx)
	for _, req := range again {
		if req.fresh = err == nil; !req.fresh {
			r.fail(req, err)
		}
	}
	if err != nil {
		return nil
	}
	return again
}

// commit sends a proposal once, and waits for the mirror. After any error but
// errUnknownOutcome, nothing of it has been stored, or will be.
func (r *Registry) commit(ctx context.Context, deadline time.Time, p proposal) (store.Outcome, error) {
	id := r.receipts.expect()
	defer r.receipts.forget(id)
	p.parts[0].ID, p.parts[0].Closes = id, p.effect == ledger.Closes
	began := time.Now()
	attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	if err := p.abandoned(); err != nil {
		return store.Outcome{}, err
	}
	out, err := r.store.Commit(attempt, p.conditions, p.parts...)
	switch {
	case err == nil:
		r.metrics.commitSeconds.Observe(time.Since(began).Seconds())
	case errors.Is(err, store.ErrTooLarge):
	case errors.Is(err, store.ErrNoSpace):
		out, err = r.outcomeWithoutSpace(ctx, id, p, err)
	default:
		out, err = r.findOutcome(ctx, deadline, id, p, err)
	}
	// What is committed stands, even if the mirror is slow to show it.
	if err == nil && r.await(ctx, out.Head) == nil && out.Head > 0 {
		r.health.confirm()
	}
	return out, err
}

// outcomeWithoutSpace settles a commit that a full store has refused. etcd may
// have applied it all the same, but will not later.
func (r *Registry) outcomeWithoutSpace(ctx context.Context, id string, p proposal, refusal error) (store.Outcome, error) {
	r.health.setNoSpace(r.cfg.Log, refusal)
	if p.effect == ledger.Closes {
		wait.For(ctx, 50*time.Millisecond) // it is tried again while the store makes room
	}
	if err := r.Sync(ctx); err != nil {
		return store.Outcome{}, fmt.Errorf("%w: %w", errUnknownOutcome, refusal)
	}
	return r.receipts.get(id).outcome(p.parts)
}

// transact carries out a rare change in steps of its own, outside the batches.
// The step that decide returned last is the one that was carried out. A dry run
// ends after deciding the first.
func (r *Registry) transact(ctx context.Context, decide func(*ledger.State) ledger.Step) error {
	deadline := time.Now().Add(r.cfg.Patience)
	for {
		var step ledger.Step
		var conditions []ledger.Condition
		var effect ledger.Effect
		err := r.Read(ctx, func(s *ledger.State) {
			step, conditions = decide(s), []ledger.Condition{s.EpochCondition()}
			if step.Alone {
				conditions = append(conditions, store.Unchanged(r.revision))
			}
			if r.keepsHistory() {
				s.Chronicle(&step.Txn, visitOf(ctx).Name, time.Now())
			}
			effect = s.EffectOf(step.Txn)
		})
		if err != nil {
			return giveUp(err)
		}
		if len(step.Writes) == 0 {
			r.logReported(ctx, step)
			return step.Err
		}
		if _, err := r.roomFor(ctx, effect); err != nil {
			return giveUp(err)
		}
		if visitOf(ctx).DryRun {
			return step.Err
		}
		if time.Now().After(deadline) {
			return giveUp(r.tooLate())
		}
		// The fences are read only now, since they may move while a large change is decided.
		var f fences
		r.View(func(s *ledger.State) { f = fencesOf(s) })
		out, err := r.commit(ctx, deadline, proposal{
			conditions: append(f.conditions(), conditions...), parts: []ledger.Txn{step.Txn}, effect: effect,
			abandoned: func() error { return r.abandoned(ctx) },
		})
		if err != nil {
			return giveUp(err)
		}
		if !out.Committed[0] {
			continue
		}
		if r.logReported(ctx, step); !step.Again {
			return step.Err
		}
	}
}
