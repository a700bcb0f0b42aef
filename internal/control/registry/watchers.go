package registry

import (
	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// topic is something that a watcher may see. An empty node or owner means any.
type topic struct {
	kind        ledger.Kind
	node, owner string
}

// topics returns all that a watcher is sent, besides ranges and service policies.
func (w *watcher) topics() []topic {
	nodes := []string{w.filter.Node}
	if w.filter.Node == "" && len(w.caller.Nodes) > 0 && w.caller.Nodes[0] != api.AnyNode {
		nodes = w.caller.Nodes
	}
	var topics []topic
	for _, node := range nodes {
		topics = append(topics, topic{kind: ledger.KindNode, node: node})
	}
	if !w.filter.NoClaims {
		topics = append(topics, topic{kind: ledger.KindClaim, node: w.filter.Node, owner: ownerFilter(w.caller)})
	}
	if w.filter.Access {
		topics = append(topics, topic{kind: ledger.KindBan}, topic{kind: ledger.KindGrant, node: w.filter.Node})
	}
	if w.caller.Role != api.RoleWorkload {
		topics = append(topics, topic{kind: ledger.KindReservation})
	}
	return topics
}

// guest reports whether no firewall depends on the watcher.
func (w *watcher) guest() bool {
	return w.caller.Role == api.RoleWorkload || w.caller.Role == api.RoleReader
}

// limited reports whether the watcher's token has a limit of its own. Agents that
// share a token, and a cluster's proxies, may need any number of watches.
func (w *watcher) limited() bool {
	return w.caller.Role == api.RoleWorkload || w.caller.Has(api.RoleNode) && w.caller.Nodes[0] != api.AnyNode
}

// watcherSet indexes the watchers by topic, so that a change costs nothing for
// those that may not see it.
type watcherSet struct {
	all     map[*watcher]struct{}
	byTopic map[topic]map[*watcher]struct{}
	byToken map[string]int
	guests  int
}

func newWatcherSet() watcherSet {
	return watcherSet{all: map[*watcher]struct{}{}, byTopic: map[topic]map[*watcher]struct{}{}, byToken: map[string]int{}}
}

// add refuses a watcher that would pass a limit. Guests may have half of the
// server's, so that there is always room for agents.
func (s *watcherSet) add(w *watcher, limit int) error {
	switch {
	case w.limited() && s.byToken[w.caller.Name] >= api.MaxTokenWatches:
		return api.Errorf(api.CodeQuotaExceeded, "token %q has %d watches open on this server, its limit; close some", w.caller.Name, api.MaxTokenWatches)
	case len(s.all) >= limit:
		return unavailable("this server has %d watches open, its limit; use another, or raise --max-watchers", limit)
	case w.guest() && 2*s.guests >= limit:
		return unavailable("workload and reader tokens have %d watches open, and this server keeps the rest for agents; use another, or raise --max-watchers", s.guests)
	}
	s.all[w] = struct{}{}
	s.byToken[w.caller.Name]++
	if w.guest() {
		s.guests++
	}
	for _, t := range w.topics() {
		if s.byTopic[t] == nil {
			s.byTopic[t] = map[*watcher]struct{}{}
		}
		s.byTopic[t][w] = struct{}{}
	}
	return nil
}

func (s *watcherSet) remove(w *watcher) {
	delete(s.all, w)
	s.byToken[w.caller.Name]--
	if s.byToken[w.caller.Name] == 0 {
		delete(s.byToken, w.caller.Name)
	}
	if w.guest() {
		s.guests--
	}
	for _, t := range w.topics() {
		delete(s.byTopic[t], w)
		if len(s.byTopic[t]) == 0 {
			delete(s.byTopic, t)
		}
	}
}

func (s *watcherSet) of(topics ...topic) (audience []*watcher) {
	for _, t := range topics {
		for w := range s.byTopic[t] {
			audience = append(audience, w)
		}
	}
	return audience
}

func (s *watcherSet) ofNode(node string) []*watcher {
	return s.of(topic{kind: ledger.KindNode}, topic{kind: ledger.KindNode, node: node})
}

// ofClaim returns the watchers of a claim. An empty node means that there is no claim.
func (s *watcherSet) ofClaim(node, owner string) []*watcher {
	if node == "" || len(s.all) == 0 {
		return nil
	}
	audience := s.of(topic{ledger.KindClaim, "", ""}, topic{ledger.KindClaim, node, ""})
	if owner != "" {
		audience = append(audience, s.of(topic{ledger.KindClaim, "", owner}, topic{ledger.KindClaim, node, owner})...)
	}
	return audience
}

func (s *watcherSet) everyone() (audience []*watcher) {
	for w := range s.all {
		audience = append(audience, w)
	}
	return audience
}

func (s *watcherSet) resetAll() {
	for w := range s.all {
		w.setReset(true)
	}
}
