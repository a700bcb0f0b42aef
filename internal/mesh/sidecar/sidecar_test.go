package sidecar

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/mesh/identity"
	"github.com/berth/berth/internal/testkit/discoverytest"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// mesh is a real xDS server on a state that the test fills. Its tokens are service names.
type mesh struct {
	*discoverytest.Source
	t          *testing.T
	ca         []byte
	xds        string
	stopServer func()
	// renewEvery, if set, shortens the time that certificates are said to last.
	renewEvery time.Duration
	issued     atomic.Int32
	drain      time.Duration
}

func newMesh(t *testing.T) *mesh {
	m := &mesh{Source: discoverytest.New(), t: t, ca: must(identity.NewCA()), xds: lab.FreeAddress(t).String(), drain: time.Millisecond}
	m.startServer()
	return m
}

func (m *mesh) startServer() {
	l := must(net.Listen("tcp", m.xds))
	server := xds.NewServer(xds.Config{Source: m.Source, Log: slog.New(slog.DiscardHandler), Authenticate: func(secret string, _, _ net.Addr) (api.Token, error) {
		return api.Token{Name: secret, Role: api.RoleWorkload, Services: []string{secret}}, nil
	}})
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = server.Serve(ctx, l) })
	m.stopServer = func() { cancel(); running.Wait() }
	m.t.Cleanup(m.stopServer)
}

func (m *mesh) issue(_ context.Context, req api.IdentityRequest) (api.Identity, error) {
	m.issued.Add(1)
	issued, err := identity.Issue(m.ca, req, time.Now(), time.Hour)
	if m.renewEvery > 0 {
		issued.Expires = issued.Issued.Add(2 * m.renewEvery)
	}
	return issued, err
}

func listen(t *testing.T) (net.Listener, netip.AddrPort) {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	return l, netip.MustParseAddrPort(l.Addr().String())
}

// instance is a program behind a sidecar. It greets with its claim's name,
// echoes, and says "bye" once the caller has finished.
type instance struct {
	Config
	// upstream leads to the service "counting".
	upstream netip.AddrPort
	stop     func()
}

func (m *mesh) prepare(claim string) *instance {
	app, local := listen(m.t)
	go func() {
		for {
			conn, err := app.Accept()
			if err != nil {
				return
			}
			go func() {
				_, _ = io.Copy(conn, io.MultiReader(strings.NewReader(claim), conn, strings.NewReader("bye")))
				_ = conn.Close()
			}()
		}
	}()
	service, address := claim[:len(claim)-2], m.xds
	in := &instance{upstream: lab.FreeAddress(m.t)}
	in.Config = Config{
		Sidecar: xds.Sidecar{
			Claim: claim, Service: service, Listen: lab.FreeAddress(m.t), Local: api.TargetPort(local.Port()),
			Upstreams: []api.Upstream{{Service: "counting", LocalPort: api.TargetPort(in.upstream.Port())}},
		},
		Issue: m.issue, Token: func() string { return service }, Drain: m.drain, Log: slog.New(slog.DiscardHandler),
		Dial: func(ctx context.Context) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "tcp", address) },
	}
	return in
}

func (m *mesh) run(claim string) *instance {
	in := m.prepare(claim)
	in.stop = must(Start(m.t.Context(), in.Config))
	m.t.Cleanup(in.stop)
	m.publish(claim, in.Listen)
	return in
}

func (m *mesh) publish(claim string, at netip.AddrPort) {
	c := discoverytest.Claim(claim, "local", api.Port{Name: "sidecar", HostPort: api.HostPort(at.Port()), Sidecar: true})
	c.Mesh = &api.Mesh{Port: "http"}
	m.Put(c)
}

// connect returns a connection to counting, and the name of the instance that answered.
func (in *instance) connect() (*net.TCPConn, string, error) {
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(in.upstream))
	if err != nil {
		return nil, "", err
	}
	_ = conn.SetDeadline(time.Now().Add(lab.Patience))
	name := make([]byte, len("counting-1"))
	if _, err := io.ReadFull(conn, name); err != nil {
		return nil, "", errors.Join(err, conn.Close())
	}
	return conn, string(name), nil
}

func (in *instance) call() (string, error) {
	conn, name, err := in.connect()
	if err == nil {
		err = conn.Close()
	}
	return name, err
}

func (in *instance) awaitConnection(t *testing.T) (conn *net.TCPConn) {
	t.Helper()
	lab.Eventually(t, "a connection", func() (err error) {
		conn, _, err = in.connect()
		return err
	})
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func ping(conn net.Conn) error {
	_, _ = conn.Write([]byte("ping"))
	_, err := io.ReadFull(conn, make([]byte, 4))
	return err
}

func TestBytesAndAHalfClosePassBothSidecars(t *testing.T) {
	m := newMesh(t)
	m.run("counting-1")
	conn := m.run("dashboard-1").awaitConnection(t)
	sent := make([]byte, 8<<20)
	_, _ = rand.Read(sent)
	go func() {
		_, _ = conn.Write(sent)
		_ = conn.CloseWrite()
	}()
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, append(bytes.Clone(sent), "bye"...)) {
		t.Errorf("got %d bytes of %d, and %v", len(got), len(sent)+3, err)
	}
}

func TestCallsAreBalancedOverTheInstancesThatAreWhatTheySay(t *testing.T) {
	m := newMesh(t)
	m.run("counting-1")
	m.run("counting-2")
	m.publish("counting-3", lab.FreeAddress(t))
	m.publish("counting-4", m.run("impostor-1").Listen)
	unready := discoverytest.Claim("counting-5", "local", api.Port{Name: "sidecar", HostPort: api.HostPort(m.run("counting-5").Listen.Port()), Sidecar: true})
	unready.Mesh, unready.Ready = &api.Mesh{}, new(false)
	m.Put(unready)
	m.stopServer() // so that the new server starts from this state
	m.startServer()
	dashboard, answers := m.run("dashboard-1"), map[string]int{}
	for range 40 {
		name, err := dashboard.call()
		if answers[name]++; err != nil {
			t.Fatal(err)
		}
	}
	if len(answers) != 2 || answers["counting-1"] < 15 || answers["counting-2"] < 15 {
		t.Errorf("the answers came from %v", answers)
	}
}

func TestAnInstanceWhoseProgramIsNotListeningIsPassedOver(t *testing.T) {
	m := newMesh(t)
	m.run("counting-1")
	deaf := m.prepare("counting-2")
	deaf.Local = 1 // no test can be given this number
	t.Cleanup(must(Start(t.Context(), deaf.Config)))
	m.publish("counting-2", deaf.Listen)
	dashboard := m.run("dashboard-1")
	for range 4 {
		conn := must(net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(dashboard.upstream)))
		_, _ = conn.Write([]byte(" early "))
		_ = conn.CloseWrite()
		if got, err := io.ReadAll(conn); string(got) != "counting-1 early bye" {
			t.Errorf("got %q and %v", got, err)
		}
		_ = conn.Close()
	}
}

func TestOtherProxiesNeitherGetNorOweAConfirmation(t *testing.T) {
	m := newMesh(t)
	config := must(identity.Obtain(t.Context(), m.issue, "counting")).TLS(func(string) error { return nil })
	counting := m.run("counting-1")
	for _, protocols := range [][]string{nil, {"h2"}} {
		caller := config.Clone()
		caller.NextProtos = protocols
		conn := must(tls.Dial("tcp", counting.Listen.String(), caller))
		_ = conn.CloseWrite()
		if got, err := io.ReadAll(conn); string(got) != "counting-1bye" {
			t.Errorf("a caller that asks for %q got %q and %v", protocols, got, err)
		}
		_ = conn.Close()
	}
	callee, address := listen(t)
	go func() {
		if conn, err := tls.NewListener(callee, config).Accept(); err == nil {
			_, _ = conn.Write([]byte("other-kind"))
			_ = conn.Close()
		}
	}()
	m.publish("counting-1", address)
	dashboard := m.run("dashboard-1")
	// Its first configuration may still have the old address.
	lab.Eventually(t, "a call to the other proxy", func() error {
		if name, err := dashboard.call(); name != "other-kind" {
			return fmt.Errorf("got %q and %w", name, err)
		}
		return nil
	})
}

func TestOnlyTheMeshsCertificatesOverTLS13AreLetIn(t *testing.T) {
	m := newMesh(t)
	counting := m.run("counting-1")
	as := func(issuer *mesh) *tls.Config {
		config := must(identity.Obtain(t.Context(), issuer.issue, "dashboard")).TLS(nil)
		config.VerifyConnection = nil
		return config
	}
	older := as(m)
	older.MinVersion, older.MaxVersion = tls.VersionTLS12, tls.VersionTLS12
	for name, config := range map[string]*tls.Config{
		"a member": as(m), "no certificate": {InsecureSkipVerify: true}, "another CA": as(&mesh{ca: must(identity.NewCA())}), "TLS 1.2": older,
	} {
		conn, err := tls.Dial("tcp", counting.Listen.String(), config)
		if err == nil {
			err = ping(conn)
			_ = conn.Close()
		}
		if (err == nil) != (name == "a member") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAPolicyReachesLiveSidecarsAndTheirConnections(t *testing.T) {
	m := newMesh(t)
	m.run("counting-1")
	dashboard, other := m.run("dashboard-1"), m.run("other-1")
	kept, cut := dashboard.awaitConnection(t), other.awaitConnection(t)
	m.PutPolicy(api.ServicePolicy{Name: "counting", AllowFrom: []string{"dashboard", "othe"}})
	if _, err := io.ReadAll(cut); err == nil || errors.Is(err, context.DeadlineExceeded) || strings.Contains(err.Error(), "timeout") {
		t.Errorf("the connection of a service that is no longer allowed ended with %v", err)
	}
	if _, err := other.call(); err == nil {
		t.Error("a service that is not allowed got in, on a resumed session")
	}
	if _, err := dashboard.call(); errors.Join(err, ping(kept)) != nil {
		t.Errorf("the service that is allowed was disturbed: %v", err)
	}
	m.PutPolicy(api.ServicePolicy{Name: "counting"})
	lab.Eventually(t, "an empty list to let nobody in", func() error {
		if _, err := dashboard.call(); err == nil {
			return errors.New("the call went through")
		}
		return nil
	})
}

func TestTrafficOutlastsRenewalsAndTheServers(t *testing.T) {
	m := newMesh(t)
	m.renewEvery = 20 * time.Millisecond
	first := m.run("counting-1")
	dashboard := m.run("dashboard-1")
	conn := dashboard.awaitConnection(t)
	m.stopServer()
	for until := m.issued.Load() + 10; m.issued.Load() < until; time.Sleep(5 * time.Millisecond) {
		if _, err := dashboard.call(); errors.Join(err, ping(conn)) != nil {
			t.Fatalf("a call failed: %v", err)
		}
	}
	m.startServer()
	m.run("counting-2")
	first.stop()
	dashboard.awaitConnection(t)
}

func TestStopLetsOpenConnectionsFinish(t *testing.T) {
	m := newMesh(t)
	m.drain = lab.Patience
	counting, dashboard := m.run("counting-1"), m.run("dashboard-1")
	conn := dashboard.awaitConnection(t)
	var stopping sync.WaitGroup
	stopping.Go(counting.stop)
	lab.Eventually(t, "new calls to be refused", func() error {
		if _, err := dashboard.call(); err == nil {
			return errors.New("one went through")
		}
		return nil
	})
	if err := errors.Join(ping(conn), conn.Close()); err != nil {
		t.Error(err)
	}
	stopping.Wait()
}

func TestStartFailsAndLeavesNothingListening(t *testing.T) {
	for want, spoil := range map[string]func(*mesh, *instance){
		"address already in use": func(_ *mesh, in *instance) {
			_, taken := listen(t)
			in.Upstreams[0].LocalPort = api.TargetPort(taken.Port())
		},
		"limited to the services": func(_ *mesh, in *instance) { in.Token = func() string { return "other" } },
		"deadline exceeded":       func(m *mesh, _ *instance) { m.Unload() },
	} {
		m := newMesh(t)
		in := m.prepare("counting-1")
		spoil(m, in)
		patience := lab.Patience
		if m.Ready() != nil {
			patience = 200 * time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		if _, err := Start(ctx, in.Config); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		cancel()
		if conn, err := net.Dial("tcp", in.Listen.String()); err == nil {
			t.Errorf("%s: the port is open: %v", want, conn.Close())
		}
	}
}

func TestEnvoyGetsEachNewCertificateOverSDS(t *testing.T) {
	m := newMesh(t)
	m.renewEvery = 20 * time.Millisecond
	l, address := listen(t)
	defer must(ServeSecrets(t.Context(), m.prepare("counting-1").Config, l))()
	sds := secretv3.NewSecretDiscoveryServiceClient(relaytest.Dial(t, address.String()))
	for name, want := range map[string]string{xds.TrustSecret: "BEGIN CERTIFICATE", xds.IdentitySecret: "BEGIN PRIVATE KEY"} {
		stream, seen := must(sds.StreamSecrets(t.Context())), map[string]bool{}
		var last *discoveryv3.DiscoveryResponse
		for range 2 {
			_ = stream.Send(&discoveryv3.DiscoveryRequest{
				TypeUrl: resource.SecretType, ResourceNames: []string{name}, VersionInfo: last.GetVersionInfo(), ResponseNonce: last.GetNonce(),
			})
			if last = must(stream.Recv()); len(last.GetResources()) != 1 || !bytes.Contains(last.GetResources()[0].GetValue(), []byte(want)) {
				t.Fatalf("%s: got %v", name, last)
			}
			if seen[string(last.GetResources()[0].GetValue())] = true; name == xds.TrustSecret {
				break
			}
		}
		if name == xds.IdentitySecret && len(seen) != 2 {
			t.Error("the certificate was not renewed")
		}
	}
}

func TestSDSAcceptsEnvoysPings(t *testing.T) {
	sidecar := xds.Sidecar{Service: "counting"}
	bootstrap := must(xds.Bootstrap{Server: "unix:///xds.sock", Secrets: "unix:///sds.sock", Sidecar: &sidecar}.Envoy())
	relaytest.PingAsEnvoy(t, bootstrap, xds.SecretsCluster, func(ctx context.Context, l net.Listener) {
		m := &mesh{ca: must(identity.NewCA())}
		defer must(ServeSecrets(ctx, Config{Sidecar: sidecar, Issue: m.issue, Log: slog.New(slog.DiscardHandler)}, l))()
		<-ctx.Done()
	})
}
