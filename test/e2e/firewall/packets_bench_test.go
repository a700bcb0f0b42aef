//go:build e2e && linux

package firewall_test

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/testkit/lab"
)

// The same policy as wire.berth's, with ufw's log off.
const ufwPolicy = `ufw logging off
ufw default allow incoming
ufw allow 7000/udp
ufw allow from 10.1.0.0/24 to any port 7100 proto udp
ufw allow from fd01::/64 to any port 7100 proto udp
ufw deny 7000:7199/udp
ufw deny 7000:7199/tcp
ufw route allow proto udp to 10.244.0.2 port 80
ufw --force enable`

// packetCase is one kind of datagram.
type packetCase struct {
	name, from, to      string
	arrives             bool
	forwarded, changing bool
	bans                int
}

// BenchmarkTargetPackets sends 32-byte datagrams over a veth to three like nodes:
// with Berth, with ufw and the same policy, and with no firewall. The kernel
// handles each within the sender's system call. The nodes take turns, 501 rounds
// of 128 datagrams each, and a ratio is the median of the rounds'. Flows that
// get in have been answered, which is ufw's best case, and ufw has no bans.
// Target against ufw: 1 for what gets in, and 1.5 for a forbidden source.
func BenchmarkTargetPackets(b *testing.B) {
	for _, c := range []packetCase{
		{name: "player", from: "198.51.100.2", to: "198.51.100.1:7000", arrives: true},
		{name: "office", from: "10.1.0.2", to: "198.51.100.1:7100", arrives: true},
		{name: "no-range", from: "198.51.100.2", to: "198.51.100.1:9000", arrives: true},
		{name: "forbidden", from: "198.51.100.2", to: "198.51.100.1:7100"},
		{name: "player-ipv6", from: "fd02::2", to: "[fd02::1]:7000", arrives: true},
		{name: "forbidden-ipv6", from: "fd02::2", to: "[fd02::1]:7100"},
		{name: "forwarded", from: "198.51.100.2", to: "198.51.100.1:7001", arrives: true, forwarded: true},
		{name: "changing-sources", from: "0.0.0.0", to: "198.51.100.1:7100", changing: true},
		{name: "player-100000-bans", from: "198.51.100.2", to: "198.51.100.1:7000", arrives: true, bans: 100000},
	} {
		b.Run(c.name, func(b *testing.B) {
			bare, ufw, berth := newWire(b, c), newWire(b, c), newWire(b, c)
			bare.translate()
			ufw.translate()
			ufw.node.Run(filepath.Join(lab.Root(b), "test/e2e/docker/confine.sh"), "sh", "-ec", ufwPolicy)
			berth.berth()
			sendBare, sendUFW, sendBerth := bare.sender(true), ufw.sender(c.arrives), berth.sender(c.arrives)
			for b.Loop() {
				var rates, ofUFW, bareOfUFW []float64
				for range 501 {
					x, y, z := sendBare(), sendUFW(), sendBerth()
					rates, ofUFW, bareOfUFW = append(rates, z), append(ofUFW, z/y), append(bareOfUFW, x/y)
				}
				b.ReportMetric(percentile(rates, 50), "packets/s")
				b.ReportMetric(percentile(ofUFW, 50), "ratio")
				b.ReportMetric(percentile(bareOfUFW, 50), "no-firewall-ratio")
			}
		})
	}
}

// wire is a node with one caller, and no switch between them.
type wire struct {
	*site
	packetCase
	server *lab.Host
}

func newWire(b *testing.B, c packetCase) *wire {
	w := &wire{site: &site{t: b, node: lab.NewHost(b, "node"), outside: lab.NewHost(b, "outside")}, packetCase: c}
	w.server = w.node
	w.node.Forward()
	w.cable(w.outside, "out", "198.51.100.", "10.1.0.", "fd02::")
	w.ip(w.outside, "route add local 100.64.0.0/10 dev lo")
	w.ip(w.node, "route add 100.64.0.0/10 via 198.51.100.2")
	if c.forwarded {
		w.server = lab.NewHost(b, "container")
		w.cable(w.server, "box", "10.244.0.")
		w.server.Route("0.0.0.0/0", "10.244.0.1")
	}
	return w
}

// cable joins a host to the node, which is number 1 in each network.
func (w *wire) cable(h *lab.Host, name string, networks ...string) {
	w.ip(w.node, fmt.Sprintf("link add %s up type veth peer name eth0 netns %s", name, h.Path()))
	w.ip(h, "link set eth0 up")
	for _, network := range networks {
		w.ip(w.node, fmt.Sprintf("address add %s1/24 dev %s", network, name))
		w.ip(h, fmt.Sprintf("address add %s2/24 dev eth0", network))
	}
}

// translate forwards as Docker does.
func (w *wire) translate() {
	if w.forwarded {
		w.node.Run(lab.Peer(w.t, "iptables"), strings.Fields("-t nat -A PREROUTING -p udp --dport 7001 -j DNAT --to 10.244.0.2:80")...)
	}
}

func (w *wire) berth() {
	claims := []api.Claim{claim("a", "", api.Port{HostPort: 7000, Protocol: api.UDP}, api.Port{HostPort: 7100, Protocol: api.UDP})}
	if w.forwarded {
		claims = append(claims, claim("b", "10.244.0.2", api.Port{HostPort: 7001, TargetPort: 80, Protocol: api.UDP}))
	}
	list := api.Ban{Name: "list"}
	for i := range w.bans {
		list.From = append(list.From, nthSource(12, i))
	}
	must(w.t, w.firewall(standardRanges(), claims...).UpdateAccess(firewall.Access{Bans: []api.Ban{list}}))
	w.awaitEarlyRefusals()
}

// sender checks that datagrams arrive, or do not. The function that it returns sends a round, and gives its rate.
func (w *wire) sender(arrives bool) func() float64 {
	const round = 128
	listen := w.to
	if w.forwarded {
		listen = ":80"
	}
	server := w.server.ListenPacket("udp", listen)
	// A socket of its own, which Go's poller does not watch: that would wake at each datagram.
	conn := dialUDP(w.t, w.outside, net.JoinHostPort(w.from, "5000"), w.to)
	file, err := conn.(*net.UDPConn).File()
	must(w.t, err)
	fd, err := unix.Dup(int(file.Fd()))
	must(w.t, errors.Join(err, file.Close(), conn.Close()))
	w.t.Cleanup(func() { _ = unix.Close(fd) })

	data, sent := make([]byte, 32), 0
	send := func() {
		var source []byte
		if sent++; w.changing {
			source = unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: [4]byte{100, byte(64 + sent>>16&63), byte(sent >> 8), byte(sent)}})
		}
		if err := unix.Sendmsg(fd, data, source, nil, 0); err != nil {
			w.t.Fatal(err)
		}
	}
	var caller net.Addr
	for try := 0; try < 5 && caller == nil; try++ {
		send()
		_ = server.SetReadDeadline(time.Now().Add(silence))
		_, caller, _ = server.ReadFrom(data)
	}
	if (caller != nil) != arrives {
		w.t.Fatalf("the server has heard from %v", caller)
	}
	if arrives {
		_, _ = server.WriteTo(data, caller)
	}
	return func() float64 {
		began := time.Now()
		for range round {
			send()
		}
		return round / time.Since(began).Seconds()
	}
}
