package explain

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/export"
)

// Cloud is a firewall in front of a node, with its adapter's last report.
type Cloud struct {
	api.Adapter
	// Lag says why it is not known to have a grant, or with "" a range. It is "" if it has.
	Lag func(grant, rangeName string) string
}

// addCloud says what a cloud does with a packet for a range, before the node sees it.
func (f Facts) addCloud(e *api.Explanation, c Cloud, q api.Question) {
	name, from := c.Cloud.Firewall, q.From.Unmap()
	policy := export.Policy{Ranges: []api.Range{*e.Range}, Sources: f.Sources, Nodes: map[string]api.Node{f.Node.Name: f.Node}, Labels: c.Cloud.Labels, All: c.Cloud.AllRanges}
	for _, g := range f.Grants {
		policy.Grants = append(policy.Grants, firewall.Hold(g, slices.Values(f.Claims))...)
	}
	wanted := policy.For(c.Cloud.Cloud)
	rules := wanted.Rules
	own := slices.IndexFunc(rules, func(r export.CloudRule) bool { return r.Has(q.Protocol, q.Port, q.From) })
	wider := slices.IndexFunc(c.Cloud.Wider, func(w api.WiderRule) bool {
		if len(w.Sources) == 0 || len(w.Sources) == api.MaxWiderSources { // it may have any caller
			w.Sources = api.Networks([]api.Source{api.AnySource})
		}
		return export.Flows{Protocol: w.Protocol, Ports: w.Ports, Sources: w.Sources}.Has(q.Protocol, q.Port, q.From)
	})
	grant := ""
	for _, g := range f.Grants {
		if own >= 0 && rules[own].For == api.GrantInCloud(g.Name) {
			grant = g.Name
		}
	}
	switch lag := c.Lag(grant, e.Range.Name); {
	case wider >= 0:
		e.Caveats = append(e.Caveats, fmt.Sprintf("in %s, %s", name, c.Cloud.Wider[wider]))
	case lag != "" && e.Allowed && e.Outcome != api.OutcomeUnknown:
		e.Outcome, e.Why = api.OutcomeUnknown, fmt.Sprintf("not known, since %s. At the node: %s", lag, e.Why)
	case lag != "":
		e.Caveats = append(e.Caveats, lag)
	case own >= 0:
		e.Caveats = append(e.Caveats, fmt.Sprintf("%s lets it in, for %s", name, rules[own].For))
	case !e.Allowed:
	case len(wanted.Ranges) == 0 || export.Inside(netip.PrefixFrom(from, from.BitLen())):
		// The adapter reports no rules of others for a range that it does not keep, and few for a network's inside.
		e.Caveats = append(e.Caveats, fmt.Sprintf("%s has no rule of Berth's for it, so it gets in only by somebody else's", name))
	default:
		e.Allowed, e.Outcome = false, api.OutcomeDropped
		e.Why = fmt.Sprintf("dropped by %s, which has no rule for it. At the node: %s", name, e.Why)
		e.Caveats = append(e.Caveats, "a rule that berth-cloud does not see, such as one in another security group or for another tag, may still let it in")
	}
}
