package registry

import (
	"context"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// PutSignIn stores a sign-in under the hash of its secret.
func (r *Registry) PutSignIn(ctx context.Context, in api.SignIn, secret string) error {
	return r.transact(ctx, func(s *ledger.State) ledger.Step { return s.PutSignIn(in, secret) })
}

// EndSignIns ends all of a person's sign-ins, or with an id only that one. It reports whether there were any.
func (r *Registry) EndSignIns(ctx context.Context, person, id string) (existed bool, err error) {
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		step := s.EndSignIns(person, id)
		existed = existed || len(step.Writes) > 0
		return step
	})
	return existed, err
}
