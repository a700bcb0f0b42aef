//go:build e2e && linux

package firewall_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/testkit/lab"
)

// pair is the two ends of a flow.
type pair struct{ workload, peer net.Conn }

// udpPair connects a workload's socket and a peer's, and sends nothing. The
// peer talks to the address published, which for a container is the node's.
func udpPair(t testing.TB, workload *lab.Host, own, published string, peer *lab.Host, peerAddress string) pair {
	return pair{dialUDP(t, workload, own, peerAddress), dialUDP(t, peer, peerAddress, published)}
}

func dialUDP(t testing.TB, h *lab.Host, from, to string) (conn net.Conn) {
	t.Helper()
	must(t, h.Do(func() (err error) {
		conn, err = net.DialUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(from)), net.UDPAddrFromAddrPort(netip.MustParseAddrPort(to)))
		return err
	}))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// tcpPair has the outside world call a workload on the node.
func (s *site) tcpPair(address string) pair {
	s.t.Helper()
	listener := s.node.Listen("tcp", address)
	peer, err := s.outside.Dial(s.t.Context(), "tcp", address)
	must(s.t, err)
	workload, err := listener.Accept()
	must(s.t, err)
	s.t.Cleanup(func() {
		_ = peer.Close()
		_ = workload.Close()
	})
	return pair{workload, peer}
}

// deliver sends a byte, and returns an error unless it arrives.
func deliver(from, to net.Conn) error {
	_ = to.SetReadDeadline(time.Now().Add(silence))
	if _, err := from.Write([]byte("x")); err != nil {
		return err
	}
	_, err := to.Read(make([]byte, 100))
	return err
}

// talk has the workload send first, and then the peer.
func (p pair) talk(t testing.TB) {
	t.Helper()
	lab.Eventually(t, fmt.Sprint("the packet from ", p.workload.LocalAddr()), func() error { return deliver(p.workload, p.peer) })
	lab.Eventually(t, fmt.Sprint("the answer from ", p.peer.LocalAddr()), func() error { return deliver(p.peer, p.workload) })
}

// isCut checks that the peer does not get in, though the workload sends to it.
func (p pair) isCut(t testing.TB) {
	t.Helper()
	_, _ = p.workload.Write([]byte("x"))
	if deliver(p.peer, p.workload) == nil {
		t.Errorf("%s still reaches %s over %s", p.peer.LocalAddr(), p.workload.LocalAddr(), p.peer.LocalAddr().Network())
	}
}

// masqueradeContainers does what a CNI plugin does for a container's outbound flows.
func (s *site) masqueradeContainers() {
	s.node.Run(lab.Peer(s.t, "nft"), `add table inet cni; add chain inet cni out { type nat hook postrouting priority 100; }
		add rule inet cni out ip saddr 10.244.0.0/24 ip daddr != 10.244.0.0/24 masquerade
		add rule inet cni out ip6 saddr fd44::/64 ip6 daddr != fd44::/64 masquerade`)
}

// endings are the ways in which the outside world stops being allowed at the range "game".
func endings() map[string]func(*nft.Kernel, []api.Claim) error {
	return map[string]func(*nft.Kernel, []api.Claim) error{
		"release": func(k *nft.Kernel, claims []api.Claim) error { return k.Update(claims, nil) },
		"narrowing": func(k *nft.Kernel, claims []api.Claim) error {
			return k.Install(rules([]api.Range{newRange("game", 7000, 7099, "10.1.0.0/24"), standardRanges()[1]}, nil, claims...))
		},
	}
}

func TestFlowsThatLookOutboundAreCut(t *testing.T) {
	t.Parallel()
	for name, end := range endings() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			container := s.container(2)
			claims := []api.Claim{
				claim("direct", "", api.Port{HostPort: 7000, Count: 4, Protocol: api.TCPUDP}),
				claim("v4", "10.244.0.2", api.Port{HostPort: 7010, TargetPort: 80, Protocol: api.UDP}),
				claim("v6", "fd44::2", api.Port{HostPort: 7011, TargetPort: 80, Protocol: api.UDP}),
			}
			older := []pair{s.tcpPair("198.51.100.1:7000"), s.tcpPair("[fd02::1]:7000")}
			k := s.firewall(standardRanges(), claims...)
			s.masqueradeContainers()
			flushed := s.tcpPair("198.51.100.1:7001")
			s.node.Run(lab.Peer(t, "conntrack"), "-F")
			flows := append(older, flushed,
				udpPair(t, s.node, "198.51.100.1:7002", "198.51.100.1:7002", s.outside, "198.51.100.2:5000"),
				udpPair(t, s.node, "[fd02::1]:7002", "[fd02::1]:7002", s.outside, "[fd02::2]:5000"),
				udpPair(t, container, "10.244.0.2:80", "198.51.100.1:7010", s.outside, "198.51.100.2:5001"),
				udpPair(t, container, "[fd44::2]:80", "[fd02::1]:7011", s.outside, "[fd02::2]:5001"))
			for _, p := range flows {
				p.talk(t)
			}
			// This peer has only listened so far.
			quiet := udpPair(t, s.node, "198.51.100.1:7003", "198.51.100.1:7003", s.outside, "198.51.100.2:5003")
			must(t, deliver(quiet.workload, quiet.peer))

			must(t, end(k, claims))
			for _, p := range flows {
				p.isCut(t)
			}
			s.untracked(5003)
			flows = append(flows, quiet)
			s.node.Run(lab.Peer(t, "conntrack"), "-F")
			for _, p := range flows {
				p.isCut(t)
			}
		})
	}
}

func TestRepliesToAProgramsOwnCallsOutlastChanges(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.outside, 443)
	container := s.container(2)
	claims := []api.Claim{
		claim("direct", "", api.Port{HostPort: 7100, Protocol: api.UDP}),
		claim("forwarded", "10.244.0.2", api.Port{HostPort: 7101, TargetPort: 80, Protocol: api.UDP}),
		claim("other", "", api.Port{HostPort: 7102}),
	}
	k := s.firewall(standardRanges(), claims...)
	s.masqueradeContainers()
	s.node.Sysctl("net.ipv4.ip_local_port_range", "7050 7060")
	container.Sysctl("net.ipv4.ip_local_port_range", "7150 7160")
	calls := []net.Conn{
		dialUDP(t, s.node, "198.51.100.1:7100", "198.51.100.2:443"), dialUDP(t, container, "10.244.0.2:80", "198.51.100.2:443"),
		s.connect(s.node, "tcp 198.51.100.2:443"), s.connect(s.node, "udp 198.51.100.2:443"), s.connect(s.node, "tcp [fd02::2]:443"),
		s.connect(container, "tcp 198.51.100.2:443"), s.connect(container, "udp [fd02::2]:443"),
	}
	for _, conn := range calls {
		s.carries(conn, "outside")
	}

	// Once this flow is gone, the sweep that follows the changes has been made.
	serve(s.node, 7102)
	s.connect(s.office, "tcp 10.1.0.1:7102")
	must(t, k.Install(rules([]api.Range{newRange("game", 7000, 7099), newRange("tools", 7100, 7199, "10.1.0.2")}, nil, claims[:2]...)))
	must(t, k.Repair())
	s.untracked(7102)
	for _, conn := range calls {
		s.carries(conn, "outside")
	}
}

func TestAForwardedUDPServerThatSendsFirstLeavesFromItsHostPort(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	container, neighbour := s.container(2), s.container(3)
	serve(s.outside, 443)
	serve(neighbour, 443)
	s.masqueradeContainers()
	early := dialUDP(t, container, "10.244.0.2:79", "198.51.100.2:443")
	s.carries(early, "outside 198.51.100.1:79")
	ports := func(first api.HostPort, at string) []api.Port {
		return []api.Port{
			{HostPort: first, TargetPort: 79, Count: 2, Protocol: api.TCPUDP},
			{HostPort: first + 10, TargetPort: 100, Count: 100, Protocol: api.UDP},
			{HostPort: first + 200, TargetPort: 81, Protocol: api.UDP, HostAddress: ip(at)},
			{HostPort: first + 1000, Count: 3000, Protocol: api.UDP},
			{HostPort: first + 4000, Count: 100, Protocol: api.UDP, HostAddress: ip(at)},
		}
	}
	s.firewall([]api.Range{newRange("media", 10000, 29999, "any")}, claim("v4", "10.244.0.2", ports(10000, node4)...), claim("v6", "fd44::2", ports(20000, node6)...))

	for from, want := range map[string]string{
		"10.244.0.2:80": "198.51.100.1:10001", "10.244.0.2:150": "198.51.100.1:10060", "10.244.0.2:81": "10.1.0.1:10200",
		"10.244.0.2:12500": "198.51.100.1:12500", "10.244.0.2:14050": "10.1.0.1:14050", "10.244.0.2:82": "198.51.100.1:82",
		"[fd44::2]:80": "[fd02::1]:20001", "[fd44::2]:150": "[fd02::1]:20060", "[fd44::2]:81": "[fd01::1]:20200",
		"[fd44::2]:22500": "[fd02::1]:22500", "[fd44::2]:24050": "[fd01::1]:24050",
	} {
		to := "[fd02::2]:443"
		if netip.MustParseAddrPort(from).Addr().Is4() {
			to = "198.51.100.2:443"
		}
		s.carries(dialUDP(t, container, from, to), "outside "+want+"\n")
	}
	s.carries(early, "outside 198.51.100.1:10000\n")
	s.carries(dialUDP(t, container, "10.244.0.2:151", "10.244.0.3:443"), "container3 10.244.0.2:151\n")
}

func TestMoreCutFlowsThanARepairCarriesAreRestoredAndLifted(t *testing.T) {
	t.Parallel()
	const flows = 3000
	s := newSite(t)
	c := []api.Claim{claim("a", "", api.Port{HostPort: 10000, Count: flows, Protocol: api.UDP})}
	ranges := []api.Range{newRange("media", 10000, 19999, "any")}
	k := s.firewall(ranges, c...)
	serveUDP(s.node, ":10000")
	s.connect(s.outside, "udp 198.51.100.1:10000")
	peer := s.outside.ListenPacket("udp4", ":5000")
	for port := range flows {
		_, err := peer.WriteTo([]byte("x"), &net.UDPAddr{IP: ip(nodeOuter4).AsSlice(), Port: 10000 + port})
		must(t, err)
	}
	awaitCuts := func(want int) {
		t.Helper()
		lab.Eventually(t, fmt.Sprint(want, " cut flows"), func() error {
			if got := strings.Count(s.node.Run(lab.Peer(t, "nft"), "list set inet berth cut4"), "198.51.100.2 . 5000 "); got != want {
				return fmt.Errorf("there are %d", got)
			}
			return nil
		})
	}
	must(t, k.Update(c, nil))
	awaitCuts(flows)
	k.Close()
	k = s.firewall(ranges)
	awaitCuts(flows)
	must(t, k.Update(nil, c))
	awaitCuts(0)
}
