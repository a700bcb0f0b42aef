package ledger

import (
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// needsGrants reports whether a range has callers whom only a grant lets in.
func needsGrants(r api.Range) bool { return !slices.Contains(r.Allow, api.AnySource) }

// GrantableFilters returns filters that together find the claims that a caller may be let in to.
func (s *State) GrantableFilters(caller api.Token) (filters []api.ClaimFilter) {
	groups := caller.Groups
	if len(groups) == 0 {
		groups = []api.Group{{Ranges: caller.Ranges, Services: caller.Services}}
	}
	for _, group := range groups {
		caller.Ranges = group.Ranges
		services := group.Services
		if len(services) == 0 {
			services = []string{""}
		}
		for _, r := range s.Ranges() {
			for _, service := range services {
				f := api.ClaimFilter{Service: service, Range: r.Name}
				if (needsGrants(r) || r.Grantable > 0) && permitRange(caller, api.Grant{}, r, "") == nil && !slices.Contains(filters, f) {
					filters = append(filters, f)
				}
			}
		}
	}
	return filters
}

// LongestGrant returns for how long a caller may open a port. It is zero if the
// caller may not, or if the port is open to anyone.
func (s *State) LongestGrant(caller api.Token, c api.Claim, p api.Port) api.Duration {
	g := api.Grant{Claim: c.Name, UID: c.UID, Port: p.Name, For: api.Duration(time.Second)}
	caller, err := limitedTo(caller, c.Service, "claim")
	if err != nil || s.nodes[c.Node] == nil || checkGrant(g, c) != nil || s.permitPorts(caller, g, c) != nil {
		return 0
	}
	ranges, longest := s.rangesAround(s.nodes[c.Node], c.DockerPublishes(), p), api.MaxAccessFor
	if len(p.Allow) == 0 && !slices.ContainsFunc(ranges, needsGrants) {
		return 0
	}
	for _, r := range ranges {
		if caller.Role != api.RoleAdmin {
			longest = min(longest, r.Grantable)
		}
	}
	return longest
}
