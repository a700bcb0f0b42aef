package explain

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Gates judges sources at the ranges, whatever the node and the port.
type Gates struct {
	rules *firewall.Rules
	// around returns the bans that may have a say for an address.
	around func(netip.Addr) []api.Ban
}

// NewGates makes the rules of a node that has every range.
func NewGates(ranges []api.Range, sources api.NamedSources, around func(netip.Addr) []api.Ban) Gates {
	ranges = slices.Clone(ranges)
	for i := range ranges {
		ranges[i].Nodes = nil
	}
	rules := firewall.NewRules(api.Node{}, ranges, nil)
	rules.Sources = sources
	return Gates{rules, around}
}

// Judge returns the verdict of each of the named ranges on a source.
func (g Gates) Judge(source netip.Addr, ranges []string) (verdicts []firewall.SourceVerdict) {
	bans := g.around(source)
	g.rules.UpdateAccess(firewall.Access{Bans: bans})
	for _, name := range ranges {
		verdicts = append(verdicts, g.rules.JudgeSource(name, source))
	}
	for _, b := range bans {
		g.rules.UpdateAccess(firewall.Access{RemovedBans: []string{b.Name}})
	}
	return verdicts
}

// Beaten says how bans and the ranges' deny bear on a grant in its ranges. Why is
// empty if they do not, and wholly is set if they leave nobody. Within gives
// addresses of a network that may be banned when its first is not.
func (g Gates) Beaten(grant api.Grant, ranges []string, within func(netip.Prefix) []netip.Addr) (why string, wholly bool) {
	wholly = true
	for _, network := range api.Networks(grant.From) {
		for i, address := range append([]netip.Addr{network.Addr()}, within(network)...) {
			for _, v := range g.Judge(address, ranges) {
				if v.ShutOut() && why == "" {
					why = v.Why()
				}
				wholly = wholly && (i > 0 || v.ShutOut() && v.Source.Bits() <= network.Bits())
			}
		}
	}
	return why, wholly && why != ""
}
