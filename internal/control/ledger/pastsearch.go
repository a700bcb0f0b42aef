package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
)

// PastQuery asks what was in force at any moment since a time.
type PastQuery struct {
	Caller api.Token
	Node   string
	Port   api.HostPort
	Source netip.Prefix
	Since  time.Time
	After  string
	// Limit is at least one.
	Limit int
}

// sees says whose entries a caller gets. Only those who read everything get bans and ranges.
func (q PastQuery) sees(kind api.HistoryKind, owner, node string) bool {
	switch q.Caller.Role {
	case api.RoleAdmin, api.RoleAdapter, api.RoleReader:
		return true
	case api.RoleNode, api.RoleHost:
		return node != "" && q.Caller.AllowsNode(node)
	}
	return owner == q.Caller.Name && (kind == api.HistoryClaim || kind == api.HistoryGrant)
}

func (q PastQuery) asksPlace() bool { return q.Node != "" || q.Port != 0 }

// wantsBans leaves them out of a question about a place alone, where they would bury its holders.
func (q PastQuery) wantsBans() bool {
	return q.sees(api.HistoryBan, "", "") && (q.Source.IsValid() || !q.asksPlace())
}

// rank is an entry's place in the answer: the latest beginning first, and then by id.
type rank struct {
	began int64
	id    string
}

func (p rank) compare(o rank) int {
	return cmp.Or(cmp.Compare(o.began, p.began), cmp.Compare(p.id, o.id))
}

func nanos(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixNano()
}

// hit is an entry, or a claim that is unpacked only if it makes the page.
type hit struct {
	rank
	entry  *api.HistoryEntry
	packed string
	live   bool
}

// PastSearch is a query with what it needs of the State, so that the long part of it takes no lock.
type PastSearch struct {
	PastQuery
	since int64
	after rank
	hits  []hit
	// floor is the beginning below which nothing can make the page any more.
	floor int64

	live                          []*entry
	ended                         endedClaims
	grants                        []api.HistoryEntry
	oldGrants, oldBans, oldRanges []*volume
	ranges                        map[string]api.Range
	sources                       api.NamedSources
	node                          api.Node
	cut                           time.Time
	now                           time.Time
	// definitions are those of the ranges, past and present, by name.
	definitions map[string][]api.HistoryEntry
	// served has the claims at the place that is asked about, by service. It is nil until a grant needs it.
	served map[string]*servedClaims
}

// SearchPast begins a search.
func (s *State) SearchPast(q PastQuery, now time.Time) (*PastSearch, error) {
	x := &PastSearch{PastQuery: q, since: q.Since.UnixNano(), after: rank{began: math.MaxInt64}, now: now}
	if q.After != "" {
		began, id, _ := strings.Cut(q.After, ".")
		at, err := strconv.ParseInt(began, 10, 64)
		if err != nil {
			return nil, api.Errorf(api.CodeInvalid, "after=%.40s is not the next value of a page", q.After).At("after")
		}
		x.after = rank{at, id}
	}
	x.ranges, x.sources, x.ended = maps.Clone(s.ranges), s.Sources(), s.claimsEndedSince(x.since)
	x.oldGrants, x.oldRanges = s.volumesSince(api.HistoryGrant, x.since), s.volumesSince(api.HistoryRange, 0)
	x.node, _ = s.Node(q.Node)
	if q.Node == "" {
		x.live = make([]*entry, 0, s.claims.Len())
		s.claims.Ascend(func(n named) bool {
			x.live = append(x.live, n.entry)
			return true
		})
	} else if n := s.nodes[q.Node]; n != nil {
		x.live = slices.Collect(maps.Keys(n.claims))
	}
	for _, g := range s.access.grants {
		if !q.Source.IsValid() || api.Cover(g.From, q.Source) {
			x.grants = append(x.grants, s.grantEntry(g, now))
		}
	}
	if q.wantsBans() {
		x.oldBans = s.volumesSince(api.HistoryBan, x.since)
		x.offerLiveBans(s, now)
	}
	for owner, ended := range s.past.cuts.value {
		if ended.After(x.cut) && (owner == q.Caller.Name || q.sees(api.HistoryClaim, owner, "")) {
			x.cut = ended
		}
	}
	return x, nil
}

func (x *PastSearch) offerLiveBans(s *State, now time.Time) {
	if !x.Source.IsValid() {
		for _, b := range s.access.bans {
			if x.reaches(b.value.Created.UnixNano()) {
				x.consider(banEntry(b.value, now))
			}
		}
		return
	}
	for name := range s.access.index.around(x.Source) {
		x.consider(banEntry(s.access.bans[name].value, now))
	}
}

// reaches reports whether something that began then may be on the page.
func (x *PastSearch) reaches(began int64) bool { return began >= x.floor && began <= x.after.began }

func (x *PastSearch) offer(h hit) {
	if h.began < x.floor || h.compare(x.after) <= 0 {
		return
	}
	if x.hits = append(x.hits, h); len(x.hits) > 2*x.Limit {
		x.narrow()
	}
}

// narrow keeps a page of hits, and one more to show that there is a next.
func (x *PastSearch) narrow() {
	slices.SortFunc(x.hits, func(a, b hit) int { return a.compare(b.rank) })
	if len(x.hits) > x.Limit {
		x.hits, x.floor = x.hits[:x.Limit+1], x.hits[x.Limit].began
	}
}

// Page completes the search. It needs no lock on the State.
func (x *PastSearch) Page() api.HistoryPage {
	for _, e := range x.live {
		x.considerClaim(e.data, true)
	}
	for _, entry := range x.ended.waiting {
		x.considerClaim(entry, false)
	}
	for _, v := range x.ended.volumes {
		// Nothing began after it ended.
		if v.newest >= x.floor && strings.Contains(v.data, x.Node) {
			for entry := range v.entries {
				x.considerClaim(entry, false)
			}
		}
	}
	x.considerRanges() // first, since grants are held to the definitions
	for _, e := range x.grants {
		x.consider(e)
	}
	for _, v := range slices.Concat(x.oldGrants, x.oldBans) {
		if v.newest >= x.floor {
			for e := range v.decoded {
				x.consider(e)
			}
		}
	}
	x.narrow()
	return x.page()
}

func (x *PastSearch) page() api.HistoryPage {
	page := api.HistoryPage{Items: []api.HistoryEntry{}}
	if len(x.hits) > x.Limit {
		last := x.hits[x.Limit-1]
		x.hits, page.Next = x.hits[:x.Limit], fmt.Sprintf("%d.%s", last.began, last.id)
	}
	covers := func(s api.Source) bool { return x.Source.IsValid() && x.covers([]api.Source{s}) }
	for _, h := range x.hits {
		if h.entry == nil {
			page.Items = append(page.Items, claimEntry(h.packed, h.live))
		} else {
			page.Items = append(page.Items, shortened(x.completed(*h.entry), covers))
		}
	}
	if !x.cut.Before(x.Since) {
		page.Incomplete = fmt.Sprintf("for lack of room, some entries that ended before %s have been dropped", api.Until(x.cut))
	}
	return page
}

func (v *volume) decoded(yield func(api.HistoryEntry) bool) {
	for data := range v.entries {
		var e api.HistoryEntry
		if json.Unmarshal([]byte(data), &e) == nil && !yield(e) {
			return
		}
	}
}

// covers goes by whom a named source has now.
func (x *PastSearch) covers(sources []api.Source) bool {
	return api.Cover(sources, x.Source) || slices.ContainsFunc(sources, func(name api.Source) bool {
		_, has := x.sources[string(name)].Networks.Covering(x.Source)
		return has
	})
}

// considerClaim takes those at the place that is asked about. For a source alone, it takes those with a port that allows it.
func (x *PastSearch) considerClaim(data string, live bool) {
	g := glanceAt(data, false)
	if live {
		g.ended = math.MaxInt64
	}
	if g.ended < x.since || x.Node != "" && g.node != x.Node || !x.reaches(g.began) {
		return
	}
	matches := x.Port == 0 && (x.Node != "" || !x.Source.IsValid())
	if !matches {
		for p := range g.eachPort {
			if matches = x.Port != 0 && p.Has(x.Port) || x.Port == 0 && len(p.Allow) > 0 && x.covers(p.Allow); matches {
				break
			}
		}
	}
	if matches && x.sees(api.HistoryClaim, g.owner, g.node) {
		x.offer(hit{rank: rank{g.began, g.uid}, packed: data, live: live})
	}
}

// consider takes a grant, a ban or a range if it matches.
func (x *PastSearch) consider(e api.HistoryEntry) {
	if !e.Ended.IsZero() && e.Ended.Before(x.Since) || !x.reaches(nanos(e.Began)) || x.asksPlace() && !x.isAtPlace(e) {
		return
	}
	if x.Source.IsValid() {
		var sources []api.Source
		switch {
		case e.Grant != nil:
			sources = e.Grant.From
		case e.Ban != nil && e.Ban.Source != "":
			sources = []api.Source{api.Source(e.Ban.Source)}
		case e.Ban != nil:
			sources = e.Ban.From
		case e.Range != nil:
			sources = slices.Concat(e.Range.Allow, e.Range.Deny, e.Range.Exempt, e.Range.Permit)
		}
		if !x.covers(sources) {
			gone := func(s api.Source) bool {
				_, defined := x.sources[string(s)]
				return !defined && (e.Ban != nil && e.Ban.Source != "" || e.Range != nil && s.IsName())
			}
			if e.Unsure = e.Omitted > 0 || slices.ContainsFunc(sources, gone); !e.Unsure {
				return
			}
		}
	}
	if x.shows(e) {
		x.offer(hit{rank: rank{nanos(e.Began), fmt.Sprintf("%s.%s.%d", e.Kind, e.Name, nanos(e.Ended))}, entry: new(e)})
	}
}

func (x *PastSearch) isAtPlace(e api.HistoryEntry) bool {
	has := func(r api.Range) bool {
		return (x.Port == 0 || r.Ports.Contains(x.Port)) && (x.node.Name == "" || r.AppliesTo(x.node.Labels))
	}
	switch {
	case e.Range != nil:
		return has(*e.Range)
	case e.Ban != nil:
		r, defined := x.ranges[e.Ban.Range]
		return !defined || r.IsOther() || has(r)
	case e.Grant != nil && e.Grant.Claim == "":
		return len(x.reached(e, 1)) > 0
	}
	return (x.Node == "" || e.Node == x.Node) && (x.Port == 0 || slices.ContainsFunc(e.Ports, func(p api.HeldPort) bool { return p.Ports.Contains(x.Port) }))
}

// considerRanges gives each definition the beginning that the end of the one before tells.
func (x *PastSearch) considerRanges() {
	x.definitions = map[string][]api.HistoryEntry{}
	var entries []api.HistoryEntry
	for _, v := range x.oldRanges {
		entries = slices.AppendSeq(entries, v.decoded)
	}
	slices.SortFunc(entries, func(a, b api.HistoryEntry) int { return a.Ended.Compare(b.Ended) })
	for name, r := range x.ranges {
		entries = append(entries, api.HistoryEntry{Kind: api.HistoryRange, Name: name, Range: &r})
	}
	before := map[string]api.HistoryEntry{}
	for _, e := range entries {
		e.Began, e.By = before[e.Name].Ended, before[e.Name].EndedBy
		if before[e.Name] = e; e.Range != nil {
			x.definitions[e.Name] = append(x.definitions[e.Name], e)
			x.consider(e)
		}
	}
}
