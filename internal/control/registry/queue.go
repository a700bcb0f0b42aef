package registry

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
)

// request is a change that waits for a batch. Until done is closed, only the
// commit loop touches it.
type request struct {
	ctx      context.Context
	caller   Caller
	deadline time.Time
	// decide may be called many times, each time against a newer state.
	decide func(*ledger.Batch) ledger.Decision
	// turn is its place in the order of the next batch.
	turn int
	// fresh is set once the mirror has been confirmed since the request came.
	fresh bool
	// gaveUp is set once its caller is found to have gone.
	gaveUp error

	decision ledger.Decision
	effect   ledger.Effect
	done     chan struct{}
}

// urgentRoom says how many times longer the queue may be for an urgent change.
const urgentRoom = 2

// submit queues a change, and returns its decision once that is durable.
func (r *Registry) submit(ctx context.Context, decide func(*ledger.Batch) ledger.Decision) ledger.Decision {
	if err := r.Ready(); err != nil {
		return ledger.Decision{Err: err}
	}
	caller, limit := visitOf(ctx).Caller, r.cfg.MaxQueue
	if caller.DryRun {
		// No commit will show whether the mirror was stale.
		if err := r.Sync(ctx); err != nil {
			return ledger.Decision{Err: giveUp(err)}
		}
	}
	if caller.Urgent {
		limit *= urgentRoom
	}
	if r.queued.Add(1) > int64(limit) {
		r.queued.Add(-1)
		return ledger.Decision{Err: unavailable("this server has %d changes waiting; try again in a moment", limit)}
	}
	req := &request{ctx: ctx, caller: caller, deadline: time.Now().Add(r.cfg.Patience), decide: decide, done: make(chan struct{})}
	r.queue <- req
	select {
	case <-req.done:
		if caller.DryRun {
			if _, err := r.roomFor(ctx, req.effect); err != nil {
				return ledger.Decision{Err: giveUp(err)}
			}
		}
		return req.decision
	case <-r.stopped:
		return ledger.Decision{Err: api.Errorf(api.CodeOutcomeUnknown, "this server stopped before it knew the outcome; repeat the request")}
	}
}

// takeTurns orders the requests for a batch. Each caller has a line for its
// urgent requests and one for the rest, and the lines take turns, so a flood
// holds up only its own line. An urgent line goes first, and has more turns.
func takeTurns(waiting []*request) {
	const urgentTurns = 4
	type line struct {
		name   string
		urgent bool
	}
	ahead := map[line]int{}
	for _, req := range waiting {
		own := line{req.caller.Name, req.caller.Urgent}
		place := ahead[own]
		ahead[own]++
		switch {
		case place == 0 && req.decision.Later:
			req.turn = -1 // it did not fit beside the others, so now it goes before them
		case own.urgent:
			req.turn = 2 * (place / urgentTurns)
		default:
			req.turn = 2*place + 1
		}
	}
	slices.SortStableFunc(waiting, func(a, b *request) int { return cmp.Compare(a.turn, b.turn) })
}

func (r *Registry) finish(req *request) {
	r.queued.Add(-1)
	close(req.done)
}

func (r *Registry) fail(req *request, cause error) {
	req.decision = ledger.Decision{Err: giveUp(cause)}
	r.finish(req)
}

func giveUp(cause error) error {
	switch {
	case errors.Is(cause, errUnknownOutcome):
		return api.Errorf(api.CodeOutcomeUnknown, "the change may or may not have been stored; repeat the request to find out: %v", cause)
	case errors.Is(cause, store.ErrTooLarge):
		return api.Errorf(api.CodeTooLarge, "%v", cause)
	}
	return unavailable("nothing was changed: %v", cause)
}
