//go:build e2e && linux

// Package chaos_test takes real servers and agents through seeded mixes of
// faults, while real packets check the firewall.
package chaos_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
)

const (
	adminSecret = "the-admin-secret"
	nodeSecret  = "the-secret-that-the-agents-of-all-nodes-share"
	etcdURL     = "http://127.0.0.1:2379"

	// The range is small, so that a number granted twice is soon hit.
	firstPort, lastPort api.HostPort = 7100, 7111
)

// program is a process that a test may stop, and start again.
type program struct {
	*lab.Process
	host *lab.Host
	args []string
}

func (p *program) start() { p.Process = p.host.Start(p.args[0], p.args[1:]...) }

// node is a host with an agent and a container.
type node struct {
	*lab.Host
	name, address, dir string
	link               *lab.Link
	agent              *program
	container          *lab.Host
}

// site is servers, two nodes, and hosts that call them, with TLS and tokens on.
type site struct {
	t          *testing.T
	berth, dir string
	// office is always allowed, guest only at first, and world never.
	control, office, guest, world, spare *lab.Host
	// banned is allowed but banned, and lateBanned so only after the backup.
	// visitor has grants, and crowd is past a limit.
	banned, lateBanned, visitor, crowd *lab.Host
	external                           bool
	servers                            []*program
	urls                               []string
	nodes                              []*node
	admin                              *client.Client
	allow                              []api.Source
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *site) file(name string) string { return filepath.Join(s.dir, name) }

// newSite has two servers on an external etcd, or one on its own.
func newSite(t *testing.T, external bool) *site {
	s := &site{t: t, berth: lab.Build(t, "./cmd/berth"), dir: t.TempDir(), external: external, allow: []api.Source{"10.0.0.100", "10.0.0.101"}}
	network := lab.NewNetwork(t)
	host := func(name string, last int) (*lab.Host, *lab.Link) {
		h := lab.NewHost(t, name)
		return h, network.Join(h, fmt.Sprintf("10.0.0.%d/24", last))
	}
	s.control, _ = host("control", 2)
	s.spare, _ = host("spare", 50)
	s.office, _ = host("office", 100)
	s.guest, _ = host("guest", 101)
	s.world, _ = host("world", 102)
	s.banned, _ = host("banned", 103)
	s.visitor, _ = host("visitor", 104)
	s.crowd, _ = host("crowd", 105)
	s.lateBanned, _ = host("late-banned", 106)
	s.control.Run(s.berth, "tls", "init", "--dir", s.dir, "--host", "10.0.0.2")
	must(t, os.WriteFile(s.file("admin.token"), []byte(adminSecret), 0o600))
	must(t, os.WriteFile(s.file("node.token"), []byte(nodeSecret), 0o600))
	s.startServers()
	s.configure()

	for i := range 2 {
		n := &node{name: fmt.Sprint("n", i), address: fmt.Sprint("10.0.0.", 10+i), dir: s.file(fmt.Sprint("agent", i))}
		n.Host, n.link = host(n.name, 10+i)
		n.Forward()
		n.container = lab.NewHost(t, "container")
		n.NewBridge("10.244.0.1/24").Join(n.container, "10.244.0.2/24")
		n.container.Route("0.0.0.0/0", "10.244.0.1")
		n.agent = s.agent(n.Host, n.name, n.address, n.dir)
		n.agent.start()
		n.agent.Await("agent ready")
		s.nodes = append(s.nodes, n)
	}
	return s
}

func (s *site) storeFlags() []string {
	if s.external {
		return []string{"--etcd", etcdURL}
	}
	return []string{"--data", s.file("data")}
}

func (s *site) startServers() {
	ports := []string{"4780"}
	if s.external {
		ports = append(ports, "4790")
		s.control.Start(lab.Peer(s.t, "etcd"), "--data-dir", s.file("etcd"), "--logger", "zap", "--log-level", "error",
			"--listen-client-urls", etcdURL, "--advertise-client-urls", etcdURL, "--listen-peer-urls", "http://127.0.0.1:2380")
	}
	for _, port := range ports {
		server := &program{host: s.control, args: append([]string{s.berth, "server", "--listen", "10.0.0.2:" + port, "--xds-listen", "off", "--dns-listen", "off",
			"--silent-after", "6s", "--token-file", s.file("admin.token"), "--tls-cert", s.file("server.pem"), "--tls-key", s.file("server-key.pem")}, s.storeFlags()...)}
		server.start()
		s.servers, s.urls = append(s.servers, server), append(s.urls, "https://10.0.0.2:"+port)
	}
	transport := s.office.Transport()
	var err error
	transport.TLSClientConfig, err = pki.ClientConfig(s.file("ca.pem"), "", "", nil)
	must(s.t, err)
	s.admin, err = client.New(client.Config{Servers: s.urls, Token: adminSecret, Transport: transport})
	must(s.t, err)
}

func (s *site) connectFlags(tokenFile string) []string {
	return []string{"--server", strings.Join(s.urls, ","), "--ca-file", s.file("ca.pem"), "--token-file", s.file(tokenFile)}
}

func (s *site) agent(on *lab.Host, name, address, dir string) *program {
	return &program{host: on, args: append([]string{s.berth, "agent", "--node", name, "--address", address, "--data", dir, "--relay-listen", "off"}, s.connectFlags("node.token")...)}
}

// configure does what the manual tells an admin to after data is lost: the
// tokens and bans first, then the ranges.
func (s *site) configure() {
	tools := api.Range{Name: "tools", Ports: api.Spans{{First: firstPort, Last: lastPort}}, Allow: append([]api.Source{bannedAddress, lateBannedAddress}, s.allow...), Cooldown: new(api.Duration)}
	lab.Eventually(s.t, "the servers to take the configuration", func() error {
		_, err := s.admin.PutToken(s.t.Context(), api.Token{Name: "agents", Role: api.RoleNode, Nodes: []string{api.AnyNode}, Secret: nodeSecret})
		if err == nil {
			_, err = s.admin.PutBan(s.t.Context(), api.Ban{Name: "banned", From: []api.Source{bannedAddress}})
		}
		if err == nil {
			_, err = s.admin.Apply(s.t.Context(), api.Apply{Ranges: append(otherRanges(), tools)})
		}
		return err
	})
}

var errDropped = errors.New("dropped")

// call returns what answers at a node's port, or errDropped if nothing comes back.
func call(from *lab.Host, n *node, port api.HostPort) (string, error) {
	const silence = 250 * time.Millisecond
	ctx, cancel := context.WithTimeout(context.Background(), silence)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", netip.AddrPortFrom(netip.MustParseAddr(n.address), uint16(port)).String())
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
		return "", errDropped
	} else if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(4 * silence))
	answer, err := io.ReadAll(conn)
	return string(answer), err
}
