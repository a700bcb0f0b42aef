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
func (g *Group) Start(ctx context.Context, specs []Spec, keepGoing bool, claimed func([]api.Claim)) error {
	var spoken []api.Port
	for _, spec := range specs {
		spoken = append(spoken, spokenFor(spec.Claim)...)
	}
	g.records.keepOnly(g.watches) // the others begin anew, or are gone
	var failures []error
	fail := func(name string, err error) {
		failures = append(failures, fmt.Errorf("%s: %w", name, err))
		g.records.failed(name, err)
		if keepGoing && ctx.Err() == nil {
			g.Log.Error("cannot start the program; the others run, and it is tried again", "claim", name, "error", err)
		}
	}
	var granted []*instance
	// In order, so that numbers do not depend on a race.
	for _, spec := range specs {
		name := spec.Claim.Name
		if g.watches(name) {
			continue
		}
		g.lines.fit(name)
		in, err := g.admit(ctx, spec, spoken)
		if err == nil {
			granted = append(granted, in)
			continue
		}
		fail(name, err)
		if !keepGoing {
			return failures[0]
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
		in.close()
		fail(in.Claim.Name, err)
		if !keepGoing {
			return failures[0]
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
			fail(in.Claim.Name, err)
		}
		if err != nil && !keepGoing {
			return failures[0]
		}
		g.watch(in, first)
	}
	return errors.Join(failures...)
}

// admit makes a program a member that holds its claim. With an error, the
// instance is nil unless it is worth another try.
func (g *Group) admit(ctx context.Context, spec Spec, spoken []api.Port) (*instance, error) {
	g.used = true
	if m := g.members[spec.Claim.Name]; m != nil { // Stop has kept its claim
		request := m.in.Claim
		m.spec, m.in.Spec = spec, spec
		m.in.Claim = request
		err := g.prepareAgain(ctx, m.in)
		if err != nil {
			m.in.close()
		}
		return m.in, err
	}
	in, err := g.newInstance(ctx, spec, spoken)
	if err != nil {
		return nil, err
	}
	g.members[spec.Claim.Name] = &member{spec: spec, in: in}
	return in, g.open(ctx, in)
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
