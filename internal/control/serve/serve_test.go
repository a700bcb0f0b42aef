package serve_test

import (
	"bufio"
	"net"
	"net/http"
	"strings"
	"testing"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/gate"
	"github.com/berth/berth/internal/control/serve"
	"github.com/berth/berth/internal/testkit/servertest"
)

const secret = "the-admin-secret"

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

// start runs a server that has a range, and fills in the listeners.
func start(t *testing.T, cfg *serve.Config) *serve.Server {
	cfg.Store, cfg.AdminSecret = servertest.OpenStore(t), secret
	cfg.API, cfg.XDS = must(net.Listen("tcp", "127.0.0.1:0"))(t), must(net.Listen("tcp", "127.0.0.1:0"))(t)
	s := must(serve.Start(*cfg))(t)
	t.Cleanup(s.Stop)
	must(s, s.AwaitReady(t.Context()))(t)
	must(s.Client.Apply(t.Context(), api.Apply{Ranges: api.DefaultRanges()}))(t)
	return s
}

func TestIdleConnectionsWithoutATokenShutNoAdminOut(t *testing.T) {
	cfg := serve.Config{MaxConnections: 8}
	start(t, &cfg)
	dial := func() net.Conn {
		conn := must(net.Dial("tcp", cfg.API.Addr().String()))(t)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	answers := func(conn net.Conn, path, token string) bool {
		if _, err := conn.Write([]byte("GET " + path + " HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer " + token + "\r\n\r\n")); err != nil {
			return false
		}
		reply, err := http.ReadResponse(bufio.NewReader(conn), nil)
		return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
	}
	admin, firstIdle := dial(), dial()
	if !answers(admin, "/v1/info", secret) {
		t.Fatal("the admin got no answer")
	}
	for range 3 * cfg.MaxConnections {
		if !answers(dial(), "/healthz", "") {
			t.Fatal("a probe got no answer")
		}
	}
	if !answers(admin, "/v1/info", secret) || !answers(dial(), "/v1/info", secret) {
		t.Error("the admin is shut out")
	}
	if answers(firstIdle, "/healthz", "") {
		t.Error("the oldest connection without a token is still open")
	}
}

func TestXDSBoundsWhatItReadsOnlyWithoutAToken(t *testing.T) {
	var cfg serve.Config
	start(t, &cfg)
	large := &discoveryv3.DiscoveryRequest{TypeUrl: resource.ClusterType, Node: &corev3.Node{Id: strings.Repeat("x", gate.UnknownBytes*5/8)}}
	for token, want := range map[string]codes.Code{secret: codes.OK, "wrong": codes.Unavailable} {
		conn := must(grpc.NewClient(cfg.XDS.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
		ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+token)
		var err error
		for range 2 {
			stream := must(discoveryv3.NewAggregatedDiscoveryServiceClient(conn).StreamAggregatedResources(ctx))(t)
			_ = stream.Send(large) // Recv has the status
			_, err = stream.Recv()
		}
		if status.Code(err) != want {
			t.Errorf("with token %q the second large request gave %v, want %s", token, err, want)
		}
		_ = conn.Close()
	}
}
