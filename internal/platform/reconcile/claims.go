package reconcile

import (
	"context"
	"iter"
	"maps"
	"slices"
	"sync"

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

// Claims are those that an adapter has and those that it wants, by name, during one pass.
type Claims struct {
	Have, Want map[string]api.Claim

	berth *client.Client
	// refused is told of each change that Berth turns down. Mu lets in one call at a time.
	refused func(api.Claim, error)
	mu      sync.Mutex
}

// ListClaims reads the claims that pass the filter and are the adapter's own. None is wanted yet.
func ListClaims(ctx context.Context, berth *client.Client, filter api.ClaimFilter, ours func(api.Claim) bool, refused func(api.Claim, error)) (*Claims, error) {
	all, err := berth.Claims(ctx, filter)
	s := &Claims{Have: map[string]api.Claim{}, Want: map[string]api.Claim{}, berth: berth, refused: refused}
	for _, c := range all {
		if ours(c) {
			s.Have[c.Name] = c
		}
	}
	return s, err
}

// PutWanted writes the wanted claims. It calls granted, unless nil, with each that Berth then has.
func (s *Claims) PutWanted(ctx context.Context, granted func(api.Claim)) error {
	return Each(ctx, maps.Values(s.Want), func(ctx context.Context, want api.Claim) error {
		c, err := Put(ctx, s.berth, s.Have[want.Name], want)
		if err == nil && granted != nil {
			granted(c)
		}
		return s.unlessRefused(want, err)
	})
}

// Release frees the claims that are gone. The reason, which may be empty, is for the servers' log.
func (s *Claims) Release(ctx context.Context, reason string, gone func(api.Claim) bool) error {
	return Each(ctx, maps.Values(s.Have), func(ctx context.Context, c api.Claim) error {
		if !gone(c) {
			return nil
		}
		return s.unlessRefused(c, s.berth.ReleaseBecause(ctx, c.Name, c.UID, reason))
	})
}

// unlessRefused reports a refusal, which must not stop the other changes, and returns any other error.
func (s *Claims) unlessRefused(c api.Claim, err error) error {
	if !Refused(err) {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refused(c, err)
	return nil
}
