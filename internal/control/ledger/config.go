package ledger

import (
	"bytes"
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// shrinkPatience is how long a shrink may keep numbers from being granted. It
// matters only when its server dies between the two steps.
const shrinkPatience = 15 * time.Second

// config is the value of the record that versions ranges, policies and reservations.
type config struct {
	Shrink *shrink `json:"shrink,omitzero"`
	// Vacated has the numbers that a range with bans has lost, and that are in no
	// range now. The next range to have any of them gets those bans.
	Vacated map[string]api.Spans `json:"vacated,omitempty"`
}

// shrink marks numbers that are about to leave their ranges. The condition on the
// configuration stops a claim that overlooked a shrink, but not a shrink that
// overlooked a claim. So a shrink first stores this mark, which ends all
// grants of those numbers, and goes ahead only if a state that has the mark
// shows none of them held.
type shrink struct {
	ID    string    `json:"id"`
	Until time.Time `json:"until"`
	// Left is what is to remain of each range that loses anything.
	Left map[string]extent `json:"left"`
}

// extent is where a range is: which numbers, in which protocol, at which addresses of which nodes.
type extent struct {
	Ports    api.Spans    `json:"ports"`
	Nodes    api.Labels   `json:"nodes,omitempty"`
	Protocol api.Protocol `json:"protocol,omitempty"`
	Network  netip.Prefix `json:"network,omitzero"`
}

// narrows reports whether r loses a protocol or addresses.
func (e extent) narrows(r api.Range) bool {
	return e.Protocol != "" && e.Protocol != r.Protocol || !ports.Encloses(e.Network, r.Network)
}

// lost returns the numbers of r of which a node with these labels loses anything.
func (e extent) lost(r api.Range, labels api.Labels) api.Spans {
	if !labels.Matches(e.Nodes) || e.narrows(r) {
		return r.Ports
	}
	return r.Ports.Without(e.Ports)
}

// drops reports whether a port loses any of what it has in r, on a node with these labels.
func (e extent) drops(r api.Range, labels api.Labels, p api.Port) bool {
	if !labels.Matches(e.Nodes) {
		return ports.Has(r, p)
	}
	return ports.Drops(r, api.Range{Ports: e.Ports, Protocol: e.Protocol, Network: e.Network}, p)
}

// footing returns a range with only what decides whether another may have its numbers.
func footing(r api.Range) api.Range {
	return api.Range{Name: r.Name, Ports: r.Ports, Protocol: r.Protocol, Network: r.Network, ManagedBy: r.ManagedBy}
}

// leaving returns the numbers of a range that a shrink has marked on a node.
func (s *State) leaving(r api.Range, labels api.Labels) api.Spans {
	if sh := s.config.value.Shrink; sh != nil {
		if left, ok := sh.Left[r.Name]; ok {
			return left.lost(r, labels)
		}
	}
	return nil
}

// configTxn starts a change to the configuration, with this mark after it.
func (s *State) configTxn(mark *shrink) Txn {
	return s.replaceConfig(config{Shrink: mark, Vacated: s.config.value.Vacated})
}

func (s *State) replaceConfig(next config) Txn {
	var txn Txn
	txn.require(configKey(), s.config.revision)
	txn.put(configKey(), encode(next))
	return txn
}

// AbandonedShrink returns a transaction that clears an overdue mark, if there is one.
func (s *State) AbandonedShrink(now time.Time) Txn {
	if sh := s.config.value.Shrink; sh != nil && now.After(sh.Until) {
		return s.configTxn(nil)
	}
	return Txn{}
}

// Reconfigure is a request to change ranges and service policies.
type Reconfigure struct {
	api.Apply
	// ID is the same for every step of one request.
	ID string
}

// Reconfigure decides the next step of a request, and says what it changes in all.
func (s *State) Reconfigure(req Reconfigure, now time.Time) (Step, api.Applied) {
	mark := s.config.value.Shrink
	marked := mark != nil && mark.ID == req.ID
	applied, left, err := s.planConfig(req)
	bans := s.moveBans(applied.Ranges, now)
	banTxn, tooMany := bans.txn()
	applied.Bans, err = bans.moved, cmp.Or(err, tooMany)
	applied.SignInWarnings = s.signInWarnings(req.Apply, applied.Ranges, now)
	switch {
	case err != nil && marked:
		return Step{Txn: s.configTxn(nil), Err: err}, api.Applied{}
	case err != nil || req.DryRun || !marked && len(applied.Ranges)+len(applied.Services)+len(applied.Settings) == 0:
		return Step{Err: err}, applied
	case len(left) > 0 && (!marked || !bytes.Equal(encode(left), encode(mark.Left))):
		return Step{Txn: s.configTxn(&shrink{ID: req.ID, Until: now.Add(shrinkPatience), Left: left}), Again: true}, applied
	case marked:
		mark = nil
	}
	txn := s.replaceConfig(config{Shrink: mark, Vacated: bans.vacated})
	txn.Conditions, txn.Writes = append(txn.Conditions, banTxn.Conditions...), append(txn.Writes, banTxn.Writes...)
	writeChanges(&txn, KindRange, applied.Ranges)
	writeChanges(&txn, KindService, applied.Services)
	if len(applied.Settings) > 0 {
		txn.put(settingsKey(), encode(s.nextSettings(req.Apply)))
	}
	return Step{Txn: txn}, applied
}

// planConfig checks a request, and returns its changes and what is left of
// the ranges that shrink.
func (s *State) planConfig(req Reconfigure) (api.Applied, map[string]extent, error) {
	before, after, err := s.touchedRanges(req)
	if err != nil {
		return api.Applied{}, nil, err
	}
	policies, err := s.nextPolicies(req.Apply)
	if err != nil {
		return api.Applied{}, nil, err
	}
	applied := api.Applied{Ranges: ports.Changes(before, after), Services: ports.Changes(s.policies, policies)}
	applied.Settings = s.people.settings.Changes(s.nextSettings(req.Apply))
	if err := s.checkSourceNames(req.Apply, applied.Ranges); err != nil {
		return api.Applied{}, nil, err
	}
	left := map[string]extent{}
	for _, change := range applied.Ranges {
		if change.Before == nil {
			continue
		}
		var e extent
		if change.After != nil {
			e = extent{Ports: change.After.Ports, Nodes: change.After.Nodes, Protocol: change.After.Protocol, Network: change.After.Network}
		}
		// A node with just the labels that the range asks for loses the most.
		if len(e.lost(*change.Before, change.Before.Nodes)) == 0 {
			continue
		}
		if err := s.unused(*change.Before, e, sortedValues(after)); err != nil {
			return api.Applied{}, nil, err
		}
		left[change.Name] = e
	}
	return applied, left, nil
}

// touchedRanges checks the request's ranges, and returns those that it sets or
// removes, as they are and as they would be. Of the others it reads only where
// they are, so their sources cost nothing.
func (s *State) touchedRanges(req Reconfigure) (before, after map[string]api.Range, err error) {
	given, err := api.NormalizeRanges(req.Ranges)
	if err != nil {
		return nil, nil, err
	}
	before, after = map[string]api.Range{}, map[string]api.Range{}
	for _, r := range given {
		if slices.Contains(req.Remove, r.Name) {
			return nil, nil, api.Errorf(api.CodeInvalid, "range %q is both set and removed", r.Name).At("remove")
		}
		after[r.Name] = r
	}
	var all []api.Range
	for _, r := range sortedValues(s.ranges) {
		if _, set := after[r.Name]; set || req.Prune || slices.Contains(req.Remove, r.Name) {
			before[r.Name] = r
		} else {
			all = append(all, footing(r))
		}
	}
	for _, r := range given {
		all = append(all, footing(r))
	}
	_, err = api.NormalizeRanges(all)
	if e, ok := errors.AsType[*api.Error](err); ok {
		e.Field = "" // it counts ranges that the request does not have
	}
	return before, after, err
}

func (s *State) nextPolicies(req api.Apply) (map[string]api.ServicePolicy, error) {
	next := map[string]api.ServicePolicy{}
	for _, p := range req.Services {
		if err := p.Validate(); err != nil {
			return nil, err
		}
		if _, twice := next[p.Name]; twice {
			return nil, api.Errorf(api.CodeInvalid, "service %q is listed twice", p.Name).At("services")
		}
		next[p.Name] = p
	}
	for name, p := range s.policies {
		if _, given := next[name]; !given && !req.Prune && !req.PruneServices {
			next[name] = p
		}
	}
	return next, nil
}

// unused refuses to cut a range down to an extent while anything holds a
// number that it would lose. Next are the ranges that the request sets. They may
// take over the numbers of reservations and observed claims, which ask for no range by name.
func (s *State) unused(r api.Range, left extent, next ports.Ranges) error {
	verb := "shrink"
	if len(left.Ports) == 0 {
		verb = "remove"
	} else if left.narrows(r) {
		verb = "change the protocol or network of"
	} else if len(r.Ports.Without(left.Ports)) == 0 {
		verb = "narrow the nodes of"
	}
	for _, res := range sortedValues(s.reservations) {
		if s.describeReservation(res).Range == r.Name && next.Drop(r, res.port()) {
			return api.Errorf(api.CodeRangeInUse, "cannot %s range %q: reservation %q holds %d; free it first: berth reservations remove %s", verb, r.Name, res.Name, res.HostPort, res.Name)
		}
	}
	for _, n := range sortedValues(s.nodes) {
		if !r.AppliesTo(n.Labels) {
			continue
		}
		lost, dropped := left.lost(r, n.Labels), r
		if kept := ports.RangesOn(n.Node, nil); len(kept) > 0 {
			// Numbers that the node keeps may pass to another range, as when one gets its name back.
			dropped.Ports = lost
			lost = api.MergeSpans(slices.Concat(kept.Outside(lost), next.On(n.Labels).Unguarded(dropped))...)
		}
		loses := func(c api.Claim, p api.Port) bool {
			return left.drops(r, n.Labels, p) && (!c.Observed() || next.On(n.Labels).Drop(r, p))
		}
		if claim, port, held := n.firstHolder(lost, loses); held {
			return api.Errorf(api.CodeRangeInUse, "cannot %s range %q (%s): claim %q holds %d on node %s; release what holds those numbers first: berth claims --range %s",
				verb, r.Name, r.Ports, claim, port, n.Name, r.Name)
		}
		// Numbers that the range keeps, and that this node alone loses, open as a side effect.
		dropped.Ports = lost.Intersect(left.Ports)
		if live := n.unmanagedAmong(r.Protocols(), next.On(n.Labels).Unguarded(dropped)); n.Status.Firewall && !n.Labels.Matches(left.Nodes) && len(live) > 0 {
			return api.Errorf(api.CodeRangeInUse, "range %q would no longer be for node %s, which opens the program that listens there on %d to anyone; give the node the labels %s, or stop that program, or remove the range and define it anew",
				r.Name, n.Name, live[0].First, left.Nodes.Text())
		}
	}
	return nil
}

func writeChanges[T any](txn *Txn, kind Kind, list []api.Change[T]) {
	for _, change := range list {
		if change.After == nil {
			txn.delete(Key{kind, change.Name})
		} else {
			txn.put(Key{kind, change.Name}, encode(change.After))
		}
	}
}
