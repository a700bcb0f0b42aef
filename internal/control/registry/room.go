package registry

import (
	"context"
	"errors"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
)

// roomFor checks that the store has room for a change with this effect. If not,
// it returns the cause, and the largest effect that there is room for. A change
// that closes is always tried.
func (r *Registry) roomFor(ctx context.Context, effect ledger.Effect) (ledger.Effect, error) {
	if effect == ledger.Closes {
		return effect, nil
	}
	if err := r.Writable(); err != nil {
		return ledger.Closes, err
	}
	if effect == ledger.Keeps {
		return effect, nil
	}
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	err := r.store.MayGrow(ctx)
	full := errors.Is(err, store.ErrFull)
	if err != nil && !full {
		return effect, nil // the commit meets the same trouble, and knows how to wait it out
	}
	wasFull := r.full.Swap(full)
	switch {
	case full && !wasFull:
		r.cfg.Log.Error("refusing new claims until there is room; releases and renewals go on", "error", err)
	case wasFull && !full:
		r.cfg.Log.Info("the store takes new claims again")
	}
	if full {
		return ledger.Keeps, err
	}
	return effect, nil
}
