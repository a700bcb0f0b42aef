package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// nodeRanges finds a range by its name anywhere, and by a number only among
// those that one node has.
type nodeRanges struct {
	state *State
	node  *node
}

func (l nodeRanges) Named(name string) (api.Range, bool) {
	r, ok := l.state.ranges[name]
	return r, ok
}

func (l nodeRanges) Overlapping(span api.Span) (api.Range, bool) {
	return l.state.rangeAt(l.node, span)
}

// resolveRanges checks the range that each port names, and fills in the range
// that holds each fixed number.
func (s *State) resolveRanges(n *node, c api.Claim) error {
	for i := range c.Ports {
		p := &c.Ports[i]
		r, err := ports.RangeFor(nodeRanges{s, n}, *p)
		reason := ports.ReasonOf(err)
		switch {
		case reason == ports.UnknownRange:
			return portError(i, *p, api.CodeRangeUnknown, "%s", s.noSuchRange(p.Range))
		case !r.AppliesTo(n.Labels):
			return portError(i, *p, api.CodeRangeUnknown, "range %q is only on nodes with the labels %s, which node %s lacks; use another node or range", r.Name, r.Nodes.Text(), n.Name)
		case reason == ports.CrossesEdge && c.Observed():
			// Another system has chosen these numbers, so they are recorded as they are.
		case err != nil:
			return portError(i, *p, api.CodeInvalid, "%v", err)
		case p.Policy == api.PolicyDynamic && p.HostPort != 0:
			return portError(i, *p, api.CodeInvalid, "policy dynamic lets Berth choose, but hostPort is %d; leave one of them out", p.HostPort)
		}
		p.Range = r.Name
		if err := cmp.Or(ports.CheckGrantable(r), ports.CheckBlockEdge(r, *p)); err != nil && !c.Observed() {
			return portError(i, *p, api.CodeInvalid, "%v", err)
		}
	}
	return nil
}

// CheckRanges refuses a name that is neither a range's, nor one that a node keeps.
func (s *State) CheckRanges(names []string) error {
	for _, name := range names {
		_, known := s.ranges[name]
		for _, n := range s.recovery.nodes {
			known = known || slices.ContainsFunc(n.Status.KeptRanges, func(r api.KeptRange) bool { return r.Name == name })
		}
		if !known {
			return api.Errorf(api.CodeRangeUnknown, "%s", s.noSuchRange(fmt.Sprintf("%.60s", name))).At("ranges")
		}
	}
	return nil
}

func (s *State) noSuchRange(name string) string {
	const shown = 10
	names := slices.Sorted(maps.Keys(s.ranges))
	if len(names) == 0 {
		return "there is no range \"" + name + "\", nor any other; define it in berth.yaml, then: berth apply -f berth.yaml"
	}
	if len(names) > shown {
		names = append(names[:shown], "…")
	}
	return "there is no range \"" + name + "\"; the ranges are " + strings.Join(names, ", ")
}
