//go:build e2e && linux

package firewall_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestOnlyClaimedPortsOpenAndOnlyToTheirSources(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 6999, 7000, 7001, 7100, 7199, 7200)
	k := s.firewall(standardRanges(), claim("a", "", api.Port{HostPort: 7000, Protocol: api.UDP}, api.Port{HostPort: 7100}))

	s.answers(s.office, "node", "udp 10.1.0.1:7000", "udp [fd01::1]:7000", "tcp 10.1.0.1:7100", "tcp [fd01::1]:7100")
	s.answers(s.outside, "node", "udp 198.51.100.1:7000", "udp [fd02::1]:7000", "tcp 10.1.0.1:6999", "tcp 10.1.0.1:7200")
	s.answers(s.node, "node", "tcp 127.0.0.1:7001", "tcp 10.1.0.1:7199")
	s.closed(s.office, "tcp 10.1.0.1:7000", "udp 10.1.0.1:7001", "udp 10.1.0.1:7100", "tcp [fd01::1]:7199")
	s.closed(s.outside, "tcp 10.1.0.1:7100", "tcp 198.51.100.1:7100", "tcp [fd02::1]:7100")

	health, err := k.Health()
	drops := health.Drops
	if err != nil || drops["game"] < 2 || drops["tools"] < 5 {
		t.Errorf("drops = %v, %v; want at least 2 in game and 5 in tools", drops, err)
	}
}

// TestKernelAgreesWithVerdict tries every kind of range and port from every side.
func TestKernelAgreesWithVerdict(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	office := []api.Source{"10.1.0.0/25", "10.1.0.0/24", "10.1.0.2", "10.1.1.0/24", "255.255.255.255", "fd01::/64"}
	ranges := []api.Range{
		newRange("tools", 7000, 7009, office...), newRange("always", 7010, 7019, office...), newRange("held", 7020, 7029, office...),
		newRange("own-address", 7030, 7039, office...), newRange("elsewhere", 7040, 7049), newRange("nobody", 7050, 7059),
		newRange("nomad", 7060, 7069, "any"), newRange("top", 65530, 65535, "any"),
	}
	ranges[1].Open, ranges[6].Open = api.OpenAlways, api.OpenAlways
	ranges[3].Network = netip.MustParsePrefix("198.51.100.0/24")
	ranges[4].Nodes = api.Labels{"pool": "other"}
	meshed := func(name string, port, twin api.HostPort) api.Claim {
		c := claim(name, "", api.Port{Name: "http", HostPort: port, TwinPort: twin})
		c.Mesh = &api.Mesh{Port: "http"}
		return c
	}
	r := func() *firewall.Rules {
		return rules(ranges, ranges[2].Ports,
			claim("a", "", api.Port{HostPort: 7000, Count: 2, Range: "stale", TwinPort: 7060}, api.Port{HostPort: 7003, HostAddress: ip("198.51.100.1")},
				api.Port{HostPort: 7020}, api.Port{HostPort: 7030}, api.Port{HostPort: 7050}, api.Port{HostPort: 65534}),
			meshed("b", 7004, 7061), meshed("c", 7011, 0), meshed("d", 7022, 0), claim("e", "", api.Port{Policy: api.PolicyNone, TargetPort: 80, TwinPort: 7063}))
	}
	must(t, s.firewall(nil).Install(r()))
	ports := []int{7000, 7001, 7002, 7003, 7004, 7010, 7011, 7020, 7021, 7022, 7030, 7031, 7040, 7050, 7060, 7061, 7062, 7063, 65534, 65535}
	serve(s.node, ports...)

	model, reasons := r(), map[firewall.Reason]bool{}
	for _, path := range []struct {
		from                *lab.Host
		source, destination string
	}{
		{s.office, "10.1.0.2", node4}, {s.office, "10.1.0.2", "198.51.100.1"}, {s.office, "fd01::2", node6},
		{s.outside, "198.51.100.2", node4}, {s.outside, "198.51.100.2", "198.51.100.1"}, {s.outside, "fd02::2", node6},
	} {
		var closed []string
		for _, port := range ports {
			v := model.Verdict(firewall.Packet{Source: ip(path.source), Destination: ip(path.destination), Protocol: api.TCP, Port: api.HostPort(port)})
			target := "tcp " + net.JoinHostPort(path.destination, fmt.Sprint(port))
			if reasons[v.Reason] = true; v.Allowed {
				s.answers(path.from, "node", target)
			} else {
				closed = append(closed, target)
			}
		}
		s.closed(path.from, closed...)
	}
	if len(reasons) != 8 {
		t.Errorf("the cases reach only these reasons: %v", reasons)
	}
	// What nft prints, it must be able to read again.
	tool := lab.Peer(t, "nft")
	check := s.office.Command(tool, "-c", "-f", "-")
	check.Stdin = strings.NewReader(s.node.Run(tool, "list", "ruleset"))
	if _, err := s.office.OutputCmd(check); err != nil {
		t.Error(err)
	}
}

func TestBroadcastsAreFilteredAndTransitAndRepliesAreNot(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.firewall(standardRanges(), claim("a", "", api.Port{HostPort: 7000, Protocol: api.UDP}))
	claimed, unclaimed := serveUDP(s.node, ":7000"), serveUDP(s.node, ":7001")
	shouter := s.office.ListenPacket("udp4", ":0")
	lab.Eventually(t, "a broadcast to the claimed port", func() error {
		for _, port := range []int{7001, 7000} {
			_, _ = shouter.WriteTo([]byte("x"), &net.UDPAddr{IP: net.IPv4(10, 1, 0, 255), Port: port})
		}
		if claimed.Load() < 3 {
			return errors.New("too few came")
		}
		return nil
	})
	if unclaimed.Load() > 0 {
		t.Error("a broadcast reached an unclaimed port")
	}

	serve(s.outside, 7150)
	s.answers(s.office, "outside", "tcp 198.51.100.2:7150")
	s.node.Sysctl("net.ipv4.ip_local_port_range", "7160 7170")
	s.answers(s.node, "outside 198.51.100.1:71", "tcp 198.51.100.2:7150", "udp 198.51.100.2:7150")
}

func TestForwardingFromEverySide(t *testing.T) {
	t.Parallel()
	for _, bridgeFilter := range []string{"0", "1"} {
		t.Run("bridge-nf-call "+bridgeFilter, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
				s.node.Sysctl("net.bridge.bridge-nf-call-iptables", bridgeFilter)
				s.node.Sysctl("net.bridge.bridge-nf-call-ip6tables", bridgeFilter)
			}
			target, neighbour := s.container(2), s.container(3)
			// As a container runtime does, let the bridge send a packet back where it came from.
			for line := range strings.Lines(s.node.Run(lab.Peer(t, "ip"), "-brief", "link", "show", "type", "bridge_slave")) {
				name, _, _ := strings.Cut(line, "@")
				s.node.Run(lab.Peer(t, "ip"), "link", "set", name, "type", "bridge_slave", "hairpin", "on")
			}
			serve(target, 80, 81)
			serve(s.node, 7000, 7010)
			s.firewall(standardRanges(),
				claim("v4", "10.244.0.2", api.Port{HostPort: 7000, TargetPort: 80, Count: 2, Protocol: api.TCPUDP},
					api.Port{HostPort: 7100, TargetPort: 80}, api.Port{HostPort: 7005, TargetPort: 80, HostAddress: ip("198.51.100.1")}),
				claim("v6", "fd44::2", api.Port{HostPort: 7010, TargetPort: 80, Protocol: api.TCPUDP}))

			v4, v6 := []string{"tcp 10.1.0.1:7000", "udp 10.1.0.1:7001"}, []string{"tcp [fd01::1]:7010", "udp [fd01::1]:7010"}
			s.answers(s.outside, "container2 198.51.100.2:", v4...)
			s.answers(s.outside, "container2 [fd02::2]:", v6...)
			for _, from := range []*lab.Host{s.node, neighbour, target} {
				s.answers(from, "container2", slices.Concat(v4, v6)...)
			}
			s.answers(s.node, "container2", "tcp 127.0.0.1:7000", "udp 127.0.0.1:7001")
			s.answers(s.node, "node", "tcp [::1]:7010")
			s.answers(s.office, "container2", "tcp 10.1.0.1:7100", "tcp 198.51.100.1:7005")
			// The other family and the other address must not lead to the host's own sockets.
			s.closed(s.outside, "tcp 10.1.0.1:7100", "tcp [fd01::1]:7000", "tcp 10.1.0.1:7010", "tcp 10.1.0.1:7005")
			s.closed(neighbour, "tcp 10.1.0.1:7100")
		})
	}
}

func TestReleaseAndNarrowingCutLiveFlows(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*nft.Kernel, []api.Claim) error{
		"release": func(k *nft.Kernel, claims []api.Claim) error { return k.Update(claims, nil) },
		"narrowing": func(k *nft.Kernel, claims []api.Claim) error {
			return k.Install(rules([]api.Range{newRange("game", 7000, 7099, "198.51.100.0/24"), standardRanges()[1]}, nil, claims...))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			serve(s.container(2), 80)
			serve(s.node, 7000, 7002)
			claims := []api.Claim{
				claim("direct", "", api.Port{HostPort: 7000, Protocol: api.TCPUDP}),
				claim("forwarded", "10.244.0.2", api.Port{HostPort: 7001, TargetPort: 80, Protocol: api.TCPUDP}),
			}
			k := s.firewall(standardRanges(), claims...)
			must(t, k.Update(nil, []api.Claim{claim("bystander", "", api.Port{HostPort: 7002})}))
			bystander := s.connect(s.outside, "tcp 10.1.0.1:7002")
			var flows []net.Conn
			for _, target := range []string{"tcp 10.1.0.1:7000", "udp 10.1.0.1:7000", "tcp [fd01::1]:7000", "tcp 10.1.0.1:7001", "udp 10.1.0.1:7001"} {
				flows = append(flows, s.connect(s.office, target))
			}
			if name == "narrowing" {
				claims = append(claims, claim("bystander", "", api.Port{HostPort: 7002}))
			}
			must(t, end(k, claims))
			s.untracked(7000)
			s.untracked(7001)
			for _, conn := range flows {
				if got, err := exchange(conn); err == nil {
					t.Errorf("%s %s still answers %q", conn.RemoteAddr().Network(), conn.RemoteAddr(), got)
				}
			}
			s.carries(bystander, "node")
		})
	}
}

// A game server streams to its players, so its packets must not pass for a new
// outbound connection to which the player then replies.
func TestAWorkloadCannotReviveACutFlow(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	c := []api.Claim{claim("a", "", api.Port{HostPort: 7000, Protocol: api.UDP})}
	k := s.firewall(standardRanges(), c...)
	server, player := s.node.ListenPacket("udp4", ":7000"), s.office.ListenPacket("udp4", ":5000")
	passes := func(from, to net.PacketConn, address string) error {
		_, _ = from.WriteTo([]byte("x"), net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address)))
		_ = to.SetReadDeadline(time.Now().Add(silence))
		_, _, err := to.ReadFrom(make([]byte, 1))
		return err
	}
	lab.Eventually(t, "the player's packet", func() error { return passes(player, server, "10.1.0.1:7000") })

	must(t, k.Update(c, nil))
	s.untracked(7000)
	must(t, k.Repair())
	if passes(server, player, "10.1.0.2:5000") == nil || passes(player, server, "10.1.0.1:7000") == nil {
		t.Error("the flow lives on")
	}
	must(t, k.Update(nil, c))
	lab.Eventually(t, "the next owner's packet", func() error { return passes(server, player, "10.1.0.2:5000") })
}

func TestUDPFollowsThePortToItsNewOwner(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	old := serveUDP(s.container(2), ":80")
	serve(s.container(3), 80)
	serve(s.node, 7000)
	owner := func(name, target string) []api.Claim {
		return []api.Claim{claim(name, target, api.Port{HostPort: 7000, TargetPort: 80, Protocol: api.UDP})}
	}
	k := s.firewall(standardRanges(), owner("first", "10.244.0.2")...)
	callers := []net.Conn{s.connect(s.office, "udp 10.1.0.1:7000"), s.connect(s.node, "udp 10.1.0.1:7000"), s.connect(s.node, "udp 127.0.0.1:7000")}
	reach := func(want string) {
		for _, conn := range callers {
			s.carries(conn, want)
		}
	}
	must(t, k.Update(owner("first", ""), owner("second", "10.244.0.3")))
	reach("container3")
	received := old.Load()
	must(t, k.Update(owner("second", ""), owner("third", "")))
	reach("node")
	must(t, k.Update(owner("third", ""), owner("fourth", "10.244.0.3")))
	reach("container3")
	if old.Load() != received {
		t.Error("the first owner still receives")
	}
}

func TestAFormerHolderThatKeepsSendingTakesNoCallerFromAForward(t *testing.T) {
	t.Parallel()
	for _, gap := range []bool{false, true} {
		s := newSite(t)
		serve(s.container(3), 80)
		direct := []api.Claim{claim("old", "", api.Port{HostPort: 7000, Protocol: api.UDP})}
		k := s.firewall(standardRanges(), direct...)
		p := udpPair(t, s.node, "198.51.100.1:7000", "198.51.100.1:7000", s.outside, "198.51.100.2:5000")
		p.talk(t)
		if gap {
			must(t, k.Update(direct, nil))
			direct = nil
			feeds(t, p, false)
		}
		must(t, k.Update(direct, []api.Claim{claim("new", "10.244.0.3", api.Port{HostPort: 7000, TargetPort: 80, Protocol: api.UDP})}))
		feeds(t, p, false)
		s.carries(p.peer, "container3")
	}
}

func TestARebuildLetsNothingThroughAndDropsNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.container(2), 80)
	k := s.firewall(standardRanges(), claim("a", "10.244.0.2", api.Port{HostPort: 7000, TargetPort: 80}))
	flow, leaked := s.connect(s.outside, "tcp 10.1.0.1:7000"), serveUDP(s.node, ":7100")
	knock, err := s.outside.Dial(t.Context(), "udp", "10.1.0.1:7100")
	must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	var knocking sync.WaitGroup
	knocking.Go(func() {
		for ctx.Err() == nil {
			_, _ = knock.Write([]byte("x"))
		}
	})
	for range 100 {
		must(t, k.Repair())
	}
	stop()
	knocking.Wait()
	s.carries(flow, "container2")
	if n := leaked.Load(); n > 0 {
		t.Errorf("%d packets got through", n)
	}
}

func TestARefusedChangeEndsInARebuild(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 7000, 7001, 7002)
	var k *nft.Kernel
	must(t, s.node.Do(func() (err error) {
		k, err = nft.Open(slog.New(slog.DiscardHandler))
		return err
	}))
	defer k.Close()
	must(t, k.Install(rules(standardRanges(), nil)))
	s.node.Run(lab.Peer(t, "nft"), "flush ruleset")
	for _, port := range []api.HostPort{7000, 7001} {
		must(t, k.Update(nil, []api.Claim{claim(fmt.Sprint("c", port), "", api.Port{HostPort: port})}))
	}
	s.answers(s.outside, "node", "tcp 10.1.0.1:7000", "tcp 10.1.0.1:7001")
	s.closed(s.outside, "tcp 10.1.0.1:7002")
}

func TestOneKeeperForEachNamespace(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	k := s.firewall(standardRanges())
	open := func() error {
		second, err := nft.Open(slog.Default())
		if err == nil {
			second.Close()
		}
		return err
	}
	if err := s.node.Do(open); !errors.Is(err, firewall.ErrBusy) {
		t.Errorf("a second keeper got %v", err)
	}
	must(t, s.office.Do(open))

	// Neither its own changes nor those of other tables call for a repair.
	must(t, k.Update(nil, []api.Claim{claim("a", "", api.Port{HostPort: 7000})}))
	s.node.Run(lab.Peer(t, "nft"), "add table inet other; add table ip berth")
	select {
	case <-k.Altered():
		t.Error("the table counts as altered")
	case <-time.After(silence):
	}
	k.Close()
	must(t, s.node.Do(open))
}

func TestTheLargestConfigurationIsInstalledWhole(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	var ranges []api.Range
	for i := range api.HostPort(api.MaxRanges - 1) {
		ranges = append(ranges, newRange(fmt.Sprintf("r%062d", i), 2000+2*i, 2001+2*i, "10.1.0.0/24"))
	}
	wide := newRange("wide", 10000, 29999, "10.1.0.2")
	for i := range api.MaxSources - 1 {
		wide.Allow = append(wide.Allow, api.Source(fmt.Sprintf("172.16.%d.%d", i/128, 2*(i%128))))
	}
	serve(s.container(2), 29999)
	s.firewall(append(ranges, wide), claim("block", "10.244.0.2", api.Port{HostPort: 10000, Count: 20000}))
	s.answers(s.office, "container2", "tcp 10.1.0.1:29999")
	s.closed(s.outside, "tcp 10.1.0.1:29999")

	var listing firewall.Listing
	must(t, s.node.Do(func() (err error) {
		listing, err = nft.Show()
		return err
	}))
	if n := len(listing.Ranges); n != api.MaxRanges || len(listing.Ranges[n-1].Sources) != api.MaxSources {
		t.Errorf("the kernel has %d ranges, or too few sources", n)
	}
	if p := listing.Ports; len(p) != 3 || slices.ContainsFunc(p, func(p firewall.ListedPort) bool { return p.Ports.Size() != 20000 }) {
		t.Errorf("the kernel has these ports: %.300s", fmt.Sprint(p))
	}
}

func TestChangingRangesEndsWhereARebuildDoesAndKeepsTheOthersCounts(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	kept := newRange("kept", 9000, 9009)
	k := s.firewall([]api.Range{kept})
	s.closed(s.outside, "udp 10.1.0.1:9000")
	fresh := newSite(t)
	reference := fresh.open()

	always := alwaysOpen("tools", 7100, 7150, "10.1.0.2")
	always.GuardTarget = new(true)
	renamed := always
	renamed.Name = "renamed"
	claims := []api.Claim{claim("a", "10.244.0.2", api.Port{HostPort: 7100, Count: 40, TwinPort: 31000})}
	for i, ranges := range [][]api.Range{standardRanges(), standardRanges(), {always}, {renamed}, nil} {
		var heldBack api.Spans
		if i == 1 {
			heldBack = ranges[1].Ports
		}
		ranges = append(ranges, kept)
		must(t, k.Install(rules(ranges, heldBack, claims...)))
		must(t, reference.Install(rules(ranges, heldBack, claims...)))
		must(t, reference.Repair())
		// Both get their early refusals once they have read the tracked flows.
		lab.Eventually(t, fmt.Sprint("the same table after change ", i), func() error {
			if diff := cmp.Diff(fresh.tableLines(), s.tableLines()); diff != "" {
				return errors.New(diff)
			}
			return nil
		})
	}
	health, err := k.Health()
	if drops := health.Drops; err != nil || drops["kept"] != 1 || len(drops) != 1 {
		t.Errorf("drops = %v, %v", drops, err)
	}
}

// tableLines returns the table's chains, rules and set names, and what Show makes of it, in a fixed order.
func (s *site) tableLines() []string {
	listing := s.listing()
	for i := range listing.Ranges {
		listing.Ranges[i].Drops = 0
	}
	lines := strings.Fields(jsonText(s.t, listing))
	for line := range strings.Lines(s.node.Run(lab.Peer(s.t, "nft"), "--terse", "--stateless", "list", "ruleset")) {
		lines = append(lines, strings.TrimSpace(line))
	}
	slices.Sort(lines)
	return lines
}

func TestABlockThatIsForwardedToOtherNumbersOpensAndPassesOn(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.container(2), 1001, 20999)
	serve(s.container(3), 80)
	serve(s.node, 10000, 29998, 29999)
	k := s.firewall([]api.Range{newRange("media", 10000, 29999, "any")})
	block := []api.Claim{claim("block", "10.244.0.2", api.Port{HostPort: 10000, TargetPort: 1001, Count: 19999, Protocol: api.TCPUDP})}
	must(t, k.Update(nil, block))
	lab.Eventually(t, "the block to be written", func() error {
		if len(k.Queued()) > 0 {
			return errors.New("some of it is queued")
		}
		return nil
	})
	if ports := s.listing().Ports; len(ports) != 6 || slices.ContainsFunc(ports, func(p firewall.ListedPort) bool { return p.Ports.Size() != 19999 }) {
		t.Errorf("with nothing queued, the kernel has these ports: %.300s", fmt.Sprint(ports))
	}
	s.answers(s.outside, "container2", "tcp 10.1.0.1:10000", "udp 10.1.0.1:29998")
	s.closed(s.outside, "tcp 10.1.0.1:29999")

	must(t, k.Update(block, []api.Claim{claim("next", "10.244.0.3", api.Port{HostPort: 10000, TargetPort: 80})}))
	k.Close()
	s.answers(s.outside, "container3", "tcp 10.1.0.1:10000")
	s.closed(s.outside, "udp 10.1.0.1:29998")
	if ports := s.listing().Ports; len(ports) != 3 {
		t.Errorf("the kernel has these ports: %.300s", fmt.Sprint(ports))
	}
}

// An agent whose server is on its own host is such a caller, and could then never hear of the block's release.
func TestAForwardedBlockOverTheEphemeralPortsLeavesLoopbackAlone(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 4780)
	serve(s.container(2), 40000)
	before := s.connect(s.node, "tcp 127.0.0.1:4780")
	s.firewall([]api.Range{newRange("media", 32768, 60999, "any")},
		claim("block", "10.244.0.2", api.Port{HostPort: 32768, Count: 60999 - 32767, Protocol: api.TCPUDP}))
	s.answers(s.node, "container2", "tcp 127.0.0.1:40000", "udp 127.0.0.1:40000")
	s.answers(s.node, "node", "tcp 127.0.0.1:4780", "udp 127.0.0.1:4780")
	s.carries(before, "node")
}
