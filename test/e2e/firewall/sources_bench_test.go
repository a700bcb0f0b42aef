//go:build e2e && linux

package firewall_test

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// country returns disjoint networks from 11.0.0.0 on, with all lengths from /16
// to /32, of which /24 is the most common and the wide ones are rare.
func country(count int) (networks []netip.Prefix) {
	var lengths []int
	for length, share := range []int{16: 4, 4, 7, 20, 40, 50, 120, 100, 400, 30, 30, 30, 40, 50, 30, 15, 30} {
		lengths = append(lengths, slices.Repeat([]int{length}, share)...)
	}
	random, next := rand.New(rand.NewPCG(1, 2)), uint32(11<<24)
	for range count {
		length := lengths[random.IntN(len(lengths))]
		size := uint32(1) << (32 - length)
		next = (next + size) &^ (size - 1) // with a gap, so that nft joins none
		networks = append(networks, netip.PrefixFrom(netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, next))), length))
		next += size
	}
	return networks
}

// BenchmarkTargetLongAllowList compares two like nodes whose range allows a named
// source: one with just the caller's network, and one with 500,000 in all. They
// take turns, and a ratio is the median of the rounds'. A packet is looked up once
// for each length until one has it, so the caller is tried in a /16, which comes
// early, in a /24, and in a /32, which comes last. Target: 0.9.
func BenchmarkTargetLongAllowList(b *testing.B) {
	long := api.NewNetworkSet(country(api.MaxNetworks - 1)...)
	for _, caller := range []string{"198.51.0.0/16", "198.51.100.0/24", "198.51.100.2/32"} {
		b.Run(strings.ReplaceAll(caller, "/", "_"), func(b *testing.B) {
			var packets, connections [2]func() float64
			for i, others := range []api.NetworkSet{{}, long} {
				w := newWire(b, packetCase{from: outside4, to: nodeOuter4 + ":7000"})
				w.outside.Route("10.1.0.1/32", nodeOuter4)
				listener := w.node.Listen("tcp", ":10000")
				go func() {
					for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
						_ = conn.Close()
					}
				}()
				allowed := api.NamedSources{"country": {Networks: others.With([]netip.Prefix{netip.MustParsePrefix(caller)}, nil)}}
				w.enforce(allowed, []api.Range{newRange("web", 7000, 10000, "country")}, claim("a", "", api.Port{HostPort: 7000, Protocol: api.UDP}, api.Port{HostPort: 10000}))
				w.awaitEarlyRefusals()
				connect := w.connector(1)
				packets[i], connections[i] = w.sender(true), func() float64 { return connect(32) }
			}
			for b.Loop() {
				for unit, rates := range map[string][2]func() float64{"packets-ratio": packets, "connections-ratio": connections} {
					var ratios []float64
					for range 301 {
						one := rates[0]()
						ratios = append(ratios, rates[1]()/one)
					}
					b.ReportMetric(percentile(ratios, 50), unit)
				}
			}
		})
	}
}

// BenchmarkTargetLoadingAList times 500,000 networks from the start of the request
// to a real server until a real agent has confirmed them, and then a kernel alone,
// as at a boot. The baseline is nft -f with the same list as an interval set, on
// another node. Target: 0.5. Claims are released all the while, and the longest
// that one takes to be confirmed is reported too.
func BenchmarkTargetLoadingAList(b *testing.B) {
	networks := country(api.MaxNetworks)
	for b.Loop() {
		d := newDeployment(b)
		d.start(standardRanges())
		text := strings.ReplaceAll(strings.Trim(fmt.Sprint(networks), "[]"), " ", ",")
		file := d.file("list.nft", "table ip country { set allowed { type ipv4_addr; flags interval; elements = {"+text+"}; }; }")
		baseline := timed(func() { d.office.Run(lab.Peer(b, "nft"), "-f", file) })

		loaded, longest := make(chan time.Duration), time.Duration(0)
		source := api.NamedSource{Name: "country", Networks: api.NewNetworkSet(networks...)}
		go func() { loaded <- timed(func() { d.putSource(source) }) }()
		for load := time.Duration(0); load == 0; {
			d.put(claim("brief", "", api.Port{HostPort: 7000}))
			longest = max(longest, timed(func() { d.release("brief"); d.confirm() }))
			select {
			case load = <-loaded:
				b.ReportMetric(load.Seconds()/baseline.Seconds(), "ratio")
			case <-time.After(50 * time.Millisecond):
			}
		}
		alone := newSite(b)
		b.ReportMetric(timed(func() { alone.enforce(api.NamedSources{"country": source}, nil) }).Seconds()/baseline.Seconds(), "kernel-ratio")
		b.ReportMetric(baseline.Seconds(), "nft-s")
		b.ReportMetric(float64(longest.Milliseconds()), "longest-release-ms")
	}
}

// BenchmarkTargetOneEntryOfAList replaces one network in a list of ten and in one of 500,000, in
// turns, each on a node of its own. It times what an agent does with the event that
// it gets: its view, and the kernel. Target: within 3 times.
func BenchmarkTargetOneEntryOfAList(b *testing.B) {
	var change [2]func(netip.Prefix) time.Duration
	for i, size := range []int{10, api.MaxNetworks} {
		view := api.View{Sources: api.NamedSources{"country": {Networks: api.NewNetworkSet(country(size)...)}}}
		p := newSite(b).enforce(view.Sources, []api.Range{newRange("web", 443, 443, "country")})
		var last []netip.Prefix
		change[i] = func(network netip.Prefix) time.Duration {
			e := api.Event{Type: api.EventChange}
			e.Entries, e.Removed.Entries = []api.Entries{{Source: "country", Networks: []netip.Prefix{network}}}, []api.Entries{{Source: "country", Networks: last}}
			last = e.Entries[0].Networks
			return timed(func() {
				view.Apply(e)
				must(b, p.kernel.UpdateSources(view.Sources))
			})
		}
	}
	for b.Loop() {
		var short, long []time.Duration
		for i := range 101 {
			network := netip.PrefixFrom(netip.AddrFrom4([4]byte{203, 0, 113, byte(i)}), 32)
			short, long = append(short, change[0](network)), append(long, change[1](network))
		}
		b.ReportMetric(float64(percentile(long, 50))/float64(percentile(short, 50)), "ratio")
		b.ReportMetric(float64(percentile(long, 50).Microseconds()), "µs")
	}
}

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

func (d *deployment) putSource(s api.NamedSource) {
	if _, err := d.api.PutSource(d.t.Context(), s); err != nil {
		d.t.Error(err)
	}
	d.confirm()
}

// confirm waits until the agent has all that is stored.
func (d *deployment) confirm() {
	if waited, err := d.api.Wait(d.t.Context(), api.Wait{Node: "n1", For: api.Duration(lab.Patience)}); err != nil || waited.Err() != nil {
		d.t.Error(err, waited.Err())
	}
}
