package serve_test

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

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
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/testkit/lab"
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
	if cfg.Store = servertest.OpenStore(t); secret != "" {
		cfg.AdminSecret = func() string { return secret }
	}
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

func TestACertificatesEndIsToldInTime(t *testing.T) {
	for name, c := range map[string]struct {
		left    time.Duration
		ready   int
		finding model.Severity
	}{
		"far off": {api.CertificateNotice + time.Hour, http.StatusOK, ""},
		"soon":    {time.Hour, http.StatusOK, doctor.Warning},
		"past":    {-time.Hour, http.StatusServiceUnavailable, doctor.Error},
	} {
		t.Run(name, func(t *testing.T) {
			end := time.Now().Add(c.left).Truncate(time.Second)
			s := start(t, &serve.Config{Name: "one", CertificateExpires: func() time.Time { return end }})
			get := func(path string) *httptest.ResponseRecorder {
				reply, req := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, path, nil)
				req.Header.Set("Authorization", "Bearer "+secret)
				s.API.ServeHTTP(reply, req)
				return reply
			}
			if reply := get("/readyz"); reply.Code != c.ready {
				t.Errorf("/readyz gave %d %s", reply.Code, reply.Body)
			}
			if metric := fmt.Sprintf("berth_certificate_expiry_timestamp_seconds %g\n", float64(end.Unix())); !strings.Contains(get("/metrics").Body.String(), metric) {
				t.Errorf("the metrics lack %s", metric)
			}
			lab.Eventually(t, "the server's announcement", func() error {
				if len(s.Registry.Servers()) == 0 {
					return errors.New("there is none yet")
				}
				return nil
			})
			findings, skipped := doctor.Servers(t.Context(), s.Client)
			if got := append(findings, doctor.Finding{})[0].Severity; got != c.finding || len(skipped) > 0 {
				t.Errorf("doctor found %+v, and skipped %q", findings, skipped)
			}
		})
	}
}
