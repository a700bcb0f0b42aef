package relay

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/testkit/discoverytest"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

// berths is three of Berth's xDS servers, and proxies behind many relays.
type berths struct {
	*testing.T
	servers [3]*xds.Server
	ports   [3]*relaytest.Port
	stops   [3]func()
	proxies relaytest.Proxies
}

// levelSpread leaves a moved proxy time to return between two rounds.
const levelSpread = time.Second

func newBerths(t *testing.T, limits [3]int) *berths {
	t.Parallel()
	b := &berths{T: t}
	for i, limit := range limits {
		b.ports[i] = relaytest.HoldPort(t, "127.0.0.1:0")
		b.serve(i, limit)
	}
	return b
}

func (b *berths) serve(i, limit int) {
	l := b.ports[i].Listen()
	server := xds.NewServer(xds.Config{
		Source: discoverytest.New(), Log: slog.New(slog.DiscardHandler), MaxStreams: limit,
		Authenticate: func(string, net.Addr, net.Addr) (api.Token, error) { return api.Token{Role: api.RoleReader}, nil },
	})
	ctx, cancel := context.WithCancel(b.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = server.Serve(ctx, l) })
	b.servers[i], b.stops[i] = server, func() { cancel(); running.Wait(); _ = l.Close() }
	b.Cleanup(b.stops[i])
}

func (b *berths) relays(n, streamsEach int) {
	timing := quick()
	timing.Spread, timing.Resolve, timing.Rest = levelSpread, time.Minute, 100*time.Millisecond
	for range n {
		_, address := start(b.T, Config{Timing: timing}, b.ports[0].Address(), b.ports[1].Address(), b.ports[2].Address())
		b.proxies.Start(b.T, address, streamsEach)
	}
}

// settles waits until each server is within a tenth of its share, and no stream
// has ended for longer than any relay takes to look. It returns how many did end.
func (b *berths) settles(shares ...int) (moved int) {
	b.Helper()
	began := b.proxies.Ended()
	ended, quietSince := began, time.Now()
	lab.Eventually(b, fmt.Sprint("a lasting spread of about ", shares), func() error {
		counts := []int{b.servers[0].Streams(), b.servers[1].Streams(), b.servers[2].Streams()}
		even := slices.EqualFunc(counts, shares, func(got, want int) bool { return 10*max(got-want, want-got) <= want })
		if now := b.proxies.Ended(); now != ended || !even || b.proxies.AllConfigured() != nil {
			ended, quietSince = now, time.Now()
		}
		if time.Since(quietSince) < 3*levelSpread/2 {
			return fmt.Errorf("it is %v after %d moves", counts, ended-began)
		}
		return nil
	})
	b.Logf("%d moves to about %v", ended-began, shares)
	return ended - began
}

func TestNinetyRelaysOfOneStreamEvenOutAndStop(t *testing.T) {
	b := newBerths(t, [3]int{})
	b.stops[2]()
	b.relays(90, 1)
	b.settles(45, 45, 0)
	b.serve(2, 0)
	// Thirty are needed. Relays that all acted on one sight of the loads would make ninety.
	if moved := b.settles(30, 30, 30); moved > 60 {
		t.Errorf("%d streams moved", moved)
	}
}

func TestRelaysOfAFewStreamsEvenOutAndStop(t *testing.T) {
	b := newBerths(t, [3]int{})
	b.stops[0]()
	b.relays(15, 4)
	b.settles(0, 30, 30)
	b.serve(0, 0)
	b.settles(20, 20, 20)
}

func TestAFullServerDrawsNoStreamsFromTheOthers(t *testing.T) {
	b := newBerths(t, [3]int{2, 0, 0})
	b.relays(20, 1)
	b.settles(2, 9, 9)
}

func TestProxiesThatReachOnlyOneServerAllGetTheirConfiguration(t *testing.T) {
	b := newBerths(t, [3]int{})
	b.stops[0]()
	b.stops[1]()
	b.relays(1, 25)
	if moved := b.settles(0, 0, 25); moved != 0 {
		t.Errorf("%d streams ended", moved)
	}
}
