package api

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// HistoryKind says what a [HistoryEntry] is about.
type HistoryKind string

// The kinds.
const (
	HistoryClaim HistoryKind = "claim"
	HistoryGrant HistoryKind = "grant"
	HistoryBan   HistoryKind = "ban"
	// HistoryRange is one definition of a range, from one change to the next.
	HistoryRange HistoryKind = "range"
)

// HistoryFilter narrows the history. Empty fields match everything.
type HistoryFilter struct {
	Node string
	Port HostPort
	// Source is an address or a CIDR.
	Source Source
	// Since is a duration such as 24h, the default, or a time in RFC 3339. What ended before is left out.
	Since string
}

// ParseSince returns the time that a filter's Since stands for.
func ParseSince(text string, now time.Time) (time.Time, error) {
	if at, err := time.Parse(time.RFC3339, text); err == nil && !at.After(now) {
		return at, nil
	}
	ago := Duration(24 * time.Hour)
	if text != "" && (ago.UnmarshalText([]byte(text)) != nil || ago < 0) {
		return time.Time{}, invalid("since", "since=%.40s is not a duration such as 24h, or a past time such as 2026-03-01T22:00:00Z", text)
	}
	return now.Add(-time.Duration(ago)), nil
}

// HistoryPage is a page of what was in force at any moment of a period. What began last comes first.
type HistoryPage struct {
	Items []HistoryEntry `json:"items"`
	// Next, unless empty, is the value of "after" that gives the next page.
	Next string `json:"next"`
	// Incomplete says why entries of the period may be missing, if they may.
	Incomplete string `json:"incomplete,omitempty"`
}

// HistoryEntry is a claim, a grant, a ban or a definition of a range, and the time for which it held.
type HistoryEntry struct {
	Kind HistoryKind `json:"kind"`
	Name string      `json:"name"`
	// Began and By are absent for a range that was last changed before the history begins.
	Began time.Time `json:"began,omitzero"`
	By    string    `json:"by,omitempty"`
	// Ended is absent while it holds. How says what ended it, and EndedBy who, if anybody.
	Ended   time.Time `json:"ended,omitzero"`
	How     string    `json:"how,omitempty"`
	EndedBy string    `json:"endedBy,omitempty"`

	// Closed is when a grant that keeps connections open let in no more new ones, if that has come.
	Closed time.Time `json:"closed,omitzero"`

	// Holder owns a grant's claim.
	Holder string `json:"holder,omitempty"`
	// These are of a claim, or of a grant's claim.
	UID     string     `json:"uid,omitempty"`
	Node    string     `json:"node,omitempty"`
	Service string     `json:"service,omitempty"`
	Ports   []HeldPort `json:"ports,omitempty"`

	// Reached has up to MaxReached of the claims that a grant for a service
	// opened, at the place and in the period that were asked about. The latest come first.
	Reached     []ReachedClaim `json:"reached,omitempty"`
	ReachedMore bool           `json:"reachedMore,omitzero"`

	Grant *Grant `json:"grant,omitempty"`
	Ban   *Ban   `json:"ban,omitempty"`
	Range *Range `json:"range,omitempty"`
	// Omitted counts the sources that are left out of a ban's or a range's long lists.
	Omitted int `json:"omitted,omitzero"`
	// Unsure is set if it is listed for a source only because whom it had is no longer known.
	Unsure bool `json:"unsure,omitzero"`
}

// HeldPort is a port of a claim in the history.
type HeldPort struct {
	Name     string   `json:"name"`
	Ports    Spans    `json:"ports"`
	Protocol Protocol `json:"protocol"`
	// Allow has the port's own sources, if any.
	Allow []Source `json:"allow,omitempty"`
}

// MaxReached is how many claims an entry lists for the grant of a service.
const MaxReached = 8

// ReachedClaim is a claim with those of its ports that a grant opened.
type ReachedClaim struct {
	Claim string     `json:"claim"`
	Node  string     `json:"node"`
	Ports []HeldPort `json:"ports"`
}

func placeInWords(node string, held []HeldPort) string {
	var ports []string
	for _, p := range held {
		ports = append(ports, fmt.Sprintf("%s/%s", p.Ports, p.Protocol))
	}
	const shown = 8
	if more := len(ports) - shown; more > 0 {
		ports = append(ports[:shown], fmt.Sprintf("and %d more", more))
	}
	return strings.TrimSpace(node + " " + strings.Join(ports, ","))
}

func (e HistoryEntry) reachInWords() string {
	var places []string
	for _, c := range e.Reached {
		places = append(places, placeInWords(c.Node, c.Ports)+" of "+c.Claim)
	}
	if e.ReachedMore {
		places = append(places, "and more")
	}
	return cmp.Or(strings.Join(places, "; "), "no claim")
}

// Where says in words at which ports the entry held.
func (e HistoryEntry) Where() string {
	where := placeInWords(e.Node, e.Ports)
	switch {
	case e.Grant != nil && e.Grant.Claim != "":
		return where + " of " + e.Grant.Claim
	case e.Grant != nil:
		return strings.TrimSuffix("service "+e.Service+":"+e.Grant.Port, ":") + e.Grant.InRanges() + ": " + e.reachInWords()
	case e.Ban != nil && e.Ban.Range == "":
		return "all ranges"
	case e.Ban != nil:
		return "range " + e.Ban.Range
	case e.Range != nil:
		return strings.TrimSuffix(fmt.Sprintf("%s/%s", e.Range.Ports, e.Range.Protocol), "/")
	}
	return where
}

// Whom says in words whom the entry let in or shut out. It is empty for a claim without sources of its own.
func (e HistoryEntry) Whom() string {
	var parts []string
	add := func(verb string, sources []Source) {
		if len(sources) > 0 {
			parts = append(parts, verb+" "+Audience(sources))
		}
	}
	switch {
	case e.Grant != nil && e.Grant.KeepOpen > 0 && (e.Ended.IsZero() || !e.Closed.IsZero()):
		parts = append(parts, fmt.Sprintf("lets in %s until %s, then keeps open TCP connections until %s", Audience(e.Grant.From), Until(e.Grant.Expires), Until(cmp.Or(e.Ended, e.Grant.Ends()))))
	case e.Grant != nil:
		add("lets in", e.Grant.From)
	case e.Ban != nil && e.Ban.Source != "":
		add("shuts out source", []Source{Source(e.Ban.Source)})
	case e.Ban != nil:
		add("shuts out", e.Ban.From)
	case e.Range != nil:
		parts = append(parts, "allows "+e.Range.Audience())
		add("denies", e.Range.Deny)
		add("exempts", e.Range.Exempt)
		add("permits", e.Range.Permit)
	default:
		for _, p := range e.Ports {
			add(p.Name+" allows", p.Allow)
		}
	}
	if e.Omitted > 0 {
		parts = append(parts, fmt.Sprintf("%d further sources", e.Omitted))
	}
	if e.Unsure {
		parts = append(parts, "whether it had this source is no longer known")
	}
	return strings.Join(slices.Compact(parts), "; ")
}
