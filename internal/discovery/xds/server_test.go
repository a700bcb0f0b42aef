package xds

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	cachev3 "github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/discoverytest"
	"github.com/berth/berth/internal/testkit/lab"
)

const secret = "s3cret"

type fixture struct {
	*discoverytest.Source
	server  *Server
	address string
	revoked atomic.Bool
}

func start(t testing.TB, serverTLS *tls.Config) *fixture {
	f := &fixture{Source: discoverytest.New()}
	f.server = NewServer(Config{
		Source: f.Source, TLS: serverTLS, Log: slog.New(slog.DiscardHandler), Review: 10 * time.Millisecond,
		Authenticate: func(got string, _, _ net.Addr) (api.Token, error) {
			if got != secret || f.revoked.Load() {
				return api.Token{}, api.Errorf(api.CodeUnauthenticated, "unknown token")
			}
			return api.Token{Role: api.RoleReader}, nil
		},
	})
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	f.address = l.Addr().String()
	done := make(chan error)
	go func() { done <- f.server.Serve(t.Context(), l) }()
	t.Cleanup(func() { must(t, <-done) })
	return f
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func dial(t testing.TB, address, token string) (context.Context, discoveryv3.AggregatedDiscoveryServiceClient) {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	t.Cleanup(func() { cancel(); _ = conn.Close() })
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token), discoveryv3.NewAggregatedDiscoveryServiceClient(conn)
}

// validate runs ValidateAll on a message and on everything packed inside it.
func validate(t *testing.T, m proto.Message) {
	t.Helper()
	must(t, protorange.Range(m.ProtoReflect(), func(path protopath.Values) error {
		if inner, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok {
			if v, ok := inner.Interface().(interface{ ValidateAll() error }); ok {
				return v.ValidateAll()
			}
		}
		return nil
	}))
}

// describe validates resources and returns their names, with endpoints or domains.
func describe(t *testing.T, removed []string, resources ...*anypb.Any) string {
	t.Helper()
	var parts []string
	for _, packed := range resources {
		m, err := packed.UnmarshalNew()
		must(t, err)
		validate(t, m)
		text := cachev3.GetResourceName(m)
		switch m := m.(type) {
		case *endpointv3.ClusterLoadAssignment:
			for _, locality := range m.GetEndpoints() {
				for _, e := range locality.GetLbEndpoints() {
					a := e.GetEndpoint().GetAddress().GetSocketAddress()
					text += fmt.Sprintf(">%s:%d", a.GetAddress(), a.GetPortValue())
				}
			}
		case *routev3.RouteConfiguration:
			for _, host := range m.GetVirtualHosts() {
				text += fmt.Sprint(host.GetDomains())
			}
		}
		parts = append(parts, text)
	}
	for _, name := range removed {
		parts = append(parts, "-"+name)
	}
	slices.Sort(parts)
	return strings.Join(parts, " ")
}

// envoy is a client that subscribes as Envoy does, in either protocol.
type envoy struct {
	subscribe func(typeURL string, names ...string)
	// next acknowledges the next response, and describes it.
	next func() (string, error)
}

func connect(t *testing.T, f *fixture, token string, node *corev3.Node, delta bool) envoy {
	ctx, client := dial(t, f.address, token)
	if delta {
		stream, err := client.DeltaAggregatedResources(ctx)
		must(t, err)
		return envoy{
			subscribe: func(typeURL string, names ...string) {
				_ = stream.Send(&discoveryv3.DeltaDiscoveryRequest{Node: node, TypeUrl: typeURL, ResourceNamesSubscribe: names})
			},
			next: func() (string, error) {
				r, err := stream.Recv()
				var resources []*anypb.Any
				for _, each := range r.GetResources() {
					resources = append(resources, each.GetResource())
				}
				_ = stream.Send(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: r.GetTypeUrl(), ResponseNonce: r.GetNonce()})
				return describe(t, r.GetRemovedResources(), resources...), err
			},
		}
	}
	stream, err := client.StreamAggregatedResources(ctx)
	must(t, err)
	asked := map[string][]string{}
	return envoy{
		subscribe: func(typeURL string, names ...string) {
			asked[typeURL] = names
			_ = stream.Send(&discoveryv3.DiscoveryRequest{Node: node, TypeUrl: typeURL, ResourceNames: names})
		},
		next: func() (string, error) {
			r, err := stream.Recv()
			_ = stream.Send(&discoveryv3.DiscoveryRequest{TypeUrl: r.GetTypeUrl(), ResponseNonce: r.GetNonce(), VersionInfo: r.GetVersionInfo(), ResourceNames: asked[r.GetTypeUrl()]})
			return describe(t, nil, r.GetResources()...), err
		},
	}
}

// expect takes one response for each of want, in any order.
func (e envoy) expect(t *testing.T, want ...string) {
	t.Helper()
	for len(want) > 0 {
		got, err := e.next()
		i := slices.Index(want, got)
		if err != nil || i < 0 {
			t.Fatalf("got %q, %v; want one of %q", got, err, want)
		}
		want = slices.Delete(want, i, i+1)
	}
}

func envoyBootstrap(t *testing.T, b Bootstrap, listeners ...string) *bootstrapv3.Bootstrap {
	for _, text := range listeners {
		l, err := ParseListener(text)
		must(t, err)
		b.Listeners = append(b.Listeners, l)
	}
	text, err := b.Envoy()
	must(t, err)
	parsed := &bootstrapv3.Bootstrap{}
	must(t, protojson.Unmarshal(text, parsed))
	validate(t, parsed)
	return parsed
}

func TestEnvoyGetsValidResourcesAndFollowsChanges(t *testing.T) {
	for _, delta := range []bool{false, true} {
		t.Run(fmt.Sprint("delta=", delta), func(t *testing.T) {
			f := start(t, nil)
			arena := discoverytest.Claim("arena-1", "n1", api.Port{Name: "game", Protocol: api.UDP, HostPort: 7000}, api.Port{Name: "debug", Aliases: []string{"metrics"}, HostPort: 7100})
			f.Put(arena)
			listeners := []string{"http://127.0.0.1:80", "tcp://[::]:81=arena:debug", "udp://0.0.0.0:82=arena:game"}
			e := connect(t, f, secret, envoyBootstrap(t, Bootstrap{Server: f.address}, listeners...).GetNode(), delta)
			const clusters = "arena:debug arena:game/udp arena:metrics"
			const routes = "berth/hosts[arena.berth debug.arena.berth][metrics.arena.berth]"
			e.subscribe(resource.ClusterType)
			e.subscribe(resource.EndpointType, "arena:game/udp", "arena:metrics", "arena:game")
			e.subscribe(resource.ListenerType)
			e.subscribe(resource.RouteType, hostRoutes)
			e.expect(t, clusters, "arena:game arena:game/udp>10.0.0.1:7000 arena:metrics>10.0.0.1:7100", strings.Join(listeners, " "), routes)

			arena.Ports = []api.Port{arena.Ports[0], {Name: "debug", Aliases: []string{"metrics"}, HostPort: 7101}}
			f.Put(arena)
			e.expect(t, "arena:metrics>10.0.0.1:7101")

			// Its name spells a domain that a port of arena had.
			clash := discoverytest.Claim("Metrics.arena-1", "n2", api.Port{Name: "p", HostPort: 1})
			f.Put(clash)
			e.expect(t, map[bool]string{false: "Metrics.arena:p " + clusters, true: "Metrics.arena:p"}[delta],
				"berth/hosts[metrics.arena.berth p.metrics.arena.berth][arena.berth debug.arena.berth]")
			f.Remove(clash)
			e.expect(t, map[bool]string{false: clusters, true: "-Metrics.arena:p"}[delta], routes)

			f.PutNode(api.Node{Name: "n1", Status: api.NodeStatus{Silent: true}})
			e.expect(t, "arena:game/udp arena:metrics")
		})
	}
}

func TestOnlyWhatIsSubscribedToIsBuiltAndSent(t *testing.T) {
	f := start(t, nil)
	t.Run("with streams", func(t *testing.T) {
		a, b := connect(t, f, secret, nil, false), connect(t, f, secret, nil, true)
		a.subscribe(resource.EndpointType, "a")
		b.subscribe(resource.EndpointType, "b:p", "no such/name")
		a.expect(t, "a")
		b.expect(t, "-no such/name b:p")
		reads := f.Reads()
		for i := range 100 {
			f.Put(discoverytest.Claim(fmt.Sprintf("other%d-1", i), "n1", api.Port{Name: "p", HostPort: 9}))
		}
		f.Put(discoverytest.Claim("a-1", "n1", api.Port{Name: "p", HostPort: 1}))
		a.expect(t, "a>10.0.0.1:1")
		f.Put(discoverytest.Claim("b-1", "n1", api.Port{Name: "p", HostPort: 2}))
		b.expect(t, "b:p>10.0.0.1:2")
		if got := f.Reads() - reads; got > 4 {
			t.Errorf("two changes that matter read %d services", got)
		}
	})
	lab.Eventually(t, "the cache empties", func() error {
		c := f.server.cache
		c.mu.Lock()
		defer c.mu.Unlock()
		if left := len(c.entries) + len(c.byService) + f.server.Streams(); left > 0 {
			return fmt.Errorf("%d things are left", left)
		}
		return nil
	})
}

func TestARejectedResponseIsNotSentAgain(t *testing.T) {
	f := start(t, nil)
	ctx, client := dial(t, f.address, secret)
	stream, err := client.StreamAggregatedResources(ctx)
	must(t, err)
	must(t, stream.Send(&discoveryv3.DiscoveryRequest{TypeUrl: resource.ClusterType}))
	first, err := stream.Recv()
	must(t, err)
	must(t, stream.Send(&discoveryv3.DiscoveryRequest{TypeUrl: resource.ClusterType, ResponseNonce: first.GetNonce(), ErrorDetail: status.New(codes.Internal, "no").Proto()}))
	must(t, stream.Send(&discoveryv3.DiscoveryRequest{TypeUrl: resource.ListenerType}))
	if next, err := stream.Recv(); err != nil || describe(t, nil, next.GetResources()...) != DefaultListener {
		t.Fatalf("got %v, %v; want the default listener", next, err)
	}
}

func TestStreamsAreRefusedAndEnded(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*fixture)
		want  codes.Code
	}{
		"a revoked token": {func(f *fixture) { f.revoked.Store(true) }, codes.Unauthenticated},
		"no state yet":    {(*fixture).Unload, codes.Unavailable},
		"a stale server":  {(*fixture).CutOff, codes.Unavailable},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, nil)
			open := connect(t, f, secret, nil, false)
			open.subscribe(resource.ClusterType)
			open.expect(t, "")
			c.spoil(f)
			fresh := connect(t, f, secret, nil, true)
			fresh.subscribe(resource.ClusterType)
			for _, e := range []envoy{open, fresh} {
				if got, err := e.next(); status.Code(err) != c.want {
					t.Errorf("got %q, %v; want %s", got, err, c.want)
				}
			}
		})
	}
}

func TestBootstrapsAreValidOrRefused(t *testing.T) {
	for _, b := range []Bootstrap{{Server: "unix:///run/xds.sock"}, {Server: "berth.example:4781", CAFile: "ca.pem", Token: secret}, {Server: "[fd00::1]:4781", CAFile: "ca.pem", StateOfTheWorld: true}} {
		server := envoyBootstrap(t, b).GetStaticResources().GetClusters()[0]
		if (server.GetTransportSocket() != nil) != (b.CAFile != "") {
			t.Errorf("%+v: TLS is %v", b, server.GetTransportSocket())
		}
	}
	for _, b := range []Bootstrap{{Server: "berth.example:4781", Token: secret}, {Server: "localhost"}, {Server: "unix://relative"}} {
		if _, err := b.GRPC(); err == nil {
			t.Errorf("%+v was taken", b)
		}
	}
	for _, text := range []string{"http://:80", "tcp://127.0.0.1:80", "http://127.0.0.1:80=a:b", "udp://127.0.0.1:80=a", "127.0.0.1:80"} {
		if _, err := ParseListener(text); err == nil {
			t.Errorf("listener %q was taken", text)
		}
	}
}
