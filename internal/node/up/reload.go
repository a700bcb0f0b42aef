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
	policy policy
	edits  edits
	// away is why the servers of a cluster cannot be asked, or nil.
	away error
	// setsRanges is false if the stored ranges stay, and change and first are empty.
	setsRanges bool
	change     api.Apply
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
	ctx, cancel := context.WithTimeout(ctx, limit+serversWithin)
	defer cancel()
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
	plan, err := h.readPlan()
	if err != nil {
		return r, err
	}
	r.File, r.specs, r.policy = h.Path, h.specs(plan), policyOf(plan.File)
	var now stored
	if plan.File, now, err = h.ground(ctx, plan.File, &r); err != nil {
		return r, err
	}
	file := plan.File
	node, err := h.Runner.Node(ctx, h.Agent.Node)
	if err != nil {
		return r, err
	}
	if err := plan.check(h.Runner, h.Path, node, ports.Ranges(file.Ranges).On(node.Labels)); err != nil {
		return r, err
	}
	displaced := map[string]bool{}
	var own, others []api.Claim
	for _, c := range now.claims {
		if c.Node == node.Name && c.Process != nil && c.Process.PID == os.Getpid() || h.Runner.Holdings.Has(c.Name, c.UID) {
			displaced[c.Name] = r.setsRanges && now.displacedBy(file.Ranges, c)
			own = append(own, c)
		} else {
			others = append(others, c)
		}
	}
	r.Steps = append([]runner.Step{}, group.Steps(r.specs, displaced)...)
	if i := slices.IndexFunc(r.Steps, func(s runner.Step) bool { return s.Action != runner.Stop && !s.KeepsClaim }); i >= 0 && r.away != nil {
		return r, fmt.Errorf("%s: %s needs a new claim, and %w", h.Path, r.Steps[i].Claim, r.away)
	}
	kept := slices.DeleteFunc(own, func(c api.Claim) bool { return r.replaces(c.Name) })
	if err := h.checkFree(r, file.Ranges, slices.Concat(kept, others)); err != nil {
		return r, err
	}
	restarted := slices.DeleteFunc(slices.Clone(r.specs), func(s runner.Spec) bool { return !r.restarts(s.Claim.Name) })
	if err := h.Runner.CheckEnforced(ctx, node.Name, restarted, ports.Ranges(file.Ranges).On(node.Labels)); err != nil {
		return r, fmt.Errorf("%s: a workload would be stopped and not start again: %w", h.Path, err)
	}
	r.Warnings = append(r.Warnings, plan.warnings()...)
	if !r.setsRanges {
		return r, nil
	}
	r.change, r.Kept = now.replaceRanges(file, others)
	r.first, _ = now.replaceRanges(file, now.claims)
	final := r.change.Ranges
	r.change, r.first = r.edits.narrow(r.change, now), r.edits.narrow(r.first, now)

	trial := r.first
	trial.DryRun = true
	if r.Applied, err = h.admin().Apply(ctx, trial); err != nil {
		return r, fmt.Errorf("%s: %w", h.Path, err)
	}
	// The server cannot be asked about the whole change while the programs that are about to stop still hold their numbers.
	r.Applied.Ranges = ports.Ranges(now.ranges).ChangesTo(final)
	ofSources := slices.DeleteFunc(r.Applied.Effects, func(e api.Effect) bool { return e.Source == "" })
	r.Applied.Effects = slices.Concat(ofSources, ports.Effects(r.Applied.Ranges))
	return r, nil
}

// ground decides whether a reload sets the ranges. It returns the file with the
// ranges and sources that its workloads will have, and what is stored.
func (h Host) ground(ctx context.Context, file config.File, r *reloading) (config.File, stored, error) {
	changed := h.Cluster == nil || r.policy.Digest != h.taken().Digest
	r.setsRanges = h.setsRanges(r.policy) && (changed || len(*h.kept.Load()) > 0)
	if h.Cluster != nil {
		r.away = h.reach(ctx)
	}
	var err error
	switch {
	case r.away != nil && (r.setsRanges || changed && len(r.policy.Parts) > 0):
		err = fmt.Errorf("%s has new ranges, sources or services, and %w", h.Path, r.away)
	case r.setsRanges:
		now, err := h.look(ctx)
		r.edits = h.editsOf(file)
		return r.edits.onCluster(file, now, h.Runner.Agent.View), now, err
	case changed:
		err = h.checkJoined(r.policy)
	default:
		r.Warnings = h.movedOn()
	}
	view := h.Runner.Agent.View()
	cluster := asFile(view)
	cluster.Workloads = file.Workloads
	return cluster, stored{ranges: cluster.Ranges, claims: byName(view.Claims)}, err
}

// checkFree refuses new claims whose names or fixed numbers a staying claim has.
func (h Host) checkFree(r reloading, ranges ports.Ranges, staying []api.Claim) error {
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
				if in, _ := ranges.Named(p.Range); in.Network.IsValid() {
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
	if r.setsRanges {
		if _, err := h.admin().Apply(ctx, r.first); err != nil {
			return fmt.Errorf("%s: %w; no workload was touched", h.Path, err)
		}
		r.Warnings = append(r.Warnings, h.awaitSources(ctx)...)
	}
	group.Stop(r.Steps)
	var rangeErr error
	if r.setsRanges {
		_, rangeErr = h.admin().Apply(ctx, r.change)
	}
	if rangeErr == nil {
		h.dropSources(ctx, r.edits)
		h.noteKept(r.Kept)
		h.take(r.policy)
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
