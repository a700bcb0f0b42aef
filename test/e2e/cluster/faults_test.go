//go:build e2e && linux

package cluster_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/test/history"
)

// dropReplies lets a machine receive on a port, but loses what it sends from
// there, except bare acknowledgements.
func (c *cluster) dropReplies(m *machine, port int) (mend func()) {
	nft := lab.Peer(c.t, "nft")
	m.Run(nft, fmt.Sprintf("add table ip faults; add chain ip faults out { type filter hook output priority 0; }; add rule ip faults out tcp sport %d ip length > 60 drop", port))
	return func() { m.Run(nft, "delete table ip faults") }
}

// fault starts something bad, and returns what ends it.
type fault struct {
	name  string
	begin func() (end func())
}

func (c *cluster) faults() []fault {
	kill := func(m *machine) func() {
		m.process.Kill()
		return m.start
	}
	cut := func(m *machine) func() {
		m.link.Cut()
		return m.link.Mend
	}
	leader := func() *machine {
		m, _ := c.leader()
		return m
	}
	both := func(a, b func()) func() { return func() { a(); b() } }
	return []fault{
		{"kill a server", func() func() { return kill(c.servers[0]) }},
		{"kill etcd's leader", func() func() { return kill(leader()) }},
		{"lose a server's replies", func() func() { return c.dropReplies(c.servers[1], 4780) }},
		{"lose etcd's replies", func() func() { return both(c.dropReplies(c.etcd[0], 2379), c.dropReplies(c.etcd[1], 2379)) }},
		{"cut off etcd's leader", func() func() { return cut(leader()) }},
		{"cut off a server", func() func() { return cut(c.servers[2]) }},
		{"kill two servers and etcd's leader", func() func() { return both(kill(leader()), both(kill(c.servers[1]), kill(c.servers[2]))) }},
		{"compact history that a frozen server has not seen", func() func() {
			frozen := c.servers[0]
			frozen.process.Signal(syscall.SIGSTOP)
			frozen.Run(lab.Peer(c.t, "nft"), "add table ip deaf; add chain ip deaf in { type filter hook input priority 0; }; add rule ip deaf in tcp sport 2379 reject with tcp reset")
			return func() {
				c.compact()
				frozen.Run(lab.Peer(c.t, "nft"), "delete table ip deaf")
				frozen.process.Signal(syscall.SIGCONT)
				frozen.process.Await("loading the state anew.*compacted")
			}
		}},
	}
}

func TestAHistoryOfFaultsIsLinearizable(t *testing.T) {
	c := newCluster(t, etcdVersions(t)["3.7"], 3, 3)
	patient := c.client(client.Config{RetryFor: lab.Patience}, c.servers...)
	h, err := history.Start(t.Context(), patient)
	must(t, err)
	var servers []*client.Client
	for _, m := range c.servers {
		servers = append(servers, c.client(client.Config{RetryFor: -1, Timeout: time.Second}, m))
	}
	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for id := range 12 {
		clients.Go(func() { h.Drive(ctx, id, 20000, 20*time.Millisecond, servers) })
	}
	progress := func(when string) {
		goal := h.Tally().Granted + 20
		lab.Eventually(t, "claims are granted "+when, func() error {
			if tally := h.Tally(); tally.Granted < goal {
				return fmt.Errorf("%+v", tally)
			}
			return nil
		})
	}
	for _, f := range c.faults() {
		progress("before: " + f.name)
		end := f.begin()
		time.Sleep(3 * time.Second) // longer than a client or a server waits for one reply
		end()
		c.awaitReady()
		t.Logf("after %s: %+v", f.name, h.Tally())
	}
	progress("after all faults")
	stop()
	clients.Wait()
	must(t, h.Finish(t.Context(), patient))
	if tally := h.Tally(); tally.Unknown == 0 || tally.Unavailable == 0 || tally.Refused == 0 {
		t.Errorf("the faults did not bite: %+v", tally)
	}
	must(t, h.Check())
}

func TestReadinessFollowsEtcd(t *testing.T) {
	c := newCluster(t, etcdVersions(t)["3.4"], 1, 1)
	awaitStatus := func(want string) {
		lab.Eventually(t, "/readyz says "+want, func() error {
			out, err := c.clients.Output(lab.Peer(t, "curl"), "-s", "--cacert", c.file("ca.pem"), urls(c.servers, "4780")[0]+"/readyz")
			if err != nil || !strings.Contains(out, want) {
				return fmt.Errorf("%s %w", out, err)
			}
			return nil
		})
	}
	awaitStatus("ok")
	c.etcd[0].process.Kill()
	awaitStatus("has not heard from etcd")
	c.etcd[0].start()
	awaitStatus("ok")
}

func TestAServerSaysWhyEtcdRefusesItAndCanLogIn(t *testing.T) {
	c := newCluster(t, etcdVersions(t)["3.7"], 1, 0)
	m, _ := c.leader()
	distrusting := c.clients.Start(c.berth, "server", "--etcd", urls(c.etcd, "2379")[0])
	distrusting.Await("certificate signed by unknown authority")
	distrusting.Stop()

	for _, args := range []string{"user add root:secret", "user grant-role root root", "auth enable"} {
		_, err := c.etcdctl(m, strings.Fields(args)...)
		must(t, err)
	}
	server := append([]string{"server", "--etcd-user", "root"}, c.storeFlags()...)
	c.clients.Env = append(c.clients.Env, "BERTH_ETCD_PASSWORD=wrong")
	if _, err := c.clients.Output(c.berth, server...); err == nil || !strings.Contains(err.Error(), "authentication failed") {
		t.Errorf("a wrong password gave %v", err)
	}
	c.clients.Env = append(c.clients.Env, "BERTH_ETCD_PASSWORD=secret")
	c.clients.Start(c.berth, server...).Await("msg=ready")
	prepare(t, local(t, c.clients))
}
