package adapter

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/ports"
)

// rangePass brings Berth's ranges in line with the PortRanges, once.
type rangePass struct {
	*keeper
	objects []*portRange
	// values is nil if there are none to follow.
	values *values
	// have is what Berth has, by name.
	have map[string]api.Range
	// refusals say why an object's spec is not in force, and waits why its deletion is not.
	refusals, waits map[*portRange]error
	// differences has, by range, where Agones disagrees with Berth.
	differences map[string]error
	// changed is set once the pass has put a range into Berth.
	changed bool
}

// rangeChange is a range that an object wants, and Berth does not have.
type rangeChange struct {
	object *portRange
	want   api.Range
}

func (k *keeper) newRangePass(objects []*portRange, v *values) *rangePass {
	return &rangePass{keeper: k, objects: objects, values: v, have: map[string]api.Range{}, refusals: map[*portRange]error{}, waits: map[*portRange]error{}}
}

// refused names the objects whose specs are not in force, with the reason for the first.
func (p *rangePass) refused() (err error) {
	for _, object := range p.objects {
		switch refusal := p.refusals[object]; {
		case refusal == nil:
		case err == nil:
			err = fmt.Errorf("PortRange %s is not applied (see kubectl get portranges): %w", object.Name, refusal)
		default:
			err = fmt.Errorf("%w; nor is %s", err, object.Name)
		}
	}
	return err
}

// compare looks for differences from Agones in the ranges that Berth now has.
func (p *rangePass) compare(ctx context.Context) (err error) {
	p.differences, err = p.compareWithAgones(ctx, slices.Collect(maps.Values(p.have)))
	return err
}

func (p *rangePass) differing() (err error) {
	for _, name := range slices.Sorted(maps.Keys(p.differences)) {
		err = errors.Join(err, p.differences[name])
	}
	return err
}

// run returns an error only if Berth or Kubernetes failed. A refusal concerns one object.
func (p *rangePass) run(ctx context.Context) error {
	ranges, err := p.admin.Ranges(ctx)
	if err != nil {
		return err
	}
	p.remember(ranges...)
	if err := p.putBack(ctx); err != nil {
		return err
	}
	var changes []rangeChange
	for _, object := range p.objects {
		change, err := p.consider(ctx, object)
		if err != nil {
			return err
		}
		if change != nil {
			changes = append(changes, *change)
		}
	}
	// Together, two ranges can trade numbers. Alone, one is not held up by another's refusal.
	if len(changes) > 1 {
		if err := p.apply(ctx, changes...); !isRefusal(err) {
			return err
		}
	}
	for _, change := range changes {
		if err := p.note(change.object, p.apply(ctx, change)); err != nil {
			return err
		}
	}
	return nil
}

func (p *rangePass) remember(ranges ...api.Range) {
	for _, r := range ranges {
		p.have[r.Name] = r
	}
}

// note records a refusal, and returns any other error.
func (p *rangePass) note(object *portRange, err error) error {
	if isRefusal(err) {
		p.refusals[object] = err
		return nil
	}
	return err
}

func isRefusal(err error) bool { return err != nil && reconcile.Refused(err) }

// putBack gives Berth the ranges that it had and has lost. They go before any
// new spec, so that a spec that was refused does not get in now.
func (p *rangePass) putBack(ctx context.Context) error {
	for _, object := range p.objects {
		last := object.Status.Applied
		if last == nil || p.have[last.Name].Name != "" || object.DeletionTimestamp != nil && !slices.Contains(object.Finalizers, rangeFinalizer) {
			continue
		}
		r, err := p.admin.PutRange(ctx, *last)
		if err == nil {
			p.log.Warn("put back a range that Berth no longer had", "range", r.Name)
			p.remember(r)
			p.restored, p.changed = p.now(), true
		} else if !isRefusal(err) {
			return err
		}
	}
	return nil
}

// consider removes the range of an object that is being deleted. For any other,
// and for one whose deletion waits, it returns the change that it wants, if any.
func (p *rangePass) consider(ctx context.Context, object *portRange) (*rangeChange, error) {
	if object.DeletionTimestamp != nil {
		err := p.remove(ctx, object)
		if !isRefusal(err) {
			return nil, err
		}
		p.waits[object] = err
	}
	want, err := object.wanted()
	if err == nil {
		err = p.mayDefine(ctx, object, want)
	}
	if err != nil {
		p.refusals[object] = err
		return nil, nil
	}
	if sameJSON(p.have[want.Name], want) {
		return nil, p.own(ctx, object)
	}
	return &rangeChange{object, want}, nil
}

func (p *rangePass) mayDefine(ctx context.Context, object *portRange, want api.Range) error {
	have, exists := p.have[want.Name]
	if object.owns() {
		if len(ports.Ranges{want}.Unguarded(have)) > 0 || !have.Nodes.Matches(want.Nodes) {
			return p.checkUnused(ctx, have, want)
		}
		return nil
	}
	older := p.objects[:slices.Index(p.objects, object)]
	for _, other := range p.objects {
		if other != object && other.rangeName() == want.Name && (other.owns() || slices.Contains(older, other)) {
			return api.Errorf(api.CodeExists, "PortRange %s defines range %q already; delete one of the two", other.Name, want.Name)
		}
	}
	// The chart has always replaced the ranges that its values name.
	if exists && !sameJSON(have, want) && !fromValues(object) {
		return api.Errorf(api.CodeExists, "Berth has another range %q (%s, open to %s) that no PortRange made; choose another name, or take it over by giving this PortRange the same settings first",
			have.Name, have.Ports, have.Audience())
	}
	return nil
}

// own adds the finalizer.
func (k *keeper) own(ctx context.Context, object *portRange) error {
	if slices.Contains(object.Finalizers, rangeFinalizer) {
		return nil
	}
	object.Finalizers = append(object.Finalizers, rangeFinalizer)
	return k.savePortRange(ctx, object)
}

// apply makes all the changes or none. An object gets its finalizer before its
// range exists, but only once Berth has said that it would accept the range.
func (p *rangePass) apply(ctx context.Context, changes ...rangeChange) error {
	request := api.Apply{DryRun: true}
	for _, c := range changes {
		request.Ranges = append(request.Ranges, c.want)
	}
	if _, err := p.admin.Apply(ctx, request); err != nil {
		return err
	}
	var err error
	for _, c := range changes {
		err = errors.Join(err, p.own(ctx, c.object))
	}
	if err != nil {
		return err
	}
	request.DryRun = false
	if _, err := p.admin.Apply(ctx, request); err != nil {
		return err
	}
	p.remember(request.Ranges...)
	p.changed = true
	return nil
}

func (p *rangePass) remove(ctx context.Context, object *portRange) error {
	if !slices.Contains(object.Finalizers, rangeFinalizer) {
		return nil
	}
	// The values make such an object again, and its range must not be open in between.
	if !p.values.lists(object.rangeName()) {
		if err := p.checkUnused(ctx, p.have[object.rangeName()], api.Range{}); err != nil {
			return err
		}
		if err := p.admin.DeleteRange(ctx, object.rangeName()); err != nil {
			return err
		}
		delete(p.have, object.rangeName())
	}
	object.Finalizers = slices.DeleteFunc(object.Finalizers, func(f string) bool { return f == rangeFinalizer })
	return p.savePortRange(ctx, object)
}
