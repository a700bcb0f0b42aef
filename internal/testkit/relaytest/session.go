package relaytest

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/wait"
)

// session is one stream at a Consul.
type session struct {
	agent              *Consul
	stream             discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer
	end                context.CancelCauseFunc
	token, proxy, node string
	// These are by type.
	asked, sent, acknowledged map[string]bool
	// has is the version of each that the proxy has, from this stream or an earlier one.
	has map[string]string
}

// DeltaAggregatedResources gives a proxy one resource of each type. The
// listener's version has the agent's name, since it holds the agent's own certificate.
func (c *Consul) DeltaAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	s := &session{agent: c, stream: stream, end: end, asked: map[string]bool{}, sent: map[string]bool{}, acknowledged: map[string]bool{}, has: map[string]string{}}
	s.token = strings.Join(metadata.ValueFromIncomingContext(ctx, "x-consul-token"), ",")
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	s.proxy, s.node = req.GetNode().GetId(), c.Name
	if c.isServer {
		s.node = cmp.Or(req.GetNode().GetMetadata().GetFields()["node_name"].GetStringValue(), c.Name)
	}
	c.dc.mu.Lock()
	delay := c.delay
	c.dc.mu.Unlock()
	if !wait.For(ctx, delay) {
		return context.Cause(ctx)
	}
	if err := s.admit(); err != nil {
		return err
	}
	defer s.leave()
	requests := make(chan *discoveryv3.DeltaDiscoveryRequest)
	go s.read(ctx, requests)
	for s.note(req); ; {
		found, changed, err := s.lookUp()
		if err != nil {
			return err
		}
		if found != nil {
			s.respond(*found)
		}
		select {
		case req := <-requests:
			s.note(req)
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (s *session) read(ctx context.Context, requests chan<- *discoveryv3.DeltaDiscoveryRequest) {
	for {
		req, err := s.stream.Recv()
		if err != nil {
			s.end(err)
			return
		}
		select {
		case requests <- req:
		case <-ctx.Done():
		}
	}
}

func unknownToken() error {
	return status.Error(codes.Unauthenticated, "unauthenticated: ACL not found")
}

func (s *session) admit() error {
	c, d := s.agent, s.agent.dc
	d.mu.Lock()
	defer d.mu.Unlock()
	c.arrived++
	if c.failure != nil {
		return c.failure
	}
	if !c.known().knows(s.token) {
		return unknownToken()
	}
	exempt := s.node == c.Name && c.known()[s.proxy].node == c.Name && !d.CapsOwnProxies
	if c.isServer && !exempt {
		if len(c.capped) >= c.limit() {
			return tooManyStreams()
		}
		c.capped[s] = struct{}{}
	}
	c.open++
	return nil
}

func (s *session) leave() {
	s.agent.dc.mu.Lock()
	defer s.agent.dc.mu.Unlock()
	delete(s.agent.capped, s)
	s.agent.open--
}

// lookUp returns the proxy if it has a configuration. One that is not in the
// catalog gets no error, since it may yet be registered.
func (s *session) lookUp() (_ *registration, changed <-chan struct{}, err error) {
	d := s.agent.dc
	d.mu.Lock()
	defer d.mu.Unlock()
	r := s.agent.known()[s.proxy]
	switch {
	case !s.agent.known().knows(s.token):
		return nil, nil, unknownToken()
	case r.node != s.node || s.agent.mute && len(s.sent) == 0:
		return nil, d.changed, nil
	case r.broken:
		return nil, nil, status.Error(codes.Unavailable, "failed to generate all xDS resources from the snapshot")
	case s.token != TokenOf(s.proxy):
		return nil, nil, status.Error(codes.PermissionDenied, "Permission denied: token lacks permission 'service:write'")
	}
	return &r, d.changed, nil
}

func (s *session) note(req *discoveryv3.DeltaDiscoveryRequest) {
	if !s.asked[req.GetTypeUrl()] {
		s.has[req.GetTypeUrl()] = req.GetInitialResourceVersions()[s.proxy]
	}
	s.asked[req.GetTypeUrl()] = true
	if req.GetResponseNonce() != "" {
		s.acknowledged[req.GetTypeUrl()] = true
	}
}

// respond holds listeners back until clusters and endpoints are acknowledged. It sends
// only what the proxy lacks, but the first response of a type even if that is empty.
func (s *session) respond(r registration) {
	pending := false
	for _, typeURL := range []string{resource.ClusterType, resource.EndpointType, resource.ListenerType} {
		response, version := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: typeURL, Nonce: "1"}, "1"
		if typeURL == resource.ListenerType {
			version = fmt.Sprint(s.agent.Name, " ", r.updates)
		}
		if s.has[typeURL] != version {
			response.Resources = []*discoveryv3.Resource{{Name: s.proxy, Version: version}}
		}
		if s.asked[typeURL] && (!s.sent[typeURL] || s.has[typeURL] != version) && (typeURL != resource.ListenerType || !pending) {
			s.sent[typeURL], s.has[typeURL] = true, version
			_ = s.stream.Send(response) // a failure shows in Recv too
		}
		pending = pending || s.sent[typeURL] && !s.acknowledged[typeURL]
	}
}
