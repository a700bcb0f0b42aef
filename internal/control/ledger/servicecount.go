package ledger

import (
	"slices"

	"github.com/berth/berth/api"
)

// ServiceCount says how many claims a service has, and of how many proxies are told.
type ServiceCount struct {
	Name      string `json:"name"`
	Claims    int    `json:"claims"`
	Published int    `json:"published"`
}

// mayBeWithheld reports whether a claim can be unpublished on a node that publishes others.
func mayBeWithheld(c api.Claim) bool {
	return c.Service != "" && (!c.IsReady() || slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.Family != "" }))
}

// ServiceCounts returns those of all services, by name. It unpacks only the claims that may be withheld for reasons of their own.
func (s *State) ServiceCounts() []ServiceCount {
	withheld := map[string]int{}
	withholds := func(n *node) bool { return api.Claim{}.Withheld(n.Node) != "" }
	for _, n := range s.nodes {
		if withholds(n) {
			for e := range n.claims {
				withheld[e.service]++
			}
		}
	}
	for e := range s.doubtful {
		if !withholds(e.node) && e.claim().Withheld(e.node.Node) != "" {
			withheld[e.service]++
		}
	}
	counts := make([]ServiceCount, 0, len(s.services))
	for _, name := range s.ServiceNames() {
		claims := len(s.services[name])
		counts = append(counts, ServiceCount{name, claims, claims - withheld[name]})
	}
	return counts
}
