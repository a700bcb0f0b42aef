package replica

import (
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Grants returns all grants, each with its claims.
func (s *State) Grants() (access firewall.Access) {
	for _, g := range s.View.Grants {
		access.Grants = append(access.Grants, s.held(g)...)
	}
	return access
}

func (s *State) held(g api.Grant) []firewall.HeldGrant {
	if g.Service == "" {
		return []firewall.HeldGrant{{Grant: g, Holder: s.View.Claims[g.Claim]}}
	}
	return firewall.Hold(g, maps.Values(s.View.Claims))
}

// changedAccess returns what an event that View has applied means for grants and bans.
func (s *State) changedAccess(e api.Event) firewall.Access {
	access := firewall.Access{Bans: e.Bans}
	for _, b := range e.Removed.Bans {
		access.RemovedBans = append(access.RemovedBans, b.Name)
	}
	unindexed := e.Grants
	if s.grantsOf == nil {
		s.grantsOf, unindexed = map[string]map[string]bool{}, slices.Collect(maps.Values(s.View.Grants))
	}
	for _, g := range e.Removed.Grants {
		access.RemovedGrants = append(access.RemovedGrants, g.Name)
		if delete(s.grantsOf[g.Claim], g.Name); len(s.grantsOf[g.Claim]) == 0 {
			delete(s.grantsOf, g.Claim)
		}
	}
	for _, g := range unindexed {
		if s.grantsOf[g.Claim] == nil {
			s.grantsOf[g.Claim] = map[string]bool{}
		}
		s.grantsOf[g.Claim][g.Name] = true
	}
	if e.Type == api.EventSnapshot {
		return access // the rules are made anew
	}
	for _, g := range e.Grants {
		access.Grants = append(access.Grants, s.held(g)...)
	}
	for _, c := range slices.Concat(e.Removed.Claims, e.Claims) {
		// A released claim keeps only its name, which no grant covers.
		holder := s.View.Claims[c.Name]
		holder.Name = c.Name
		for _, names := range []map[string]bool{s.grantsOf[c.Name], s.grantsOf[""]} {
			for name := range names {
				access.Grants = append(access.Grants, firewall.HeldGrant{Grant: s.View.Grants[name], Holder: holder})
			}
		}
	}
	return access
}
