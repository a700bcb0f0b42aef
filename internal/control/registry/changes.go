package registry

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// PutClaim makes or repeats a claim, and reports whether it is new.
func (r *Registry) PutClaim(ctx context.Context, caller api.Token, c api.Claim) (api.Claim, bool, error) {
	c, err := c.Normalize()
	if err != nil {
		return api.Claim{}, false, err
	}
	r.awaitAgents(ctx, func(s *ledger.State) []string {
		if _, _, live := s.Placement(c.Name); live {
			return nil
		}
		return []string{c.Node}
	})
	uid := rand.Text()
	d := r.submitLogged(ctx, claimMade, caller.Name, "requested", func(b *ledger.Batch) ledger.Decision { return b.Claim(caller, c, uid) })
	return d.Claim, d.Created, d.Err
}

// Release frees a claim. With a uid that is not the claim's it does nothing.
func (r *Registry) Release(ctx context.Context, caller api.Token, name, uid string) error {
	return r.ReleaseBecause(ctx, caller, name, uid, "released")
}

// ReleaseBecause is Release with a cause for the log.
func (r *Registry) ReleaseBecause(ctx context.Context, caller api.Token, name, uid, cause string) error {
	if uid == "" {
		// Settle which claim is meant, so that a resent release cannot hit a successor.
		var err error
		uid, err = r.uidOf(ctx, name)
		if err != nil || uid == "" {
			return err
		}
	}
	return r.submitLogged(ctx, claimEnded, caller.Name, cause, func(b *ledger.Batch) ledger.Decision { return b.Release(caller, name, uid) }).Err
}

// PutNode registers or replaces a node, and reports whether it is new. Force
// lets it lose ranges that it guards.
func (r *Registry) PutNode(ctx context.Context, caller api.Token, n api.Node, force bool) (api.Node, bool, error) {
	n, err := n.Normalize()
	if err != nil {
		return api.Node{}, false, err
	}
	d := r.submit(ctx, func(b *ledger.Batch) ledger.Decision { return b.PutNode(caller, n, force) })
	return d.Node, d.Created, d.Err
}

func (r *Registry) setStatus(ctx context.Context, node string, edit func(*api.NodeStatus)) (api.Node, error) {
	d := r.submit(ctx, func(b *ledger.Batch) ledger.Decision { return b.SetStatus(node, edit) })
	return d.Node, d.Err
}

// Drain starts or ends the draining of a node.
func (r *Registry) Drain(ctx context.Context, node string, drain bool) (api.Node, error) {
	return r.setStatus(ctx, node, func(s *api.NodeStatus) { s.Draining = drain })
}

// RemoveNode frees a node's claims and removes it. The node drains first, so
// that the claims come to an end. Force gives up the ranges that it keeps.
func (r *Registry) RemoveNode(ctx context.Context, name string, force bool) error {
	for {
		d := r.submit(ctx, func(b *ledger.Batch) ledger.Decision { return b.RemoveNode(name, force) })
		if d.Err != nil || d.Node.Name == "" || visitOf(ctx).DryRun {
			return d.Err
		}
		claims, _ := r.scan(api.ClaimFilter{Node: name}, "", 0, nil)
		err := inParallel(claims, func(c api.Claim) error {
			return r.ReleaseBecause(ctx, api.Token{Name: visitOf(ctx).Name, Role: api.RoleAdmin}, c.Name, c.UID, "its node was removed")
		})
		if err != nil {
			return err
		}
	}
}

// inParallel runs enough calls at once to fill a batch, and returns the first error.
func inParallel[T any](items []T, do func(T) error) error {
	var group errgroup.Group
	group.SetLimit(64)
	for _, item := range items {
		group.Go(func() error { return do(item) })
	}
	return group.Wait()
}

func (r *Registry) reconfigure(ctx context.Context, req ledger.Reconfigure) (api.Applied, error) {
	req.ID = rand.Text()
	var result api.Applied
	err := r.transact(ctx, func(s *ledger.State) (step ledger.Step) {
		step, result = s.Reconfigure(req, time.Now())
		return step
	})
	return result, err
}

// Reserve keeps numbers on every node, all or none. It reports whether any reservation is new.
func (r *Registry) Reserve(ctx context.Context, caller api.Token, items ...api.Reservation) ([]api.Reservation, bool, error) {
	// Among several, an error says which it is about.
	about := func(i int, err error) error {
		if e, ok := errors.AsType[*api.Error](err); ok && len(items) > 1 {
			return e.At(fmt.Sprintf("items[%d]", i))
		}
		return err
	}
	if len(items) > api.MaxReservations {
		return nil, false, api.Errorf(api.CodeInvalid, "there are %d reservations; the limit for one request is %d", len(items), api.MaxReservations).At("items")
	}
	for i, item := range items {
		err := item.Validate()
		if slices.ContainsFunc(items[:i], func(o api.Reservation) bool { return o.Name == item.Name }) {
			err = api.Errorf(api.CodeInvalid, "reservation %q is listed twice", item.Name).At("name")
		}
		if err != nil {
			return nil, false, about(i, err)
		}
	}
	req, created := ledger.Reserve{Caller: caller, Items: items, AtOnce: true}, false
	var out ledger.Reserved
	err := r.transact(ctx, func(s *ledger.State) (step ledger.Step) {
		step, out = s.Reserve(req, time.Now())
		// On a busy cluster, a second try at once could lose again and again.
		req.AtOnce, created, step.Err = false, created || out.New, about(out.Refused, step.Err)
		return step
	})
	return out.Items, created, err
}

// Unreserve frees a reservation.
func (r *Registry) Unreserve(ctx context.Context, caller api.Token, name string) error {
	return r.transact(ctx, func(s *ledger.State) ledger.Step { return s.Unreserve(caller, name) })
}
