package runner

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// enforceWithin is how long a program's start waits for its node's agent.
const enforceWithin = 10 * time.Second

func (r *Runner) enforceBy() time.Time { return time.Now().Add(cmp.Or(r.patience, enforceWithin)) }

// awaitEnforced waits until the kernel has the rules for an instance's ports,
// so that its program never listens before them. An error means that the
// program must not start.
func (r *Runner) awaitEnforced(ctx context.Context, in *instance, deadline time.Time) error {
	if r.Agent != nil {
		return r.awaitAgent(ctx, in, deadline)
	}
	state, err := r.enforcement(ctx, api.Wait{Claim: in.granted.Name}, deadline)
	if ctx.Err() != nil || state.Firewall == api.Enforced {
		return ctx.Err()
	}
	reason := state.Reason
	if err != nil {
		reason = err.Error()
	}
	if !r.Unguarded && state.Cause != api.CauseFirewallOff {
		if err := r.checkPrivatePorts(ctx, in, deadline); err != nil {
			return err
		}
	}
	r.warnUnenforced(ctx, in, reason)
	return nil
}

func (r *Runner) warnUnenforced(ctx context.Context, in *instance, reason string) {
	level := slog.LevelWarn
	if r.FirewallOff {
		level = slog.LevelDebug
	}
	in.log.Log(ctx, level, "starting, although not all of the claim's rules are in force", "reason", reason)
}

// checkPrivatePorts asks about only the ranges that are to keep somebody from
// the instance. The claim's own status may be that of another of its ports.
func (r *Runner) checkPrivatePorts(ctx context.Context, in *instance, deadline time.Time) error {
	ranges, err := r.Client.Ranges(ctx)
	if err != nil {
		return cannotTell(err)
	}
	private := privateRanges(in.granted, ports.Ranges(ranges).On(in.node.Labels))
	if len(private) == 0 {
		return nil
	}
	state, err := r.enforcement(ctx, api.Wait{Node: in.granted.Node, Ranges: private}, deadline)
	if err != nil {
		return cannotTell(err)
	}
	return refusal(private, state)
}

// CheckEnforced returns an error if a node's firewall is in such trouble that one
// of the programs would not be started there, given these ranges.
func (r *Runner) CheckEnforced(ctx context.Context, node string, specs []Spec, ranges ports.Ranges) error {
	var private []string
	for _, spec := range specs {
		claim, err := spec.Claim.Normalize()
		if err != nil {
			return err
		}
		private = append(private, privateRanges(claim, ranges)...)
	}
	if r.Unguarded || len(private) == 0 {
		return nil
	}
	if r.Agent != nil {
		return refusal(private, r.Agent.Enforcement())
	}
	state, err := r.enforcement(ctx, api.Wait{Node: node}, r.enforceBy())
	if err != nil {
		return cannotTell(err)
	}
	return refusal(private, state)
}

// enforcement waits for one node's agent, unless somebody has to act first.
func (r *Runner) enforcement(ctx context.Context, w api.Wait, deadline time.Time) (api.Enforcement, error) {
	w.For, w.UntilSettled = api.Duration(time.Until(deadline)), true
	waited, err := r.Client.Wait(ctx, w)
	switch {
	case err != nil:
		return api.Enforcement{}, err
	case len(waited.Lagging) > 0:
		return waited.Lagging[0].Enforcement, nil
	}
	return api.Enforcement{Firewall: api.Enforced}, nil
}

// privateRanges names the ranges in which a claim has a port that not anyone
// may reach. A fixed number in no range has no sources to enforce.
func privateRanges(c api.Claim, ranges ports.Ranges) (names []string) {
	for _, p := range c.Ports {
		r, _ := ports.RangeFor(ranges, p) // one that is unknown allows nobody
		if name := cmp.Or(p.Range, r.Name); name != "" && (c.Shut(p) || !ports.Public(p, r)) {
			names = append(names, name)
		}
		// A port at every address may lie in a further range.
		for _, also := range ranges.Around(p) {
			if also.Name != r.Name && !ports.Public(p, also) {
				names = append(names, also.Name)
			}
		}
	}
	return names
}

// refusal says why ports in these ranges cannot be used, or is nil if they can.
func refusal(ranges []string, state api.Enforcement) error {
	if state.GuardsClaims() || state.Cause == api.CauseFirewallOff {
		return nil
	}
	remedy := "berth doctor says how to mend that"
	if state.Cause == api.CauseNoAgent {
		remedy = "start berth agent there"
	}
	names := slices.Compact(slices.Sorted(slices.Values(ranges)))
	return fmt.Errorf("the sources of range %s are not enforced: %s; %s, or give --unguarded to run with the ports open to anyone",
		strings.Join(names, ", "), state.Reason, remedy)
}

func cannotTell(err error) error {
	return fmt.Errorf("cannot tell whether the ports' sources are enforced: %w; try again, or give --unguarded to run even if they are not", err)
}
