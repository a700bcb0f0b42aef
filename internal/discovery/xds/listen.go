package xds

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// maxMessage has room for a delta client's list of what it holds, as a relay has.
const maxMessage = 50 << 20

// drainPause is the time between two streams' ends at a stop, unless Config.Drain calls for less.
const drainPause = 10 * time.Millisecond

func stopping() error { return status.Error(codes.Unavailable, "this server is stopping; try another") }

// Serve accepts streams until ctx ends, then drains them and closes the
// listeners. Outside, unless nil, has the configured TLS; the others are within
// this process, or have their own.
func (s *Server) Serve(ctx context.Context, outside net.Listener, others ...net.Listener) error {
	servers := map[net.Listener]*grpc.Server{}
	if outside != nil {
		servers[outside] = s.grpcServer(s.cfg.TLS != nil)
	}
	for _, l := range others {
		servers[l] = s.grpcServer(false)
	}
	var background sync.WaitGroup
	defer background.Wait()
	// Streams get their updates until their turn to end has come.
	updating, stopUpdates := context.WithCancel(context.WithoutCancel(ctx))
	defer stopUpdates()
	background.Go(func() { s.follow(updating) })
	background.Go(func() { s.review(updating) })
	failed := make(chan error, len(servers))
	for l, server := range servers {
		background.Go(func() {
			if err := server.Serve(l); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
				failed <- fmt.Errorf("serving xDS on %s: %w", l.Addr(), err)
			}
		})
	}
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	s.drain(slices.Collect(maps.Values(servers)))
	return err
}

// AcceptPings is for every gRPC server that a [Bootstrap] leads to. Envoy pings
// even without a stream, and gRPC would hang up on more than one in five minutes.
func AcceptPings() grpc.ServerOption {
	return grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true})
}

func (s *Server) grpcServer(withTLS bool) *grpc.Server {
	options := []grpc.ServerOption{
		// Most connections carry one quiet stream, so buffers would be most of their cost.
		grpc.ReadBufferSize(0),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: 30 * time.Second, Timeout: 20 * time.Second, MaxConnectionIdle: 5 * time.Minute}),
		AcceptPings(),
		grpc.MaxRecvMsgSize(maxMessage),
		grpc.ConnectionTimeout(10 * time.Second),
		grpc.WaitForHandlers(true),
	}
	if withTLS {
		options = append(options, grpc.Creds(credentials.NewTLS(s.cfg.TLS)))
	}
	server := grpc.NewServer(options...)
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(server, s)
	return server
}

// drain tells clients to open no more streams here, and ends the open ones a
// few at a time, so that they do not all fall on the other servers at once.
func (s *Server) drain(servers []*grpc.Server) {
	s.mu.Lock()
	s.draining = true
	streams := slices.Collect(maps.Keys(s.streams))
	s.mu.Unlock()
	var stops sync.WaitGroup
	for _, server := range servers {
		stops.Go(server.GracefulStop)
	}
	began := time.Now()
	for i, st := range streams {
		time.Sleep(time.Until(began.Add(time.Duration(i) * min(drainPause, s.cfg.Drain/time.Duration(len(streams))))))
		st.end(stopping())
	}
	// A client that reads nothing, or has yet to say who it is, is not waited for.
	defer time.AfterFunc(time.Second, func() {
		for _, server := range servers {
			server.Stop()
		}
	}).Stop()
	stops.Wait()
}
