package runner

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// This file has what a runner does otherwise on a host of a cluster, whose servers may be away for any time.

// Away reports whether an error says only that the servers have not answered.
func Away(err error) bool {
	code := api.CodeOf(err)
	return code == api.CodeUnavailable || code == api.CodeOutcomeUnknown || errors.Is(err, context.DeadlineExceeded)
}

// mayAsk returns an error until the servers have admitted this host's agent. Before
// that this may be a clone, whose remembered claims are those of another machine.
func (r *Runner) mayAsk() error {
	if r.Agent != nil && !r.Agent.Admitted() {
		return api.Errorf(api.CodeUnavailable, "this host's agent has not reached the servers yet")
	}
	return nil
}

// briefly bounds a call for which other programs of the group wait.
func (r *Runner) briefly(ctx context.Context) (context.Context, context.CancelFunc) {
	if r.Agent == nil {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, answerWithin)
}

// accompanyHeld starts the companions of a claim that was held without them. If
// they wait for a cluster's servers, the program does not, and they start beside it later.
func (r *Runner) accompanyHeld(ctx context.Context, in *instance) error {
	brief, cancel := r.briefly(ctx)
	defer cancel()
	if err := in.accompany(brief); r.Agent == nil || !Away(err) {
		return err
	}
	return ctx.Err()
}

// Node returns a node as it is registered.
func (r *Runner) Node(ctx context.Context, name string) (api.Node, error) {
	if r.Agent != nil {
		return r.Agent.Node(), nil
	}
	return r.Client.Node(ctx, name)
}

// awaitAgent is awaitEnforced by the word of this host's agent.
func (r *Runner) awaitAgent(ctx context.Context, in *instance, deadline time.Time) error {
	for {
		claim := in.lease.current()
		has, state := r.Agent.Has(claim), r.Agent.Enforcement(claim)
		switch over := !time.Now().Before(deadline); {
		case in.lease.lost():
			return errors.New("its claim has been released")
		case !has && over:
			wait.Wake(in.lease.doubt)
			return api.Errorf(api.CodeUnavailable, "this host's agent has not heard of claim %s", claim.Name)
		case !has:
		case state.Firewall == api.Enforced:
			return nil
		case state.Settled || over:
			if private := privateRanges(claim, r.Agent.Ranges()); len(private) > 0 && !r.Unguarded {
				if err := refusal(private, state); err != nil {
					return err
				}
			}
			r.warnUnenforced(ctx, in, state.Reason)
			return nil
		}
		if !wait.For(ctx, 5*time.Millisecond) {
			return ctx.Err()
		}
	}
}

// Resume gives the programs the claims that the last process held for them, and
// returns those. The next start takes them over with their numbers.
func (g *Group) Resume(specs []Spec) (claims []api.Claim) {
	for _, spec := range specs {
		held, ok := g.Holdings.get(spec.Claim.Name)
		if !ok || !g.Agent.Has(*held.Claim) {
			continue
		}
		if ofClaim, _ := differences(held.Spec.spec(), spec); len(ofClaim) == 0 {
			held.Claim = new(*held.Claim)
			held.Claim.Ready = new(false)
			g.restore(spec, held.savedMember)
			claims = append(claims, *held.Claim)
		}
	}
	return claims
}

// StartInBackground is Start for servers that are away. It waits for nothing: a
// program that holds its claim starts soon, and the others once they get theirs.
func (g *Group) StartInBackground(specs []Spec) error {
	spoken := allSpokenFor(specs)
	for _, spec := range specs {
		if g.watches(spec.Claim.Name) {
			continue
		}
		in, err := g.enrol(context.Background(), spec, spoken)
		if err != nil {
			return fmt.Errorf("%s: %w", spec.Claim.Name, err)
		}
		g.watch(in, nil)
	}
	return nil
}
