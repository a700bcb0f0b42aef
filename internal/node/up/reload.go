package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/ports"
)

// Reloaded is what a reload did, or would do.
type Reloaded struct {
	File     string        `json:"file"`
	Applied  api.Applied   `json:"applied"`
	Steps    []runner.Step `json:"steps"`
	Warnings []string      `json:"warnings,omitempty"`
	// Kept are the ranges that cannot be as the file has them yet.
	Kept []Kept `json:"kept,omitempty"`
	// Upgrade is set if the new program runs, or could.
	Upgrade *Upgrade `json:"upgrade,omitzero"`
	// Error says why nothing was changed, or else which of the steps failed.
	Error string `json:"error,omitempty"`
}

var errGivenUp = errors.New("its caller has given up, or does not answer")

// reloading is a reload that has passed every check.
type reloading struct {
	Reloaded
	specs  []runner.Spec
	change api.Apply
	// first is the part of the change that needs no program to stop.
	first api.Apply
}

func (h Host) reload(ctx context.Context, group *runner.Group, req reloadRequest) Reloaded {
	r, err := h.prepareReload(ctx, group)
	if err == nil && !req.DryRun && req.confirm() != nil {
		err = errGivenUp
	}
	if err != nil {
		if !req.DryRun {
			h.Runner.Log.Error("the reload is refused, and nothing was changed", "error", err)
		}
		return Reloaded{File: h.Path, Error: err.Error() + "\nNothing was changed."}
	}
	rest := "the rest would be done"
	if !req.DryRun {
		h.Runner.Log.Info("reloading", "file", h.Path, "steps", len(r.Steps))
		h.warn(r.Warnings)
		rest, err = "the rest is done", h.carryOut(ctx, group, &r)
	}
	if err == nil {
		err = h.awaitChange(ctx, req.Wait)
	}
	for _, k := range r.Kept {
		if k.Unmet {
			err = errors.Join(err, fmt.Errorf("%s, but %s", rest, k))
		} else {
			r.Warnings = append(r.Warnings, k.String())
		}
	}
	if err != nil {
		r.Error = err.Error()
	}
	return r.Reloaded
}

// awaitChange waits until the agent has confirmed all changes, unless limit is zero.
func (h Host) awaitChange(ctx context.Context, limit time.Duration) error {
	if limit == 0 {
		return nil
	}
	waited, failed := h.Runner.Client.Wait(ctx, api.Wait{Node: h.Agent.Node, For: api.Duration(limit)})
	if lag := cmp.Or(failed, waited.Err()); lag != nil {
		return fmt.Errorf("the reload is done, but the wait for it failed: %w", lag)
	}
	return nil
}

func (h Host) readPlan() (Plan, error) {
	if h.Path == "" || h.Path == "-" {
		return Plan{}, errors.New("berth up has no file to read again; start it with -f FILE")
	}
	file, err := config.Load(h.Path)
	if err != nil {
		return Plan{}, err
	}
	return NewPlan(file, h.Path, h.Agent.Node)
}

// prepareReload reads the file, and works out the steps. It changes nothing.
func (h Host) prepareReload(ctx context.Context, group *runner.Group) (r reloading, err error) {
	berth := h.Runner.Client
	plan, err := h.readPlan()
	if err != nil {
		return r, err
	}
	file := plan.File
	node, err := berth.Node(ctx, h.Agent.Node)
	if err != nil {
		return r, err
	}
	if err := plan.check(h.Runner, h.Path, node, ports.Ranges(file.Ranges).On(node.Labels)); err != nil {
		return r, err
	}
	now, err := h.look(ctx)
	if err != nil {
		return r, err
	}
	displaced := map[string]bool{}
	var own, others []api.Claim
	for _, c := range now.claims {
		if c.Node == node.Name && c.Process != nil && c.Process.PID == os.Getpid() {
			displaced[c.Name] = now.displacedBy(file.Ranges, c)
			own = append(own, c)
		} else {
			others = append(others, c)
		}
	}
	r.File, r.specs = h.Path, h.specs(plan)
	r.Steps = append([]runner.Step{}, group.Steps(r.specs, displaced)...)
	kept := slices.DeleteFunc(own, func(c api.Claim) bool { return r.replaces(c.Name) })
	if err := h.checkFree(r, slices.Concat(kept, others)); err != nil {
		return r, err
	}
	restarted := slices.DeleteFunc(slices.Clone(r.specs), func(s runner.Spec) bool { return !r.restarts(s.Claim.Name) })
	if err := h.Runner.CheckEnforced(ctx, node.Name, restarted, ports.Ranges(file.Ranges).On(node.Labels)); err != nil {
		return r, fmt.Errorf("%s: a workload would be stopped and not start again: %w", h.Path, err)
	}
	r.change, r.Kept = now.replaceRanges(file, others)
	r.Warnings = plan.warnings()
	r.first, _ = now.replaceRanges(file, now.claims)

	trial := r.first
	trial.DryRun = true
	if r.Applied, err = berth.Apply(ctx, trial); err != nil {
		return r, fmt.Errorf("%s: %w", h.Path, err)
	}
	// The server cannot be asked about the whole change while the programs that are about to stop still hold their numbers.
	r.Applied.Ranges = ports.Ranges(now.ranges).ChangesTo(r.change.Ranges)
	ofSources := slices.DeleteFunc(r.Applied.Effects, func(e api.Effect) bool { return e.Source == "" })
	r.Applied.Effects = slices.Concat(ofSources, ports.Effects(r.Applied.Ranges))
	return r, nil
}

// checkFree refuses new claims whose names or fixed numbers a staying claim has.
func (h Host) checkFree(r reloading, staying []api.Claim) error {
	for _, spec := range r.specs {
		want := spec.Claim
		if !r.replaces(want.Name) {
			continue
		}
		for _, c := range staying {
			if c.Name == want.Name {
				return fmt.Errorf("%s: a claim named %s exists already; rename the workload, or run: berth release %[2]s", h.Path, c.Name)
			}
			for _, p := range want.Ports {
				// The server gives a port of a range with a network its address, and judges it then.
				if in, _ := ports.Ranges(r.change.Ranges).Named(p.Range); in.Network.IsValid() {
					continue
				}
				if c.Node == want.Node && slices.ContainsFunc(c.Ports, func(held api.Port) bool { return ports.ShareNumber(p, held) }) {
					return fmt.Errorf("%s: %s: claim %s holds host port %s; choose another number, or free that one", h.Path, want.Name, c.Name, p.Span())
				}
			}
		}
	}
	return nil
}

// replaces reports whether a step makes or releases the claim.
func (r reloading) replaces(claim string) bool {
	return slices.ContainsFunc(r.Steps, func(s runner.Step) bool { return s.Claim == claim && !s.KeepsClaim })
}

func (r reloading) restarts(claim string) bool {
	return slices.ContainsFunc(r.Steps, func(s runner.Step) bool { return s.Claim == claim && s.Action == runner.Restart })
}

// carryOut narrows sources before it waits for any program, and takes numbers
// from ranges once the programs that held them have stopped.
func (h Host) carryOut(ctx context.Context, group *runner.Group, r *reloading) error {
	berth := h.Runner.Client
	if _, err := berth.Apply(ctx, r.first); err != nil {
		return fmt.Errorf("%s: %w; no workload was touched", h.Path, err)
	}
	r.Warnings = append(r.Warnings, h.awaitSources(ctx)...)
	group.Stop(r.Steps)
	_, rangeErr := berth.Apply(ctx, r.change)
	if rangeErr == nil {
		h.noteKept(r.Kept)
	}
	startErr := group.Start(ctx, r.specs, true, func([]api.Claim) {})
	if startErr != nil {
		startErr = fmt.Errorf("the rest is done, and berth up keeps trying to start:\n%w", startErr)
	}
	if ctx.Err() != nil {
		return errors.New("berth up is stopping")
	}
	return errors.Join(rangeErr, startErr)
}
