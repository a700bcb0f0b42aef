package runner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func setUp(t *testing.T) (*servertest.Server, *Runner) {
	s := servertest.Start(t)
	s.AddNode(t, "n1", "127.0.0.1")
	s.AddRange(t, "default", "18300-18399", api.AnySource)
	return s, &Runner{Client: s.Client, Log: slog.New(slog.DiscardHandler), Environ: os.Environ(), StopTimeout: time.Minute}
}

func shell(script string) Spec {
	return Spec{Claim: api.Claim{Name: "w", Node: "n1", Service: "w", Ports: []api.Port{{Name: "p"}}}, Command: []string{"sh", "-c", script}}
}

// supervise runs spec until stop is called or the test ends.
func supervise(t *testing.T, r *Runner, spec Spec) (granted api.Claim, stop func()) {
	g := r.NewGroup(io.Discard)
	t.Cleanup(g.Close)
	must(t, g.Start(t.Context(), []Spec{spec}, false, func(c []api.Claim) { granted = c[0] }))
	return granted, g.Close
}

func awaitClaim(t *testing.T, r *Runner, what string, ok func(api.Claim) bool) {
	t.Helper()
	lab.Eventually(t, what, func() error {
		c, err := r.Client.Claim(t.Context(), "w")
		if err == nil && !ok(c) {
			err = fmt.Errorf("the claim is %+v", c)
		}
		return err
	})
}

func unready(c api.Claim) bool { return !c.IsReady() }

func TestDynamicPortsKeepClearOfWhatTheGroupWillBind(t *testing.T) {
	s, r := setUp(t)
	s.AddRange(t, "few", "18700-18703", api.AnySource)
	spec := func(name string, ports ...api.Port) Spec {
		return Spec{Claim: api.Claim{Name: name, Node: "n1", Service: name, Ports: ports}, Command: []string{"sleep", "1000"}}
	}
	meshed := spec("meshed", api.Port{Name: "p", Policy: api.PolicyNone, TargetPort: 18701})
	must(t, meshed.SetSidecar(config.Sidecar{Range: "default", Upstreams: []api.Upstream{{Service: "db", LocalPort: 18702}}}))
	g := r.NewGroup(io.Discard)
	defer g.Close()
	var claims []api.Claim
	must(t, g.Start(t.Context(), []Spec{
		spec("tcp", api.Port{Range: "few"}), spec("udp", api.Port{Range: "few", Protocol: api.UDP}), spec("fixed", api.Port{HostPort: 18700}), meshed,
	}, false, func(c []api.Claim) { claims = c }))
	if tcp, udp := claims[0].Ports[0].HostPort, claims[1].Ports[0].HostPort; tcp != 18703 || udp != 18700 {
		t.Errorf("the dynamic ports got %d/tcp and %d/udp", tcp, udp)
	}
}

func TestASidecarIsRefusedWhereItWouldMislead(t *testing.T) {
	for want, c := range map[string]struct {
		port    api.Port
		sidecar api.HostPort
	}{
		`which port "fixed" has`:           {port: api.Port{Name: "fixed", HostPort: 4999, Count: 2}},
		`which port "unclaimed" has`:       {port: api.Port{Name: "unclaimed", Policy: api.PolicyNone, TargetPort: 5000}},
		`which port "connect-proxy-w" has`: {port: api.Port{Name: "p"}, sidecar: 5000},
		"leave the rest shut":              {port: api.Port{Name: "p", Count: 3}},
	} {
		spec := shell("")
		c.port.Protocol = api.TCP
		spec.Claim.Ports = []api.Port{c.port}
		err := spec.SetSidecar(config.Sidecar{Port: c.sidecar, Upstreams: []api.Upstream{{Service: "db", LocalPort: 5000}}})
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTheClaimIsReadyWhileEveryCheckPasses(t *testing.T) {
	s, r := setUp(t)
	spec := shell("sleep 1000")
	for _, text := range []string{"tcp,interval=10ms", "http,port=p,path=/healthz,interval=10ms,timeout=30s"} {
		check, err := ParseCheck(text, spec.Claim.Ports)
		must(t, err)
		spec.Checks = append(spec.Checks, check)
	}
	granted, stop := supervise(t, r, spec)
	if granted.IsReady() {
		t.Fatal("ready before any check")
	}
	// The test listens in the program's place.
	l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", granted.Ports[0].HostPort))
	must(t, err)
	defer func() { _ = l.Close() }()
	var sick atomic.Bool
	go func() {
		_ = http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if sick.Load() || req.URL.Path != "/healthz" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}))
	}()
	awaitClaim(t, r, "it is published", api.Claim.IsReady)
	sick.Store(true)
	awaitClaim(t, r, "it is withdrawn", unready)

	t.Log("a change while the servers are away reaches them later")
	s.Stop()
	sick.Store(false)
	servertest.StartWith(t, servertest.Options{Store: s.Store, Listen: strings.TrimPrefix(s.URL, "http://")})
	awaitClaim(t, r, "it is published again", func(c api.Claim) bool { return c.IsReady() && c.UID == granted.UID })
	stop()
}

func TestATTLIsRenewed(t *testing.T) {
	_, r := setUp(t)
	spec := shell("sleep 1000")
	spec.Claim.TTL = api.MinTTL
	granted, _ := supervise(t, r, spec)
	awaitClaim(t, r, "it outlives its first ttl", func(c api.Claim) bool { return c.Expires.Sub(granted.Expires) > time.Second })
}

func TestAnExpiredClaimIsMadeAgainButAReleasedOneIsNot(t *testing.T) {
	_, r := setUp(t)
	for _, expired := range []bool{true, false} {
		req := shell("").Claim
		req.TTL = api.Duration(time.Hour)
		granted, err := r.Client.PutClaim(t.Context(), req)
		must(t, err)
		must(t, r.Client.Release(t.Context(), "w", granted.UID))
		l := &lease{Runner: r, claim: granted, ready: true, renewed: time.Now()}
		if expired {
			l.renewed = l.renewed.Add(-2 * time.Hour)
		}
		err = l.update(t.Context(), false)
		if again := err == nil && l.claim.UID != granted.UID && l.claim.Ports[0].HostPort == granted.Ports[0].HostPort; again != expired {
			t.Errorf("expired %v: got %+v, %v", expired, l.claim, err)
		}
		must(t, r.Client.Release(t.Context(), "w", ""))
	}
}

func TestASuccessorOfTheNameIsLeftAlone(t *testing.T) {
	_, r := setUp(t)
	granted, stop := supervise(t, r, shell("sleep 1000"))
	must(t, r.Client.Release(t.Context(), "w", granted.UID))
	successor, err := r.Client.PutClaim(t.Context(), shell("").Claim)
	must(t, err)
	stop()
	if c, err := r.Client.Claim(t.Context(), "w"); err != nil || c.UID != successor.UID || !c.IsReady() {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestACompanionSurroundsTheProgram(t *testing.T) {
	_, r := setUp(t)
	file := filepath.Join(t.TempDir(), "said")
	spec := shell(`trap 'echo stopped >$0; exit' TERM; echo ${BERTH_UPSTREAM_DB} >$0; while :; do sleep 0.05; done`)
	spec.Command = append(spec.Command, file)
	said := func(want string) error {
		if text, _ := os.ReadFile(file); string(text) != want+"\n" {
			return fmt.Errorf("the program said %q, not %q", text, want)
		}
		return nil
	}
	atStop := errors.New("the companion was not stopped")
	spec.Companions = []Companion{func(_ context.Context, c api.Claim, _ api.Node) ([]string, func(), error) {
		return []string{"BERTH_UPSTREAM_DB=" + c.UID}, func() {
			_, held := r.Client.Claim(context.Background(), "w")
			atStop = errors.Join(held, said("stopped"))
		}, nil
	}}
	granted, stop := supervise(t, r, spec)
	lab.Eventually(t, "the program has the variable", func() error { return said(granted.UID) })
	stop()
	must(t, atStop)
}

func TestANomadJobsChecksAndTagsCarryOver(t *testing.T) {
	set, err := manifest.Read("job.hcl", []byte(`
job "shop" {
  group "web" {
    network {
      port "http" { to = 8080 }
    }
    service {
      name = "shop"
      port = "http"
      tags = ["blue", "traefik.enable=true"]
      check {
        type     = "http"
        path     = "healthz"
        interval = "10s"
      }
      check { type = "grpc" }
    }
  }
}`), manifest.Options{})
	must(t, err)
	var log strings.Builder
	spec, err := FromManifest(set.Workloads[0], nil, slog.New(slog.NewTextHandler(&log, nil)))
	must(t, err)
	want := config.Check{Type: config.CheckHTTP, Port: "http", Path: "/healthz", Interval: 10 * time.Second, Timeout: config.DefaultCheckTimeout}
	if c := spec.Claim; c.Service != "shop" || len(c.Labels) != 1 || c.Ports[0].TargetPort != 0 || len(spec.Checks) != 1 || spec.Checks[0] != want {
		t.Errorf("got %+v", spec)
	}
	if text := log.String(); !strings.Contains(text, "its type is grpc") || !strings.Contains(text, "containerPort=8080") {
		t.Errorf("warnings: %s", text)
	}
}
