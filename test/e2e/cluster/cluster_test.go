//go:build e2e && linux

// Package cluster_test runs real servers on a real etcd, and breaks them.
package cluster_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
)

const adminSecret = "the-admin-secret"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// machine is a host that runs one program, which a test may kill and restart.
type machine struct {
	*lab.Host
	address string
	link    *lab.Link
	command []string
	process *lab.Process
}

func (m *machine) start() { m.process = m.Start(m.command[0], m.command[1:]...) }

// cluster is etcd members at 10.0.0.11 and up, servers at 10.0.0.21 and up,
// and a host for clients, with TLS everywhere.
type cluster struct {
	t             *testing.T
	berth, dir    string
	network       *lab.Network
	clients       *lab.Host
	etcd, servers []*machine
}

func (c *cluster) file(name string) string { return filepath.Join(c.dir, name) }

func (c *cluster) machine(name string, last int) *machine {
	m := &machine{Host: lab.NewHost(c.t, name), address: fmt.Sprint("10.0.0.", last)}
	m.link = c.network.Join(m.Host, m.address+"/24")
	return m
}

func newCluster(t *testing.T, etcdProgram string, members, servers int, etcdFlags ...string) *cluster {
	c := &cluster{t: t, berth: lab.Build(t, "./cmd/berth"), dir: t.TempDir(), network: lab.NewNetwork(t)}
	c.clients = c.machine("clients", 100).Host
	c.clients.Run(c.berth, "tls", "init", "--dir", c.dir, "--host", "10.0.0.11,10.0.0.12,10.0.0.13,10.0.0.21,10.0.0.22,10.0.0.23")
	must(t, os.WriteFile(c.file("admin.token"), []byte(adminSecret), 0o600))

	var peers []string
	for i := range members {
		c.etcd = append(c.etcd, c.machine(fmt.Sprint("etcd", i), 11+i))
		peers = append(peers, fmt.Sprintf("etcd%d=http://%s:2380", i, c.etcd[i].address))
	}
	for _, m := range c.etcd {
		clientURL, peerURL := "https://"+m.address+":2379", "http://"+m.address+":2380"
		m.command = append([]string{etcdProgram, "--name", m.Name, "--data-dir", c.file(m.Name), "--logger", "zap", "--log-level", "error",
			"--listen-client-urls", clientURL, "--advertise-client-urls", clientURL, "--listen-peer-urls", peerURL, "--initial-advertise-peer-urls", peerURL,
			"--initial-cluster", strings.Join(peers, ","), "--heartbeat-interval", "50", "--election-timeout", "500",
			"--cert-file", c.file("server.pem"), "--key-file", c.file("server-key.pem"), "--client-cert-auth", "--trusted-ca-file", c.file("ca.pem")}, etcdFlags...)
		m.start()
	}
	for i := range servers {
		m := c.machine(fmt.Sprint("server", i), 21+i)
		m.command = append([]string{c.berth, "server", "--listen", m.address + ":4780", "--token-file", c.file("admin.token"),
			"--tls-cert", c.file("server.pem"), "--tls-key", c.file("server-key.pem")}, c.storeFlags()...)
		m.start()
		c.servers = append(c.servers, m)
	}
	c.awaitReady()
	return c
}

func urls(machines []*machine, port string) (all []string) {
	for _, m := range machines {
		all = append(all, "https://"+m.address+":"+port)
	}
	return all
}

func (c *cluster) storeFlags() []string {
	return []string{"--etcd", strings.Join(urls(c.etcd, "2379"), ","), "--etcd-prefix", "/test/berth",
		"--etcd-ca-file", c.file("ca.pem"), "--etcd-cert-file", c.file("server.pem"), "--etcd-key-file", c.file("server-key.pem")}
}

// connectFlags make a berth command reach all servers with a token.
func (c *cluster) connectFlags(tokenFile string) []string {
	return []string{"--server", strings.Join(urls(c.servers, "4780"), ","), "--ca-file", c.file("ca.pem"), "--token-file", tokenFile}
}

func (c *cluster) transport() *http.Transport {
	transport := c.clients.Transport()
	var err error
	transport.TLSClientConfig, err = pki.ClientConfig(c.file("ca.pem"), "", "", nil)
	must(c.t, err)
	transport.MaxIdleConnsPerHost = 32
	return transport
}

func (c *cluster) client(cfg client.Config, servers ...*machine) *client.Client {
	cfg.Servers, cfg.Token, cfg.Transport = urls(servers, "4780"), adminSecret, c.transport()
	berth, err := client.New(cfg)
	must(c.t, err)
	c.t.Cleanup(berth.Close)
	return berth
}

func (c *cluster) awaitReady() {
	for _, m := range c.servers {
		berth := c.client(client.Config{RetryFor: -1, Timeout: 3 * time.Second}, m)
		lab.Eventually(c.t, m.Name+" answers", func() error {
			_, err := berth.Info(context.Background())
			return err
		})
	}
}

func (c *cluster) etcdctl(m *machine, args ...string) (string, error) {
	return c.clients.Output(lab.Peer(c.t, "etcdctl"), append([]string{"--endpoints", "https://" + m.address + ":2379",
		"--cacert", c.file("ca.pem"), "--cert", c.file("server.pem"), "--key", c.file("server-key.pem")}, args...)...)
}

// leader returns the member that leads, and its revision.
func (c *cluster) leader() (leader *machine, revision int64) {
	lab.Eventually(c.t, "etcd has a leader", func() error {
		for _, m := range c.etcd {
			var status []struct {
				Status struct {
					Header struct {
						Member   uint64 `json:"member_id"`
						Revision int64
					}
					Leader uint64
				}
			}
			out, err := c.etcdctl(m, "endpoint", "status", "-w", "json")
			if err == nil && json.Unmarshal([]byte(out), &status) == nil && status[0].Status.Leader == status[0].Status.Header.Member {
				leader, revision = m, status[0].Status.Header.Revision
				return nil
			}
		}
		return fmt.Errorf("none of %d members leads", len(c.etcd))
	})
	return leader, revision
}

// compact drops all of etcd's history, as its operator would.
func (c *cluster) compact() {
	m, revision := c.leader()
	_, err := c.etcdctl(m, "compact", "--physical", fmt.Sprint(revision))
	must(c.t, err)
}

// etcdVersions are the oldest and the newest that Berth supports, unless
// $BERTH_TEST_ETCD names a program to take the place of both.
func etcdVersions(t *testing.T) map[string]string {
	if other := os.Getenv("BERTH_TEST_ETCD"); other != "" {
		return map[string]string{"3.4": other, "3.7": other}
	}
	return map[string]string{"3.4": lab.Peer(t, "etcd"), "3.7": lab.Build(t, "./test/peers/etcd")}
}
