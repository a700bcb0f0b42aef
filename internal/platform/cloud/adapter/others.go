package adapter

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/export"
)

// widerRules returns the rules of others that let callers reach a range which it does not allow.
// Nearly every network has a rule for its own inside, so that counts only where it makes one of Berth's pointless.
func widerRules(wanted export.Wanted, others []Other) (wider []api.WiderRule) {
	everybody := api.Networks([]api.Source{api.AnySource})
	for _, r := range wanted.Ranges {
		allowed := export.Flows{Protocol: r.Range().Protocols(), Ports: r.Ports, Sources: r.Sources, To: r.Destinations()}
		whole := allowed
		whole.Sources = everybody
		for _, o := range others {
			if o.Unlisted {
				o.Sources = everybody
			}
			common, meets := whole.Intersect(o.Flows)
			if !meets || o.Denies {
				continue
			}
			w := api.WiderRule{Name: o.Name, Range: r.Name, Protocol: common.Protocol, Ports: common.Ports}
			for _, source := range o.Sources {
				common.Sources = []netip.Prefix{source}
				if len(w.Sources) < api.MaxWiderSources && !common.Within(allowed) && (!export.Inside(source) || slices.ContainsFunc(r.Sources, source.Overlaps)) {
					w.Sources = append(w.Sources, source)
				}
			}
			if len(w.Sources) == 0 {
				continue
			}
			if o.Unlisted {
				w.Sources = nil
			}
			wider = append(wider, w)
		}
	}
	return wider
}

// deniedGrants returns the grants that a rule of somebody else's beats.
func deniedGrants(wanted export.Wanted, others []Other) (gaps []api.CloudGap) {
	for _, o := range others {
		for _, r := range wanted.Rules {
			if !o.Denies || r.For.Grant == "" {
				continue
			}
			gap := api.CloudGap{CloudSubject: r.For, Refused: fmt.Sprintf("rule %s, which is not Berth's, denies it first", o.Name)}
			if _, meets := r.Intersect(o.Flows); meets && !slices.Contains(gaps, gap) {
				gaps = append(gaps, gap)
			}
		}
	}
	return gaps
}
