package xds

import (
	"maps"
	"slices"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	cachev3 "github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/api"
)

// maxNames bounds the resources of one type that one stream may name.
const maxNames = 100_000

// subscription is what one stream wants of one type.
type subscription struct {
	typeURL string
	// implied and allTargets say what the wildcard stands for.
	implied    []string
	allTargets bool

	wildcard bool
	names    set[string]
	entries  map[string]*entry
	// absent holds the names that a delta client has been told do not exist.
	absent   set[string]
	answered bool
	// respond is the open watch, if any. It reports whether it had anything to send.
	respond func() bool
}

func (s *subscription) wanted() set[string] {
	wanted := set[string]{}
	maps.Copy(wanted, s.names)
	if s.wildcard {
		for _, name := range s.implied {
			wanted[name] = struct{}{}
		}
	}
	return wanted
}

// offer answers the open watch if the client lacks anything. A watch is
// answered once; the client's acknowledgement opens the next, so a slow client
// skips states instead of queueing them.
func (s *subscription) offer() {
	if s.respond != nil && s.respond() {
		s.respond, s.answered = nil, true
	}
}

// compare returns the entries that a client with these versions lacks, and
// the names that it should no longer have.
func (s *subscription) compare(has map[string]string) (changed []*entry, gone []string) {
	for name, e := range s.entries {
		if e.body != nil && has[name] != e.version {
			changed = append(changed, e)
		}
	}
	for name := range has {
		if e := s.entries[name]; e == nil || e.body == nil {
			gone = append(gone, name)
		}
	}
	return changed, gone
}

// state returns the version of each resource, and one for them all.
func (s *subscription) state() (versions map[string]string, whole string) {
	versions = make(map[string]string, len(s.entries))
	var joined []byte
	for _, name := range slices.Sorted(maps.Keys(s.entries)) {
		if e := s.entries[name]; e.body != nil {
			versions[name], joined = e.version, append(joined, e.version...)
		}
	}
	return versions, versionOf(joined)
}

// stateOfTheWorld returns the next response of that protocol, or nil.
func (s *subscription) stateOfTheWorld(req *cachev3.Request, has map[string]string) cachev3.Response {
	changed, gone := s.compare(has)
	complete := cachev3.ResourceRequiresFullStateInSotw(s.typeURL)
	first := !s.answered || req.GetResponseNonce() == ""
	if len(changed) == 0 && (!complete || len(gone) == 0) && !first {
		return nil
	}
	if complete {
		changed, _ = s.compare(nil)
	}
	versions, whole := s.state()
	out := &discoveryv3.DiscoveryResponse{TypeUrl: s.typeURL, VersionInfo: whole}
	for _, e := range changed {
		out.Resources = append(out.Resources, e.body)
	}
	return &cachev3.PassthroughResponse{Request: req, DiscoveryResponse: out, ReturnedResources: versions}
}

// delta returns the next response of that protocol, or nil.
func (s *subscription) delta(req *cachev3.DeltaRequest, has map[string]string) cachev3.DeltaResponse {
	changed, gone := s.compare(has)
	absent := set[string]{}
	for name := range s.names {
		if s.entries[name].body != nil {
			continue
		}
		absent[name] = struct{}{}
		if _, told := s.absent[name]; !told && has[name] == "" {
			gone = append(gone, name)
		}
	}
	if s.absent = absent; len(changed)+len(gone) == 0 && s.answered {
		return nil
	}
	versions, whole := s.state()
	out := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: s.typeURL, SystemVersionInfo: whole, RemovedResources: gone}
	for _, e := range changed {
		out.Resources = append(out.Resources, &discoveryv3.Resource{Name: e.name, Version: e.version, Resource: e.body})
	}
	return &cachev3.DeltaPassthroughResponse{DeltaRequest: req, DeltaDiscoveryResponse: out, NextVersionMap: versions}
}

// wildcards is what a client gets when it subscribes to all listeners or clusters.
type wildcards struct {
	listeners, clusters []string
	// allTargets adds a cluster for every port of every service.
	allTargets bool
}

// watcher is the cache as go-control-plane's server sees it for one stream.
type watcher struct {
	cache         *cache
	token         api.Token
	wildcards     wildcards
	subscriptions []*subscription
	rejected      func(typeURL, reason string)

	// The cache's lock guards the rest.

	// endpoints is nil until the client has asked for any.
	endpoints *subscription
	// warming holds the clusters that were sent since endpoints were last offered.
	warming set[string]
}

// CreateWatch implements cachev3.ConfigWatcher.
func (w *watcher) CreateWatch(req *cachev3.Request, asked cachev3.Subscription, out chan cachev3.Response) (func(), error) {
	if nack := req.GetErrorDetail(); nack != nil {
		w.rejected(req.GetTypeUrl(), nack.GetMessage())
	}
	return w.watch(req.GetTypeUrl(), asked, func(s *subscription) bool {
		response := s.stateOfTheWorld(req, asked.ReturnedResources())
		if response != nil {
			out <- response // it has room for one response of each type
		}
		return response != nil
	})
}

// CreateDeltaWatch implements cachev3.ConfigWatcher.
func (w *watcher) CreateDeltaWatch(req *cachev3.DeltaRequest, asked cachev3.Subscription, out chan cachev3.DeltaResponse) (func(), error) {
	if nack := req.GetErrorDetail(); nack != nil {
		w.rejected(req.GetTypeUrl(), nack.GetMessage())
	}
	if len(req.GetInitialResourceVersions()) == 0 {
		// A client that subscribes to a name again may have dropped the resource.
		w.cache.mu.Lock()
		for _, name := range req.GetResourceNamesSubscribe() {
			delete(asked.ReturnedResources(), name)
		}
		w.cache.mu.Unlock()
	}
	return w.watch(req.GetTypeUrl(), asked, func(s *subscription) bool {
		response := s.delta(req, asked.ReturnedResources())
		if response != nil {
			out <- response // it has room for two responses of each type
		}
		return response != nil
	})
}

func (w *watcher) watch(typeURL string, asked cachev3.Subscription, respond func(*subscription) bool) (cancel func(), err error) {
	s, err := w.subscription(typeURL)
	if err != nil {
		return nil, err
	}
	names := asked.SubscribedResources()
	same := s.entries != nil && s.wildcard == asked.IsWildcard() && maps.Equal(s.names, set[string](names))
	if !same {
		if err := w.allow(names); err != nil {
			return nil, err
		}
	}
	w.cache.mu.Lock()
	defer w.cache.mu.Unlock()
	if !same {
		if s.entries == nil {
			s.entries = map[string]*entry{}
		}
		s.wildcard, s.names = asked.IsWildcard(), maps.Clone(names)
		w.cache.hold(s)
	}
	if typeURL == resource.EndpointType {
		w.endpoints = s
	}
	s.respond = func() bool { return w.answer(s, asked.ReturnedResources(), respond) }
	s.offer()
	return func() {
		w.cache.mu.Lock()
		defer w.cache.mu.Unlock()
		s.respond = nil
	}, nil
}

// answer has a cluster followed by its endpoints, changed or not: Envoy keeps a
// changed cluster warming until they come. It cannot wait for the cluster's
// acknowledgement, which Envoy holds back meanwhile.
func (w *watcher) answer(s *subscription, has map[string]string, respond func(*subscription) bool) bool {
	if s == w.endpoints {
		for name := range w.warming {
			delete(has, name)
		}
		w.warming = nil
	}
	if s.typeURL != resource.ClusterType {
		return respond(s)
	}
	changed, gone := s.compare(has)
	if !respond(s) {
		return false
	}
	if w.warming == nil {
		w.warming = set[string]{}
	}
	for _, e := range changed {
		w.warming[e.name] = struct{}{}
	}
	for _, name := range gone {
		delete(w.warming, name)
	}
	if w.endpoints != nil {
		w.endpoints.offer()
	}
	return true
}

func (w *watcher) allow(names set[string]) error {
	if len(names) > maxNames {
		return status.Errorf(codes.InvalidArgument, "the stream subscribes to %d resources of one type; the limit is %d", len(names), maxNames)
	}
	for name := range names {
		if err := mayRead(w.token, name); err != nil {
			return status.Error(codes.PermissionDenied, err.Error())
		}
	}
	return nil
}

func (w *watcher) subscription(typeURL string) (*subscription, error) {
	if i := slices.IndexFunc(w.subscriptions, func(s *subscription) bool { return s.typeURL == typeURL }); i >= 0 {
		return w.subscriptions[i], nil
	}
	s := &subscription{typeURL: typeURL}
	switch typeURL {
	case resource.ListenerType:
		s.implied = w.wildcards.listeners
	case resource.ClusterType:
		s.implied, s.allTargets = w.wildcards.clusters, w.wildcards.allTargets
	case resource.RouteType, resource.EndpointType:
	default:
		return nil, status.Errorf(codes.Unimplemented, "Berth serves v3 listeners, routes, clusters and endpoints, not %.200q", typeURL)
	}
	w.subscriptions = append(w.subscriptions, s)
	return s, nil
}

// close lets go of everything that the stream subscribed to.
func (w *watcher) close() {
	w.cache.mu.Lock()
	defer w.cache.mu.Unlock()
	for _, s := range w.subscriptions {
		s.wildcard, s.names, s.respond = false, nil, nil
		w.cache.hold(s)
	}
}
