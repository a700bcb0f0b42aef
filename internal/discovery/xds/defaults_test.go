package xds

import (
	"context"
	"log/slog"
	"math"
	"net"
	"slices"
	"testing"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	tcpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/tcp_proxy/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	grpcxds "google.golang.org/grpc/xds"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/discoverytest"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

// These tests hold the resources to the settings for which Envoy's default is wrong.

const (
	inbound      = "mesh/in/web/0.0.0.0:21000/7000"
	outbound     = "mesh/out/web/5000"
	httpListener = "http://127.0.0.1:80"
	tcpListener  = "tcp://127.0.0.1:81=web:http"
)

// build returns a valid resource of a cluster that has the service web, and these policies.
func build[M proto.Message](t *testing.T, typeURL, name string, policies ...api.ServicePolicy) M {
	t.Helper()
	src := discoverytest.New()
	src.Put(discoverytest.Claim("web-1", "n1", api.Port{Name: "http", HostPort: 7000}))
	for _, policy := range policies {
		src.PutPolicy(policy)
	}
	m := buildResource(&View{src: src, targets: &targetIndex{}}, typeURL, name)
	validate(t, m)
	return m.(M)
}

func lastFilter(t *testing.T, listener string, into proto.Message) {
	filters := build[*listenerv3.Listener](t, resource.ListenerType, listener).GetFilterChains()[0].GetFilters()
	must(t, filters[len(filters)-1].GetTypedConfig().UnmarshalTo(into))
}

func TestAllowFromIsDecidedInTheHandshake(t *testing.T) {
	for name, c := range map[string]struct {
		policies []api.ServicePolicy
		want     []string
	}{
		"no policy":     {nil, []string{"a", "ab", "b", "nobody"}},
		"two services":  {[]api.ServicePolicy{{Name: "web", AllowFrom: []string{"b", "a"}}}, []string{"a", "b"}},
		"an empty list": {[]api.ServicePolicy{{Name: "web"}}, nil},
	} {
		var handshake tlsv3.DownstreamTlsContext
		must(t, build[*listenerv3.Listener](t, resource.ListenerType, inbound, c.policies...).GetFilterChains()[0].GetTransportSocket().GetTypedConfig().UnmarshalTo(&handshake))
		matchers := handshake.GetCommonTlsContext().GetCombinedValidationContext().GetDefaultValidationContext().GetMatchTypedSubjectAltNames()
		var admitted []string
		for _, caller := range []string{"a", "ab", "b", "nobody"} {
			// Without matchers, Envoy takes any certificate of the CA.
			if len(matchers) == 0 || slices.ContainsFunc(matchers, func(m *tlsv3.SubjectAltNameMatcher) bool {
				return m.GetMatcher().GetExact() == api.ServiceID(caller) || m.GetMatcher().GetPrefix() == api.ServiceID("")
			}) {
				admitted = append(admitted, caller)
			}
		}
		if !slices.Equal(admitted, c.want) || !handshake.GetRequireClientCertificate().GetValue() {
			t.Errorf("%s: the handshake admits %q, want %q", name, admitted, c.want)
		}
	}
}

// Envoy would drain every connection for it.
func TestTheOrderOfAllowFromChangesNoListener(t *testing.T) {
	with := func(allowFrom ...string) *listenerv3.Listener {
		return build[*listenerv3.Listener](t, resource.ListenerType, inbound, api.ServicePolicy{Name: "web", AllowFrom: allowFrom})
	}
	if !proto.Equal(with("a", "b"), with("b", "a")) {
		t.Error("the listeners differ")
	}
}

func TestNoTwoEnvoysShareATCPPort(t *testing.T) {
	// With several workers, Envoy rejects a UDP listener that has it off.
	for name, want := range map[string]bool{inbound: false, outbound: false, httpListener: false, tcpListener: false, "udp://127.0.0.1:82=web:game": true} {
		reuse := build[*listenerv3.Listener](t, resource.ListenerType, name).GetEnableReusePort()
		if got := reuse == nil || reuse.GetValue(); got != want {
			t.Errorf("%s: enable_reuse_port is %t", name, got)
		}
	}
}

func TestNothingStopsAt1024(t *testing.T) {
	for _, name := range []string{"web", "web:http", "web:game/udp", "mesh/to/web", "mesh/local/7000"} {
		thresholds := build[*clusterv3.Cluster](t, resource.ClusterType, name).GetCircuitBreakers().GetThresholds()
		if len(thresholds) != 1 || min(thresholds[0].GetMaxConnections().GetValue(), thresholds[0].GetMaxPendingRequests().GetValue(), thresholds[0].GetMaxRequests().GetValue()) != math.MaxInt32 {
			t.Errorf("%s has the limits %v", name, thresholds)
		}
	}
	var manager hcmv3.HttpConnectionManager
	if lastFilter(t, httpListener, &manager); manager.GetHttp2ProtocolOptions().GetMaxConcurrentStreams().GetValue() != math.MaxInt32 {
		t.Error("a caller's HTTP/2 connection is limited")
	}
}

func TestGRPCOpensMoreThan1024Streams(t *testing.T) {
	f := start(t, nil)
	f.Put(backend(t, "web-1"))
	bootstrap, err := Bootstrap{Server: f.address, Token: secret}.GRPC()
	must(t, err)
	resolver, err := grpcxds.NewXDSResolverWithConfigForTesting(bootstrap)
	must(t, err)
	conn, err := grpc.NewClient("xds:///web:grpc", grpc.WithResolvers(resolver), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	defer func() { _ = conn.Close() }()
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	for i := range 1100 {
		if _, err := healthv1.NewHealthClient(conn).Watch(ctx, &healthv1.HealthCheckRequest{}, grpc.WaitForReady(true)); err != nil {
			t.Fatalf("stream %d: %v", i+1, err)
		}
	}
}

func TestQuietStreamsStayOpen(t *testing.T) {
	off := func(d *durationpb.Duration) bool { return d != nil && d.AsDuration() == 0 }
	for _, name := range []string{inbound, outbound, tcpListener} {
		var proxy tcpproxyv3.TcpProxy
		if lastFilter(t, name, &proxy); !off(proxy.GetIdleTimeout()) {
			t.Errorf("%s cuts a quiet connection", name)
		}
	}
	for _, name := range []string{hostRoutes, "web:http"} {
		route := build[*routev3.RouteConfiguration](t, resource.RouteType, name).GetVirtualHosts()[0].GetRoutes()[0].GetRoute()
		if !off(route.GetIdleTimeout()) || !off(route.GetTimeout()) {
			t.Errorf("%s cuts a quiet or long stream", name)
		}
	}
	for _, name := range []string{"web:http", "mesh/to/web"} {
		if build[*clusterv3.Cluster](t, resource.ClusterType, name).GetUpstreamConnectionOptions().GetTcpKeepalive() == nil {
			t.Errorf("%s would keep a connection to a lost host for ever", name)
		}
	}
}

// This is how a delta client comes back to a server of another release.
func TestAChangedClustersEndpointsAreSentAgainAfterAReconnect(t *testing.T) {
	f := start(t, nil)
	f.Put(discoverytest.Claim("a-1", "n1", api.Port{Name: "p", HostPort: 1}), discoverytest.Claim("b-1", "n1", api.Port{Name: "p", HostPort: 2}))
	names := []string{"a:p", "b:p"}
	// Exchange sends requests on a new stream, and returns the resources that follow as TYPE NAME, with their versions.
	exchange := func(requests ...*discoveryv3.DeltaDiscoveryRequest) (order []string, versions map[string]map[string]string) {
		ctx, client := dial(t, f.address, secret)
		stream, err := client.DeltaAggregatedResources(ctx)
		must(t, err)
		for _, req := range requests {
			must(t, stream.Send(req))
			if req.GetTypeUrl() == resource.EndpointType && req == requests[0] {
				empty, err := stream.Recv()
				must(t, err)
				must(t, stream.Send(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: resource.EndpointType, ResponseNonce: empty.GetNonce()}))
			}
		}
		must(t, stream.Send(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: resource.ListenerType})) // its response comes last
		versions = map[string]map[string]string{resource.ClusterType: {}, resource.EndpointType: {}}
		for {
			response, err := stream.Recv()
			if must(t, err); response.GetTypeUrl() == resource.ListenerType {
				return order, versions
			}
			for _, r := range response.GetResources() {
				order = append(order, response.GetTypeUrl()+" "+r.GetName())
				versions[response.GetTypeUrl()][r.GetName()] = r.GetVersion()
			}
		}
	}
	clusters := &discoveryv3.DeltaDiscoveryRequest{TypeUrl: resource.ClusterType}
	endpoints := &discoveryv3.DeltaDiscoveryRequest{TypeUrl: resource.EndpointType, ResourceNamesSubscribe: names}
	_, has := exchange(clusters, endpoints)
	has[resource.ClusterType]["a:p"] = "older"
	clusters.InitialResourceVersions, endpoints.InitialResourceVersions = has[resource.ClusterType], has[resource.EndpointType]
	for _, requests := range [][]*discoveryv3.DeltaDiscoveryRequest{{clusters, endpoints}, {endpoints, clusters}} {
		if got, _ := exchange(requests...); !slices.Equal(got, []string{resource.ClusterType + " a:p", resource.EndpointType + " a:p"}) {
			t.Errorf("asking first for %s, the client got %q", requests[0].GetTypeUrl(), got)
		}
	}
}

// changeCluster gives a cluster a new version, as a change to its content would.
func (f *fixture) changeCluster(name string) {
	c := f.server.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[key{resource.ClusterType, name}]
	e.version = "changed"
	for s := range e.subscribers {
		s.offer()
	}
}

func TestAChangedClustersEndpointsAreSentAgainOnAnOpenStream(t *testing.T) {
	for delta, clusters := range map[bool]string{false: "a:p b:p", true: "a:p"} {
		f := start(t, nil)
		f.Put(discoverytest.Claim("a-1", "n1", api.Port{Name: "p", HostPort: 1}), discoverytest.Claim("b-1", "n1", api.Port{Name: "p", HostPort: 2}))
		e := connect(t, f, secret, nil, delta)
		e.subscribe(resource.ClusterType)
		e.subscribe(resource.EndpointType, "a:p", "b:p")
		e.expect(t, "a:p b:p", "a:p>10.0.0.1:1 b:p>10.0.0.1:2")
		f.changeCluster("a:p")
		e.expect(t, clusters)
		e.expect(t, "a:p>10.0.0.1:1")
	}
}

func TestTheServerAcceptsEnvoysPings(t *testing.T) {
	bootstrap, err := Bootstrap{Server: "unix:///xds.sock"}.Envoy()
	must(t, err)
	relaytest.PingAsEnvoy(t, bootstrap, "berth/xds", func(ctx context.Context, l net.Listener) {
		_ = NewServer(Config{Source: discoverytest.New(), Log: slog.New(slog.DiscardHandler)}).Serve(ctx, l)
	})
}
