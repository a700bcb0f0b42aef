package adapter

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/wait"
)

// follower watches the servers, and works out what they want of the cloud.
type follower struct {
	cfg Config
	// changed is woken by whatever may bear on the cloud's rules. Most claims do not.
	changed chan struct{}

	mu   sync.Mutex
	view api.View
	// away is why the view may be stale.
	away error
	// ahead is how far the servers' clock is ahead of this host's.
	ahead time.Duration
	// wanted is nil if it must be worked out anew. It also must at nextEnd, if that is set.
	wanted  *export.Wanted
	nextEnd time.Time
}

// desire is what the servers want at one moment.
type desire struct {
	export.Wanted
	away error
	// empty is set if they have no range.
	empty   bool
	history api.History
	at      api.Position
	// now is by the servers' clock, and asked the same moment by this host's.
	now, asked time.Time
}

var errNotAsked = errors.New("they have not answered yet")

func newFollower(cfg Config) *follower {
	return &follower{cfg: cfg, changed: make(chan struct{}, 1), away: errNotAsked}
}

// run outlasts a token that is refused: the servers may have lost it with their data, and get it again.
func (f *follower) run(ctx context.Context) {
	options := client.WatchOptions{WatchFilter: api.WatchFilter{Access: true}, OnError: f.lose, Trim: trim}
	for {
		f.lose(f.cfg.Berth.Watch(ctx, options, f.apply))
		if !wait.For(ctx, wait.Jitter(2*time.Second)) {
			return
		}
	}
}

// trim keeps of each claim only what a grant asks of it.
func trim(e *api.Event) {
	for i, c := range e.Claims {
		e.Claims[i] = api.Claim{Name: c.Name, UID: c.UID, Node: c.Node, Service: c.Service, Owner: c.Owner, Mesh: c.Mesh, Ports: c.Ports}
	}
}

func (f *follower) lose(why error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.away == nil || errors.Is(f.away, errNotAsked) {
		wait.Wake(f.changed)
	}
	f.away = why
}

func (f *follower) connected() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.away == nil
}

func (f *follower) apply(e api.Event) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.matters(e) {
		f.wanted = nil
		wait.Wake(f.changed)
	}
	f.view.Apply(e)
	f.away, f.ahead = nil, time.Until(e.Time)
	return nil
}

// matters reports whether an event, which the view has not had yet, may change the rules or what the servers wait for.
func (f *follower) matters(e api.Event) bool {
	granted := func(c api.Claim) bool {
		for _, g := range f.view.Grants {
			if g.Covers(c) || g.Covers(f.view.Claims[c.Name]) {
				return true
			}
		}
		return false
	}
	moved := func(n api.Node) bool {
		was := f.view.Nodes[n.Name]
		return f.behind(n) != f.behind(was) || n.Address != was.Address || n.SecondAddress != was.SecondAddress || n.PublicAddress != was.PublicAddress
	}
	return len(e.History) > 0 || slices.ContainsFunc(e.Nodes, moved) || slices.ContainsFunc([]api.Objects{e.Objects, e.Removed}, func(o api.Objects) bool {
		return len(o.Ranges)+len(o.Grants)+len(o.Sources)+len(o.Entries) > 0 || slices.ContainsFunc(o.Claims, granted)
	})
}

// behind reports whether a node is behind the firewall.
func (f *follower) behind(n api.Node) bool { return n.Labels.Matches(f.cfg.Labels) }

func (f *follower) desire() desire {
	f.mu.Lock()
	defer f.mu.Unlock()
	asked := time.Now()
	now := asked.Add(f.ahead)
	if f.wanted == nil || !f.nextEnd.IsZero() && !now.Before(f.nextEnd) {
		policy := export.Policy{Ranges: slices.Collect(maps.Values(f.view.Ranges)), Sources: f.view.Sources, Nodes: f.view.Nodes, Labels: f.cfg.Labels, All: f.cfg.AllRanges}
		policy.Grants, f.nextEnd = f.grants(now)
		f.wanted = new(policy.For(f.cfg.Cloud))
		if len(f.cfg.Labels) > 0 && !slices.ContainsFunc(slices.Collect(maps.Values(f.view.Nodes)), f.behind) {
			f.wanted.Warnings = append(f.wanted.Warnings, fmt.Sprintf("no node has the labels %s, so no grant gets a rule; check --label", f.cfg.Labels.Text()))
		}
	}
	return desire{Wanted: *f.wanted, away: f.away, empty: len(f.view.Ranges) == 0, history: slices.Clone(f.view.History), at: f.view.Position(), now: now, asked: asked}
}

// grants returns those in force behind the firewall, and when the first ends. A grant that keeps
// connections open needs no rule for that time, since the clouds let a connection outlast its rule.
func (f *follower) grants(now time.Time) (held []firewall.HeldGrant, firstEnd time.Time) {
	for _, g := range f.view.Grants {
		if !g.Expires.After(now) {
			continue
		}
		if firstEnd.IsZero() || g.Expires.Before(firstEnd) {
			firstEnd = g.Expires
		}
		claims := maps.Values(f.view.Claims)
		if g.Service == "" {
			claims = slices.Values([]api.Claim{f.view.Claims[g.Claim]})
		}
		held = append(held, firewall.Hold(g, claims)...)
	}
	return slices.DeleteFunc(held, func(g firewall.HeldGrant) bool { return !f.behind(f.view.Nodes[g.Holder.Node]) }), firstEnd
}
