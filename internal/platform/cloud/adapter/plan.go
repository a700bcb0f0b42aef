package adapter

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/export"
)

// step is one write. It has one of put, remove and note.
type step struct {
	// subject is whom a put is for. A cloud that refuses it still gets those of the others.
	subject api.CloudSubject
	put     []export.CloudRule
	remove  []Own
	note    string
	// closes is set for a removal, and for a put that prepares one.
	closes bool
}

func (s step) empty() bool { return len(s.put)+len(s.remove) == 0 && s.note == "" }

// shownBy reports whether a listing has the step's effect.
func (s step) shownBy(l Listing) bool {
	own := byName(l.Own)
	return (s.note == "" || s.note == l.Note) &&
		!slices.ContainsFunc(s.put, func(r export.CloudRule) bool { return !own[r.Name].is(r) }) &&
		!slices.ContainsFunc(s.remove, func(r Own) bool { return own[r.Name].Name != "" })
}

// refusal is a step that the cloud would not take.
type refusal struct {
	step
	why string
}

func byName(rules []Own) map[string]Own {
	named := make(map[string]Own, len(rules))
	for _, r := range rules {
		named[r.Name] = r
	}
	return named
}

// endedGrants returns the only step that needs no server.
func endedGrants(l Listing, now time.Time) step {
	return step{remove: slices.DeleteFunc(slices.Clone(l.Own), func(r Own) bool { return r.Until.IsZero() || r.Until.After(now) })}
}

// plan compares a listing with what is wanted. It is pure.
type plan struct {
	cloud    api.Cloud
	wanted   export.Wanted
	refusals []refusal

	// want has one rule for each name, and own what the cloud has under it.
	want map[string]export.CloudRule
	own  map[string]Own
	// borrowed are the names that rules of others have taken. Those rules do as well as Berth's.
	borrowed map[string]bool
	// outgoing rules let in something that their successor, if they have one, must not.
	// Spare ones let in only what is wanted, but under other names.
	outgoing, spare []Own
	// final is what the cloud lets in by rules that will stay. Steady adds the rules that let in nothing unwanted.
	final, steady []export.Flows
}

func newPlan(cloud api.Cloud, wanted export.Wanted, l Listing, refusals []refusal) *plan {
	p := &plan{cloud: cloud, wanted: wanted, refusals: refusals, want: map[string]export.CloudRule{}, own: byName(l.Own), borrowed: map[string]bool{}}
	var all []export.Flows
	for _, r := range wanted.Rules {
		// A security group has one rule for what several want, and it lasts as long as any does.
		if first, shared := p.want[r.Name]; !shared || wanted.Refused[first.For] != "" || wanted.Refused[r.For] == "" && !first.Until.IsZero() && r.Until.After(first.Until) {
			p.want[r.Name] = r
		}
		all = append(all, r.Flows)
	}
	for _, o := range l.Others {
		if o.Takes != "" && o.Within(all...) {
			p.borrowed[o.Takes], p.final = true, append(p.final, o.Flows)
		}
	}
	for _, r := range l.Own {
		switch next, stays := p.want[r.Name]; {
		case r.Altered:
			p.outgoing = append(p.outgoing, r)
		case stays && r.Equal(next.Flows):
			p.final = append(p.final, r.Flows)
		case stays && r.Within(next.Flows):
			p.steady = append(p.steady, r.Flows)
		case !stays && r.Within(all...):
			p.steady, p.spare = append(p.steady, r.Flows), append(p.spare, r)
		default:
			p.outgoing = append(p.outgoing, r)
		}
	}
	p.steady = append(p.steady, p.final...)
	return p
}

// next returns the next write, or an empty one. What closes comes before what opens,
// and a rule goes only once others let in those of its callers who stay.
func (p *plan) next() step {
	var unneeded []Own
	for _, r := range p.outgoing {
		if len(p.stopgaps(r)) == 0 {
			unneeded = append(unneeded, r)
		}
	}
	for _, r := range p.spare {
		if r.Within(p.final...) {
			unneeded = append(unneeded, r)
		}
	}
	if len(unneeded) > 0 {
		return step{remove: unneeded, closes: true}
	}
	for _, s := range slices.Concat(p.narrowings(), []step{p.overdue()}, p.openings()) {
		if !s.empty() && !p.refused(s) {
			return s
		}
	}
	for _, r := range slices.Concat(p.outgoing, p.spare) {
		for _, s := range p.replacements(r) {
			if !p.refused(s) {
				return s
			}
		}
	}
	return step{}
}

// replacements returns writes of which each lets one rule go. They are for a
// cloud that has refused a range's rules as a whole, beside those that they replace.
func (p *plan) replacements(r Own) []step {
	rules, closes := p.stopgaps(r), true
	if len(rules) == 0 { // it is spare
		rules, closes = slices.DeleteFunc(slices.Clone(p.wanted.Rules), func(w export.CloudRule) bool {
			_, meets := r.Intersect(w.Flows)
			return !meets || p.own[w.Name].Name != "" || p.wanted.Refused[w.For] != "" || w.Within(p.final...)
		}), false
	}
	if len(rules) == 0 || export.CheckFit(p.cloud, rules) != nil || len(rules) > 1 && p.want[r.Name].Name != "" {
		return nil
	}
	beside := steps{closes: closes}
	beside.add(r.For, export.Split(p.cloud, rules)...)
	if inPlace := rules[0]; closes && len(rules) == 1 && p.cloud != api.AWS && p.want[r.Name].Name == "" {
		inPlace.Name = r.Name
		return append(beside.list, step{subject: r.For, put: []export.CloudRule{inPlace}, closes: true})
	}
	return beside.list
}

// overdue removes the rules of grants that are gone, even where a stopgap was refused. No quota may make a grant last.
func (p *plan) overdue() step {
	live := func(r Own) bool {
		return r.For.Grant == "" || slices.ContainsFunc(p.wanted.Rules, func(w export.CloudRule) bool { return w.For == r.For })
	}
	return step{remove: slices.DeleteFunc(slices.Clone(p.outgoing), live), closes: true}
}

func (p *plan) refused(s step) bool {
	return slices.ContainsFunc(p.refusals, func(r refusal) bool {
		return slices.EqualFunc(s.put, r.put, func(a, b export.CloudRule) bool { return Own{CloudRule: a}.is(b) })
	})
}

// stopgaps returns rules for the callers who stay, and whom only an outgoing rule lets in.
func (p *plan) stopgaps(r Own) (rules []export.CloudRule) {
	for _, w := range p.wanted.Rules {
		stays, meets := r.Intersect(w.Flows)
		if !meets || stays.Within(p.steady...) {
			continue
		}
		if _, taken := p.own[w.Name]; w.Name != r.Name && (taken || !stays.Equal(w.Flows)) {
			w.Name = fmt.Sprintf("stopgap-%.6x", sha256.Sum256(fmt.Append(nil, r.Name, w.Name, stays, stays.Sources)))
		}
		w.Flows = stays
		rules = append(rules, w)
	}
	return rules
}

// narrowings returns the steps that lead to the end of the outgoing rules. They open nothing.
func (p *plan) narrowings() []step {
	steps := steps{closes: true}
	for _, r := range p.outgoing {
		rules := p.stopgaps(r)
		// A stopgap that takes the rule's own place comes last.
		if len(rules) > 1 {
			rules = slices.DeleteFunc(rules, func(s export.CloudRule) bool { return s.Name == r.Name && p.cloud != api.AWS })
		}
		if export.CheckFit(p.cloud, rules) == nil {
			steps.add(r.For, export.Split(p.cloud, rules)...)
		}
	}
	return steps.list
}

// openings returns a step for each range or grant that lacks rules.
func (p *plan) openings() []step {
	// To replace an outgoing rule outright would shut out the callers whose stopgap was refused.
	outgoing := byName(p.outgoing)
	var steps steps
	for _, r := range p.wanted.Rules {
		if r = p.want[r.Name]; !p.has(r) && p.wanted.Refused[r.For] == "" && outgoing[r.Name].Name == "" {
			steps.add(r.For, r)
		}
	}
	return steps.list
}

func (p *plan) has(r export.CloudRule) bool { return p.borrowed[r.Name] || p.own[r.Name].is(r) }

// steps gathers rules into one step for each subject, without a name twice.
type steps struct {
	closes bool
	list   []step
	index  map[api.CloudSubject]int
}

func (s *steps) add(subject api.CloudSubject, rules ...export.CloudRule) {
	if s.index == nil {
		s.index = map[api.CloudSubject]int{}
	}
	i, known := s.index[subject]
	if !known {
		i, s.list = len(s.list), append(s.list, step{subject: subject, closes: s.closes})
		s.index[subject] = i
	}
	for _, r := range rules {
		if !slices.ContainsFunc(s.list[i].put, func(o export.CloudRule) bool { return o.Name == r.Name }) {
			s.list[i].put = append(s.list[i].put, r)
		}
	}
}

// gaps returns the ranges and grants whose rules are not as they should be.
func (p *plan) gaps() (gaps []api.CloudGap) {
	note := func(subject api.CloudSubject, closing bool) {
		i := slices.IndexFunc(gaps, func(g api.CloudGap) bool { return g.CloudSubject == subject })
		if i < 0 {
			i, gaps = len(gaps), append(gaps, api.CloudGap{CloudSubject: subject, Refused: p.wanted.Refused[subject]})
		}
		gaps[i].Closing = gaps[i].Closing || closing
	}
	for _, r := range p.outgoing {
		note(r.For, true)
	}
	for _, r := range p.wanted.Rules {
		if shared := p.want[r.Name]; !p.has(shared) || !r.Equal(shared.Flows) {
			note(r.For, false)
		}
	}
	for _, subject := range slices.SortedFunc(maps.Keys(p.wanted.Refused), func(a, b api.CloudSubject) int { return cmp.Compare(a.Grant, b.Grant) }) {
		if subject.Grant != "" && !slices.ContainsFunc(p.wanted.Rules, func(r export.CloudRule) bool { return r.For == subject }) {
			note(subject, false)
		}
	}
	stuck := len(gaps) > 0 && p.next().empty()
	for i, g := range gaps {
		for _, r := range p.refusals {
			if r.subject == g.CloudSubject {
				gaps[i].Refused = cmp.Or(g.Refused, r.why)
			}
		}
		if stuck {
			gaps[i].Refused = cmp.Or(gaps[i].Refused, "it depends on a rule that is refused")
		}
	}
	return gaps
}
