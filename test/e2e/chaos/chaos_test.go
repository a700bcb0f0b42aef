//go:build e2e && linux

package chaos_test

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

//nolint:gochecknoglobals // the testing package parses flags before any test runs
var (
	seed   = flag.Uint64("chaos.seed", 1, "seed of the faults")
	passes = flag.Int("chaos.passes", 1, "how often to go through every fault of the servers")
)

// fault is something that goes wrong. Begin returns what ends it.
type fault struct {
	name  string
	begin func() (end func())
}

func (m *model) copyDir(from, to string) {
	must(m.t, os.RemoveAll(to))
	m.control.Run("cp", "-a", from, to)
}

// keepCopies saves what later faults go back to.
func (m *model) keepCopies() {
	must(m.t, os.RemoveAll(m.file("backup")))
	m.control.Run(m.berth, append([]string{"backup", m.file("backup")}, m.connectFlags("admin.token")...)...)
	for _, n := range m.nodes {
		n.agent.Signal(syscall.SIGSTOP)
		m.copyDir(n.dir, n.dir+".old")
		n.agent.Signal(syscall.SIGCONT)
	}
	if !m.external {
		m.servers[0].Stop()
		m.copyDir(m.file("data"), m.file("data.old"))
		m.servers[0].start()
	}
}

// serverFaults ends with those that lose data.
func (m *model) serverFaults() []fault {
	server := m.servers[0]
	restore := func() {
		m.control.Run(m.berth, append([]string{"restore", m.file("backup"), "--force"}, m.storeFlags()...)...)
	}
	whileDown := func(change func()) func() func() {
		return func() func() {
			server.Kill()
			change()
			server.start()
			return m.configure
		}
	}
	faults := []fault{
		{"a server is killed", func() func() {
			server.Kill()
			return server.start
		}},
		{"a server hangs", func() func() {
			server.Signal(syscall.SIGSTOP)
			time.Sleep(3 * time.Second) // with the churn, longer than a ttl
			return func() { server.Signal(syscall.SIGCONT) }
		}},
	}
	if m.external {
		return append(faults,
			fault{"a backup is restored under running servers", func() func() {
				restore()
				return m.configure
			}},
			fault{"etcd is emptied under running servers", func() func() {
				m.control.Run(lab.Peer(m.t, "etcdctl"), "--endpoints", etcdURL, "del", "--prefix", "/berth/")
				return m.configure
			}},
		)
	}
	return append(faults,
		fault{"a backup is restored", whileDown(restore)},
		fault{"the data directory is lost", whileDown(func() { must(m.t, os.RemoveAll(m.file("data"))) })},
		fault{"the data directory is an older copy", whileDown(func() { m.copyDir(m.file("data.old"), m.file("data")) })},
	)
}

func (m *model) nodeFaults(n *node) []fault {
	restartAfter := func(change func()) func() func() {
		return func() func() {
			n.agent.Kill()
			change()
			n.agent.start()
			return func() {}
		}
	}
	return []fault{
		{"its agent is down", func() func() {
			n.agent.Kill()
			return n.agent.start
		}},
		{"its agent hangs", func() func() {
			n.agent.Signal(syscall.SIGSTOP)
			return func() { n.agent.Signal(syscall.SIGCONT) }
		}},
		{"its cable is cut", func() func() {
			n.link.Cut()
			return n.link.Mend
		}},
		{"its saved state is lost", restartAfter(func() { must(m.t, os.RemoveAll(n.dir)) })},
		{"its saved state is an older copy", restartAfter(func() { m.copyDir(n.dir+".old", n.dir) })},
		m.stateLostWhileDown(n),
		{"its rules and flows are flushed", func() func() {
			// Until the repair there are no rules, so the probes pause.
			m.probing.Lock()
			defer m.probing.Unlock()
			n.Run(lab.Peer(m.t, "nft"), "flush", "ruleset")
			n.Run(lab.Peer(m.t, "conntrack"), "-F")
			m.awaitDropped(m.world, n)
			if n == m.beside.node {
				m.beside.natRules()
				m.beside.callTranslated()
			}
			return func() {}
		}},
		{"a clone starts", func() func() {
			m.copyDir(n.dir+".old", m.file("clone"))
			clone := m.agent(m.spare, n.name, "10.0.0.50", m.file("clone"))
			clone.start()
			clone.Await("another agent is already running|registered the node")
			clone.Kill()
			m.spare.Run(m.berth, "firewall", "remove")
			return func() {}
		}},
	}
}

// stateLostWhileDown leaves only the run directory to remember what the servers lose meanwhile.
func (m *model) stateLostWhileDown(n *node) fault {
	return fault{"its saved state is lost while its agent is down", func() func() {
		n.agent.Kill()
		must(m.t, os.RemoveAll(n.dir))
		return n.agent.start
	}}
}

// awaitDropped waits until a node drops a host at every port.
func (m *model) awaitDropped(from *lab.Host, n *node) {
	lab.Eventually(m.t, n.name+" to drop "+from.Name, func() error {
		results := make(chan error)
		for port := firstPort; port <= lastPort; port++ {
			go func() {
				_, err := call(from, n, port)
				results <- err
			}()
		}
		var problem error
		for range lastPort - firstPort + 1 {
			if err := <-results; !errors.Is(err, errDropped) {
				problem = fmt.Errorf("a call got through: %w", err)
			}
		}
		return problem
	})
}

// tighten narrows the range and makes a ban, so that the copies are looser than the
// truth. Nobody makes that ban again, so after a loss only the agents have it.
func (m *model) tighten() {
	m.allow = []api.Source{"10.0.0.100"}
	m.configure()
	_, err := m.admin.PutBan(m.t.Context(), api.Ban{Name: "late", From: []api.Source{lateBannedAddress}})
	must(m.t, err)
	for _, n := range m.nodes {
		m.awaitDropped(m.guest, n)
		m.awaitDropped(m.lateBanned, n)
	}
	m.probing.Lock()
	defer m.probing.Unlock()
	m.forbidden = append(m.forbidden, m.guest, m.lateBanned)
}

// Throughout, a forbidden source never gets in, no number has two holders, a
// live claim stays, a released one does not return, and no bystander loses a connection.
func TestNoFaultOpensAPortOrFreesALiveOne(t *testing.T) {
	for name, external := range map[string]bool{"embedded": false, "two servers on etcd": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			t.Logf("repeat with -chaos.seed %d", *seed)
			m := &model{site: newSite(t, external), random: rand.New(rand.NewPCG(*seed, uint64(len(name)))), live: map[string]*workload{}}
			m.forbidden, m.beside = []*lab.Host{m.world, m.banned}, m.addBystanders(m.nodes[0])
			m.probe()
			for range 5 {
				m.claim(lab.Patience)
			}
			for pass := range *passes {
				m.settle()
				m.keepCopies()
				if pass == 0 {
					m.tighten()
				}
				faults := m.serverFaults()
				for _, i := range m.random.Perm(len(faults)) {
					n := m.nodes[m.random.IntN(len(m.nodes))]
					onNode := m.nodeFaults(n)
					m.round(faults[i], n, onNode[m.random.IntN(len(onNode))])
				}
				// Whatever the seed, both sides lose data at once.
				m.round(faults[len(faults)-1], m.nodes[0], m.stateLostWhileDown(m.nodes[0]))
			}
		})
	}
}

func (m *model) round(onServers fault, n *node, onNode fault) {
	m.churn(lab.Patience)
	m.settle()
	m.t.Logf("%s; on %s, %s", onServers.name, n.name, onNode.name)

	m.beside.letVisitorIn()
	endOnNode := onNode.begin()
	endOnServers := onServers.begin()
	m.churn(time.Second)
	endOnServers()
	m.churn(time.Second)
	endOnNode()
	m.settle()
	m.beside.check()
}
