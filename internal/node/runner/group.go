package runner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/berth/berth/api"
)

// Group keeps programs running, and changes some while the others run on. Their
// output goes to one writer, each line behind its claim's name. Its methods are
// for one goroutine, except Troubles.
type Group struct {
	*Runner
	lines   *console
	members map[string]*member // by the claim's name
	records records
	used    bool
}

// member is one program of a group.
type member struct {
	// spec is as it was asked for.
	spec Spec
	in   *instance
	// halt ends the program and its restarts, and is nil unless those are under
	// way. Until it has returned, only they may use in. If the cause is
	// errDetached, it leaves the program running, and returns it.
	halt func(cause error) *piped
}

// NewGroup returns a group without programs.
func (r *Runner) NewGroup(out io.Writer) *Group {
	return &Group{Runner: r, lines: newConsole(out), members: map[string]*member{}}
}

// Used reports whether the group has ever had a program.
func (g *Group) Used() bool { return g.used }

// Start starts those of the programs that do not run. Claimed is called with
// their claims before any starts. Ctx covers only the start.
//
// If one gets no ports, is not enforced or cannot be started, Start returns at once,
// and the caller is to close the group. With keepGoing, the others start, and that
// one is tried again as one that has ended is; the error then names all that failed.
// On a host of a cluster, so it is with any that fails because the servers are [Away].
func (g *Group) Start(ctx context.Context, specs []Spec, keepGoing bool, claimed func([]api.Claim)) error {
	spoken := allSpokenFor(specs)
	g.records.keepOnly(g.watches) // the others begin anew, or are gone
	var failures []error
	// away is set once the servers have kept a program waiting, so that they do not keep each.
	var away error
	// fail returns an error if the start is to end.
	fail := func(name string, err error) error {
		failures = append(failures, fmt.Errorf("%s: %w", name, err))
		g.records.failed(name, err)
		if g.Agent != nil && Away(err) {
			away = err
		} else if !keepGoing {
			return failures[len(failures)-1]
		}
		if ctx.Err() == nil {
			g.Log.Error("cannot start the program; the others run, and it is tried again", "claim", name, "error", err)
		}
		return nil
	}
	var granted []*instance
	// In order, so that numbers do not depend on a race.
	for _, spec := range specs {
		name := spec.Claim.Name
		if g.watches(name) {
			continue
		}
		in, err := g.enrol(ctx, spec, spoken)
		if err == nil && away != nil && in.lease == nil {
			err = away
		} else if err == nil {
			err = g.admit(ctx, in)
		}
		if err == nil {
			granted = append(granted, in)
			continue
		}
		if err := fail(name, err); err != nil {
			return err
		}
		if in != nil {
			g.watch(in, nil)
		}
	}
	var enforced []*instance
	var claims []api.Claim
	deadline := g.enforceBy()
	for _, in := range granted {
		err := g.awaitEnforced(ctx, in, deadline)
		if ctx.Err() != nil {
			return nil
		}
		if err == nil {
			enforced, claims = append(enforced, in), append(claims, in.granted)
			continue
		}
		in.refused(ctx)
		if err := fail(in.Claim.Name, err); err != nil {
			return err
		}
		g.watch(in, nil)
	}
	if ctx.Err() != nil {
		return nil
	}
	claimed(claims)
	for _, in := range enforced {
		first, err := g.lines.start(in)
		if err != nil {
			if err := fail(in.Claim.Name, err); err != nil {
				return err
			}
		}
		g.watch(in, first)
	}
	return errors.Join(failures...)
}

func allSpokenFor(specs []Spec) (spoken []api.Port) {
	for _, spec := range specs {
		spoken = append(spoken, spokenFor(spec.Claim)...)
	}
	return spoken
}

// enrol makes a program a member. It holds a claim only if Stop or Resume has kept one.
func (g *Group) enrol(ctx context.Context, spec Spec, spoken []api.Port) (*instance, error) {
	g.used = true
	g.lines.fit(spec.Claim.Name)
	if m := g.members[spec.Claim.Name]; m != nil {
		request := m.in.Claim
		m.spec, m.in.Spec = spec, spec
		m.in.Claim = request
		return m.in, nil
	}
	in, err := g.newInstance(ctx, spec, spoken)
	if err == nil {
		g.members[spec.Claim.Name] = &member{spec: spec, in: in}
	}
	return in, err
}

// admit gets a member its claim and its companions, and works out its command.
func (g *Group) admit(ctx context.Context, in *instance) error {
	if in.lease == nil {
		brief, cancel := g.briefly(ctx)
		defer cancel()
		return g.open(brief, in)
	}
	err := g.accompanyHeld(ctx, in)
	if err == nil {
		err = g.prepareAgain(ctx, in)
	}
	if err != nil {
		in.refused(ctx)
	}
	return err
}

func (g *Group) watches(claim string) bool {
	m := g.members[claim]
	return m != nil && m.halt != nil
}

// watch keeps a member's program running until it is halted.
func (g *Group) watch(in *instance, first *piped) {
	ctx, cancel := context.WithCancelCause(context.Background())
	left := make(chan *piped, 1)
	go func() { left <- g.keepRunning(ctx, in, first) }()
	g.members[in.Claim.Name].halt = func(cause error) *piped {
		cancel(cause)
		return <-left
	}
}

// Stop stops the programs that the steps stop or restart, all at once, and
// releases the claims that are not kept. The next Start completes the steps.
func (g *Group) Stop(steps []Step) {
	var stopping sync.WaitGroup
	for _, step := range steps {
		if m := g.members[step.Claim]; m != nil {
			stopping.Go(func() { m.stop(step.KeepsClaim) })
		}
	}
	stopping.Wait()
	maps.DeleteFunc(g.members, func(_ string, m *member) bool { return m.halt == nil && m.in.lease == nil })
}

func (m *member) stop(keepClaim bool) {
	if m.halt != nil {
		m.halt(nil)
		m.halt = nil
	}
	if !keepClaim || m.in.lease == nil || m.in.lease.lost() {
		m.in.close()
	}
}

// Close stops every program and releases its claim. It may be called again.
func (g *Group) Close() { g.Stop(g.Steps(nil, nil)) }

func (g *Group) names() []string { return slices.Sorted(maps.Keys(g.members)) }
