package server

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/explain"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/web"
)

func (s *Server) doors(c *call) (web.Doors, error) {
	from := s.originOf(c.r)
	doors := web.Doors{Address: from.address, Proxy: from.disbelieved, Items: []web.ClaimDoors{}}
	claims, err := s.grantableClaims(c)
	if err != nil {
		return doors, err
	}
	doors.Next = claims.Next
	s.registry.View(func(state *ledger.State) {
		gates := gatesOf(state)
		for _, claim := range claims.Items {
			if ports := s.doorsOf(state, gates, c.caller, from, claim); len(ports) > 0 {
				doors.Items = append(doors.Items, web.ClaimDoors{Name: claim.Name, UID: claim.UID, Service: claim.Service, Node: claim.Node, Ports: ports})
			}
		}
	})
	return doors, nil
}

// grantableClaims returns a page of the claims with a port in a range that the
// caller may open for their service. It asks for each such pair, since among
// many claims a page of all might have none of the caller's.
func (s *Server) grantableClaims(c *call) (merged api.List[api.Claim], err error) {
	limit, err := c.limit()
	if err != nil {
		return merged, err
	}
	var filters []api.ClaimFilter
	if err := s.registry.Read(c.r.Context(), func(state *ledger.State) { filters = state.GrantableFilters(c.caller) }); err != nil {
		return merged, err
	}
	for _, f := range filters {
		f.Search = c.param("search")
		part, err := s.registry.Claims(c.r.Context(), c.caller, f, c.param("after"), limit+1)
		if err != nil {
			return merged, err
		}
		merged.Items = append(merged.Items, part.Items...)
	}
	slices.SortFunc(merged.Items, func(a, b api.Claim) int { return cmp.Compare(a.Name, b.Name) })
	return cutPage(c, slices.CompactFunc(merged.Items, func(a, b api.Claim) bool { return a.Name == b.Name }), func(claim api.Claim) string { return claim.Name })
}

func (s *Server) doorsOf(state *ledger.State, gates explain.Gates, caller api.Token, from origin, claim api.Claim) (doors []web.Door) {
	node, _ := state.Node(claim.Node) // an unknown node has no address to dial
	access, now := web.AccessTo(claim, node, nil), time.Now()
	own := slices.DeleteFunc(state.Grants(claim.Name, "", now), func(g api.Grant) bool { return g.Owner != caller.Name })
	for i, p := range claim.Ports {
		longest := state.LongestGrant(caller, claim, p)
		if longest == 0 {
			continue
		}
		request := api.Grant{Claim: claim.Name, Port: p.Name, From: []api.Source{api.Me}}
		door := web.Door{
			Name: p.Name, Protocol: p.Protocol, Longest: int64(time.Duration(longest).Seconds()), GrantName: request.DefaultName(caller.Name, from.address),
			Dial: slices.DeleteFunc([]netip.AddrPort{access.Ports[i].PublicDial, access.Ports[i].Dial}, func(a netip.AddrPort) bool { return !a.IsValid() }),
		}
		for _, g := range own {
			if !slices.ContainsFunc(g.Ports(claim), func(opened api.Port) bool { return opened.Name == p.Name }) {
				continue
			}
			if door.Grant != nil || !g.Expires.After(now) || !from.address.IsValid() || !api.Among(g.From, from.address) {
				door.Others = append(door.Others, g)
				continue
			}
			// Only this port counts here, whatever else the grant covers.
			here := g
			here.Service, here.Claim, here.UID, here.Port = "", claim.Name, claim.UID, p.Name
			g.Status, g.Warnings = new(s.grantStatus(state, gates, here)), doubtsAbout(state, from, here)
			door.Grant = &g
		}
		doors = append(doors, door)
	}
	return doors
}
