package ledger

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// The entry of a grant for a service names no claim, so that it costs one write.
// A search works out what it opened from the entries of the claims and the ranges.

type servedClaims struct {
	claims []servedClaim
	sorted bool
}

type servedClaim struct {
	glance
	data string
}

// shows reports whether the caller gets a grant, a ban or a range. Whoever sees a claim sees the grants that opened it.
func (x *PastSearch) shows(e api.HistoryEntry) bool {
	switch {
	case x.sees(e.Kind, e.By, e.Node):
		return true
	case e.Grant == nil || x.Caller.Role == api.RoleAccess:
		return false
	case e.Grant.Claim != "":
		return e.Holder != "" && x.sees(api.HistoryClaim, e.Holder, e.Node)
	}
	return len(x.reached(e, 1)) > 0
}

// completed adds to a grant's entry what is not stored, and takes out what is not for the caller.
func (x *PastSearch) completed(e api.HistoryEntry) api.HistoryEntry {
	if e.Grant == nil {
		return e
	}
	if e.Grant.KeepOpen > 0 && e.Grant.Expires.Before(cmp.Or(e.Ended, x.now)) {
		e.Closed = e.Grant.Expires
	}
	if e.Grant.Claim != "" {
		return e
	}
	if e.Reached = x.reached(e, api.MaxReached+1); len(e.Reached) > api.MaxReached {
		e.Reached, e.ReachedMore = e.Reached[:api.MaxReached], true
	}
	if !x.sees(e.Kind, e.By, "") {
		e.Grant = new(*e.Grant)
		e.Grant.Tenants = nil
	}
	return e
}

// reached returns up to most of the claims that a grant for a service opened at the place that is asked about.
func (x *PastSearch) reached(e api.HistoryEntry, most int) (reached []api.ReachedClaim) {
	anywhere := *e.Grant
	anywhere.Ranges = nil // a claim's entry does not name its ranges
	seesAll, closed := x.sees(e.Kind, e.By, ""), min(nanos(e.Grant.Expires), endOf(e))
	for _, served := range x.claimsOf(e.Service) {
		from, to := max(served.began, nanos(e.Began)), min(served.ended, closed)
		if from > to || !seesAll && !x.sees(api.HistoryClaim, served.owner, served.node) || !slices.Contains(anywhere.Tenants, api.Tenant(served.owner, served.node)) {
			continue
		}
		c, _ := unpack(served.data, nil) // a damaged one has no ports
		opened := slices.DeleteFunc(anywhere.Ports(c), func(p api.Port) bool {
			return x.Port != 0 && !p.Has(x.Port) || len(e.Grant.Ranges) > 0 && !x.wasIn(e.Grant.Ranges, p, from, to)
		})
		for i := range opened {
			opened[i].Allow = nil
		}
		if len(opened) > 0 {
			reached = append(reached, api.ReachedClaim{Claim: c.Name, Node: c.Node, Ports: heldPorts(opened)})
		}
		if len(reached) == most {
			break
		}
	}
	return reached
}

func endOf(e api.HistoryEntry) int64 { return cmp.Or(nanos(e.Ended), math.MaxInt64) }

// wasIn reports whether a port lay in one of the named ranges at some moment between two times.
func (x *PastSearch) wasIn(names []string, p api.Port, from, to int64) bool {
	var other, elsewhere bool
	for name, definitions := range x.definitions {
		for _, d := range definitions {
			switch named := slices.Contains(names, name); {
			case nanos(d.Began) > to || endOf(d) < from:
			case d.Range.IsOther():
				other = other || named
			case ports.Has(*d.Range, p) && named:
				return true
			case ports.Has(*d.Range, p):
				elsewhere = true
			}
		}
	}
	return other && !elsewhere
}

// claimsOf returns a service's claims of the period at the place that is asked about, the latest first.
func (x *PastSearch) claimsOf(service string) []servedClaim {
	if x.served == nil {
		x.served = map[string]*servedClaims{}
		for _, e := range x.live {
			x.noteServed(e.data, true)
		}
		for _, entry := range x.ended.waiting {
			x.noteServed(entry, false)
		}
		for _, v := range x.ended.volumes {
			if strings.Contains(v.data, x.Node) {
				for entry := range v.entries {
					x.noteServed(entry, false)
				}
			}
		}
	}
	served := cmp.Or(x.served[service], &servedClaims{})
	if !served.sorted {
		slices.SortFunc(served.claims, func(a, b servedClaim) int { return rank{a.began, a.uid}.compare(rank{b.began, b.uid}) })
		served.sorted = true
	}
	return served.claims
}

func (x *PastSearch) noteServed(data string, live bool) {
	g := glanceAt(data, false)
	if live {
		g.ended = math.MaxInt64
	}
	if g.service == "" || g.ended < x.since || x.Node != "" && g.node != x.Node {
		return
	}
	for p := range g.eachPort {
		if x.Port == 0 || p.Has(x.Port) {
			served := cmp.Or(x.served[g.service], &servedClaims{})
			served.claims, x.served[g.service] = append(served.claims, servedClaim{g, data}), served
			return
		}
	}
}
