// Package xds serves endpoints to Envoy and to proxyless gRPC clients over
// ADS v3, in both its state-of-the-world and its delta form.
//
// The [Server] builds only the resources that a stream subscribes to, and tells
// a change only to the streams that it concerns.
package xds

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/config"
	"github.com/envoyproxy/go-control-plane/pkg/server/delta/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/sotw/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
	"github.com/berth/berth/internal/wait"
)

// Config says what a Server serves, and to whom.
type Config struct {
	Source discovery.Source
	// Authenticate turns a bearer token, which may be empty, into its holder.
	// The addresses are those of the stream's connection.
	Authenticate func(secret string, local, remote net.Addr) (api.Token, error)
	// TLS is nil for plain text.
	TLS *tls.Config
	Log *slog.Logger
	// Review is how often open streams are checked for a revoked token or a
	// source gone stale. Zero means every 2 seconds.
	Review time.Duration
	// MaxStreams is how many streams may be open. Zero means no limit.
	MaxStreams int
	// Drain is the longest time over which streams are ended at a stop.
	Drain time.Duration
}

// Server is an ADS server.
type Server struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer
	cfg   Config
	cache *cache

	mu       sync.Mutex
	streams  set[*stream]
	draining bool
}

// stream is one client's open stream.
type stream struct {
	secret        string
	local, remote net.Addr
	// role is the one with which it was let in. A person's may change.
	role api.Role
	// end closes the stream with a gRPC status.
	end context.CancelCauseFunc
}

// NewServer returns a server that does nothing until Serve is called.
func NewServer(cfg Config) *Server {
	cfg.Review = cmp.Or(cfg.Review, 2*time.Second)
	return &Server{cfg: cfg, cache: newCache(cfg.Source), streams: set[*stream]{}}
}

// Streams returns how many streams are open.
func (s *Server) Streams() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.streams)
}

// follow passes the source's changes on to the cache.
func (s *Server) follow(ctx context.Context) {
	changes := discovery.Follow(s.cfg.Source)
	defer changes.Close()
	for {
		// Open streams must not be sent what a restore has left out. Review ends them.
		for s.cfg.Source.Incomplete() != nil {
			if !wait.For(ctx, 20*time.Millisecond) {
				return
			}
		}
		began := time.Now()
		services, all, next := changes.Take()
		s.cache.refresh(services, all)
		// The floor keeps a storm of claims from waking this loop for each one.
		rested := time.After(max(discovery.Rest(time.Since(began)), time.Millisecond))
		if !wait.Until(ctx, next) || !wait.Until(ctx, rested) {
			return
		}
	}
}

// review ends the streams that would not be let in now. Their clients keep
// the last configuration, and may find a better server.
func (s *Server) review(ctx context.Context) {
	for wait.For(ctx, s.cfg.Review) {
		s.mu.Lock()
		streams := slices.Collect(maps.Keys(s.streams))
		s.mu.Unlock()
		verdicts, holders := map[string]error{}, map[string]api.Token{}
		for _, st := range streams {
			if _, known := verdicts[st.secret]; !known {
				holders[st.secret], verdicts[st.secret] = s.check(st)
			}
			if err := verdicts[st.secret]; err != nil {
				st.end(err)
			} else if st.secret != "" && holders[st.secret].Role != st.role {
				st.end(status.Error(codes.Unauthenticated, "the token has another role now"))
			}
		}
	}
}

// check returns who has a stream, or the status that refuses it.
func (s *Server) check(st *stream) (api.Token, error) {
	if err := discovery.Available(s.cfg.Source); err != nil {
		return api.Token{}, status.Error(codes.Unavailable, err.Error())
	}
	token, err := s.cfg.Authenticate(st.secret, st.local, st.remote)
	switch {
	case err == nil:
		return token, nil
	case api.CodeOf(err) == api.CodeUnauthenticated:
		return token, status.Error(codes.Unauthenticated, err.Error())
	case api.CodeOf(err) == api.CodeForbidden:
		return token, status.Error(codes.PermissionDenied, err.Error())
	}
	return token, status.Error(codes.Unavailable, err.Error())
}

// secretOf finds a stream's token. gRPC's xDS clients cannot add a header
// unless it holds a JWT, so theirs comes in the node's metadata.
func secretOf(ctx context.Context, node *corev3.Node) string {
	for _, header := range metadata.ValueFromIncomingContext(ctx, "authorization") {
		if scheme, secret, _ := strings.Cut(header, " "); strings.EqualFold(scheme, "Bearer") {
			return strings.TrimSpace(secret)
		}
	}
	return node.GetMetadata().GetFields()[tokenKey].GetStringValue()
}

func newStream(ctx context.Context, node *corev3.Node) *stream {
	from, _ := peer.FromContext(ctx) // gRPC gives every stream one
	return &stream{secret: secretOf(ctx, node), local: from.LocalAddr, remote: from.Addr}
}

// serve lets a client in and runs its stream until either side ends it.
func (s *Server) serve(ctx context.Context, node *corev3.Node, run func(context.Context, *watcher) error) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	st := newStream(ctx, node)
	st.end = end
	token, err := s.check(st)
	if err != nil {
		return err
	}
	st.role = token.Role
	w := &watcher{cache: s.cache, token: token, rejected: func(typeURL, reason string) {
		s.cfg.Log.Warn("an xDS client rejected its configuration", "client", node.GetId(), "type", typeURL, "reason", reason)
	}}
	if w.wildcards, err = admit(node, token); api.CodeOf(err) == api.CodeForbidden {
		return status.Error(codes.PermissionDenied, err.Error())
	} else if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	if err := grpc.SetHeader(ctx, s.load()); err != nil || len(metadata.ValueFromIncomingContext(ctx, AskLoadHeader)) > 0 {
		return err
	}
	if err := s.track(st); err != nil {
		return err
	}
	defer s.untrack(st)
	defer w.close()
	return cmp.Or(run(ctx, w), context.Cause(ctx))
}

func (s *Server) track(st *stream) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.refusal()
	if err == nil {
		s.streams[st] = struct{}{}
	}
	return err
}

// refusal says why no further stream is taken, or is nil. The caller holds s.mu.
func (s *Server) refusal() error {
	if s.draining {
		return stopping()
	}
	if limit := s.cfg.MaxStreams; limit > 0 && len(s.streams) >= limit {
		return status.Errorf(codes.ResourceExhausted, "this server has its %d xDS streams open; try another, or raise --max-streams", limit)
	}
	return nil
}

func (s *Server) untrack(st *stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.streams, st)
}

// namedOnly turns off the old rule that an empty list means "all" for the
// types that are only ever asked for by name.
func namedOnly() config.XDSOption {
	return config.DeactivateLegacyWildcardForTypes([]string{resource.RouteType, resource.EndpointType})
}

// StreamAggregatedResources serves a state-of-the-world stream.
func (s *Server) StreamAggregatedResources(raw discoveryv3.AggregatedDiscoveryService_StreamAggregatedResourcesServer) error {
	st, err := peek(s, raw)
	if err != nil {
		return err
	}
	return s.serve(raw.Context(), st.first.GetNode(), func(ctx context.Context, w *watcher) error {
		return sotw.NewServer(ctx, w, nil, sotw.WithOrderedADS(), namedOnly()).StreamHandler(st, resource.AnyType)
	})
}

// DeltaAggregatedResources serves a delta stream.
func (s *Server) DeltaAggregatedResources(raw discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	st, err := peek(s, raw)
	if err != nil {
		return err
	}
	return s.serve(raw.Context(), st.first.GetNode(), func(ctx context.Context, w *watcher) error {
		return delta.NewServer(ctx, w, nil, namedOnly()).DeltaStreamHandler(st, resource.AnyType)
	})
}
