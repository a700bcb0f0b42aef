package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// worstOf sums up the enforcement of something on several nodes.
type worstOf struct {
	api.Enforcement
	// nodes counts all, and alike those in the worst state.
	nodes, alike int
}

func (w *worstOf) add(e api.Enforcement) {
	rank := func(e api.Enforcement) int {
		return slices.Index([]api.FirewallState{api.Enforced, api.Pending, api.Unknown, api.Unguarded}, e.Firewall)
	}
	if w.nodes++; rank(e) > rank(w.Enforcement) {
		w.Enforcement, w.alike = e, 0
	}
	if e.Firewall == w.Firewall {
		w.alike++
	}
}

func (w worstOf) status() api.AccessStatus {
	switch {
	case w.Firewall == api.Enforced:
		w.Reason = ""
	case w.nodes > 1:
		w.Reason = fmt.Sprintf("on %d of %d nodes: %s", w.alike, w.nodes, w.Reason)
	}
	return api.AccessStatus{State: api.AccessState(w.Firewall), Reason: w.Reason}
}

// GrantStatus says whether the kernels and the clouds have a grant, and names the ranges in which it opens ports.
// Bannable is false if it opens a port where no ban is enforced.
func (s *State) GrantStatus(g api.Grant, confirmed func(node string) Confirmation) (status api.AccessStatus, in []string, bannable bool) {
	bannable = true
	var worst worstOf
	var caveat string
	ranges, question := map[string]bool{}, s.AskClouds(g.Name, nil)
	for _, c := range sortedValues(s.GrantSamples(g)) {
		question.Ranges = nil
		for _, p := range c.Ports {
			ranges[p.Range], question.Ranges = true, append(question.Ranges, p.Range)
		}
		heard := confirmed(c.Node)
		e := s.ClaimEnforcement(c, heard)
		bannable = bannable && e.Firewall != api.Unguarded
		e = s.WithClouds(e, c.Node, question, heard.Now)
		worst.add(e)
		caveat = cmp.Or(caveat, e.Caveat())
	}
	if worst.nodes == 0 {
		return api.AccessStatus{State: api.AccessIdle, Reason: s.whyIdle(g)}, nil, bannable
	}
	status = worst.status()
	status.Reason = cmp.Or(status.Reason, caveat)
	return status, slices.Sorted(maps.Keys(ranges)), bannable
}

// whyIdle says why a grant opens nothing.
func (s *State) whyIdle(g api.Grant) string {
	var covered, named bool
	for e := range s.services[g.Service] {
		if slices.Contains(g.Tenants, e.tenant()) {
			_, has := e.claim().Port(g.Port)
			if covered, named = true, has || g.Port == ""; named {
				break
			}
		}
	}
	switch {
	case g.Service != "" && len(s.services[g.Service]) == 0:
		return fmt.Sprintf("service %s has no claim now", g.Service)
	case g.Service != "" && !covered:
		return fmt.Sprintf("service %s has only claims of other owners than when the grant was made", g.Service)
	case g.Service != "" && !named:
		return fmt.Sprintf("no claim that it covers has a port %q", g.Port)
	case len(g.Ranges) > 0:
		return "no port that it could open is in its ranges, " + strings.Join(g.Ranges, ", ")
	}
	return "no port that it could open is in a range"
}

// BanStatuses returns a function that says whether the kernels have a ban. It
// looks at the nodes once for each range, and is good until the State changes.
func (s *State) BanStatuses(confirmed func(node string) Confirmation) func(api.Ban) api.AccessStatus {
	type reach struct {
		worstOf
		// revision is how far all nodes have come, and slowest one that has come no further.
		revision int64
		slowest  string
	}
	all, byRange := s.Ranges(), map[string]*reach{}
	reachOf := func(rangeName string) *reach {
		r := &reach{revision: math.MaxInt64}
		for _, n := range s.Nodes() {
			ranges := slices.DeleteFunc(ports.RangesOn(n, all), func(r api.Range) bool { return rangeName != "" && r.Name != rangeName })
			if len(ranges) == 0 {
				continue
			}
			c := confirmed(n.Name)
			r.add(s.NodeEnforcement(n.Name, ranges, 0, c))
			if c.Revision < r.revision {
				r.revision, r.slowest = c.Revision, n.Name
			}
		}
		return r
	}
	return func(b api.Ban) api.AccessStatus {
		if byRange[b.Range] == nil {
			byRange[b.Range] = reachOf(b.Range)
		}
		r := byRange[b.Range]
		_, defined := s.ranges[b.Range]
		switch {
		case r.nodes == 0 && b.Range != "" && !defined:
			return api.AccessStatus{State: api.AccessIdle, Reason: fmt.Sprintf("there is no range %q, so it holds nowhere", b.Range)}
		case r.nodes == 0:
			return api.AccessStatus{State: api.AccessIdle, Reason: "no node has a range that it is for"}
		case r.Firewall == api.Enforced && r.revision < s.access.bans[b.Name].revision:
			return api.AccessStatus{State: api.AccessState(api.Pending), Reason: fmt.Sprintf("the agent of node %s has not confirmed it yet", r.slowest)}
		}
		return r.status()
	}
}
