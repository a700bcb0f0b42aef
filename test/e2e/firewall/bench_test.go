//go:build e2e && linux

package firewall_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/testkit/lab"
)

func percentile[T float64 | time.Duration](samples []T, p int) T {
	return slices.Sorted(slices.Values(samples))[(len(samples)*p+99)/100-1]
}

// BenchmarkTargetForwardedConnections compares the rate of new TCP connections
// from another host to a container when the node forwards 5,000 ports with
// the rate when it forwards one. Two like sites take turns, 21 rounds of 1,000
// connections each, and the ratio is the median of the rounds' ratios. With
// 5,000 ports, the connections are spread over all of them. Target: 0.9 or more.
func BenchmarkTargetForwardedConnections(b *testing.B) {
	const rounds, connections = 21, 1000
	one, many := forwardingSite(b, 1), forwardingSite(b, 5000)
	for b.Loop() {
		var ones, manies, ratios []float64
		for range rounds {
			x, y := one(connections), many(connections)
			ones, manies, ratios = append(ones, x), append(manies, y), append(ratios, y/x)
		}
		b.ReportMetric(percentile(ones, 50), "conns/s-1-port")
		b.ReportMetric(percentile(manies, 50), "conns/s-5000-ports")
		b.ReportMetric(percentile(ratios, 50), "ratio")
	}
}

// forwardingSite returns a function that makes connections and gives their rate.
func forwardingSite(b *testing.B, ports int) func(connections int) float64 {
	s, _, _ := forwardingSiteFor(b, ports, "198.51.100.0/24")
	return s.connector(ports)
}

// forwardingSiteFor has a claim for each of so many ports from 10000, in a range with one source.
func forwardingSiteFor(b *testing.B, ports int, allow api.Source) (s *site, k *nft.Kernel, claims []api.Claim) {
	s = newSite(b)
	listener := s.container(2).Listen("tcp", ":80")
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	k = s.firewall([]api.Range{newRange("game", 10000, 19999, allow)})
	for i := range ports {
		claims = append(claims, claim(fmt.Sprint("c", i), "10.244.0.2", api.Port{HostPort: api.HostPort(10000 + i), TargetPort: 80}))
		must(b, k.Update(nil, claims[i:]))
	}
	return s, k, claims
}

func (s *site) connector(ports int) func(connections int) float64 {
	made := 0
	return func(connections int) float64 {
		began := time.Now()
		must(s.t, s.outside.Do(func() error {
			for range connections {
				made++
				// Each connection has its own source port, so that neither site reuses a flow.
				if err := connectOnce(1024+made%60000, 10000+made%ports); err != nil {
					return err
				}
			}
			return nil
		}))
		return float64(connections) / time.Since(began).Seconds()
	}
}

// connectOnce makes plain system calls, so that the kernel is most of what is measured.
func connectOnce(from, to int) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}); err != nil {
		return err
	}
	if err := unix.Bind(fd, &unix.SockaddrInet4{Port: from}); err != nil {
		return err
	}
	return unix.Connect(fd, &unix.SockaddrInet4{Addr: ip(node4).As4(), Port: to})
}

// BenchmarkTargetClaimToOpen times 1,000 forwarded claims, one after another,
// from the start of the HTTP request to a real server until a datagram from
// another host reaches the container through a real agent's rules. The claims
// stay, so the last finds 999 held. The baseline is the median of 15 runs of
// the real CNI portmap plugin's ADD for one port, on the same node. Target:
// Berth's 99th percentile is under 0.1 of that.
func BenchmarkTargetClaimToOpen(b *testing.B) {
	const claims, adds = 1000, 15
	for b.Loop() {
		d := newDeployment(b)
		container := d.container(2)
		d.start([]api.Range{newRange("default", 10000, 14999, "any")})
		sender, arrived := d.outside.ListenPacket("udp4", ":0"), lastKnock(container.ListenPacket("udp4", ":80"))
		var opens, baseline []time.Duration
		for i := range claims {
			began := time.Now()
			c := d.put(claim(fmt.Sprint("c", i), "10.244.0.2", api.Port{Protocol: api.UDP, TargetPort: 80}))
			knockUntilOpen(b, sender, arrived, c.Ports[0].HostPort)
			opens = append(opens, time.Since(began))
		}
		for i := range api.HostPort(adds) {
			began := time.Now()
			d.portmap(container, "10.244.0.2", api.Port{HostPort: 20000 + i, TargetPort: 80, Protocol: api.UDP})
			baseline = append(baseline, time.Since(began))
		}
		ms := func(d time.Duration) float64 { return d.Seconds() * 1000 }
		b.ReportMetric(ms(percentile(opens, 50)), "p50-ms")
		b.ReportMetric(ms(percentile(opens, 99)), "p99-ms")
		b.ReportMetric(ms(percentile(baseline, 50)), "portmap-ms")
		b.ReportMetric(ms(percentile(opens, 99))/ms(percentile(baseline, 50)), "ratio")
	}
}

// BenchmarkTargetClaimWithWait times a claim and the wait for its agent's
// confirmation, in turns with claims that are timed until a datagram gets
// through. The target is a ratio of their 99th percentiles within 50. It has 500
// other nodes, so that the agent confirms nothing for seconds unless it is asked.
func BenchmarkTargetClaimWithWait(b *testing.B) {
	const claims, otherNodes = 1000, 500
	for b.Loop() {
		d := newDeployment(b)
		container := d.container(2)
		d.startServer(newRange("default", 10000, 14999, "any"))
		for i := range otherNodes {
			_, err := d.api.PutNode(b.Context(), api.Node{Name: fmt.Sprint("other", i), Address: ip("10.9.0.1")})
			must(b, err)
		}
		d.startAgent().Await("agent ready")
		sender, arrived := d.outside.ListenPacket("udp4", ":0"), lastKnock(container.ListenPacket("udp4", ":80"))
		var opens, waits []time.Duration
		for i := range 2 * claims {
			began := time.Now()
			c := d.put(claim(fmt.Sprint("c", i), "10.244.0.2", api.Port{Protocol: api.UDP, TargetPort: 80}))
			if i%2 == 0 {
				knockUntilOpen(b, sender, arrived, c.Ports[0].HostPort)
				opens = append(opens, time.Since(began))
				continue
			}
			waited, err := d.api.Wait(b.Context(), api.Wait{Claim: c.Name, For: api.Duration(lab.Patience)})
			must(b, errors.Join(err, waited.Err()))
			waits = append(waits, time.Since(began))
		}
		b.ReportMetric(percentile(waits, 99).Seconds()*1000, "wait-p99-ms")
		b.ReportMetric(percentile(opens, 99).Seconds()*1000, "open-p99-ms")
		b.ReportMetric(float64(percentile(waits, 99))/float64(percentile(opens, 99)), "ratio")
	}
}

// knockUntilOpen sends a datagram every 0.1 ms. It sleeps in the kernel, since
// Go's timers would round that up to a millisecond.
func knockUntilOpen(b *testing.B, sender net.PacketConn, arrived *atomic.Int64, port api.HostPort) {
	knock := binary.BigEndian.AppendUint16(nil, uint16(port))
	for deadline := time.Now().Add(lab.Patience); arrived.Load() != int64(port); {
		if time.Now().After(deadline) {
			b.Fatalf("port %d never opened", port)
		}
		_, err := sender.WriteTo(knock, &net.UDPAddr{IP: ip(node4).AsSlice(), Port: int(port)})
		must(b, err)
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 100_000}, nil)
	}
}

// lastKnock returns the port at which the latest knock to arrive was aimed.
func lastKnock(receiver net.PacketConn) *atomic.Int64 {
	port := new(atomic.Int64)
	go func() {
		buf := make([]byte, 2)
		for _, _, err := receiver.ReadFrom(buf); err == nil; _, _, err = receiver.ReadFrom(buf) {
			port.Store(int64(binary.BigEndian.Uint16(buf)))
		}
	}()
	return port
}
