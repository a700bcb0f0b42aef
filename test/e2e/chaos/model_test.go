//go:build e2e && linux

package chaos_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// model is what the servers have promised. Only the test's goroutine uses it.
type model struct {
	*site
	random *rand.Rand
	live   map[string]*workload
	// unsure are claims whose making or release got no answer.
	unsure []string
	made   int
	beside *bystanders

	// forbidden is written under probing, which the probes hold for reading.
	probing   sync.RWMutex
	forbidden []*lab.Host
}

// workload is a claim whose container answers with its name.
type workload struct {
	api.Claim
	node *node
	// stop ends the renewals.
	stop func()
}

func (w *workload) port() api.HostPort { return w.Ports[0].HostPort }

// probe calls every port from the forbidden hosts until the test ends. Even a
// refusal means that the packet got past the rules.
func (m *model) probe() {
	ctx, cancel := context.WithCancel(context.Background())
	var probes sync.WaitGroup
	for _, n := range m.nodes {
		for port := firstPort; port <= lastPort; port++ {
			probes.Go(func() {
				for ctx.Err() == nil && !m.t.Failed() {
					m.probeOnce(n, port)
				}
			})
		}
	}
	m.t.Cleanup(func() {
		cancel()
		probes.Wait()
	})
}

func (m *model) probeOnce(n *node, port api.HostPort) {
	m.probing.RLock()
	defer m.probing.RUnlock()
	for _, from := range m.forbidden {
		answer, err := call(from, n, port)
		if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
			m.t.Errorf("%s got through to %s:%d: %q, %v", from.Name, n.name, port, answer, err)
		} else if !errors.Is(err, errDropped) {
			time.Sleep(100 * time.Millisecond) // the node's cable is cut
		}
	}
}

// claim asks for a port, and checks that no live claim has the number.
func (m *model) claim(patience time.Duration) {
	m.made++
	n, name, target := m.nodes[m.random.IntN(len(m.nodes))], fmt.Sprint("c", m.made), 10000+m.made
	request := api.Claim{
		Name: name, Node: n.name, Service: "web", TargetAddress: netip.MustParseAddr("10.244.0.2"),
		Ports: []api.Port{{Range: "tools", TargetPort: api.TargetPort(target)}},
	}
	if m.random.IntN(2) == 0 {
		request.TTL = api.Duration(4 * time.Second)
	}
	ctx, cancel := context.WithTimeout(m.t.Context(), patience)
	defer cancel()
	c, err := m.admin.PutClaim(ctx, request)
	if err != nil {
		m.unsure = append(m.unsure, name)
		return
	}
	w := &workload{Claim: c, node: n}
	for _, other := range m.live {
		if other.node == n && other.port() == w.port() {
			m.t.Fatalf("%s got %s:%d, which %s holds", name, n.name, w.port(), other.Name)
		}
	}
	listener := n.container.Listen("tcp", fmt.Sprint(":", target))
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			fmt.Fprint(conn, name)
			_ = conn.Close()
		}
	}()
	w.stop = m.renew(c)
	m.live[name] = w
}

// renew keeps a claim with a ttl alive as a holder should, until it is told to stop.
func (m *model) renew(c api.Claim) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for c.TTL != 0 && ctx.Err() == nil {
			if _, err := m.admin.PutClaim(ctx, c); api.CodeOf(err) == api.CodeClaimConflict {
				m.t.Errorf("a claim that was being renewed is gone: %v", err)
				return
			}
			select {
			case <-ctx.Done():
			case <-time.After(time.Duration(c.TTL) / 5):
			}
		}
	})
	stop = func() {
		cancel()
		renewing.Wait()
	}
	m.t.Cleanup(stop)
	return stop
}

func (m *model) releaseOne(patience time.Duration) {
	names := slices.Sorted(maps.Keys(m.live))
	if len(names) == 0 {
		return
	}
	w := m.live[names[m.random.IntN(len(names))]]
	w.stop()
	delete(m.live, w.Name)
	ctx, cancel := context.WithTimeout(m.t.Context(), patience)
	defer cancel()
	if m.admin.Release(ctx, w.Name, w.UID) != nil {
		m.unsure = append(m.unsure, w.Name)
	}
}

// churn makes and releases a few claims, and keeps the range about half full.
func (m *model) churn(patience time.Duration) {
	m.beside.toggleSecond(patience)
	m.claim(patience)
	m.releaseOne(patience)
	if len(m.live) < 10 {
		m.claim(patience)
	}
}

// settle waits until the servers and the packets agree with the model: every
// live claim is there and answers, and nothing else is.
func (m *model) settle() {
	lab.Eventually(m.t, "the cluster to agree with what it promised", func() error {
		if m.t.Failed() {
			m.t.FailNow()
		}
		for _, name := range m.unsure {
			if err := m.admin.Release(m.t.Context(), name, ""); err != nil {
				return err
			}
		}
		if err := m.serversAgree(); err != nil {
			return err
		}
		return m.packetsAgree()
	})
	m.unsure = nil
}

func (m *model) serversAgree() error {
	for _, n := range m.nodes {
		stored, err := m.admin.Node(m.t.Context(), n.name)
		if status := stored.Status; err != nil || status.Recovering || status.Silent || stored.Address.String() != n.address {
			return fmt.Errorf("node %s is %+v: %w", n.name, stored, err)
		}
	}
	claims, err := m.admin.Claims(m.t.Context(), api.ClaimFilter{})
	if err != nil {
		return err
	}
	claims = slices.DeleteFunc(claims, func(c api.Claim) bool { return strings.HasPrefix(c.Name, bystanderPrefix) })
	for _, c := range claims {
		if w := m.live[c.Name]; w == nil || w.UID != c.UID || w.port() != c.Ports[0].HostPort {
			return fmt.Errorf("the servers have %+v, which is not live", c)
		}
	}
	if len(claims) != len(m.live) {
		return fmt.Errorf("the servers have %d of the live claims %v", len(claims), slices.Sorted(maps.Keys(m.live)))
	}
	return nil
}

func (m *model) packetsAgree() error {
	var calls sync.WaitGroup
	problems := make(chan error, 100)
	for _, n := range m.nodes {
		holders := map[api.HostPort]string{}
		for _, w := range m.live {
			if w.node == n {
				holders[w.port()] = w.Name
			}
		}
		for port := firstPort; port <= lastPort; port++ {
			calls.Go(func() {
				answer, err := call(m.office, n, port)
				if answer != holders[port] || answer == "" && !errors.Is(err, errDropped) {
					problems <- fmt.Errorf("%s:%d is held by %q, and answered %q: %w", n.name, port, holders[port], answer, err)
				}
			})
		}
	}
	calls.Wait()
	close(problems)
	return <-problems
}
