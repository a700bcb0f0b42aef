package registry

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/ports"
)

// Confirmation says what this server has heard from a node's agent.
func (r *Registry) Confirmation(node string) ledger.Confirmation {
	r.agents.mu.Lock()
	defer r.agents.mu.Unlock()
	now := time.Now()
	p, quiet := r.agents.quiet(node, time.Time{}, now)
	c := ledger.Confirmation{Now: now, Heard: p != nil, Quiet: quiet, Silent: quiet > r.takeoverAfter()}
	if p != nil {
		c.Agent, c.Revision, c.Queued = p.agent, p.confirmed, p.queued
	}
	if len(c.Queued) > api.MaxQueued {
		c.Revision = 0 // the list is cut off, so any claim may be on it
	}
	return c
}

// WithStatus sets the status of each claim.
func (r *Registry) WithStatus(claims []api.Claim) {
	for part := range slices.Chunk(claims, scanStep) {
		r.View(func(s *ledger.State) {
			for i, c := range part {
				part[i].Status = new(s.ClaimStatus(c, r.Confirmation(c.Node)))
			}
		})
	}
}

// rangesOn returns a node's ranges, among those named if any are.
func rangesOn(n api.Node, all []api.Range, names []string) []api.Range {
	return slices.DeleteFunc(ports.RangesOn(n, all), func(r api.Range) bool { return len(names) > 0 && !slices.Contains(names, r.Name) })
}

// Enforcement says whether a node enforces the named ranges, or with none, all that it has.
func (r *Registry) Enforcement(node string, ranges ...string) (e api.Enforcement) {
	r.View(func(s *ledger.State) {
		n, _ := s.Node(node)
		e = s.NodeEnforcement(node, rangesOn(n, s.Ranges(), ranges), r.revision, r.Confirmation(node))
	})
	return e
}

// WithEnforcement adds to each range's usage on how many nodes it is not enforced.
func (r *Registry) WithEnforcement(usage []api.Usage, onlyNode string) {
	var nodes []api.Node
	r.View(func(s *ledger.State) { nodes = s.Nodes() })
	for _, n := range nodes {
		if onlyNode != "" && n.Name != onlyNode {
			continue
		}
		confirmed := r.Confirmation(n.Name)
		r.View(func(s *ledger.State) {
			for i, u := range usage {
				each, _ := s.Range(u.Range)
				if !each.AppliesTo(n.Labels) {
					continue
				}
				// A change that is on its way to a live agent is no trouble.
				if e := s.NodeEnforcement(n.Name, []api.Range{each}, 0, confirmed); e.Firewall != api.Enforced {
					usage[i].NotEnforced++
					if e.Firewall == api.Unknown {
						usage[i].Unknown++
					}
					// A node that is known to be open says more than a silent one.
					if firstKnown := e.Firewall != api.Unknown && usage[i].NotEnforced-usage[i].Unknown == 1; u.Reason == "" || firstKnown {
						usage[i].Reason = e.Reason
					}
				}
			}
		})
	}
}

// Wait returns once the agents concerned have confirmed all that was stored
// before the call, or when w.For has passed.
func (r *Registry) Wait(ctx context.Context, caller api.Token, w api.Wait) (api.Waited, error) {
	nodes, look, err := r.concerned(ctx, caller, w)
	if err != nil {
		return api.Waited{}, err
	}
	done := func(e api.Enforcement) bool { return e.Firewall == api.Enforced || e.Settled && w.UntilSettled }
	lagging := slices.DeleteFunc(slices.Clone(nodes), func(node string) bool { return done(look(node)) })
	deadline := time.Now().Add(time.Duration(w.For))
	for rest := lagging; len(rest) > 0 && time.Now().Before(deadline) && ctx.Err() == nil; {
		r.askToConfirm(slices.DeleteFunc(slices.Clone(rest), func(node string) bool { return look(node).Settled }))
		// An agent that was between two watches has missed the question, so it is repeated.
		again, cancel := context.WithTimeout(ctx, min(time.Second, time.Until(deadline)))
		for len(rest) > 0 && r.awaitBeat(again, rest[0], forClouds(w), func() bool { return done(look(rest[0])) }) {
			rest = rest[1:]
		}
		cancel()
	}
	waited := api.Waited{Nodes: len(nodes), Lagging: []api.NodeEnforcement{}}
	for _, node := range nodes {
		e := look(node)
		if caveat := e.Caveat(); caveat != "" && len(waited.Caveats) < api.MaxCaveats {
			waited.Caveats = append(waited.Caveats, caveat)
		}
		if e.Firewall != api.Enforced {
			waited.Lagging = append(waited.Lagging, api.NodeEnforcement{Node: node, Enforcement: e})
		}
	}
	return waited, r.Ready()
}

func forClouds(w api.Wait) bool { return w.Cloud || w.Grant != "" }

// concerned returns the nodes that a wait is for, and how to look at one.
func (r *Registry) concerned(ctx context.Context, caller api.Token, w api.Wait) (nodes []string, look func(string) api.Enforcement, err error) {
	var claim api.Claim
	var samples map[string]api.Claim
	var upTo int64
	var ranges []api.Range
	var unknown error
	var question ledger.CloudQuestion
	byName := map[string]api.Node{}
	err = r.Read(ctx, func(s *ledger.State) {
		upTo, ranges, unknown = r.revision, s.Ranges(), s.CheckRanges(w.Ranges)
		question = s.AskClouds(w.Grant, nil)
		switch {
		case w.Claim != "":
			claim, _ = s.Claim(w.Claim)
			nodes = []string{claim.Node}
			if port, found := claim.Port(w.Port); found && w.Port != "" {
				claim.Ports = []api.Port{port}
			} else if w.Port != "" {
				unknown = api.Errorf(api.CodeInvalid, "claim %q has no port %.63q", w.Claim, w.Port).At("port")
			}
		case w.Service != "":
			samples = s.ServiceSamples(w.Service, w.Port)
			nodes = slices.DeleteFunc(slices.Sorted(maps.Keys(samples)), func(node string) bool { return !caller.AllowsNode(node) })
		case w.Node != "":
			byName[w.Node], _ = s.Node(w.Node)
			nodes = []string{w.Node}
		default:
			for _, n := range s.Nodes() {
				if caller.AllowsNode(n.Name) && (len(w.Ranges) == 0 || len(rangesOn(n, ranges, w.Ranges)) > 0) {
					nodes, byName[n.Name] = append(nodes, n.Name), n
				}
			}
		}
	})
	look = func(node string) (e api.Enforcement) {
		confirmed := r.Confirmation(node)
		r.View(func(s *ledger.State) {
			subject, found := samples[node]
			if w.Claim != "" {
				subject = claim
			}
			q := question
			if w.Claim != "" || found && s.Owner(subject.Name) != "" {
				e = s.ClaimEnforcement(subject, confirmed)
				for _, p := range subject.Ports {
					q.Ranges = append(q.Ranges, p.Range)
				}
			} else {
				own := rangesOn(byName[node], ranges, w.Ranges)
				e, q.Ranges = s.NodeEnforcement(node, own, upTo, confirmed), ports.Ranges(own).Names()
			}
			if forClouds(w) {
				e = s.WithClouds(e, node, q, confirmed.Now)
			}
		})
		return e
	}
	if err == nil && w.Claim != "" && claim.Name == "" {
		err = api.Errorf(api.CodeNotFound, "claim %.253q has been released", w.Claim)
	}
	return nodes, look, cmp.Or(err, unknown)
}

// awaitBeat looks at a condition after each heartbeat of a node, and reports
// whether it came to hold before ctx ended. With clouds it also looks after
// each commit, since that is how their adapters report.
func (r *Registry) awaitBeat(ctx context.Context, node string, clouds bool, holds func() bool) bool {
	for {
		next := r.agents.nextBeat(node)
		var commit <-chan struct{}
		if clouds {
			_, commit = r.progress.get()
		}
		if holds() {
			return true
		}
		select {
		case <-next:
		case <-commit:
		case <-ctx.Done():
			return false
		}
	}
}
