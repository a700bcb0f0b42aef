package adapter

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/wait"
)

var errNoState = api.Errorf(api.CodeUnavailable, "berth-kube has not reached a Berth server since it started; see its log")

// mirror is Berth's state as the watch has delivered it.
type mirror struct {
	cluster string
	// ready is closed once there is a state. A stale one is kept through an outage.
	ready chan struct{}

	mu sync.RWMutex // guards the fields below
	// token is the name of the adapter's token, which owns its claims.
	token     string
	view      api.View
	ranges    ports.Ranges // sorted by name, and replaced rather than changed
	byNode    index[string]
	byHolder  index[holder] // the adapter's own claims only
	lastNodes lastNodes
	// listeners are called after each change, without the lock.
	listeners []func(change)
}

// change says what an event touched.
type change struct {
	// everything is set for a snapshot, and when ranges or reservations change.
	everything bool
	nodes      []string
	holders    []holder
}

// index finds the names of claims.
type index[K comparable] map[K]map[string]bool

func (x index[K]) set(key K, name string, present bool) {
	switch {
	case present && x[key] == nil:
		x[key] = map[string]bool{name: true}
	case present:
		x[key][name] = true
	default:
		delete(x[key], name)
		if len(x[key]) == 0 {
			delete(x, key)
		}
	}
}

func newMirror(cluster string) *mirror {
	return &mirror{cluster: cluster, ready: make(chan struct{})}
}

// follow keeps the mirror current until ctx ends. A refusal does not end it:
// at an install, the token may not have been created yet.
func (m *mirror) follow(ctx context.Context, berth *client.Client, log *slog.Logger) {
	last := ""
	complain := func(err error) {
		if ctx.Err() == nil && err.Error() != last {
			last = err.Error()
			log.Warn("cannot follow Berth; Pods that ask for ports will wait", "error", err)
		}
	}
	for {
		info, err := reconcile.CheckToken(ctx, berth, "kube")
		if err == nil {
			err = berth.Watch(ctx, client.WatchOptions{OnError: complain}, func(e api.Event) error {
				m.apply(e, info.Token)
				if e.Type == api.EventSnapshot {
					last = ""
					log.Info("following Berth", "revision", e.Revision)
				}
				return nil
			})
		}
		complain(err)
		if !wait.For(ctx, time.Second) {
			return
		}
	}
}

func (m *mirror) apply(e api.Event, token string) {
	if e.Type == api.EventPing {
		return
	}
	c := change{everything: e.Type == api.EventSnapshot || len(e.Ranges)+len(e.Removed.Ranges)+len(e.Reservations)+len(e.Removed.Reservations) > 0}
	m.mu.Lock()
	if e.Type == api.EventSnapshot {
		m.token, m.view.Claims, m.byNode, m.byHolder = token, nil, index[string]{}, index[holder]{}
	}
	for _, claim := range slices.Concat(e.Removed.Claims, e.Claims) {
		if old, ok := m.view.Claims[claim.Name]; ok {
			m.index(old, false, &c)
		}
	}
	m.view.Apply(e)
	for _, claim := range e.Claims {
		m.index(claim, true, &c)
	}
	for _, node := range slices.Concat(e.Removed.Nodes, e.Nodes) {
		c.nodes = append(c.nodes, node.Name)
	}
	if c.everything {
		m.ranges = slices.SortedFunc(maps.Values(m.view.Ranges), func(a, b api.Range) int { return strings.Compare(a.Name, b.Name) })
	}
	listeners := m.listeners
	m.mu.Unlock()

	if !m.hasState() {
		close(m.ready)
	}
	for _, listener := range listeners {
		listener(c)
	}
}

func (m *mirror) index(claim api.Claim, present bool, c *change) {
	m.byNode.set(claim.Node, claim.Name, present)
	c.nodes = append(c.nodes, claim.Node)
	if ownedBy(claim, m.token, m.cluster) {
		m.byHolder.set(holderOf(claim), claim.Name, present)
		c.holders = append(c.holders, holderOf(claim))
		if present {
			m.lastNodes.note(claim)
		}
	}
}

// ownedBy looks at both: anyone can write the label, and clusters may share a token.
func ownedBy(c api.Claim, token, cluster string) bool {
	return c.Owner == token && c.Labels[clusterLabel] == cluster
}

func (m *mirror) hasState() bool {
	select {
	case <-m.ready:
		return true
	default:
		return false
	}
}

// listen calls a function for everything now, and then after each change.
func (m *mirror) listen(listener func(change)) {
	m.mu.Lock()
	m.listeners = append(m.listeners, listener)
	m.mu.Unlock()
	listener(change{everything: true})
}

func (m *mirror) allRanges() (ports.Ranges, error) {
	if !m.hasState() {
		return nil, errNoState
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.ranges, nil
}

// rangesOn returns the ranges of a node. One that Berth does not know yet may have any.
func (m *mirror) rangesOn(name string) (ports.Ranges, error) {
	all, err := m.allRanges()
	if node, ok := m.node(name); ok {
		return all.On(node.Labels), err
	}
	return all, err
}

func (m *mirror) node(name string) (api.Node, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	node, ok := m.view.Nodes[name]
	return node, ok
}

func (m *mirror) nodeNames() []string {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.Collect(maps.Keys(m.view.Nodes))
}

func (m *mirror) claim(name string) (api.Claim, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	c, ok := m.view.Claims[name]
	return c, ok
}

// claimsOf returns the claims of every object that has had this name.
func (m *mirror) claimsOf(h holder) []api.Claim {
	m.mu.RLock()
	defer m.mu.RUnlock()
	var claims []api.Claim
	for name := range m.byHolder[h] {
		claims = append(claims, m.view.Claims[name])
	}
	return claims
}

func (m *mirror) holders() []holder {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.Collect(maps.Keys(m.byHolder))
}

func (m *mirror) tokenName() string {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.token
}

// usage returns who holds numbers on a node.
func (m *mirror) usage(node string) usage {
	m.mu.RLock()
	defer m.mu.RUnlock()
	u := usage{reservations: slices.Collect(maps.Values(m.view.Reservations))}
	for name := range m.byNode[node] {
		if c := m.view.Claims[name]; ownedBy(c, m.token, m.cluster) && !c.Observed() {
			u.counted = append(u.counted, c)
		} else {
			u.others = append(u.others, c)
		}
	}
	return u
}
