//go:build e2e && linux

// Package discovery_test runs real proxies, resolvers and Prometheus against Berth.
package discovery_test

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// site is one host, 10.0.0.10, on which "berth up" runs with its default
// listeners and a token.
type site struct {
	*lab.Host
	t       testing.TB
	network *lab.Network
	dir     string
	program string
	up      *lab.Process
	berth   *client.Client
	web     *http.Client
	// reader is the secret of a token with that role.
	reader string
	// filter is added to the URL of the next Traefik.
	filter string
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newSite(t testing.TB) *site {
	s := &site{Host: lab.NewHost(t, "edge"), t: t, network: lab.NewNetwork(t), dir: t.TempDir(), program: lab.Build(t, "./cmd/berth")}
	s.network.Join(s.Host, "10.0.0.10/24", "192.168.7.10/24")
	s.Env = append(s.Env, "BERTH_TOKEN_FILE="+s.write("token", "admin-secret"))
	s.web = &http.Client{Transport: s.Transport(), Timeout: 10 * time.Second}
	var err error
	s.berth, err = client.New(client.Config{Token: "admin-secret", Transport: s.Transport()})
	must(t, err)
	s.startBerth()
	s.reader = strings.TrimSpace(s.Run(s.program, "token", "create", "proxies", "--role", "reader"))
	return s
}

func (s *site) startBerth() {
	s.up = s.Start(s.program, "up", "--firewall=false", "--data", filepath.Join(s.dir, "state"), "--node", "edge", "--address", "10.0.0.10", "--token-file", filepath.Join(s.dir, "token"))
	s.up.Await("Berth is up")
}

func (s *site) write(name, text string) string {
	path := filepath.Join(s.dir, name)
	must(s.t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// runArena starts the example game server, and waits until it is published.
func (s *site) runArena(name string, flags ...string) *lab.Process {
	args := []string{"run", "--name", name, "--service", "arena", "--check", "http,path=/healthz",
		"--port", "game,protocol=udp", "--port", "status", "--port", "metrics,alias=prom"}
	p := s.Start(s.program, append(append(args, flags...), "--", lab.Build(s.t, "./examples/arena"))...)
	p.Await("msg=ready")
	return p
}

// startTraefik serves HTTP on a port, TCP on the next and UDP on the one
// after. Tuned gives it the settings that the docs do, and else its defaults.
func (s *site) startTraefik(port int, tuned bool) *lab.Process {
	dir := s.t.TempDir()
	args := []string{
		"--global.checkNewVersion=false", "--global.sendAnonymousUsage=false",
		fmt.Sprintf("--entryPoints.web.address=:%d", port),
		fmt.Sprintf("--entryPoints.raw.address=:%d", port+1),
		fmt.Sprintf("--entryPoints.game.address=:%d/udp", port+2),
		"--providers.http.headers.Authorization=Bearer " + s.reader,
	}
	if !tuned {
		return s.Start(lab.Peer(s.t, "traefik"), append(args, "--providers.http.endpoint=http://127.0.0.1:4780/v1/traefik")...)
	}
	s.Run(s.program, "tls", "init", "--dir", dir, "--host", "localhost")
	own := s.write(fmt.Sprint("traefik-", port, ".yaml"), fmt.Sprintf(`
tls:
  stores:
    default:
      defaultCertificate: {certFile: %[1]s/server.pem, keyFile: %[1]s/server-key.pem}
http:
  middlewares:
    tagged: {addPrefix: {prefix: /tagged}}
`, dir))
	return s.Start(lab.Peer(s.t, "traefik"), append(args,
		"--providers.http.endpoint=http://127.0.0.1:4780/v1/traefik?wait=30s"+s.filter, "--providers.http.pollInterval=10ms",
		"--providers.http.pollTimeout=40s", "--providers.providersThrottleDuration=0", "--providers.file.filename="+own)...)
}

// get returns the body of a 200, and else the status or the error.
func (s *site) get(url, host string) string {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return err.Error()
	}
	req.Host = host
	return s.send(req)
}

func (s *site) send(req *http.Request) string {
	resp, err := s.web.Do(req)
	if err != nil {
		return err.Error()
	}
	defer func() { _ = resp.Body.Close() }()
	body, _ := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return resp.Status
	}
	return strings.TrimSpace(string(body))
}

// answers checks that a run of requests gets exactly these answers.
func (s *site) answers(url, host string, want ...string) error {
	seen := map[string]bool{}
	for range 4 * len(want) {
		seen[s.get(url, host)] = true
	}
	if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, want) {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return nil
}

func (s *site) awaitAnswers(url, host string, want ...string) {
	s.t.Helper()
	lab.Eventually(s.t, "Traefik routes "+host, func() error { return s.answers(url, host, want...) })
}

// echo answers HTTP at each address with that address and the request's path.
func echo(h *lab.Host, addresses ...string) {
	for _, address := range addresses {
		l := h.Listen("tcp", address)
		go func() {
			_ = http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, address, r.URL.Path) }))
		}()
	}
}
