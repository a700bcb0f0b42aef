package server

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/explain"
	"github.com/berth/berth/internal/control/ledger"
)

func accessFilters(more ...param) []param {
	return append(append(paging(), param{"source", "That cover this address, or all of this network."}, param{"inside", "With true, also those that cover a part of that network."}), more...)
}

// source reads the parameter that is an address or a network. An absent one is zero.
func (c *call) source() (netip.Prefix, error) {
	if !c.r.URL.Query().Has("source") {
		return netip.Prefix{}, nil
	}
	networks, err := api.Source(c.param("source")).Prefixes()
	switch {
	case err != nil && strings.Contains(c.param("source"), "/"):
		return netip.Prefix{}, api.Errorf(api.CodeInvalid, "%v", err).At("source")
	case len(networks) != 1:
		return netip.Prefix{}, api.Errorf(api.CodeInvalid, "source=%.60s is not an IP address or a CIDR", c.param("source")).At("source")
	}
	return networks[0], nil
}

func (c *call) accessFilter() (f ledger.AccessFilter, err error) {
	f.Search = strings.ToLower(c.param("search"))
	if f.Source, err = c.source(); err == nil {
		f.Inside, err = c.flag("inside", false)
	}
	return f, err
}

func gatesOf(state *ledger.State) explain.Gates {
	return explain.NewGates(state.Ranges(), state.Sources(), func(a netip.Addr) []api.Ban { return state.BansAround(a, time.Now()) })
}

// findGrants returns, by name, the grants in force that match and that the caller may see.
func (s *Server) findGrants(c *call, f ledger.AccessFilter) (grants []api.Grant, err error) {
	var node string
	if err := c.narrowToNode(&node); err != nil {
		return nil, err
	}
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) {
		grants = slices.DeleteFunc(state.Grants(c.param("claim"), node, time.Now()), func(g api.Grant) bool { return !f.HasGrant(g) || !c.maySeeGrant(state, g) })
	})
	return grants, err
}

func (s *Server) listGrants(c *call) (list api.List[api.Grant], err error) {
	f, err := c.accessFilter()
	if err != nil {
		return list, err
	}
	grants, err := s.findGrants(c, f)
	if err != nil {
		return list, err
	}
	list, err = cutPage(c, grants, func(g api.Grant) string { return g.Name })
	const perLock = 100 // so that a long listing never stalls the mirror
	for part := range slices.Chunk(list.Items, perLock) {
		s.registry.View(func(state *ledger.State) {
			gates := gatesOf(state)
			for i, g := range part {
				part[i].Status = new(s.grantStatus(state, gates, g))
			}
		})
	}
	return list, err
}

func (s *Server) grantStatus(state *ledger.State, gates explain.Gates, g api.Grant) api.AccessStatus {
	const probes = 4
	status, ranges, bannable := state.GrantStatus(g, s.registry.Confirmation)
	why, wholly := gates.Beaten(g, ranges, func(network netip.Prefix) []netip.Addr { return state.BannedWithin(network, probes) })
	switch {
	case why == "":
	case wholly && bannable: // where nothing is enforced, a ban wins nothing
		status = api.AccessStatus{State: api.AccessBanned, Reason: why}
	default:
		status.Reason = strings.TrimPrefix(status.Reason+"; a ban comes first: "+why, "; ")
	}
	return status
}

func (s *Server) listBans(c *call) (list api.List[api.Ban], err error) {
	f, err := c.accessFilter()
	if err != nil {
		return list, err
	}
	limit, err := c.limit()
	if err != nil {
		return list, err
	}
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) {
		list = state.FindBans(f, c.param("after"), limit, time.Now())
		statusOf := state.BanStatuses(s.registry.Confirmation)
		for i, b := range list.Items {
			list.Items[i].Status = new(statusOf(b))
		}
	})
	return list, err
}
