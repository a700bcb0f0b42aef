package xds

import (
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"sync"

	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/berth/berth/internal/discovery"
)

// typeOrder lists the types that are served, in the order in which changes go
// out: a cluster and its endpoints before whatever leads to them.
func typeOrder() [4]string {
	return [...]string{resource.ClusterType, resource.EndpointType, resource.ListenerType, resource.RouteType}
}

type set[T comparable] map[T]struct{}

type key struct{ typeURL, name string }

// entry is one resource. It lives while somebody subscribes to it.
type entry struct {
	key
	body    *anypb.Any // nil if there is no such resource
	version string
	// services are those whose change makes the entry be built again.
	services    []string
	subscribers set[*subscription]
}

// cache holds what is subscribed to, and nothing else. Its lock also guards
// every subscription.
type cache struct {
	src discovery.Source

	mu        sync.Mutex
	entries   map[key]*entry
	byService map[string]set[*entry]
	targets   targetIndex
	// These depend on the list of all targets.
	targetEntries       set[*entry]
	targetSubscriptions set[*subscription]
}

func newCache(src discovery.Source) *cache {
	return &cache{
		src: src, entries: map[key]*entry{}, byService: map[string]set[*entry]{},
		targetEntries: set[*entry]{}, targetSubscriptions: set[*subscription]{},
	}
}

// build makes an entry anew and reports whether it changed.
func (c *cache) build(e *entry) bool {
	c.forget(e)
	view := &View{src: c.src, targets: &c.targets}
	before := e.version
	e.body, e.version = nil, ""
	if message := buildResource(view, e.typeURL, e.name); message != nil {
		e.body = pack(message)
		e.version = versionOf(e.body.GetValue())
	}
	e.services = view.services
	for _, service := range e.services {
		if c.byService[service] == nil {
			c.byService[service] = set[*entry]{}
		}
		c.byService[service][e] = struct{}{}
	}
	if view.allTargets {
		c.targetEntries[e] = struct{}{}
	}
	return e.version != before
}

// versionOf depends on content alone, so that a delta client that moves to
// another server is sent only what differs.
func versionOf(content []byte) string {
	sum := sha256.Sum256(content)
	return hex.EncodeToString(sum[:12])
}

// forget removes what an entry depends on.
func (c *cache) forget(e *entry) {
	for _, service := range e.services {
		if delete(c.byService[service], e); len(c.byService[service]) == 0 {
			delete(c.byService, service)
		}
	}
	delete(c.targetEntries, e)
}

// hold makes s hold the entries that it asks for now, and no others.
func (c *cache) hold(s *subscription) {
	wanted := s.wanted()
	delete(c.targetSubscriptions, s)
	if s.wildcard && s.allTargets {
		c.targetSubscriptions[s] = struct{}{}
		for _, t := range c.targets.list(c.src) {
			wanted[t.String()] = struct{}{}
		}
	}
	for name, e := range s.entries {
		if _, ok := wanted[name]; ok {
			continue
		}
		delete(s.entries, name)
		if delete(e.subscribers, s); len(e.subscribers) == 0 {
			c.forget(e)
			delete(c.entries, e.key)
		}
	}
	for name := range wanted {
		k := key{s.typeURL, name}
		e := c.entries[k]
		if e == nil {
			e = &entry{key: k, subscribers: set[*subscription]{}}
			c.entries[k] = e
			c.build(e)
		}
		e.subscribers[s], s.entries[name] = struct{}{}, e
	}
}

// refresh builds again what depends on the services, and tells those whose
// resources differ.
func (c *cache) refresh(services []string, all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	stale, touched := set[*entry]{}, set[*subscription]{}
	if c.refreshTargets(services, all) {
		maps.Copy(stale, c.targetEntries)
		maps.Copy(touched, c.targetSubscriptions)
		for s := range touched {
			c.hold(s)
		}
	}
	if all {
		services = slices.Collect(maps.Keys(c.byService))
	}
	for _, service := range services {
		maps.Copy(stale, c.byService[service])
	}
	for e := range stale {
		if len(e.subscribers) > 0 && c.build(e) {
			maps.Copy(touched, e.subscribers)
		}
	}
	for _, typeURL := range typeOrder() {
		for s := range touched {
			if s.typeURL == typeURL {
				s.offer()
			}
		}
	}
}

func (c *cache) refreshTargets(services []string, all bool) (changed bool) {
	if len(c.targetEntries)+len(c.targetSubscriptions) == 0 || all {
		c.targets.byService = nil
		return all
	}
	return c.targets.update(c.src, services)
}
