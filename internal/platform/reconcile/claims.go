package reconcile

import (
	"context"
	"iter"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// workers is how many calls are made at once.
const workers = 16

// Each calls do for every item, several at a time, until one fails.
func Each[T any](ctx context.Context, items iter.Seq[T], do func(context.Context, T) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	for item := range items {
		group.Go(func() error { return do(ctx, item) })
	}
	return group.Wait()
}

// Refused reports whether Berth turned down one request. That must not keep
// the others from being made, whereas any other error ends a pass.
func Refused(err error) bool {
	code := api.CodeOf(err)
	return !slices.Contains([]api.Code{"", api.CodeUnavailable, api.CodeOutcomeUnknown, api.CodeUnauthenticated}, code)
}

// Put brings the claim old, which is zero if there is none, to the normalized
// claim c, and returns it as granted. It writes nothing if they agree.
func Put(ctx context.Context, berth *client.Client, old, c api.Claim) (api.Claim, error) {
	switch {
	case old.Name == "":
	case old.Node != c.Node || old.Service != c.Service || !slices.EqualFunc(old.Ports, c.Ports, api.Port.Satisfies):
		if err := berth.Release(ctx, old.Name, old.UID); err != nil {
			return api.Claim{}, err
		}
	case old.IsReady() == c.IsReady() && slices.Equal(old.Targets(), c.Targets()) && maps.Equal(old.Labels, c.Labels):
		return old, nil
	default:
		c.UID = old.UID
	}
	return berth.PutClaim(ctx, c)
}
