//go:build e2e && linux

package firewall_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// These tests run the real programs beside traffic that is not Berth's.

// tunnel joins the node and the outside world by VXLAN, as 192.168.99.1 and .2.
func (s *site) tunnel(port int) {
	for i, h := range []*lab.Host{s.node, s.outside} {
		s.ip(h, fmt.Sprintf("link add overlay up type vxlan id 1 dstport %d local 198.51.100.%d remote 198.51.100.%d", port, 1+i, 2-i))
		s.ip(h, fmt.Sprintf("address add 192.168.99.%d/24 dev overlay", 1+i))
	}
}

// awaitDoctor waits until doctor has a finding.
func (d *deployment) awaitDoctor(pattern string) {
	d.t.Helper()
	lab.Eventually(d.t, "doctor to say "+pattern, func() error {
		if out, _ := d.node.Output(d.berth, "doctor"); !regexp.MustCompile(pattern).MatchString(out) {
			return errors.New(out)
		}
		return nil
	})
}

func TestATunnelInAnotherSystemsRangeStaysOpen(t *testing.T) {
	t.Parallel()
	for _, late := range []bool{false, true} {
		t.Run(fmt.Sprint("late ", late), func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t)
			serve(d.node, 80, 8471)
			if !late {
				d.tunnel(8472)
			}
			games := newRange("games", 8000, 8999, "10.1.0.0/24")
			games.ManagedBy = api.ManagedByAgones
			d.start([]api.Range{games})
			if late {
				d.tunnel(8472)
			}
			d.answers(d.outside, "node", "tcp 192.168.99.1:80")
			d.closed(d.outside, "udp 198.51.100.1:8471")
			d.awaitDoctor(`machinery .*8472/udp \(a tunnel`)
			waited, err := d.api.Wait(t.Context(), api.Wait{Node: "n1", For: api.Duration(lab.Patience)})
			must(t, errors.Join(err, waited.Err()))
		})
	}
}

func TestAServicesAddressIsNoHostPort(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.container(2), 80)
	serve(d.container(3), 80)
	d.start(standardRanges())
	// A rule stands in for IPVS. The node's own address is also a Service's external one.
	d.ip(d.node, "link add kube-ipvs0 type veth peer name unused")
	d.ip(d.node, "address add 10.96.0.50/32 dev kube-ipvs0")
	d.ip(d.node, "address add 10.1.0.1/32 dev kube-ipvs0")
	d.nft(`add table ip proxy; add chain ip proxy in { type nat hook prerouting priority -100; }
		add rule ip proxy in ip daddr 10.96.0.50 tcp dport { 7000, 7100 } dnat to 10.244.0.2:80`)
	d.answers(d.outside, "container2", "tcp 10.96.0.50:7000", "tcp 10.96.0.50:7100")
	caller := d.connect(d.outside, "tcp 10.96.0.50:7000")

	d.says("claim tenant --port p,host=7000,target=80 --port q,host=7002 --target-address 10.244.0.3", "")
	d.says("claim db --port p,host=7101 --wait", "")
	serve(d.node, 7101)
	d.answers(d.outside, "container3", "tcp 10.1.0.1:7000")
	d.answers(d.outside, "container2", "tcp 10.96.0.50:7000")
	d.closed(d.outside, "tcp 10.96.0.50:7101", "tcp 10.1.0.1:7101")
	d.says("release tenant --wait", "")
	d.closes(d.outside, "tcp 10.1.0.1:7000")
	d.carries(caller, "container2")
}

func TestMasqueradedCallsOutlastTheFirstStartAndAReleaseOfTheirNumbers(t *testing.T) {
	t.Parallel()
	for _, allow := range []api.Source{"any", "10.1.0.0/24"} {
		t.Run(strings.ReplaceAll(string(allow), "/", "-"), func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t)
			pod := d.container(2)
			serveTCP(d.outside, 443)
			feed := d.outside.ListenPacket("udp4", ":443")
			d.nft(`add table ip cni; add chain ip cni out { type nat hook postrouting priority 100; }
				add rule ip cni out ip saddr 10.244.0.0/24 meta l4proto { tcp, udp } masquerade to :20000-20099 fully-random`)
			// The UDP caller speaks once, and from then on only listens.
			call := func() (check func()) {
				tcp, udp := d.connect(pod, "tcp 198.51.100.2:443"), dialUDP(t, pod, "10.244.0.2:0", "198.51.100.2:443")
				_, err := udp.Write([]byte("x"))
				must(t, err)
				_, from, err := feed.ReadFrom(make([]byte, 1))
				must(t, err)
				return func() {
					t.Helper()
					d.carries(tcp, "outside")
					_ = udp.SetReadDeadline(time.Now().Add(10 * silence))
					_, _ = feed.WriteTo([]byte("x"), from)
					if _, err := udp.Read(make([]byte, 1)); err != nil {
						t.Errorf("the feed to %s is cut: %v", from, err)
					}
				}
			}
			older := call()
			d.start([]api.Range{newRange("media", 20000, 20199, allow)})
			d.says("claim a --port p,host=20000,count=200,protocol=tcpudp --wait", "")
			newer := call()
			older()
			newer()

			// Once this flow is gone, the sweep that follows the release has been made.
			serveTCP(d.node, 20150)
			d.connect(d.office, "tcp 10.1.0.1:20150")
			d.says("release a --wait", "")
			d.untracked(20150)
			older()
			newer()
		})
	}
}

func TestTheHostsOwnCallsFromARangesNumberOutlastTheFirstStart(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.outside, 443)
	d.nft("add table inet other; add chain inet other c { type filter hook input priority 0; }; add rule inet other c ct state established accept")
	var calls []net.Conn
	for i, to := range []string{"198.51.100.2:443", "[fd02::2]:443"} {
		must(t, d.node.Do(func() error {
			conn, err := net.DialTCP("tcp", &net.TCPAddr{Port: 7160 + i}, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(to)))
			calls = append(calls, conn)
			return err
		}))
	}
	d.start(standardRanges())
	// Once this flow is gone, a sweep of every port has been made.
	serve(d.node, 7100)
	d.says("claim a --port p,host=7100 --wait", "")
	d.connect(d.office, "tcp 10.1.0.1:7100")
	d.says("ban 10.1.0.2 --wait", "")
	d.untracked(7100)
	for _, conn := range calls {
		d.carries(conn, "outside")
	}
}

func TestBridgedAndPolicyRoutedTrafficPasses(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
		d.node.Sysctl("net.bridge.bridge-nf-call-iptables", "1")
		d.node.Sysctl("net.bridge.bridge-nf-call-ip6tables", "1")
	}
	guests, first, second := d.node.NewBridge("172.30.0.254/24"), lab.NewHost(t, "first"), lab.NewHost(t, "second")
	guests.Join(first, "172.30.0.1/24", "fd30::1/64")
	guests.Join(second, "172.30.0.2/24", "fd30::2/64")
	serveTCP(second, 7100)
	serve(d.container(2), 7100)
	d.ip(d.node, "-6 route del fd44::/64")
	d.ip(d.node, "-6 route add fd44::/64 dev br2 table 100")
	d.ip(d.node, "-6 rule add from fd02::/64 lookup 100")
	d.start(standardRanges())
	atGuest, atNode := serveUDP(second, ":7100"), serveUDP(d.node, ":7100")

	d.answers(first, "second", "tcp 172.30.0.2:7100", "tcp [fd30::2]:7100")
	d.answers(d.outside, "container2", "tcp [fd44::2]:7100")
	shouter := first.ListenPacket("udp4", ":0")
	lab.Eventually(t, "a broadcast to cross the bridge", func() error {
		_, _ = shouter.WriteTo([]byte("x"), &net.UDPAddr{IP: net.IPv4(172, 30, 0, 255), Port: 7100})
		if atGuest.Load() < 3 {
			return errors.New("too few came")
		}
		return nil
	})
	if atNode.Load() > 0 {
		t.Error("the broadcast reached the node's own closed port")
	}
}

// feeds sends from a server's socket until its peer hears, or no longer hears. No send may fail.
func feeds(t *testing.T, p pair, heard bool) {
	t.Helper()
	lab.Eventually(t, fmt.Sprint(p.peer.LocalAddr(), " to hear: ", heard), func() error {
		if err := deliver(p.workload, p.peer); errors.Is(err, os.ErrDeadlineExceeded) == heard {
			return fmt.Errorf("the datagram ended with %w", err)
		} else if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal(err)
		}
		return nil
	})
}

func TestNoSendFailsForABan(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.start(standardRanges())
	d.says("claim a --port p,host=7000,protocol=udp --wait", "")
	players := []pair{
		udpPair(t, d.node, "198.51.100.1:7000", "198.51.100.1:7000", d.outside, "198.51.100.2:5000"),
		udpPair(t, d.node, "[fd02::1]:7000", "[fd02::1]:7000", d.outside, "[fd02::2]:5000"),
	}
	for _, p := range players {
		lab.Eventually(t, "the player's packet", func() error { return deliver(p.peer, p.workload) })
		feeds(t, p, true)
	}
	d.says("ban 198.51.100.2 fd02::2 --name both --wait", "")
	for _, p := range players {
		feeds(t, p, false)
		p.isCut(t)
		feeds(t, p, false)
	}
	d.says("bans remove both --wait", "")
	for _, p := range players {
		feeds(t, p, true)
	}
}

func TestARangeThatCutsTheAgentOffIsGivenBack(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.startServer()
	// A tunnel of an unknown program: it carries the agent's calls while its far end's packets come in,
	// and for a second longer, as when a flow lasts until the sweep.
	var heard atomic.Int64
	socket, far := d.node.ListenPacket("udp4", ":8500"), dialUDP(t, d.outside, "198.51.100.2:8500", "198.51.100.1:8500")
	go func() {
		for _, _, err := socket.ReadFrom(make([]byte, 1)); err == nil; _, _, err = socket.ReadFrom(make([]byte, 1)) {
			heard.Store(time.Now().UnixNano())
		}
	}()
	go func() {
		for t.Context().Err() == nil {
			_, _ = far.Write([]byte("x"))
			time.Sleep(20 * time.Millisecond)
		}
	}()
	d.relay("127.0.0.1:4779", func() {
		for began := time.Now().Add(-time.Second).UnixNano(); heard.Load() < began && t.Context().Err() == nil; {
			time.Sleep(5 * time.Millisecond)
		}
	})
	serve(d.node, 8501)
	agent := d.startAgent("--server", "http://127.0.0.1:4779")
	agent.Await("agent ready")
	games := newRange("games", 8000, 8999, "10.1.0.0/24")
	games.ManagedBy = api.ManagedByAgones
	d.putRanges(games)
	agent.Await("on trial")
	agent.Await("NOT closing .* cuts the agent off .*ports=8500\n")
	d.awaitDoctor("closing 8500 cuts the agent off")
	d.closed(d.outside, "tcp 198.51.100.1:8501")
}

// relay passes calls on to the server, and lets each piece wait for something first.
func (d *deployment) relay(address string, wait func()) {
	listener := d.node.Listen("tcp", address)
	pipe := func(from, to net.Conn) {
		defer func() { _ = to.Close() }()
		buf := make([]byte, 1<<16)
		for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
			wait()
			_, _ = to.Write(buf[:n])
		}
	}
	go func() {
		for caller, err := listener.Accept(); err == nil; caller, err = listener.Accept() {
			if server, err := d.node.Dial(d.t.Context(), "tcp", "127.0.0.1:4780"); err == nil {
				go pipe(caller, server)
				go pipe(server, caller)
			} else {
				_ = caller.Close()
			}
		}
	}()
}

func TestNewNumbersCloseAgainWhenTheServersAreAwayAnyway(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.startServer()
	serve(d.node, 8501)
	// The servers go away as soon as the range is in the kernel.
	d.relay("127.0.0.1:4779", func() {
		if len(d.listing().Ranges) > 0 {
			<-t.Context().Done()
		}
	})
	agent := d.startAgent("--server", "http://127.0.0.1:4779")
	agent.Await("agent ready")
	d.putRanges(alwaysOpen("db", 8501, 8501, "10.1.0.0/24"))
	d.closes(d.outside, "tcp 198.51.100.1:8501")
	agent.Await("on trial")
	agent.Await("closed the numbers again")
	d.closed(d.outside, "tcp 198.51.100.1:8501")
}

func TestAnOperatorOpensAPortByHand(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	_, agent := d.start(standardRanges())
	d.says("claim a --port p,host=7100 --wait", "")
	serve(d.node, 7100, 7101)
	d.awaitEarlyRefusals()
	d.says("firewall open 7100", "7100 for 15m")
	caller := d.connect(d.outside, "tcp 198.51.100.1:7100")
	d.closed(d.outside, "tcp 198.51.100.1:7101")
	d.says("firewall show", `by hand\) +7100 .*NOT FILTERED`)
	d.awaitStatus("a", api.Unguarded, "an operator has opened 7100")

	agent.Stop()
	d.startAgent().Await("agent ready")
	d.carries(caller, "node")
	d.says("firewall open --for 0", "No ports")
	d.closed(d.outside, "tcp 198.51.100.1:7100")
	d.awaitStatus("a", api.Enforced, "")
}

func TestChangesKeepTheTableAndItsLimits(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	game := newRange("game", 7000, 7099, "any")
	game.PerSource.Flows = 1
	d.startServer(game)
	var late atomic.Bool
	d.relay("127.0.0.1:4779", func() {
		if late.Swap(false) {
			time.Sleep(700 * time.Millisecond)
		}
	})
	d.startAgent("--server", "http://127.0.0.1:4779").Await("agent ready")
	d.says("claim a --port p,host=7000", "")
	d.says("ban 203.0.113.9 --for 1h --wait", "")
	serve(d.node, 7000)
	d.connect(d.outside, "tcp 198.51.100.1:7000")
	handle := func() string {
		first, _, _ := strings.Cut(d.node.Run(lab.Peer(t, "nft"), "--handle", "list", "ruleset"), "\n")
		return first
	}
	before := handle()

	late.Store(true)
	game.Allow = []api.Source{"198.51.100.0/24"}
	d.putRanges(game, standardRanges()[1])
	d.says("nodes add n1 --address 198.51.100.1", "")
	d.says("claim b --port p,host=7100 --target-address 10.244.0.2 --wait", "")
	d.closed(d.outside, "tcp 198.51.100.1:7000")
	if after := handle(); after != before {
		t.Errorf("the table was %s, and is %s", before, after)
	}
}
