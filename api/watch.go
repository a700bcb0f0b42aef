package api

import (
	"maps"
	"net/netip"
	"slices"
	"time"
)

// EventType says how an [Event] relates to what came before it.
type EventType string

// The types of event.
const (
	// EventSnapshot replaces everything that the watcher knew. A watch starts
	// with one, and gets another whenever it is reset.
	EventSnapshot EventType = "snapshot"
	// EventChange holds the objects that were put or removed.
	EventChange EventType = "change"
	// EventPing says that the watch is alive and complete up to Revision.
	EventPing EventType = "ping"
)

// PingInterval is the longest that a healthy watch stays quiet.
const PingInterval = 5 * time.Second

// Event is one line of a watch. What one transaction changed is in one event.
type Event struct {
	Type     EventType `json:"type"`
	Revision int64     `json:"revision"`
	// Epoch is set on a snapshot. Revisions compare only within one epoch.
	Epoch string `json:"epoch,omitempty"`
	// History is set on a snapshot, and on the first event of a new timeline.
	History History `json:"history,omitempty"`
	// Time is the server's when it sent the event. It is set on a watch with Access.
	Time time.Time `json:"time,omitzero"`
	// Confirm, on a ping, asks the node's agent for a heartbeat now, because somebody is waiting for it.
	Confirm bool `json:"confirm,omitzero"`
	// More says that the snapshot goes on in the next line. Package client
	// joins the parts.
	More bool `json:"more,omitzero"`

	Objects
	// Removed holds objects as they last were. Apply it before the rest.
	Removed Objects `json:"removed,omitzero"`
}

// Objects is a collection of the things that a watch follows.
type Objects struct {
	Ranges       []Range         `json:"ranges,omitempty"`
	Services     []ServicePolicy `json:"services,omitempty"`
	Reservations []Reservation   `json:"reservations,omitempty"`
	Nodes        []Node          `json:"nodes,omitempty"`
	Claims       []Claim         `json:"claims,omitempty"`
	Grants       []Grant         `json:"grants,omitempty"`
	Bans         []Ban           `json:"bans,omitempty"`
	// Sources come without their networks, and no later than their Entries. A source that is removed takes those along.
	Sources []NamedSource `json:"sources,omitempty"`
	Entries []Entries     `json:"entries,omitempty"`
}

// Len returns how many objects there are.
func (o Objects) Len() int {
	return len(o.Ranges) + len(o.Services) + len(o.Reservations) + len(o.Nodes) + len(o.Claims) + len(o.Grants) + len(o.Bans) + len(o.Sources) + len(o.Entries)
}

// Append adds the objects of more.
func (o *Objects) Append(more Objects) {
	o.Ranges = append(o.Ranges, more.Ranges...)
	o.Services = append(o.Services, more.Services...)
	o.Reservations = append(o.Reservations, more.Reservations...)
	o.Nodes = append(o.Nodes, more.Nodes...)
	o.Claims = append(o.Claims, more.Claims...)
	o.Grants = append(o.Grants, more.Grants...)
	o.Bans = append(o.Bans, more.Bans...)
	o.Sources = append(o.Sources, more.Sources...)
	o.Entries = append(o.Entries, more.Entries...)
}

// WatchFilter narrows a watch. Ranges, service policies and reservations are
// always sent.
type WatchFilter struct {
	// Node, if set, leaves out other nodes and their claims.
	Node string
	// NoClaims leaves out all claims.
	NoClaims bool
	// Access adds the bans, the named sources, and the grants of the nodes that are watched.
	Access bool
}

// View is the state that a watch has delivered so far. The zero View is empty
// and ready for use. It is not safe for concurrent use.
type View struct {
	Epoch        string                   `json:"epoch"`
	Revision     int64                    `json:"revision"`
	History      History                  `json:"history,omitempty"`
	Ranges       map[string]Range         `json:"ranges"`
	Services     map[string]ServicePolicy `json:"services"`
	Reservations map[string]Reservation   `json:"reservations"`
	Nodes        map[string]Node          `json:"nodes"`
	Claims       map[string]Claim         `json:"claims"`
	Grants       map[string]Grant         `json:"grants,omitempty"`
	Bans         map[string]Ban           `json:"bans,omitempty"`
	// Sources is replaced, and never changed in place, so it can be shared.
	Sources NamedSources `json:"sources,omitempty"`
}

// Apply brings the view up to an event. A snapshot must be whole.
func (v *View) Apply(e Event) {
	if e.Type == EventSnapshot {
		*v = View{Epoch: e.Epoch}
	}
	v.Revision = e.Revision
	if len(e.History) > 0 {
		v.History = slices.Clone(e.History)
	}
	if len(v.History) > 0 {
		v.History[len(v.History)-1].Until = e.Revision
	}
	update(&v.Ranges, e.Removed.Ranges, e.Ranges, func(r Range) string { return r.Name })
	update(&v.Services, e.Removed.Services, e.Services, func(s ServicePolicy) string { return s.Name })
	update(&v.Reservations, e.Removed.Reservations, e.Reservations, func(r Reservation) string { return r.Name })
	update(&v.Nodes, e.Removed.Nodes, e.Nodes, func(n Node) string { return n.Name })
	update(&v.Claims, e.Removed.Claims, e.Claims, func(c Claim) string { return c.Name })
	update(&v.Grants, e.Removed.Grants, e.Grants, func(g Grant) string { return g.Name })
	update(&v.Bans, e.Removed.Bans, e.Bans, func(b Ban) string { return b.Name })
	v.Sources = v.Sources.after(e)
}

// after returns the sources as an event leaves them.
func (all NamedSources) after(e Event) NamedSources {
	if len(e.Sources)+len(e.Entries)+len(e.Removed.Sources)+len(e.Removed.Entries) == 0 {
		return all
	}
	next := NamedSources{}
	maps.Copy(next, all)
	for _, s := range e.Removed.Sources {
		delete(next, s.Name)
	}
	for _, s := range e.Sources {
		s.Networks = next[s.Name].Networks
		next[s.Name] = s
	}
	added, removed := bySource(e.Entries), bySource(e.Removed.Entries)
	for name, s := range next {
		s.Networks = s.Networks.With(added[name], removed[name])
		next[name] = s
	}
	return next
}

func bySource(entries []Entries) map[string][]netip.Prefix {
	networks := map[string][]netip.Prefix{}
	for _, e := range entries {
		networks[e.Source] = append(networks[e.Source], e.Networks...)
	}
	return networks
}

// Position returns how far the view has come.
func (v *View) Position() Position {
	return Position{Epoch: v.Epoch, Timeline: v.History.End().Timeline, Revision: v.Revision}
}

func update[T any](m *map[string]T, removed, put []T, name func(T) string) {
	if *m == nil {
		*m = make(map[string]T, len(put))
	}
	for _, o := range removed {
		delete(*m, name(o))
	}
	for _, o := range put {
		(*m)[name(o)] = o
	}
}
