package relay

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

// quick is the usual timing, but for Patience, which must outlast a loaded machine.
func quick() Timing {
	return Timing{Patience: time.Minute, Rest: 20 * time.Millisecond, Spread: 250 * time.Millisecond, Resolve: 20 * time.Millisecond}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// start runs a relay until the test ends, and returns where it listens.
func start(t *testing.T, cfg Config, upstreams ...string) (*Relay, string) {
	for _, text := range upstreams {
		cfg.Upstreams = append(cfg.Upstreams, must(ParseUpstream(text)))
	}
	if cfg.Timing == (Timing{}) {
		cfg.Timing = quick()
	}
	r, l := New(cfg), must(Listen(Address{Host: "127.0.0.1"}))
	done := make(chan error)
	go func() { done <- r.Serve(t.Context(), l) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	return r, l.Addr().String()
}

// certificates returns the TLS of a server with these names, and of a client that trusts it.
func certificates(hosts ...string) (server, client *tls.Config) {
	ca := must(pki.NewCA("test", time.Now(), time.Hour, nil))
	pair := must(ca.IssueServer(hosts, time.Now(), time.Hour))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca.Cert)
	return &tls.Config{Certificates: []tls.Certificate{must(tls.X509KeyPair(pair.Cert, pair.Key))}}, &tls.Config{RootCAs: roots}
}

// site is three Consul stand-ins that speak TLS, and proxies.
type site struct {
	*testing.T
	cfg       Config
	dc        *relaytest.Datacenter
	serverTLS *tls.Config
	servers   []*relaytest.Consul
	addresses []string
	proxies   relaytest.Proxies
}

func newSite(t *testing.T) *site {
	t.Parallel()
	server, client := certificates("server.dc1.consul")
	client.ServerName = "server.dc1.consul"
	s := &site{T: t, dc: relaytest.NewDatacenter(t), serverTLS: server, cfg: Config{TLS: client, ConsulNode: "n1", Timing: quick()}}
	s.dc.Second = 10 * time.Millisecond
	for range 3 {
		s.addServer()
	}
	return s
}

func (s *site) addServer() {
	c := s.dc.StartServer(fmt.Sprint("s", len(s.servers)), "", s.serverTLS)
	s.servers, s.addresses = append(s.servers, c), append(s.addresses, c.Address)
}

// uncapped leaves the spread to the relay alone.
func (s *site) uncapped() *site {
	for _, c := range s.servers {
		c.Cap(relaytest.Unlimited)
	}
	return s
}

// relay starts one with this many proxies, all of node n1.
func (s *site) relay(proxies int) *Relay {
	s.dc.Register("n1", proxies)
	r, address := start(s.T, s.cfg, s.addresses...)
	s.proxies.Start(s.T, address, proxies)
	return r
}

func (s *site) counts() (counts []int) {
	for _, c := range s.servers {
		counts = append(counts, c.Streams())
	}
	return counts
}

func (s *site) await(want ...int) {
	s.Helper()
	lab.Eventually(s, fmt.Sprint("streams per server of ", want), func() error {
		if got := s.counts(); !slices.Equal(got, want) {
			return fmt.Errorf("they are %v", got)
		}
		return s.proxies.AllConfigured()
	})
}

// stillAfter fails if the proxies have seen more streams end than this, or see any more.
func (s *site) stillAfter(ended int) {
	s.Helper()
	time.Sleep(3 * s.cfg.Timing.Spread)
	if got := s.proxies.Ended(); got != ended {
		s.Errorf("the proxies saw %d streams end, want %d", got, ended)
	}
}

func TestOnlyConsulItselfMovesStreamsToAServerThatReturns(t *testing.T) {
	s := newSite(t)
	r := s.relay(90)
	s.await(30, 30, 30)
	s.stillAfter(0)
	s.servers[1].Kill()
	s.await(45, 0, 45)
	s.stillAfter(30)
	s.servers[1].Start()
	s.await(33, 24, 33) // the others drain down to their cap
	s.stillAfter(30 + 24)

	want := "# HELP berth_relay_streams Streams that a server is serving through this relay.\n# TYPE berth_relay_streams gauge\n"
	for i, address := range s.addresses {
		want += fmt.Sprintf("berth_relay_streams{server=%q} %d\n", address, s.counts()[i])
	}
	if err := testutil.CollectAndCompare(r, strings.NewReader(want), "berth_relay_streams"); err != nil {
		t.Error(err)
	}
}

func TestAFullServerIsUnseenAndLaterGetsOnlyNewStreams(t *testing.T) {
	s := newSite(t).uncapped()
	s.servers[0].Cap(10)
	s.dc.Register("n1", 95)
	_, address := start(t, s.cfg, s.addresses...)
	s.proxies.Start(t, address, 90)
	s.await(10, 40, 40)
	s.servers[0].Cap(relaytest.Unlimited)
	arrived := s.servers[0].Arrived()
	if s.stillAfter(0); s.servers[0].Arrived() != arrived {
		t.Error("the relay opened streams of its own, for each of which Consul makes a certificate")
	}
	s.proxies.Start(t, address, 5)
	s.await(15, 40, 40)
}

func TestASilentServerIsUnseen(t *testing.T) {
	s := newSite(t).uncapped()
	s.cfg.Timing.Patience = time.Second
	s.servers[2].Mute(true)
	s.relay(6)
	s.await(3, 3, 0)
	s.stillAfter(0)
}

func TestManyRelaysWithOneStreamEachUseEveryServer(t *testing.T) {
	s := newSite(t).uncapped()
	for range 90 {
		s.relay(1)
	}
	lab.Eventually(t, "every proxy's configuration", s.proxies.AllConfigured)
	// That is over four standard deviations below the mean.
	if slices.Min(s.counts()) < 10 {
		t.Errorf("the servers have %v", s.counts())
	}
}

func TestServersBehindOneAddressAreAllReached(t *testing.T) {
	s := newSite(t)
	balancer := relaytest.StartBalancer(t, s.addresses...)
	s.addresses = []string{balancer.Address}
	s.relay(90)
	lab.Eventually(t, "every proxy's configuration", s.proxies.AllConfigured)
	s.stillAfter(0)
	if open := balancer.Connections(); open > 6 {
		t.Errorf("the relay keeps %d connections to three servers", open)
	}
	s.servers[1].Kill()
	lab.Eventually(t, "the other servers to have all streams", func() error {
		if counts := s.counts(); counts[0]+counts[2] != 90 {
			return fmt.Errorf("they are %v", counts)
		}
		return s.proxies.AllConfigured()
	})
}

func TestASilentServerBehindABalancerIsLeft(t *testing.T) {
	s := newSite(t).uncapped()
	s.cfg.Timing.Patience = 500 * time.Millisecond
	s.servers[0].Mute(true)
	s.addresses = []string{relaytest.StartBalancer(t, s.addresses...).Address}
	s.relay(1)
	lab.Eventually(t, "the proxy's configuration", s.proxies.AllConfigured)
	s.stillAfter(0)
}

func TestOneProxysBadConfigurationIsNotHeldAgainstAServer(t *testing.T) {
	s := newSite(t).uncapped()
	s.cfg.Timing.GiveUp = 100 * time.Millisecond
	r := s.relay(3)
	s.await(1, 1, 1)
	s.dc.Break(relaytest.ProxyID(1))
	lab.Eventually(t, "failures in mid-stream and at a stream's start", func() error {
		if s.proxies.Ended() < 3 {
			return errors.New("not yet")
		}
		return nil
	})
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	for _, server := range r.pool.servers {
		if !server.restUntil.IsZero() {
			t.Errorf("%s was passed over", server.name)
		}
	}
	if counted := testutil.CollectAndCount(r.metrics.refusals); counted != 0 {
		t.Errorf("refusals were counted for %d servers", counted)
	}
}

func TestThePreferredServerTakesWhatItCan(t *testing.T) {
	s := newSite(t).uncapped()
	s.cfg.Prefer = new(must(ParseUpstream(s.addresses[0])))
	s.servers[0].Cap(4)
	s.relay(10)
	s.await(4, 3, 3)
	s.stillAfter(0)
	s.servers[0].Kill()
	s.await(0, 5, 5)
	s.servers[0].Cap(relaytest.Unlimited)
	s.servers[0].Start()
	s.await(10, 0, 0)
}

func TestProxiesWaitWhileEveryServerIsFull(t *testing.T) {
	s := newSite(t)
	s.cfg.Timing.GiveUp = time.Hour
	for _, c := range s.servers {
		c.Cap(0)
	}
	s.relay(1)
	lab.Eventually(t, "a second round", func() error {
		if s.servers[0].Arrived() < 2 {
			return errors.New("not yet")
		}
		return nil
	})
	s.servers[1].Cap(1)
	s.await(0, 1, 0)
	s.stillAfter(0)
}

func TestANameIsResolvedAgain(t *testing.T) {
	t.Parallel()
	server, client := certificates("xds.example")
	s := &site{T: t, dc: relaytest.NewDatacenter(t), serverTLS: server}
	s.addServer()
	_, port, _ := net.SplitHostPort(s.servers[0].Address)
	if l, err := net.Listen("tcp", "127.0.0.2:"+port); err != nil {
		t.Skipf("no second loopback address: %v", err)
	} else {
		_ = l.Close()
	}
	s.servers, s.addresses = append(s.servers, s.dc.StartServer("s1", "127.0.0.2:"+port, server)), []string{"xds.example:" + port}
	var answer atomic.Value
	s.cfg = Config{TLS: client, ConsulNode: "n1", Timing: quick(), Lookup: func(context.Context, string) (ips []netip.Addr, err error) {
		for text := range strings.FieldsSeq(answer.Load().(string)) {
			ips = append(ips, netip.MustParseAddr(text))
		}
		return ips, nil
	}}
	answer.Store("127.0.0.1 ::1")
	r := s.uncapped().relay(8)
	s.await(8, 0)
	answer.Store("127.0.0.1 127.0.0.2")
	known := func(want int) func() error {
		return func() error {
			if got := r.streams(); len(got) != want {
				return fmt.Errorf("known: %v", got)
			}
			return nil
		}
	}
	lab.Eventually(t, "the new address to be known", known(2))
	answer.Store("")
	s.stillAfter(0)
	answer.Store("127.0.0.2")
	s.await(0, 8)
	lab.Eventually(t, "the old address to be forgotten", known(1))
}

// streams returns how many streams each known server has from the relay.
func (r *Relay) streams() map[string]int {
	counts := map[string]int{}
	for _, s := range r.pool.report() {
		counts[s.name] = s.streams
	}
	return counts
}
