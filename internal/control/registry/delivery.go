package registry

import (
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// delivery applies one commit to the state, and works out who must hear of it.
// It unpacks nothing that nobody watches.
type delivery struct {
	registry *Registry
	revision int64
	hooks    []*changeHook

	events   map[*watcher]*pending
	services []string
	// nodes are those whose agents have something to do.
	nodes     []string
	everyNode bool
}

// pending is the last change of a commit that a watcher is to get, linked to
// those before it. Watchers that get the same changes share one, and its event,
// so that a thousand watches of one token cost little more than one.
type pending struct {
	before  *pending
	objects api.Objects
	removed bool

	// event and weight are of the whole chain, once [pending.gather] has run.
	event  *api.Event
	weight int
}

func (p *pending) gather(revision int64) {
	var chain []*pending
	for link := p; link != nil; link = link.before {
		chain = append(chain, link)
	}
	p.event = &api.Event{Type: api.EventChange, Revision: revision}
	for _, link := range slices.Backward(chain) {
		p.weight += weight(link.objects)
		if link.removed {
			p.event.Removed.Append(link.objects)
		} else {
			p.event.Append(link.objects)
		}
	}
}

// weight is what objects count for in a backlog: about their size in KiB, and at least one each.
func weight(objects api.Objects) int {
	total := objects.Len() - len(objects.Claims) - len(objects.Entries)
	for _, e := range objects.Entries {
		total += 1 + len(e.Networks)>>6
	}
	for _, c := range objects.Claims {
		total += claimWeight(c)
	}
	return total
}

func claimWeight(c api.Claim) int {
	const perPort, perName = 128, 32 // bytes
	size := 0
	for key, value := range c.Labels {
		size += len(key) + len(value) + perName
	}
	for i := range c.Ports {
		size += perPort + perName*len(c.Ports[i].Aliases)
	}
	return 1 + size>>10
}

func (d *delivery) apply(record ledger.Record) error {
	state := d.registry.state
	switch record.Kind {
	case ledger.KindClaim:
		return d.applyClaim(record)
	case ledger.KindNode:
		if len(d.hooks) > 0 {
			d.services = append(d.services, state.NodeServices(record.Name)...)
		}
		return d.applyFor(record, d.registry.watchers.ofNode(record.Name))
	case ledger.KindService:
		d.services = append(d.services, record.Name)
	case ledger.KindRange:
		d.everyNode = true
	case ledger.KindGrant:
		return d.applyGrant(record)
	case ledger.KindBan:
		d.everyNode = true
		return d.applyFor(record, d.registry.watchers.of(topic{kind: ledger.KindBan}))
	case ledger.KindSource, ledger.KindNetworks:
		return d.applySource(record)
	case ledger.KindReservation:
		return d.applyFor(record, d.registry.watchers.of(topic{kind: ledger.KindReservation}))
	default:
		return state.Apply(record)
	}
	return d.applyFor(record, d.registry.watchers.everyone())
}

// applyFor applies a record whose audience is the same before and after.
func (d *delivery) applyFor(record ledger.Record, audience []*watcher) error {
	if record.Deleted {
		d.tell(audience, record.Key, true)
	}
	if err := d.registry.state.Apply(record); err != nil {
		return err
	}
	d.tell(audience, record.Key, false)
	return nil
}

func (d *delivery) applyClaim(record ledger.Record) error {
	state, watchers := d.registry.state, &d.registry.watchers
	oldNode, oldService, existed := state.Placement(record.Name)
	var old api.Objects
	oldOwner := state.Owner(record.Name)
	audience := watchers.ofClaim(oldNode, oldOwner)
	if existed && len(audience) > 0 {
		state.Collect(record.Key, &old)
	}
	if err := d.applyCovered(record); err != nil {
		return err
	}
	node, service, exists := state.Placement(record.Name)
	owner := state.Owner(record.Name)
	if existed && (node != oldNode || owner != oldOwner) {
		d.nodes, d.services = append(d.nodes, oldNode), append(d.services, oldService)
		d.add(audience, old, true)
	}
	if exists {
		d.services = append(d.services, service)
		if state.RulesChanged(node, d.revision) {
			d.nodes = append(d.nodes, node)
		}
		d.tell(watchers.ofClaim(node, owner), record.Key, false)
	}
	return nil
}

// tell adds the object, as the state has it now, to the audience's events.
func (d *delivery) tell(audience []*watcher, key ledger.Key, removed bool) {
	if len(audience) > 0 {
		var objects api.Objects
		d.registry.state.Collect(key, &objects)
		d.add(audience, objects, removed)
	}
}

func (d *delivery) add(audience []*watcher, objects api.Objects, removed bool) {
	if objects.Len() == 0 {
		return
	}
	if d.events == nil {
		d.events = make(map[*watcher]*pending, len(audience))
	}
	var next *pending
	for _, w := range audience { // it lists like watchers side by side
		if before := d.events[w]; next == nil || next.before != before {
			next = &pending{before: before, objects: objects, removed: removed}
		}
		d.events[w] = next
	}
}

func (d *delivery) flush() {
	for w, p := range d.events {
		if p.event == nil {
			p.gather(d.revision)
		}
		if !w.offer(p.event, p.weight, d.registry.cfg.MaxBacklog) {
			d.registry.metrics.watchResets.Inc()
		}
	}
}

func (d *delivery) callHooks() {
	slices.Sort(d.services)
	services := slices.DeleteFunc(slices.Compact(d.services), func(name string) bool { return name == "" })
	if len(services) == 0 {
		return
	}
	for _, hook := range d.hooks {
		hook.call(services, false)
	}
}
