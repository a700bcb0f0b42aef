package server

import (
	"cmp"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

func (s *Server) historyRoutes() []route {
	query := append(paging()[:2], param{"node", "On this node."}, param{"port", "At this number."}, param{"source", "That let in or shut out this address, or all of this network."},
		param{"since", "In force at any moment since: a duration such as 24h, the default, or a time in RFC 3339."})
	return []route{get(route{path: "/v1/history", summary: "List the claims, grants, bans and ranges of a period, the latest first", roles: andAccess(everyone()), query: query}, s.history)}
}

func (s *Server) history(c *call) (api.HistoryPage, error) {
	q := ledger.PastQuery{Caller: c.caller, Node: c.param("node"), After: c.param("after")}
	var failures [5]error
	if q.Node != "" {
		if err := api.CheckName("node", q.Node); err != nil {
			failures[0] = api.Errorf(api.CodeInvalid, "%v", err).At("node")
		}
		failures[0] = cmp.Or(failures[0], c.mayUseNode(q.Node))
	}
	// The filters may be given empty, as a form sends them.
	if c.param("port") != "" {
		q.Port, failures[1] = c.port("port")
	}
	if c.param("source") != "" {
		q.Source, failures[2] = c.source()
	}
	q.Since, failures[3] = api.ParseSince(c.param("since"), time.Now())
	q.Limit, failures[4] = c.limit()
	if err := cmp.Or(failures[:]...); err != nil {
		return api.HistoryPage{}, err
	}
	return s.registry.History(c.r.Context(), q)
}
