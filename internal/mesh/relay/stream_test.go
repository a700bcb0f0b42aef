package relay

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	apiv2 "github.com/envoyproxy/go-control-plane/envoy/api/v2"
	corev2 "github.com/envoyproxy/go-control-plane/envoy/api/v2/core"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/testkit/relaytest"
)

const (
	sotw  = discoveryv3.AggregatedDiscoveryService_StreamAggregatedResources_FullMethodName
	delta = discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResources_FullMethodName
	old   = "/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources"
)

// scripted runs three servers that share a handler. It is told how many streams came before.
func scripted(t *testing.T, handle func(nth int, s grpc.ServerStream) error) (addresses []string, arrived *atomic.Int64) {
	t.Parallel()
	arrived = new(atomic.Int64)
	server := grpc.NewServer(grpc.ForceServerCodecV2(verbatim{}), grpc.MaxRecvMsgSize(MaxMessage),
		grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error { return handle(int(arrived.Add(1))-1, s) }))
	t.Cleanup(server.Stop)
	for range 3 {
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		addresses = append(addresses, l.Addr().String())
		go func() { _ = server.Serve(l) }()
	}
	return addresses, arrived
}

func echo(_ int, s grpc.ServerStream) error {
	for {
		var req request
		if err := s.RecvMsg(&req); err != nil {
			return nil
		}
		if err := s.SendMsg(req); err != nil {
			return err
		}
	}
}

func open(ctx context.Context, t *testing.T, address, method string, requests ...request) grpc.ClientStream {
	s := must(relaytest.Dial(t, address).NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method,
		grpc.ForceCodecV2(verbatim{}), grpc.MaxCallRecvMsgSize(MaxMessage)))
	for _, req := range requests {
		_ = s.SendMsg(req) // a failure shows in receive
	}
	return s
}

func receive(s grpc.ClientStream) (got request, err error) {
	err = s.RecvMsg(&got)
	return got, err
}

func expect(t *testing.T, s grpc.ClientStream, want ...request) {
	t.Helper()
	for _, w := range want {
		if got, err := receive(s); err != nil || !bytes.Equal(got, w) {
			t.Fatalf("got %.40q, %v; want %.40q", got, err, w)
		}
	}
}

func TestOpeningRequestsAreReplayedInOrderWithTheirMetadata(t *testing.T) {
	servers, _ := scripted(t, func(nth int, s grpc.ServerStream) error {
		if nth < 2 {
			_, _ = s.RecvMsg(new(request)), s.RecvMsg(new(request))
			return status.Error([]codes.Code{codes.ResourceExhausted, codes.Unavailable}[nth], "no")
		}
		_ = s.SetHeader(metadata.MD{"seen": metadata.ValueFromIncomingContext(s.Context(), "x-consul-token")})
		s.SetTrailer(metadata.Pairs("farewell", "yes"))
		return echo(nth, s)
	})
	_, address := start(t, Config{}, servers...)
	s := open(metadata.AppendToOutgoingContext(t.Context(), "x-consul-token", "mine"), t, address, delta, request("one"), request("two"))
	expect(t, s, request("one"), request("two"))
	_, _ = s.SendMsg(request("three")), s.CloseSend()
	expect(t, s, request("three"))
	if _, err := receive(s); !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended with %v", err)
	}
	if header := must(s.Header()); strings.Join(append(header["seen"], s.Trailer()["farewell"]...), " ") != "mine yes" {
		t.Errorf("header %v, trailer %v", header, s.Trailer())
	}
}

func TestSomeErrorsReachTheProxyAsTheyAre(t *testing.T) {
	for name, c := range map[string]struct {
		code    codes.Code
		respond bool
	}{
		"an unknown token":            {code: codes.Unauthenticated},
		"a token without the right":   {code: codes.PermissionDenied},
		"a request that none takes":   {code: codes.InvalidArgument},
		"a drain after some response": {code: codes.ResourceExhausted, respond: true},
	} {
		t.Run(name, func(t *testing.T) {
			servers, arrived := scripted(t, func(_ int, s grpc.ServerStream) error {
				if c.respond {
					_ = s.SendMsg(request("config"))
				}
				return status.Error(c.code, "the reason")
			})
			_, address := start(t, Config{}, servers...)
			s := open(t.Context(), t, address, sotw, request("hello"))
			if c.respond {
				expect(t, s, request("config"))
			}
			if _, err := receive(s); status.Code(err) != c.code || status.Convert(err).Message() != "the reason" || (arrived.Load() == 1) != c.respond {
				t.Errorf("got %v after %d tries", err, arrived.Load())
			}
		})
	}
}

func TestMessagesOf50MiBPassAndAreReplayed(t *testing.T) {
	servers, _ := scripted(t, func(nth int, s grpc.ServerStream) error {
		if nth == 0 {
			return status.Error(codes.Unavailable, "no")
		}
		return echo(nth, s)
	})
	_, address := start(t, Config{}, servers...)
	big := request(bytes.Repeat([]byte{0xff}, MaxMessage))
	expect(t, open(t.Context(), t, address, delta, big, request("after")), big, request("after"))
}

func TestWhatIsKeptForReplayIsBounded(t *testing.T) {
	for size, want := range map[int]int{1: maxKeptRequests, maxKeptBytes / 4: 4} {
		q := newRequests()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		for len(q.kept) <= want && q.awaitRoom(ctx) {
			q.add(make(request, size))
		}
		if cancel(); len(q.kept) > want {
			t.Errorf("more than %d requests of %d bytes were kept", want, size)
		}
	}
}

func TestAProxyThatIsUpToDateStillGetsAServer(t *testing.T) {
	servers, _ := scripted(t, func(_ int, s grpc.ServerStream) error {
		var req request
		var decoded discoveryv3.DiscoveryRequest
		if s.RecvMsg(&req) == nil && proto.Unmarshal(req, &decoded) == nil && decoded.GetVersionInfo() == "" {
			_ = s.SendMsg(request(decoded.GetTypeUrl()))
		}
		<-s.Context().Done()
		return nil
	})
	timing := quick()
	timing.Patience = 50 * time.Millisecond
	_, address := start(t, Config{Timing: timing}, servers...)
	expect(t, open(t.Context(), t, address, sotw, must(proto.Marshal(&discoveryv3.DiscoveryRequest{VersionInfo: "7", TypeUrl: "clusters"}))), request("clusters"))
}

func TestNodeNameIsAddedInEveryDialect(t *testing.T) {
	servers, _ := scripted(t, echo)
	_, address := start(t, Config{ConsulNode: "n1"}, servers...)
	meta := func(pairs map[string]any) *structpb.Struct { return must(structpb.NewStruct(pairs)) }
	before, after := meta(map[string]any{"namespace": "a"}), meta(map[string]any{"namespace": "a", "node_name": "n1"})
	own := &discoveryv3.DeltaDiscoveryRequest{Node: &corev3.Node{Metadata: meta(map[string]any{"node_name": "own"})}}
	ack := &discoveryv3.DeltaDiscoveryRequest{ResponseNonce: "1"}
	for _, c := range []struct {
		method     string
		sent, want proto.Message
	}{
		{sotw, &discoveryv3.DiscoveryRequest{Node: &corev3.Node{Id: "p", Metadata: before}}, &discoveryv3.DiscoveryRequest{Node: &corev3.Node{Id: "p", Metadata: after}}},
		{delta, &discoveryv3.DeltaDiscoveryRequest{Node: &corev3.Node{Id: "p", Metadata: before}}, &discoveryv3.DeltaDiscoveryRequest{Node: &corev3.Node{Id: "p", Metadata: after}}},
		{old, &apiv2.DiscoveryRequest{Node: &corev2.Node{Id: "p", Metadata: before}}, &apiv2.DiscoveryRequest{Node: &corev2.Node{Id: "p", Metadata: after}}},
		{delta, own, own},
		{delta, ack, ack},
	} {
		got := c.want.ProtoReflect().New().Interface()
		if err := proto.Unmarshal(must(receive(open(t.Context(), t, address, c.method, must(proto.Marshal(c.sent))))), got); err != nil || !proto.Equal(got, c.want) {
			t.Errorf("%s: the server got %v, %v; want %v", c.method, got, err, c.want)
		}
	}
	if _, err := receive(open(t.Context(), t, address, "/hashicorp.consul.acl.ACLService/Login", request("x"))); status.Code(err) != codes.Unimplemented {
		t.Errorf("a call that is not ADS got %v", err)
	}
}

func TestTheProxyLearnsWhyNoServerAnswers(t *testing.T) {
	serverTLS, _ := certificates("127.0.0.1")
	_, otherCA := certificates("127.0.0.1")
	timing := quick()
	timing.Patience, timing.GiveUp = 500*time.Millisecond, time.Millisecond
	hello := must(proto.Marshal(&discoveryv3.DeltaDiscoveryRequest{Node: &corev3.Node{Id: relaytest.ProxyID(1)}}))
	ctx := metadata.AppendToOutgoingContext(t.Context(), "x-consul-token", relaytest.TokenOf(relaytest.ProxyID(1)))
	dc := relaytest.NewDatacenter(t)
	dc.Register("n1", 1)

	for node, want := range map[string]string{"": "without --consul", "n1.example.com": `node "n1.example.com"`} {
		_, address := start(t, Config{Timing: timing, ConsulNode: node}, dc.StartServer("s0", "", nil).Address)
		if _, err := receive(open(ctx, t, address, delta, hello)); status.Code(err) != codes.Unavailable || !strings.Contains(err.Error(), want) {
			t.Errorf("with node_name %q: %v", node, err)
		}
	}
	stranger := dc.StartServer("s1", "", serverTLS)
	_, address := start(t, Config{Timing: timing, TLS: otherCA, ConsulNode: "n1"}, stranger.Address)
	if _, err := receive(open(ctx, t, address, delta, hello)); status.Code(err) != codes.Unavailable || stranger.Arrived() > 0 {
		t.Errorf("a server of another CA got %d streams, and the proxy %v", stranger.Arrived(), err)
	}
}

func TestOnlyLoopbackIsSpokenToInPlainText(t *testing.T) {
	_, withCA := certificates("x")
	for _, c := range []struct {
		listed, at string
		hasTLS     bool
		want       string
	}{
		{"127.0.0.1:1", "127.0.0.1:1", false, "insecure"},
		{"127.0.0.1:1", "127.0.0.1:1", true, "tls"},
		{"http://127.0.0.1:1", "127.0.0.1:1", true, "insecure"},
		{"https://127.0.0.1:1", "127.0.0.1:1", false, "tls"},
		{"unix:///a", "unix:///a", true, "insecure"},
		{"192.0.2.1:1", "192.0.2.1:1", false, "tls"},
		{"http://localhost:1", "192.0.2.1:1", false, "tls"},
	} {
		var cfg Config
		if c.hasTLS {
			cfg.TLS = withCA
		}
		if creds := New(cfg).route(must(ParseUpstream(c.listed)), must(ParseAddress(c.at))).creds; creds.Info().SecurityProtocol != c.want {
			t.Errorf("%+v: got %s", c, creds.Info().SecurityProtocol)
		}
	}
	for _, bad := range []string{"", "host", ":1", "host:0", "host:70000", "unix://relative", "http://192.0.2.1:1", "ftp://host:1"} {
		if _, err := ParseUpstream(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestListenReplacesOnlyADeadSocket(t *testing.T) {
	dir := must(os.MkdirTemp("", "relay")) // a test's own directory can be too long for a socket
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket, file := Address{Path: filepath.Join(dir, "run", "xds.sock")}, Address{Path: filepath.Join(dir, "file")}
	first := must(Listen(socket)).(*net.UnixListener)
	if _, err := Listen(socket); err == nil || !strings.Contains(err.Error(), "another program listens") {
		t.Errorf("over a live socket: %v", err)
	}
	first.SetUnlinkOnClose(false)
	_ = first.Close()
	_ = must(Listen(socket)).Close()

	_ = os.WriteFile(file.Path, []byte("mine"), 0o600)
	if _, err := Listen(file); err == nil || string(must(os.ReadFile(file.Path))) != "mine" {
		t.Errorf("over a file: %v", err)
	}
	if err := (Address{Host: "0.0.0.0"}).CheckListen(); err == nil {
		t.Error("an address off loopback was accepted")
	}
}

func TestTheRelayAcceptsEnvoysPings(t *testing.T) {
	relaytest.PingAsEnvoy(t, must(xds.Bootstrap{Server: "unix:///xds.sock"}.Envoy()), "berth/xds", func(ctx context.Context, l net.Listener) {
		_ = New(Config{}).Serve(ctx, l)
	})
}
