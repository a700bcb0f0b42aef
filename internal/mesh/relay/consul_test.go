package relay

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"

	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

// follow leaves the site's relays nothing but the CA and a local agent's URL.
func (s *site) follow(agent *relaytest.Consul, token string) {
	file := filepath.Join(s.TempDir(), "token")
	if err := os.WriteFile(file, []byte(token+"\n"), 0o600); err != nil {
		s.Fatal(err)
	}
	s.cfg.TLS.ServerName, s.cfg.ConsulNode, s.addresses = "", "", nil
	s.cfg.Consul = must(NewConsulAgent(must(ParseConsulURL(agent.ServeAPI())), file, s.cfg.TLS))
}

func knows(r *Relay, servers ...*relaytest.Consul) func() error {
	return func() error {
		known := r.streams()
		for _, c := range servers {
			if _, ok := known[c.Address]; !ok || len(known) != len(servers) {
				return fmt.Errorf("it knows %v", known)
			}
		}
		return nil
	}
}

func TestAServerThatCapsItsOwnNodesProxiesPassesTheRestOn(t *testing.T) {
	s := newSite(t)
	s.dc.CapsOwnProxies = true
	s.servers = append(s.servers, s.dc.StartServer("n1", "", nil))
	s.follow(s.servers[3], relaytest.AgentToken)
	s.relay(40)
	lab.Eventually(t, "every proxy's configuration", s.proxies.AllConfigured)
	if s.stillAfter(0); s.servers[3].Streams() != 11 {
		t.Errorf("the servers have %v, and the local one's cap is 11", s.counts())
	}
}

func TestTheLocalAgentIsPreferredAndItsServersAreFollowed(t *testing.T) {
	s := newSite(t)
	agent := s.dc.StartClient("n1")
	s.follow(agent, relaytest.AgentToken)
	r := s.relay(9)
	s.await(0, 0, 0)
	s.servers[0].Kill()
	s.addServer()
	lab.Eventually(t, "one server to go and one to come", knows(r, agent, s.servers[1], s.servers[2], s.servers[3]))
	agent.Kill()
	s.await(0, 3, 3, 3)
	s.stillAfter(9)
	agent.Start()
	s.await(0, 0, 0, 0)
}

func TestAStreamThatComesBeforeTheAgentGetsTheNodesName(t *testing.T) {
	s := newSite(t)
	s.cfg.Timing.GiveUp = time.Hour
	agent := s.dc.StartClient("n1")
	s.follow(agent, relaytest.AgentToken)
	s.cfg.Prefer = new(must(ParseUpstream("http://" + lab.FreeAddress(t).String()))) // so that only servers can answer
	agent.Kill()
	s.relay(3)
	s.stillAfter(0)
	agent.Start()
	lab.Eventually(t, "every proxy's configuration", s.proxies.AllConfigured)
	s.stillAfter(0)
}

func TestCheckNamesTheStepThatFails(t *testing.T) {
	_, otherCA := certificates("x")
	const connected = "TCP ok, TLS ok, "
	const brief = time.Second // for the cases that wait a silence out
	for name, c := range map[string]struct {
		spoil       func(*site, *Probe)
		steps, hint string
	}{
		"nothing":        {func(*site, *Probe) {}, connected + "token ok, node name ok", "proxy-1 of node n1"},
		"a closed port":  {func(s *site, _ *Probe) { s.addresses[0] = lab.FreeAddress(s).String() }, "TCP failed", "firewall"},
		"another CA":     {func(s *site, _ *Probe) { s.cfg.TLS.RootCAs = otherCA.RootCAs }, "TCP ok, TLS failed", "--ca-file"},
		"another name":   {func(s *site, _ *Probe) { s.cfg.TLS.ServerName = "" }, "TCP ok, TLS failed", "--server-name"},
		"no TLS here":    {func(s *site, _ *Probe) { s.cfg.TLS = nil }, "TCP ok, TLS failed", "https://"},
		"no TLS there":   {func(s *site, _ *Probe) { s.addresses[0] = s.dc.StartClient("n1").Address }, "TCP ok, TLS failed", "http://"},
		"a wrong token":  {func(_ *site, p *Probe) { p.Token = "guess" }, connected + "token failed", "ACL not found"},
		"a weak token":   {func(_ *site, p *Probe) { p.Token = relaytest.AgentToken }, connected + "token failed", "service:write"},
		"a host name":    {func(s *site, _ *Probe) { s.cfg.ConsulNode, s.cfg.Timing.Patience = "n1.example", brief }, connected + "token not tested, node name failed", `node "n1.example"`},
		"no node name":   {func(s *site, _ *Probe) { s.cfg.ConsulNode, s.cfg.Timing.Patience = "", brief }, connected + "token not tested, node name failed", "--consul-node"},
		"no proxy":       {func(s *site, p *Probe) { p.Proxy, s.cfg.Timing.Patience = "", brief }, connected + "token not tested, node name not tested", "--proxy"},
		"a full server":  {func(s *site, _ *Probe) { s.servers[0].Cap(0) }, connected + "token not tested, node name not tested", "full"},
		"the HTTPS port": {useWebServer, connected + "stream failed", "gRPC port"},
		"a bad proxy":    {func(s *site, p *Probe) { s.dc.Break(p.Proxy) }, connected + "stream failed", "failed to generate"},
	} {
		t.Run(name, func(t *testing.T) {
			s, probe := newSite(t), Probe{Proxy: relaytest.ProxyID(1), Token: relaytest.TokenOf(relaytest.ProxyID(1))}
			s.dc.Register("n1", 1)
			c.spoil(s, &probe)
			s.cfg.Upstreams = []Address{must(ParseUpstream(s.addresses[0]))}
			steps := Check(t.Context(), s.cfg, probe)
			if got := summary(steps); got != c.steps || !strings.Contains(steps[len(steps)-1].Detail, c.hint) {
				t.Errorf("got %v; want %s, and a hint at %s", steps, c.steps, c.hint)
			}
		})
	}
}

// useWebServer puts a server that speaks HTTP/2, but no gRPC, in Consul's place.
func useWebServer(s *site, _ *Probe) {
	web := httptest.NewUnstartedServer(http.NotFoundHandler())
	web.EnableHTTP2 = true
	web.StartTLS()
	s.Cleanup(web.Close)
	s.addresses[0], s.cfg.TLS.ServerName, s.cfg.TLS.RootCAs = web.Listener.Addr().String(), "", x509.NewCertPool()
	s.cfg.TLS.RootCAs.AddCert(web.Certificate())
}

func summary(steps []Step) string {
	var parts []string
	for _, s := range steps {
		parts = append(parts, fmt.Sprint(s.Name, " ", s.Result))
	}
	return strings.Join(parts, ", ")
}

func TestCheckTakesTheServersAndAProxyFromTheAgent(t *testing.T) {
	s := newSite(t)
	s.dc.Register("n1", 1)
	agent := s.dc.StartClient("n1")
	s.follow(agent, relaytest.AgentToken)
	steps := Check(t.Context(), s.cfg, Probe{Token: relaytest.TokenOf(relaytest.ProxyID(1))})
	if summary(steps) != "agent ok"+strings.Repeat(", TCP ok, TLS ok, token ok, node name ok", 4) {
		t.Errorf("got %v", steps)
	}
	s.follow(agent, "guess")
	if steps := Check(t.Context(), s.cfg, Probe{}); summary(steps) != "agent failed" || !strings.Contains(steps[0].Detail, "--consul-token-file") {
		t.Errorf("with a wrong token: %v", steps)
	}
}

func TestAQuietConnectionKeepsWithinConsulsLimitOnPings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, dc, r := bufconn.Listen(1<<16), relaytest.NewDatacenter(t), New(Config{ConsulNode: "n1"})
		dc.Register("n1", 1)
		consul := dc.StartServerOn("n1", l)
		r.dial = func(ctx context.Context, _ Address) (net.Conn, error) { return l.DialContext(ctx) }
		c := must(r.connect(r.route(Address{}, Address{Path: "/consul"})))
		defer c.close()
		d, _ := dialectOf(delta)
		ctx, end := context.WithCancel(metadata.AppendToOutgoingContext(t.Context(), "x-consul-token", relaytest.TokenOf(relaytest.ProxyID(1))))
		defer end()
		s := must(c.open(ctx, d))
		hello := &discoveryv3.DeltaDiscoveryRequest{Node: &corev3.Node{Id: relaytest.ProxyID(1)}, TypeUrl: resource.ClusterType}
		if err := errors.Join(s.SendMsg(request(must(proto.Marshal(hello)))), s.RecvMsg(new(request))); err != nil {
			t.Fatal(err)
		}
		if time.Sleep(time.Hour); consul.Streams() != 1 {
			t.Error("the quiet stream was cut")
		}
		end()
		if time.Sleep(time.Hour); c.v3.GetState() != connectivity.Ready {
			t.Error("the connection without streams was cut")
		}
	})
}

func TestAConnectionWithConsulsMostStreamsGetsNoMore(t *testing.T) {
	r := New(Config{})
	connect := func() (*connection, error) { return r.connect(r.route(Address{}, Address{Path: "/never-dialled"})) }
	cs := &connections{first: must(connect()), connect: connect}
	defer cs.first.close()
	var taken []*connection
	for range 2049 {
		c, _ := cs.take(nil, false)
		taken = append(taken, c)
	}
	if cs.first.streams > 2048 || len(cs.further) != 1 {
		t.Errorf("the first has %d streams, beside %d further connections", cs.first.streams, len(cs.further))
	}
	for _, c := range taken {
		cs.release(c)
	}
	if len(cs.further) != 0 {
		t.Error("a further connection outlasts its streams")
	}
}

func TestATokenGoesInPlainTextOnlyToThisHost(t *testing.T) {
	for text, want := range map[string]bool{
		"http://127.0.0.1:8500/": true, "unix:///run/consul.sock": true, "https://192.0.2.1:8501": true,
		"http://192.0.2.1:8500": false, "127.0.0.1:8500": false, "http://localhost": false,
	} {
		if _, err := ParseConsulURL(text); (err == nil) != want {
			t.Errorf("%s: got %v", text, err)
		}
	}
	if a := (grpcPorts{Plaintext: 8502}).on("192.0.2.1", ""); a != nil {
		t.Errorf("another host's plain port is used: %v", a)
	}
}
