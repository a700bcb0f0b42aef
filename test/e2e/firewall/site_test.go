//go:build e2e && linux

// Package firewall_test sends real packets at a node's rules.
package firewall_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/testkit/lab"
)

// The node's addresses. Every host has a route to them, but a UDP socket on
// the node answers from the address that faces its caller.
const (
	nodeOuter4 = "198.51.100.1"
	node4      = "10.1.0.1"
	node6      = "fd01::1"
)

// site is a node with an office, the outside world, and a bridge for containers.
type site struct {
	t                     testing.TB
	node, office, outside *lab.Host
	bridge                *lab.Network
}

func newSite(t testing.TB) *site {
	s := &site{t: t, node: lab.NewHost(t, "node"), office: lab.NewHost(t, "office"), outside: lab.NewHost(t, "outside")}
	s.node.Forward()
	for _, side := range []struct {
		host   *lab.Host
		v4, v6 string
	}{{s.office, "10.1.0.", "fd01::"}, {s.outside, "198.51.100.", "fd02::"}} {
		network := lab.NewNetwork(t)
		network.Join(s.node, side.v4+"1/24", side.v6+"1/64")
		attach(network, side.host, side.v4, side.v6, 2)
	}
	s.bridge = s.node.NewBridge("10.244.0.1/24", "fd44::1/64")
	return s
}

func attach(network *lab.Network, h *lab.Host, v4, v6 string, n int) *lab.Link {
	link := network.Join(h, fmt.Sprintf("%s%d/24", v4, n), fmt.Sprintf("%s%d/64", v6, n))
	h.Route("0.0.0.0/0", v4+"1")
	h.Route("::/0", v6+"1")
	return link
}

// container adds a host at 10.244.0.n and fd44::n.
func (s *site) container(n int) *lab.Host {
	h := lab.NewHost(s.t, fmt.Sprint("container", n))
	attach(s.bridge, h, "10.244.0.", "fd44::", n)
	return h
}

// firewall puts rules in force on the node, without an agent.
func (s *site) firewall(ranges []api.Range, claims ...api.Claim) *nft.Kernel {
	s.t.Helper()
	k := s.open()
	must(s.t, k.Install(rules(ranges, nil, claims...)))
	return k
}

// open takes charge of the node's table.
func (s *site) open() (k *nft.Kernel) {
	s.t.Helper()
	must(s.t, s.node.Do(func() (err error) {
		k, err = nft.Open(slog.New(slog.NewTextHandler(failOnWrite{s.t}, nil)))
		return err
	}))
	s.t.Cleanup(k.Close)
	return k
}

// failOnWrite takes the log of a firewall, which has nothing to say while all is well.
type failOnWrite struct{ t testing.TB }

func (f failOnWrite) Write(line []byte) (int, error) {
	f.t.Errorf("%s", line)
	return len(line), nil
}

func rules(ranges []api.Range, heldBack api.Spans, claims ...api.Claim) *firewall.Rules {
	r := firewall.NewRules(api.Node{Address: ip(node4)}, ranges, heldBack)
	r.Update(nil, claims)
	return r
}

func newRange(name string, first, last api.HostPort, allow ...api.Source) api.Range {
	return api.Range{Name: name, Ports: api.Spans{{First: first, Last: last}}, Allow: allow}
}

func standardRanges() []api.Range {
	return []api.Range{newRange("game", 7000, 7099, "any"), newRange("tools", 7100, 7199, "10.1.0.0/24", "fd01::/64")}
}

func claim(name, target string, ports ...api.Port) api.Claim {
	c := api.Claim{Name: name, Node: "n1", Ports: ports}
	if target != "" {
		c.TargetAddress = ip(target)
	}
	return c
}

func ip(text string) netip.Addr { return netip.MustParseAddr(text) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serve answers everything sent to the ports, in both protocols, with the
// host's name and the caller's address.
func serve(h *lab.Host, ports ...int) {
	for _, port := range ports {
		serveTCP(h, port)
		serveUDP(h, fmt.Sprint(":", port))
	}
}

func serveTCP(h *lab.Host, port int) net.Listener {
	listener := h.Listen("tcp", fmt.Sprint(":", port))
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer func() { _ = conn.Close() }()
				for buf := make([]byte, 100); ; {
					if _, err := conn.Read(buf); err != nil {
						return
					}
					fmt.Fprintln(conn, h.Name, conn.RemoteAddr())
				}
			}()
		}
	}()
	return listener
}

// serveUDP returns a count of the datagrams that have arrived.
func serveUDP(h *lab.Host, address string) *atomic.Int64 {
	socket, received := h.ListenPacket("udp", address), new(atomic.Int64)
	go func() {
		for buf := make([]byte, 100); ; {
			_, from, err := socket.ReadFrom(buf)
			if err != nil {
				return
			}
			received.Add(1)
			_, _ = socket.WriteTo(fmt.Appendln(nil, h.Name, from), from)
		}
	}()
	return received
}

// silence is how long nothing must come back for a port to count as closed.
const silence = 300 * time.Millisecond

// exchange sends a line and returns the answer.
func exchange(conn net.Conn) (string, error) {
	_ = conn.SetDeadline(time.Now().Add(silence))
	if _, err := conn.Write([]byte("ping\n")); err != nil {
		return "", err
	}
	buf := make([]byte, 4096)
	n, err := conn.Read(buf)
	return string(buf[:n]), err
}

// ask makes one call to a target such as "tcp 10.1.0.1:7000".
func ask(from *lab.Host, target string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), silence)
	defer cancel()
	network, address, _ := strings.Cut(target, " ")
	conn, err := from.Dial(ctx, network, address)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	return exchange(conn)
}

// answers waits until each target gives an answer that starts with want.
func (s *site) answers(from *lab.Host, want string, targets ...string) {
	s.t.Helper()
	for _, target := range targets {
		lab.Eventually(s.t, target+" to answer "+from.Name, func() error {
			got, err := ask(from, target)
			if err == nil && !strings.HasPrefix(got, want) {
				s.t.Fatalf("%s answered %s with %q, want %q", target, from.Name, got, want)
			}
			return err
		})
	}
}

// closed checks that no target answers.
func (s *site) closed(from *lab.Host, targets ...string) {
	s.t.Helper()
	if open := answering(from, targets); len(open) > 0 {
		s.t.Errorf("%s reaches %v", from.Name, open)
	}
}

// closes waits until no target answers.
func (s *site) closes(from *lab.Host, targets ...string) {
	s.t.Helper()
	lab.Eventually(s.t, "ports to close to "+from.Name, func() error {
		if open := answering(from, targets); len(open) > 0 {
			return fmt.Errorf("%v answer", open)
		}
		return nil
	})
}

func answering(from *lab.Host, targets []string) (open []string) {
	var calls sync.WaitGroup
	var mu sync.Mutex
	for _, target := range targets {
		calls.Go(func() {
			if _, err := ask(from, target); err == nil {
				mu.Lock()
				defer mu.Unlock()
				open = append(open, target)
			}
		})
	}
	calls.Wait()
	return open
}

// connect opens a lasting flow, and waits until it has carried an answer.
func (s *site) connect(from *lab.Host, target string) net.Conn {
	s.t.Helper()
	network, address, _ := strings.Cut(target, " ")
	conn, err := from.Dial(s.t.Context(), network, address)
	must(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	s.carries(conn, "")
	return conn
}

// carries waits until a flow brings an answer that starts with want.
func (s *site) carries(conn net.Conn, want string) {
	s.t.Helper()
	lab.Eventually(s.t, "an answer from "+want, func() error {
		got, err := exchange(conn)
		if err == nil && !strings.HasPrefix(got, want) {
			return fmt.Errorf("got %q", got)
		}
		return err
	})
}

// untracked waits until the node tracks no flow that dialled the port.
func (s *site) untracked(port int) {
	s.t.Helper()
	lab.Eventually(s.t, "tracked flows to be cleared", func() error {
		for _, family := range []string{"ipv4", "ipv6"} {
			for _, protocol := range []string{"tcp", "udp"} {
				if out := s.node.Run(lab.Peer(s.t, "conntrack"), "-L", "-f", family, "-p", protocol, "--orig-port-dst", fmt.Sprint(port)); out != "" {
					return fmt.Errorf("left: %s", out)
				}
			}
		}
		return nil
	})
}

// ip runs a command of iproute2's on a host.
func (s *site) ip(h *lab.Host, command string) {
	s.t.Helper()
	h.Run(lab.Peer(s.t, "ip"), strings.Fields(command)...)
}

// nft runs commands on the node.
func (s *site) nft(commands string) string {
	s.t.Helper()
	return s.node.Run(lab.Peer(s.t, "nft"), commands)
}

// awaitEarlyRefusals waits until forbidden sources are refused before connection tracking.
func (s *site) awaitEarlyRefusals() {
	s.t.Helper()
	lab.Eventually(s.t, "early refusals", func() error {
		_, err := s.node.Output(lab.Peer(s.t, "nft"), "list chain inet berth early")
		return err
	})
}
