package xds

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/discoverytest"
	"github.com/berth/berth/internal/testkit/lab"
)

func meshed(name, node string, port api.HostPort) api.Claim {
	c := discoverytest.Claim(name, node, api.Port{Name: "http", HostPort: 7000}, api.Port{Name: "proxy", HostPort: port, Sidecar: true})
	c.Mesh = &api.Mesh{Port: "http", Upstreams: []api.Upstream{{Service: "counting", LocalPort: 5000}}}
	return c
}

// startMesh serves the mesh until stop. A token is ROLE or ROLE:SERVICE.
func startMesh(t *testing.T, maxStreams int) (src *discoverytest.Source, address string, stop func()) {
	src = discoverytest.New()
	server := NewServer(Config{
		Source: src, Log: slog.New(slog.DiscardHandler), MaxStreams: maxStreams, Drain: time.Second,
		Authenticate: func(secret string, _, _ net.Addr) (api.Token, error) {
			parts := strings.Split(secret, ":")
			return api.Token{Role: api.Role(parts[0]), Services: parts[1:]}, nil
		},
	})
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- server.Serve(ctx, l) }()
	t.Cleanup(func() { must(t, <-done) })
	return src, l.Addr().String(), stop
}

type deltaStream = discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesClient

// ask opens a stream, and validates and describes the first response.
func ask(t *testing.T, address, token string, node *corev3.Node, typeURL string, names ...string) (deltaStream, string, error) {
	ctx, ads := dial(t, address, token)
	stream, err := ads.DeltaAggregatedResources(ctx)
	must(t, err)
	_ = stream.Send(&discoveryv3.DeltaDiscoveryRequest{Node: node, TypeUrl: typeURL, ResourceNamesSubscribe: names})
	response, err := stream.Recv()
	var found []string
	for _, r := range response.GetResources() {
		found = append(found, describe(t, nil, r.GetResource()))
	}
	slices.Sort(found)
	return stream, strings.Join(found, " "), err
}

func TestAnEnvoySidecarGetsValidResources(t *testing.T) {
	src, address, _ := startMesh(t, 0)
	foreign := meshed("counting-3", "n1", 21003)
	foreign.Mesh = nil
	src.Put(meshed("counting-1", "n1", 21001), meshed("counting-2", "n6", 21002), foreign)
	sidecar := SidecarOf(meshed("dashboard-1", "n6", 21111), netip.MustParseAddr("fd00::6"))
	text, err := Bootstrap{Server: "unix:///run/xds.sock", Secrets: "unix:///run/sds.sock", Sidecar: &sidecar}.Envoy()
	must(t, err)
	var bootstrap bootstrapv3.Bootstrap
	must(t, protojson.Unmarshal(text, &bootstrap))
	if validate(t, &bootstrap); bootstrap.GetStaticResources().GetClusters()[1].GetName() != SecretsCluster {
		t.Errorf("the bootstrap has no cluster for secrets: %s", text)
	}
	for _, allowFrom := range [][]string{nil, {}, {"a", "b"}} {
		if allowFrom != nil {
			src.PutPolicy(api.ServicePolicy{Name: "dashboard", AllowFrom: allowFrom})
		}
		for _, c := range [][3]string{
			{resource.ListenerType, "*", "mesh/in/dashboard/[::]:21111/7000 mesh/out/counting/5000"},
			{resource.ClusterType, "*", "mesh/local/7000 mesh/to/counting"},
			{resource.EndpointType, "mesh/to/counting", "mesh/to/counting>10.0.0.1:21001>fd00::6:21002"},
		} {
			if _, got, err := ask(t, address, "workload:dashboard", bootstrap.GetNode(), c[0], c[1]); got != c[2] {
				t.Errorf("got %q, %v; want %q", got, err, c[2])
			}
		}
	}
}

func TestASidecarsListenerTakesATokenThatMayClaimTheService(t *testing.T) {
	_, address, _ := startMesh(t, 0)
	sidecar := SidecarOf(meshed("dashboard-1", "n1", 21111), netip.MustParseAddr("10.0.0.1"))
	for token, want := range map[string]codes.Code{
		"admin": codes.OK, "adapter": codes.OK, "workload": codes.OK, "workload:dashboard": codes.OK,
		"workload:other": codes.PermissionDenied, "node": codes.PermissionDenied, "reader": codes.PermissionDenied,
	} {
		_, _, asSidecar := ask(t, address, token, sidecar.Node(), resource.ListenerType)
		_, _, byName := ask(t, address, token, &corev3.Node{}, resource.ListenerType, "mesh/in/dashboard/0.0.0.0:1/2")
		if status.Code(asSidecar) != want || status.Code(byName) != want {
			t.Errorf("%s: got %v and %v", token, asSidecar, byName)
		}
	}
	sidecar.Local = 0
	if _, _, err := ask(t, address, "admin", sidecar.Node(), resource.ListenerType); status.Code(err) != codes.InvalidArgument {
		t.Errorf("a listener that leads to port 0: %v", err)
	}
}

func TestStreamsAreCappedAndDrained(t *testing.T) {
	_, address, stop := startMesh(t, 2)
	open := func() (deltaStream, error) {
		stream, _, err := ask(t, address, "reader", &corev3.Node{}, resource.ClusterType)
		return stream, err
	}
	first, err1 := open()
	second, err2 := open()
	must(t, errors.Join(err1, err2))
	if _, err := open(); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("past the cap: %v", err)
	}
	must(t, first.CloseSend())
	lab.Eventually(t, "the place to be free", func() (err error) {
		first, err = open()
		return err
	})
	stop()
	for _, stream := range []deltaStream{first, second} {
		if _, err := stream.Recv(); !errors.Is(err, stopping()) {
			t.Errorf("at the stop: %v", err)
		}
	}
}
