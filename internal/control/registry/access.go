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

// PutGrant makes or replaces a grant, and reports whether it is new.
func (r *Registry) PutGrant(ctx context.Context, caller api.Token, g api.Grant) (stored api.Grant, created bool, err error) {
	g, err = g.Normalize()
	if err != nil {
		return g, false, err
	}
	// A request that is decided again must neither last longer nor reach a successor of its claim.
	now := time.Now()
	err = r.transact(ctx, func(s *ledger.State) (step ledger.Step) {
		_, exists := s.Grant(g.Name)
		step, stored = s.PutGrant(caller, g, now)
		g.UID, created = stored.UID, !exists
		return step
	})
	return stored, created, err
}

// RemoveGrant ends a grant, and returns it if there was one.
func (r *Registry) RemoveGrant(ctx context.Context, caller api.Token, name string) (removed api.Grant, err error) {
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		removed, _ = s.Grant(name)
		return s.RemoveGrant(caller, name)
	})
	return removed, err
}

// PutBan makes or replaces a ban, and reports whether it is new. Without force,
// it refuses one that shuts out all of a private range's sources.
func (r *Registry) PutBan(ctx context.Context, caller api.Token, b api.Ban, force bool) (stored api.Ban, created bool, err error) {
	b, err = b.Normalize()
	if err != nil {
		return b, false, err
	}
	var list api.NamedSource
	if len(b.From) > api.MaxSources {
		list.Networks, b.From = api.NewNetworkSet(api.Networks(b.From)...), nil
	}
	err = r.transact(ctx, func(s *ledger.State) (check ledger.Step) {
		list, check.Err = s.PlanBan(b, list.Networks, force, time.Now())
		return check
	})
	if err == nil && list.Name != "" && !visitOf(ctx).DryRun {
		b.Source, err = list.Name, r.writeSource(ctx, ledger.SourceWrite{NamedSource: list, ID: rand.Text()})
	}
	if err != nil {
		return b, false, err
	}
	err = r.transact(ctx, func(s *ledger.State) (step ledger.Step) {
		_, exists := s.Ban(b.Name)
		step, stored = s.PutBan(caller, b, time.Now())
		named, _ := s.Source(b.Source)
		stored.Source, stored.Size, created = cmp.Or(b.Source, list.Name), cmp.Or(list.Networks.Len(), named.Networks.Len()), !exists
		return step
	})
	_ = r.dropUnusedLists(ctx) // the sweep tries again
	return stored, created, err
}

// RemoveBan ends a ban, and returns it if there was one.
func (r *Registry) RemoveBan(ctx context.Context, name string) (removed api.Ban, err error) {
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		removed, _ = s.Ban(name)
		return s.RemoveBan(name)
	})
	_ = r.dropUnusedLists(ctx) // the sweep tries again
	return removed, err
}

func (r *Registry) dropUnusedLists(ctx context.Context) error {
	due := false
	if r.View(func(s *ledger.State) { due = len(s.DropUnusedList(time.Now()).Writes) > 0 }); !due {
		return nil
	}
	return r.transact(ctx, func(s *ledger.State) ledger.Step { return s.DropUnusedList(time.Now()) })
}

// mergeBanParts joins the parts of one list that an earlier release stored, if there is one.
func (r *Registry) mergeBanParts(ctx context.Context) error {
	var merge ledger.BanMerge
	due := false
	if r.View(func(s *ledger.State) { merge, due = s.PlanBanMerge(time.Now()) }); !due {
		return nil
	}
	if merge.List.Name != "" {
		if err := r.writeSource(ctx, ledger.SourceWrite{NamedSource: merge.List, ID: rand.Text(), Yields: true}); err != nil {
			return err
		}
	}
	return r.transact(ctx, func(s *ledger.State) ledger.Step { return s.MergeBans(merge) })
}

// forgetEndedAccess deletes the grants and bans whose time or claim has ended.
func (r *Registry) forgetEndedAccess(ctx context.Context) error {
	var step ledger.Step
	r.View(func(s *ledger.State) { step = s.EndedAccess(time.Now()) })
	for len(step.Writes) > 0 {
		err := r.transact(ctx, func(s *ledger.State) ledger.Step {
			step = s.EndedAccess(time.Now())
			return ledger.Step{Txn: step.Txn}
		})
		if err != nil {
			return err
		}
		for _, record := range step.Writes {
			kind := map[ledger.Kind]string{ledger.KindGrant: "grant", ledger.KindBan: "ban"}[record.Kind]
			r.cfg.Log.Info(kind+" ended", kind, record.Name)
		}
	}
	return nil
}

// EndGrantsOf removes the grants of a token or a person, and returns them.
func (r *Registry) EndGrantsOf(ctx context.Context, owner string) (ended []api.Grant, err error) {
	for {
		var part []api.Grant
		err := r.transact(ctx, func(s *ledger.State) ledger.Step {
			step := s.EndGrantsOf(owner)
			part = part[:0]
			for _, record := range step.Writes {
				g, _ := s.Grant(record.Name)
				part = append(part, g)
			}
			return step
		})
		if err != nil || len(part) == 0 {
			return ended, err
		}
		ended = append(ended, part...)
	}
}

// applyGrant tells the agents of the grant's nodes, and of its former nodes.
func (d *delivery) applyGrant(record ledger.Record) error {
	state := d.registry.state
	tell := func(removed bool) {
		topics := []topic{{kind: ledger.KindGrant}}
		for _, node := range state.GrantNodes(record.Name) {
			d.nodes, topics = append(d.nodes, node), append(topics, topic{kind: ledger.KindGrant, node: node})
		}
		d.tell(d.registry.watchers.of(topics...), record.Key, removed)
	}
	tell(true)
	err := state.Apply(record)
	tell(false)
	return err
}

// applyCovered applies a claim's record. A node gets a service's grants with its
// first claim that they cover, and loses them with its last.
func (d *delivery) applyCovered(record ledger.Record) error {
	state := d.registry.state
	if !state.HasServiceGrants() {
		return state.Apply(record)
	}
	oldNode, oldService, _ := state.Placement(record.Name)
	had := state.ServiceGrantsOn(oldService, oldNode)
	if err := state.Apply(record); err != nil {
		return err
	}
	tell := func(node, grant string, removed bool) {
		d.tell(d.registry.watchers.of(topic{kind: ledger.KindGrant, node: node}), ledger.Key{Kind: ledger.KindGrant, Name: grant}, removed)
	}
	kept := state.ServiceGrantsOn(oldService, oldNode)
	for _, grant := range had {
		if !slices.Contains(kept, grant) {
			tell(oldNode, grant, true)
		}
	}
	node, _, _ := state.Placement(record.Name)
	for _, grant := range state.GrantsOnlyFor(record.Name) {
		if node != oldNode || !slices.Contains(had, grant) {
			tell(node, grant, false)
		}
	}
	return nil
}
