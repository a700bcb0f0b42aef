//go:build e2e && linux

// Package nomad_test runs Berth beside a real Nomad with two clients, and a real Consul.
package nomad_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/internal/testkit/lab"
)

// TestMain lets Nomad run the test binary as a task: "serve PORT..." answers
// HTTP with the allocation's ID, and fails on /crash. It answers with an error
// from /sick until /well.
func TestMain(m *testing.M) {
	if len(os.Args) < 3 || os.Args[1] != "serve" {
		os.Exit(m.Run())
	}
	failed := make(chan error)
	var sick atomic.Bool
	for _, port := range os.Args[2:] {
		go func() {
			failed <- http.ListenAndServe(":"+port, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				switch path := r.URL.Path; {
				case path == "/crash":
					failed <- errors.New("asked to crash")
				case path == "/sick" || path == "/well":
					sick.Store(path == "/sick")
				case sick.Load():
					w.WriteHeader(http.StatusServiceUnavailable)
				}
				fmt.Fprint(w, os.Getenv("NOMAD_ALLOC_ID"))
			}))
		}()
	}
	fmt.Fprintln(os.Stderr, <-failed)
	os.Exit(1)
}

// cluster has servers on one host, and two nodes with a Consul agent, a Nomad
// client, Berth's agent with a relay each. Every host has an address in each of
// 10.1.0.0/24, 10.2.0.0/24 and 10.3.0.0/24; the ranges allow the lower halves.
type cluster struct {
	// dir is short, since the sockets of allocations lie deep within it.
	dir                        string
	berth, nomad, consul       string
	servers, allowed, stranger *lab.Host
	lan                        *lab.Network
	nodes                      []*lab.Host
	nomadServer, berthServer   *lab.Process
	sync                       *lab.Process
	api                        *nomadapi.Client
	adminToken, nomadToken     string
	// consulToken, if set, is that of Consul's admin, and turns its ACLs on.
	consulToken string
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newCluster has the servers' host, on which nothing runs yet.
func newCluster(t testing.TB) *cluster {
	c := &cluster{nomad: lab.Peer(t, "nomad"), consul: lab.Peer(t, "consul"), berth: lab.Build(t, "./cmd/berth"), lan: lab.NewNetwork(t)}
	var err error
	c.dir, err = os.MkdirTemp("/tmp", "nomad")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(c.dir) })
	c.servers = c.addHost(t, "servers", 9)
	c.servers.Env = append(c.servers.Env, "CONSUL_HTTP_ADDR=10.1.0.1:8500")
	return c
}

func (c *cluster) addHost(t testing.TB, name string, number int) *lab.Host {
	h := lab.NewHost(t, name)
	path := []string{filepath.Dir(c.nomad), filepath.Dir(c.consul), filepath.Dir(lab.Peer(t, "iptables")), os.Getenv("PATH")}
	h.Env = append(h.Env, "PATH="+strings.Join(path, ":"), "NOMAD_ADDR=http://10.1.0.9:4646", "NOMAD_NAMESPACE=", "NOMAD_REGION=", "NOMAD_TOKEN=")
	for network := 1; network <= 3; network++ {
		c.lan.Join(h, fmt.Sprintf("10.%d.0.%d/24", network, number))
	}
	return h
}

// serverConfig makes a Nomad server that looks for no Consul.
const serverConfig = `
server {
  enabled          = true
  bootstrap_expect = 1
}
consul {
  auto_advertise   = false
  server_auto_join = false
}`

func startCluster(t *testing.T) *cluster {
	c := newCluster(t)
	c.allowed, c.stranger = c.addHost(t, "allowed", 50), c.addHost(t, "stranger", 200)
	c.nodes = []*lab.Host{c.addHost(t, "n1", 1), c.addHost(t, "n2", 2)}
	for i, n := range c.nodes {
		c.startConsul(t, n, i+1)
	}
	c.nomadServer = c.startNomad(t, c.servers, 9, serverConfig)
	c.startBerth(t)
	var err error
	c.api, err = nomadapi.NewClient(&nomadapi.Config{Address: "http://10.1.0.9:4646", HttpClient: &http.Client{Transport: c.servers.Transport()}})
	must(t, err)
	ranges := c.servers.Run(c.berth, "nomad", "config", "--offline")
	for i, n := range c.nodes {
		serve(t, n, "127.0.0.1:4780", c.servers, "127.0.0.1:4780", nil)
		c.startClient(t, n, i+1, c.startAgent(n, i+1), ranges)
	}
	c.sync = c.servers.Start(c.berth, "nomad", "sync")
	c.sync.Await("in step with Nomad")
	c.awaitClients(t)
	return c
}

func (c *cluster) write(t testing.TB, name, text string) string {
	path := filepath.Join(c.dir, name)
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// startBerth leaves an adapter token in the environment of the servers' host.
func (c *cluster) startBerth(t testing.TB) {
	c.startBerthServer(t)
	c.run(t, c.berth, "apply", "-f", "testdata/berth.yaml", "--token-file", c.adminToken)
	token := c.run(t, c.berth, "token", "create", "nomad", "--role", "adapter", "--token-file", c.adminToken)
	c.servers.Env = append(c.servers.Env, "BERTH_TOKEN="+strings.TrimSpace(token))
}

func (c *cluster) startBerthServer(t testing.TB, args ...string) {
	c.adminToken = filepath.Join(c.dir, "admin.token")
	c.berthServer = c.servers.Start(c.berth, append([]string{"server", "--data", filepath.Join(c.dir, "berth"), "--token-file", c.adminToken}, args...)...)
	lab.Eventually(t, "Berth's server", func() error {
		_, err := c.servers.Output(c.berth, "ranges", "--token-file", c.adminToken)
		return err
	})
}

// startConsul makes the first node a server, and the second its client.
func (c *cluster) startConsul(t *testing.T, n *lab.Host, number int) {
	role := `retry_join = ["10.1.0.1"], retry_interval = "1s"`
	if number == 1 {
		role = "server = true, bootstrap = true"
	}
	if c.consulToken != "" {
		role += fmt.Sprintf(`, acl { enabled = true, default_policy = "deny", tokens { master = %q, agent = %[1]q } }`, c.consulToken)
	}
	n.Start(c.consul, "agent", "-node", n.Name, "-data-dir", filepath.Join(c.dir, "consul-"+n.Name), "-bind", fmt.Sprintf("10.1.0.%d", number),
		"-client", "0.0.0.0", "-log-level", "warn", "-hcl", role, "-hcl",
		"disable_update_check = true, disable_host_node_id = true, connect { enabled = true }, performance { raft_multiplier = 1 }, ports { grpc = 8502, dns = -1 }")
	// Nomad places no Consul service on a Consul older than 1.8. It also sets a sidecar up
	// with the token of a workload identity, which this Consul cannot issue.
	serve(t, n, "127.0.0.1:8600", n, "127.0.0.1:8500?token="+c.consulToken, func(r *http.Response) error {
		if r.Request.URL.Path != "/v1/agent/self" {
			return nil
		}
		body, err := io.ReadAll(r.Body)
		_ = r.Body.Close()
		r.Body = io.NopCloser(bytes.NewReader(bytes.ReplaceAll(body, []byte(`"Version":"1.7.3"`), []byte(`"Version":"1.8.0"`))))
		return err
	})
}

// serve offers, at an address of one host, the HTTP server of another.
func serve(t *testing.T, on *lab.Host, address string, from *lab.Host, target string, modify func(*http.Response) error) {
	server := &http.Server{Handler: &httputil.ReverseProxy{
		Transport: from.Transport(), FlushInterval: -1, ModifyResponse: modify,
		Rewrite: func(r *httputil.ProxyRequest) {
			host, query, _ := strings.Cut(target, "?")
			r.SetURL(&url.URL{Scheme: "http", Host: host, RawQuery: query})
			r.Out.Header.Del("Accept-Encoding")
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	}}
	listener := on.Listen("tcp", address)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

// startAgent gives the agent another name than Nomad's, so sync must match them by address.
// It returns the address of the agent's relay for Consul.
func (c *cluster) startAgent(n *lab.Host, number int) (relay string) {
	n.Forward()
	results := filepath.Join(c.dir, "cni-results-"+n.Name)
	n.Run("mkdir", results)
	n.Env = append(n.Env, "CNI_RESULTS="+results)
	agent := n.Start(c.berth, "agent", "--consul", "http://127.0.0.1:8500", "--node", "host-"+n.Name, "--address", fmt.Sprintf("10.1.0.%d", number),
		"--data", filepath.Join(c.dir, "agent-"+n.Name), "--token-file", c.adminToken, "--cni-results", results)
	agent.Await("agent ready")
	return agent.Await(`listen=(unix://\S+/consul.sock)`)[1]
}

// flatNetwork is a CNI network without a port mapping, whose addresses only their node reaches.
const flatNetwork = `{"cniVersion": "0.4.0", "name": "flat", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.77.0.0/24"}}]}`

// startClient starts Nomad's client, with an address for Consul's xDS and some more configuration.
func (c *cluster) startClient(t *testing.T, n *lab.Host, number int, xds, more string) {
	lab.Eventually(t, "Consul's leader", func() error {
		var leader string
		if err := getJSON(n, "http://127.0.0.1:8500/v1/status/leader", &leader); err != nil || leader == "" {
			return fmt.Errorf("there is none: %w", err)
		}
		_, err := n.Output(c.consul, "catalog", "nodes") // with ACLs, this fails until they are set up
		return err
	})
	c.startNomad(t, n, number, fmt.Sprintf(`
client {
  enabled           = true
  servers           = ["10.1.0.9"]
  network_interface = "eth0"
  network_speed     = 1000
  cpu_total_compute = 20000
  memory_total_mb   = 20000
  cni_path          = %q
  cni_config_dir    = %q
  gc_disk_usage_threshold = 100
  options {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
    "driver.allowlist"     = "raw_exec"
    # This Consul knows no workload identities, so its proxy inherits the client's token.
    "env.denylist" = "NOMAD_TOKEN"
  }
  host_network "private" { cidr = "10.1.0.0/24" }
}
plugin "raw_exec" {
  config { enabled = true }
}
consul {
  address          = "127.0.0.1:8600"
  grpc_address     = %q
  auto_advertise   = false
  client_auto_join = false
}`, filepath.Dir(lab.Peer(t, "cni/portmap")), filepath.Dir(c.write(t, "cni/flat.conflist", flatNetwork)), xds), "-config", c.write(t, n.Name+"-more.hcl", more))
}

// confined runs a program where it finds no cgroups, cannot write to /sys or to
// the machine's own sysctls, and has a /run and /var/lib to itself. It
// shares the CNI results with its host's agent.
const confined = `set -e
if mountpoint -q /sys/fs/cgroup; then umount -l /sys/fs/cgroup; fi
mount -o remount,bind,ro /sys
for dir in /proc/sys/kernel /proc/sys/vm /proc/sys/fs; do mount --bind -o ro $dir $dir; done
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib
if [ -n "$CNI_RESULTS" ]; then mkdir -p /var/lib/cni/results; mount --bind "$CNI_RESULTS" /var/lib/cni/results; fi
exec "$@"`

func (c *cluster) startNomad(t testing.TB, h *lab.Host, number int, config string, args ...string) *lab.Process {
	config = fmt.Sprintf("name = %q\ndata_dir = %q\nbind_addr = \"10.1.0.%d\"\ndisable_update_check = true\nlog_level = \"warn\"\n%s\n",
		h.Name, filepath.Join(c.dir, h.Name), number, config)
	return h.Start(lab.Peer(t, "unshare"), append([]string{
		"--mount", "--propagation", "private", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", confined, "sh",
		c.nomad, "agent", "-config", c.write(t, h.Name+".hcl", config),
	}, args...)...)
}

func (c *cluster) awaitClients(t *testing.T) {
	lab.Eventually(t, "Nomad's clients", func() error {
		nodes, _, err := c.api.Nodes().List(nil)
		if err != nil || len(nodes) != len(c.nodes) {
			return fmt.Errorf("%d have joined: %w", len(nodes), err)
		}
		for _, n := range nodes {
			if n.Status != nomadapi.NodeStatusReady {
				return fmt.Errorf("%s is %s", n.Name, n.Status)
			}
		}
		return nil
	})
}

// run runs a program on the servers' host.
func (c *cluster) run(t testing.TB, program string, args ...string) string {
	t.Helper()
	out, err := c.servers.Output(program, args...)
	must(t, err)
	return out
}

// job returns the last arguments of a command that takes a job of testdata.
func (c *cluster) job(t testing.TB, name string, before ...string) []string {
	app, err := os.Executable()
	must(t, err)
	return append(before, "--var", "app="+app, "--var", "consul="+c.consul, "testdata/"+name+".nomad.hcl")
}

// get fetches a URL from a host. Patience is short for an answer that should not come.
func get(from *lab.Host, address string, patience time.Duration) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	for _, pair := range from.Env {
		if token, ok := strings.CutPrefix(pair, "BERTH_TOKEN="); ok {
			req.Header.Set("Authorization", "Bearer "+token)
		}
	}
	resp, err := (&http.Transport{DialContext: from.Dial, DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", address, resp.Status)
	}
	return io.ReadAll(resp.Body)
}

func getJSON(from *lab.Host, address string, out any) error {
	body, err := get(from, address, 5*time.Second)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, out)
}

// connects returns nil if a TCP connection is made.
func connects(from *lab.Host, address string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 300*time.Millisecond)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	}
	return err
}

// dropped returns nil if a connection gets no answer at all. A refusal would
// mean that the packet passed the firewall.
func dropped(from *lab.Host, address string) error {
	if err := connects(from, address); !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("%s from %s is not dropped: %w", address, from.Name, err)
	}
	return nil
}
