package sidecar

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/wait"
)

// follower is the proxy's xDS client. It speaks state-of-the-world ADS.
type follower struct {
	cfg   Config
	proxy *proxy
	conn  *grpc.ClientConn
	// started receives nil at the first whole configuration, or else what ruled it out.
	started chan error
	// problem is why the last stream ended. Others may read it once run has returned.
	problem error
}

func newFollower(cfg Config, p *proxy) (*follower, error) {
	conn, err := grpc.NewClient("passthrough:///berth",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return cfg.Dial(ctx) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(50<<20)),
	)
	return &follower{cfg: cfg, proxy: p, conn: conn, started: make(chan error, 1)}, err
}

// run subscribes again and again until ctx ends. The proxy keeps what it has in between.
func (f *follower) run(ctx context.Context) {
	defer func() { _ = f.conn.Close() }() // this fails only when closed twice
	for failures := 0; ; failures++ {
		s := &session{follower: f, last: map[string]*discoveryv3.DiscoveryRequest{}}
		err := s.run(ctx)
		if ctx.Err() != nil {
			return
		}
		f.problem = errors.New(status.Convert(err).Message())
		if s.answered {
			failures = 0
		}
		pause := wait.Backoff(failures, 100*time.Millisecond, 3200*time.Millisecond)
		final := slices.Contains([]codes.Code{codes.Unauthenticated, codes.PermissionDenied, codes.InvalidArgument}, status.Code(err))
		if final {
			f.report(f.problem)
			pause = wait.Jitter(time.Minute)
		}
		if failures == 1 || final {
			f.cfg.Log.Warn("the sidecar gets no configuration, and keeps what it has", "error", f.problem)
		}
		if !wait.For(ctx, pause) {
			return
		}
		f.conn.ResetConnectBackoff() // this loop has its own
	}
}

func (f *follower) report(err error) {
	select {
	case f.started <- err:
	default:
	}
}

// session is one stream.
type session struct {
	*follower
	stream discoveryv3.AggregatedDiscoveryService_StreamAggregatedResourcesClient
	// last holds the latest request of each type.
	last                    map[string]*discoveryv3.DiscoveryRequest
	answered, haveListeners bool
}

func (s *session) run(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+s.cfg.Token()))
	defer cancel()
	if s.stream, err = discoveryv3.NewAggregatedDiscoveryServiceClient(s.conn).StreamAggregatedResources(ctx); err != nil {
		return err
	}
	s.send(&discoveryv3.DiscoveryRequest{TypeUrl: resource.ClusterType}, s.cfg.Node())
	for {
		response, err := s.stream.Recv()
		if err != nil {
			return err
		}
		s.answered = true
		s.reply(response, s.apply(response))
		s.subscribe()
		if s.haveListeners {
			s.report(nil)
		}
	}
}

func (s *session) send(req *discoveryv3.DiscoveryRequest, node *corev3.Node) {
	req.Node, s.last[req.GetTypeUrl()] = node, req
	_ = s.stream.Send(req) // Recv tells why a stream has ended
}

// reply accepts or rejects a response.
func (s *session) reply(to *discoveryv3.DiscoveryResponse, rejection error) {
	before := s.last[to.GetTypeUrl()]
	req := &discoveryv3.DiscoveryRequest{TypeUrl: to.GetTypeUrl(), ResourceNames: before.GetResourceNames(), ResponseNonce: to.GetNonce(), VersionInfo: to.GetVersionInfo()}
	if rejection != nil {
		req.VersionInfo, req.ErrorDetail = before.GetVersionInfo(), status.New(codes.InvalidArgument, rejection.Error()).Proto()
		s.cfg.Log.Warn("the sidecar rejects a configuration", "error", rejection)
		s.report(rejection)
	}
	s.send(req, nil)
}

// subscribe asks for the clusters' endpoints, and for listeners once they have somewhere to lead.
func (s *session) subscribe() {
	names, complete := s.proxy.endpointNames()
	if before := s.last[resource.EndpointType]; !slices.Equal(names, before.GetResourceNames()) {
		s.send(&discoveryv3.DiscoveryRequest{
			TypeUrl: resource.EndpointType, ResourceNames: names, VersionInfo: before.GetVersionInfo(), ResponseNonce: before.GetResponseNonce(),
		}, nil)
	}
	if complete && s.last[resource.ListenerType] == nil {
		s.send(&discoveryv3.DiscoveryRequest{TypeUrl: resource.ListenerType}, nil)
	}
}

func (s *session) apply(response *discoveryv3.DiscoveryResponse) error {
	switch response.GetTypeUrl() {
	case resource.ClusterType:
		return applyAll(response, readCluster, s.proxy.setClusters)
	case resource.EndpointType:
		return applyAll(response, readAssignment, s.proxy.setEndpoints)
	case resource.ListenerType:
		s.haveListeners = true
		return applyAll(response, readListener, s.proxy.setListeners)
	}
	return fmt.Errorf("%.200s was not asked for", response.GetTypeUrl())
}
