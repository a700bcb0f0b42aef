package registry

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// Apply changes named sources, ranges and service policies. It checks all before
// it changes any, and stores the sources before the ranges that use them.
func (r *Registry) Apply(ctx context.Context, a api.Apply) (applied api.Applied, err error) {
	if a.Sources, err = api.NormalizeSources(a.Sources); err != nil {
		return applied, err
	}
	if a.Ranges, err = api.NormalizeRanges(a.Ranges); err != nil {
		return applied, err
	}
	if a.Settings, err = a.Normalize(); err != nil {
		return applied, err
	}
	var plan ledger.SourcePlan
	var refusal error
	err = r.Read(ctx, func(s *ledger.State) {
		if plan, refusal = s.PlanSources(a, time.Now()); len(plan.Write) > 0 {
			trial := ledger.Reconfigure{Apply: a}
			trial.DryRun = true
			step, _ := s.Reconfigure(trial, time.Now())
			refusal = cmp.Or(step.Err, refusal)
		}
	})
	if err != nil {
		return applied, giveUp(err)
	} else if refusal != nil {
		return applied, refusal
	}
	if a.DryRun || visitOf(ctx).DryRun {
		plan.Write, plan.Remove = nil, nil
	} else {
		a.Sources = nil // a range may name only what is still stored when it is written
	}
	for _, source := range plan.Write {
		if err := r.writeSource(ctx, ledger.SourceWrite{NamedSource: source, ID: rand.Text()}); err != nil {
			return applied, err
		}
	}
	applied, err = r.reconfigure(ctx, ledger.Reconfigure{Apply: a})
	applied.Sources, applied.Effects = plan.Changes, plan.Effects
	for _, name := range plan.Remove {
		if err == nil {
			err = r.transact(ctx, func(s *ledger.State) ledger.Step { return s.RemoveSource(name, time.Now()) })
		}
	}
	return applied, err
}

// writeSource takes as many steps as the change needs. Each has the registry's patience to itself.
func (r *Registry) writeSource(ctx context.Context, w ledger.SourceWrite) error {
	keepingUp := true
	for again := true; again && !visitOf(ctx).DryRun; w.Begun = true {
		err := r.transact(ctx, func(s *ledger.State) ledger.Step {
			step := s.WriteSource(w, time.Now())
			again, step.Again = step.Again, false
			return step
		})
		if api.CodeOf(err) == api.CodeUnavailable && w.Begun {
			return api.Errorf(api.CodeOutcomeUnknown, "source %q is stored only in part; repeat this: %v", w.Name, err)
		} else if err != nil {
			return err
		}
		keepingUp = keepingUp && again && r.letAgentsFollow(ctx)
	}
	return nil
}

// letAgentsFollow lets the agents catch up, so that a release does not queue behind
// the rest of a long list. It reports false if one is too slow to wait for.
func (r *Registry) letAgentsFollow(ctx context.Context) bool {
	const patience = time.Second
	began := time.Now()
	_, err := r.Wait(ctx, api.Token{Role: api.RoleAdmin}, api.Wait{For: api.Duration(patience), UntilSettled: true})
	return err == nil && time.Since(began) < patience
}

// RefreshSource stores what fetch makes of a source that is due, unless another server
// is at it. The others leave it alone for a while, and a new definition voids the result.
func (r *Registry) RefreshSource(ctx context.Context, name string, alone time.Duration, fetch func(api.NamedSource) api.NamedSource) error {
	w := ledger.SourceWrite{ID: rand.Text()}
	err := r.transact(ctx, func(s *ledger.State) ledger.Step {
		step := s.BeginRefresh(name, w.ID, time.Now(), time.Now().Add(alone))
		w.NamedSource, _ = s.Source(name)
		w.Begun = len(step.Writes) > 0
		return step
	})
	if err != nil || !w.Begun {
		return err
	}
	w.NamedSource = fetch(w.NamedSource)
	return r.writeSource(ctx, w)
}

// RemoveSource removes a source that nothing uses, and reports whether there was one.
// Pruning does not ask the claims: a file that drops a source must shut its callers out.
func (r *Registry) RemoveSource(ctx context.Context, name string) (existed bool, err error) {
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		if _, existed = s.Source(name); existed {
			if err := s.CheckUnclaimed(name); err != nil {
				return ledger.Step{Err: err}
			}
		}
		return s.RemoveSource(name, time.Now())
	})
	return existed, err
}

// applySource tells the watchers of bans what a record changes of a named source.
func (d *delivery) applySource(record ledger.Record) error {
	state, audience := d.registry.state, d.registry.watchers.of(topic{kind: ledger.KindBan})
	name, shard, _ := ledger.ShardAt(record.Key)
	was, existed := state.Source(name)
	if err := state.Apply(record); err != nil {
		return err
	}
	is, exists := state.Source(name)
	d.everyNode = d.everyNode || state.AccessChanged(d.revision)
	switch {
	case record.Kind == ledger.KindSource && exists:
		d.add(audience, api.Objects{Sources: []api.NamedSource{is.Header()}}, false)
	case record.Kind == ledger.KindSource && existed:
		d.add(audience, api.Objects{Sources: []api.NamedSource{was.Header()}}, true)
	case exists && len(audience) > 0:
		added, removed := api.DiffShards(was.Networks.Shard(shard), is.Networks.Shard(shard))
		if len(added) > 0 {
			d.add(audience, api.Objects{Entries: []api.Entries{{Source: name, Networks: added}}}, false)
		}
		if len(removed) > 0 {
			d.add(audience, api.Objects{Entries: []api.Entries{{Source: name, Networks: removed}}}, true)
		}
	}
	return nil
}

// sourceParts divides sources for a snapshot. The parts share the sources' memory.
func sourceParts(sources []api.NamedSource) (parts []api.Objects) {
	const shardsPerPart = 16
	var headers []api.NamedSource
	var entries []api.Entries
	for _, source := range sources {
		headers = append(headers, source.Header())
		for i := range api.NetworkShards {
			if networks := source.Networks.Shard(i); len(networks) > 0 {
				entries = append(entries, api.Entries{Source: source.Name, Networks: networks})
			}
		}
	}
	if len(headers) > 0 {
		parts = append(parts, api.Objects{Sources: headers})
	}
	for chunk := range slices.Chunk(entries, shardsPerPart) {
		parts = append(parts, api.Objects{Entries: chunk})
	}
	return parts
}
