package relay

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

func (s *site) awaitListeners(want int) {
	s.Helper()
	lab.Eventually(s, fmt.Sprint(want, " listeners"), func() error {
		if got := s.proxies.Listeners(); got != want {
			return fmt.Errorf("the proxies were sent %d", got)
		}
		return s.proxies.AllConfigured()
	})
}

// Each mix has one server that is well and has room. A slow one answers in time, or does not.
func TestOneHealthyServerServesEveryProxy(t *testing.T) {
	t.Parallel()
	const proxies, patience = 12, 300 * time.Millisecond
	for seed := range uint64(16) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s, random := newSite(t), rand.New(rand.NewPCG(seed, 0))
			s.cfg.Timing.Patience, s.cfg.Timing.GiveUp = patience, lab.Patience
			for range random.IntN(3) {
				s.addServer()
			}
			for _, c := range s.uncapped().servers[1:] {
				switch random.IntN(5) {
				case 0:
					c.Cap(random.IntN(3))
				case 1:
					c.CutOff()
				case 2:
					c.Delay(time.Duration(random.Int64N(int64(2 * patience))))
				case 3:
					c.Mute(true)
				default:
					c.Fail([]codes.Code{codes.Internal, codes.Unknown, codes.Unavailable, codes.PermissionDenied, codes.Unimplemented, codes.DeadlineExceeded}[random.IntN(6)])
				}
			}
			s.relay(proxies)
			s.awaitListeners(proxies)
			for n := range proxies {
				s.dc.Update(relaytest.ProxyID(n + 1))
			}
			s.awaitListeners(2 * proxies)
			if ended := s.proxies.Ended(); ended > 0 {
				t.Errorf("the proxies saw %d streams end", ended)
			}
		})
	}
}

func TestAStaleServerIsBlamedOnlyForWhatAnotherServes(t *testing.T) {
	s := newSite(t).uncapped()
	s.servers[0].CutOff()
	r, address := start(t, s.cfg, s.addresses...)
	hello := must(proto.Marshal(&discoveryv3.DeltaDiscoveryRequest{Node: &corev3.Node{Id: "stranger"}, TypeUrl: resource.ClusterType}))
	_, err := receive(open(metadata.AppendToOutgoingContext(t.Context(), "x-consul-token", "unknown"), t, address, delta, hello))
	if counted := testutil.CollectAndCount(r.metrics.refusals); status.Code(err) != codes.Unauthenticated || counted > 0 {
		t.Errorf("a token that all refuse got %v, and %d servers were blamed", err, counted)
	}

	s.dc.Register("n1", 9)
	s.proxies.Start(t, address, 9)
	s.awaitListeners(9)
	if blamed := testutil.ToFloat64(r.metrics.refusals.WithLabelValues(s.addresses[0], "rejected")); blamed == 0 || testutil.CollectAndCount(r.metrics.refusals) != 1 {
		t.Errorf("the stale server was blamed %v times, among %d that were", blamed, testutil.CollectAndCount(r.metrics.refusals))
	}
}

func TestAProxyThatReturnsToItsServerIsSentNoListener(t *testing.T) {
	s := newSite(t).uncapped()
	s.addresses = s.addresses[:1]
	s.relay(3)
	s.awaitListeners(3)
	s.servers[0].Kill()
	s.dc.Update(relaytest.ProxyID(1))
	s.servers[0].Start()
	lab.Eventually(t, "the proxies to return", func() error {
		if n := s.servers[0].Arrived(); n < 6 {
			return fmt.Errorf("%d streams have arrived", n)
		}
		return nil
	})
	s.awaitListeners(4)
}

func TestAStaleServerBehindABalancerIsLeft(t *testing.T) {
	s := newSite(t).uncapped()
	s.servers[0].CutOff()
	s.addresses = []string{relaytest.StartBalancer(t, s.addresses...).Address}
	s.relay(9)
	s.awaitListeners(9)
}
