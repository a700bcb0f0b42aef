//go:build e2e && linux

package chaos_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

const (
	// These lie in the range "others", which allows the office, the crowd and the banned host.
	tunnelPort, sharedPort, feedPort api.HostPort = 7350, 7310, 7320
	flowLimit                                     = 4
	bannedAddress                                 = "10.0.0.103"
	lateBannedAddress                             = "10.0.0.106"
	// bystanderPrefix starts the names of the claims that the model does not track.
	bystanderPrefix = "beside."
)

func otherRanges() []api.Range {
	return []api.Range{{
		Name: "others", Ports: api.Spans{{First: 7300, Last: 7399}}, ManagedBy: api.ManagedByDocker,
		Allow: []api.Source{"10.0.0.100", "10.0.0.105", bannedAddress}, PerSource: api.PerSource{Flows: flowLimit},
	}}
}

// bystanders is the traffic on one node that no fault may cut.
type bystanders struct {
	*site
	node *node
	// calls are TCP connections that last, by name.
	calls map[string]net.Conn
	// feed sends to all who have ever called it. A send that fails would end a plain server.
	feed              net.PacketConn
	listener, visitor net.Conn
	second            bool
}

func echo(listener net.Listener) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		go func() {
			_, _ = io.Copy(conn, conn)
			_ = conn.Close()
		}()
	}
}

func (s *site) ip(h *lab.Host, format string, args ...any) {
	h.Run(lab.Peer(s.t, "ip"), strings.Fields(fmt.Sprintf(format, args...))...)
}

// natRules are those of a CNI plugin, of a stand-in for IPVS, and of Docker.
func (b *bystanders) natRules() {
	b.node.Run(lab.Peer(b.t, "nft"), fmt.Sprintf(`add table ip others
		add chain ip others in { type nat hook prerouting priority -100; }
		add chain ip others out { type nat hook postrouting priority 100; }
		add rule ip others out ip saddr 10.244.0.2 tcp dport 443 masquerade to :%d-%d fully-random
		add rule ip others in ip daddr 10.96.0.50 tcp dport %[1]d dnat to 10.244.0.2:80
		add rule ip others in ip daddr %[3]s tcp dport %d dnat to 10.244.0.2:80`, firstPort, lastPort, b.node.address, sharedPort))
}

func (s *site) addBystanders(n *node) *bystanders {
	b := &bystanders{site: s, node: n, calls: map[string]net.Conn{}}
	for i, h := range []*lab.Host{n.Host, s.world} {
		ends := []string{n.address, "10.0.0.102"}
		s.ip(h, "link add overlay up type vxlan id 1 dstport %d local %s remote %s", tunnelPort, ends[i], ends[1-i])
		s.ip(h, "address add 192.168.99.%d/24 dev overlay", 1+i)
	}
	s.ip(n.Host, "link add kube-ipvs0 type veth peer name unused")
	s.ip(n.Host, "address add 10.96.0.50/32 dev kube-ipvs0")
	s.ip(n.Host, "address add 10.0.0.60/32 dev lo")
	s.world.Route("10.96.0.50/32", n.address)
	go echo(n.Listen("tcp", ":80"))
	go echo(n.container.Listen("tcp", ":80"))
	go echo(s.world.Listen("tcp", ":443"))
	b.natRules()

	for _, c := range []api.Claim{b.container("first", n.address), b.observed("feed", api.Port{HostPort: feedPort, Protocol: api.UDP})} {
		_, err := s.admin.PutClaim(s.t.Context(), c)
		must(s.t, err)
	}
	b.feed = n.ListenPacket("udp4", fmt.Sprint(":", feedPort))
	b.startFeed()
	b.listener, b.visitor = b.dialFeed(s.office), b.dialFeed(s.visitor)
	b.call("a tunnel", s.world, "192.168.99.1:80")
	b.callTranslated()
	return b
}

func (b *bystanders) observed(name string, p api.Port) api.Claim {
	return api.Claim{Name: bystanderPrefix + name, Node: b.node.name, ManagedBy: api.ManagedByDocker, Ports: []api.Port{p}}
}

func (b *bystanders) container(name, address string) api.Claim {
	return b.observed(name, api.Port{HostPort: sharedPort, HostAddress: netip.MustParseAddr(address)})
}

func (b *bystanders) startFeed() {
	callers := make(chan net.Addr)
	go func() {
		defer close(callers)
		for _, from, err := b.feed.ReadFrom(make([]byte, 1)); err == nil; _, from, err = b.feed.ReadFrom(make([]byte, 1)) {
			callers <- from
		}
	}()
	go func() {
		known, tick := map[string]net.Addr{}, time.NewTicker(20*time.Millisecond)
		defer tick.Stop()
		for {
			select {
			case from, more := <-callers:
				if !more {
					return
				}
				known[from.String()] = from
			case <-tick.C:
				for _, to := range known {
					if _, err := b.feed.WriteTo([]byte("x"), to); errors.Is(err, syscall.EPERM) {
						b.t.Errorf("the feed's send failed: %v", err)
					}
				}
			}
		}
	}()
}

func (b *bystanders) dialFeed(from *lab.Host) net.Conn {
	conn, err := from.Dial(b.t.Context(), "udp", fmt.Sprint(b.node.address, ":", feedPort))
	must(b.t, err)
	b.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// hears reports whether the feed reaches a peer now, after the peer has called it.
func hears(peer net.Conn) bool {
	_, _ = peer.Write([]byte("x"))
	for drained := false; !drained; {
		_ = peer.SetReadDeadline(time.Now().Add(time.Millisecond))
		_, err := peer.Read(make([]byte, 1))
		drained = err != nil
	}
	_ = peer.SetReadDeadline(time.Now().Add(250 * time.Millisecond))
	_, err := peer.Read(make([]byte, 1))
	return err == nil
}

func (b *bystanders) awaitHearing(peer net.Conn, want bool) {
	lab.Eventually(b.t, fmt.Sprint(peer.LocalAddr(), " to hear the feed: ", want), func() error {
		if hears(peer) != want {
			return errors.New("not yet")
		}
		return nil
	})
}

func (b *bystanders) call(name string, from *lab.Host, address string) {
	if old := b.calls[name]; old != nil {
		_ = old.Close()
	}
	lab.Eventually(b.t, name+" to connect", func() (err error) {
		ctx, cancel := context.WithTimeout(b.t.Context(), time.Second)
		defer cancel()
		b.calls[name], err = from.Dial(ctx, "tcp", address)
		return err
	})
	conn := b.calls[name]
	b.t.Cleanup(func() { _ = conn.Close() })
}

// callTranslated makes the connections that depend on connection tracking, and so end with a flush of it.
func (b *bystanders) callTranslated() {
	b.call("a Service's caller", b.world, fmt.Sprint("10.96.0.50:", firstPort))
	b.call("a masqueraded caller", b.node.container, "10.0.0.102:443")
	b.call("a container's player", b.office, fmt.Sprint(b.node.address, ":", sharedPort))
}

// letVisitorIn makes a grant that ends during the next faults.
func (b *bystanders) letVisitorIn() {
	grant := api.Grant{Name: "visit", Claim: bystanderPrefix + "feed", From: []api.Source{"10.0.0.104"}, For: api.Duration(3 * time.Second)}
	lab.Eventually(b.t, "the visitor to hear the feed", func() error {
		_, err := b.admin.PutGrant(b.t.Context(), grant)
		if err == nil && !hears(b.visitor) {
			err = errors.New("not yet")
		}
		return err
	})
}

// toggleSecond starts or stops a second container on the first one's number, if the servers answer.
func (b *bystanders) toggleSecond(patience time.Duration) {
	ctx, cancel := context.WithTimeout(b.t.Context(), patience)
	defer cancel()
	if b.second = !b.second; b.second {
		_, _ = b.admin.PutClaim(ctx, b.container("second", "10.0.0.60"))
	} else {
		_ = b.admin.Release(ctx, bystanderPrefix+"second", "")
	}
}

// check runs once the cluster has settled.
func (b *bystanders) check() {
	for name, conn := range b.calls {
		_ = conn.SetDeadline(time.Now().Add(lab.Patience))
		_, writeErr := conn.Write([]byte("x"))
		if _, err := conn.Read(make([]byte, 1)); errors.Join(writeErr, err) != nil {
			b.t.Fatalf("%s lost its connection: %v", name, errors.Join(writeErr, err))
		}
	}
	b.awaitHearing(b.listener, true)
	b.awaitHearing(b.visitor, false)

	var crowd sync.WaitGroup
	var in atomic.Int32
	for range 2 * flowLimit {
		crowd.Go(func() {
			ctx, cancel := context.WithTimeout(b.t.Context(), 250*time.Millisecond)
			defer cancel()
			if conn, err := b.crowd.Dial(ctx, "tcp", fmt.Sprint(b.node.address, ":", sharedPort)); err == nil {
				in.Add(1)
				<-ctx.Done()
				_ = conn.(*net.TCPConn).SetLinger(0)
				_ = conn.Close()
			}
		})
	}
	if crowd.Wait(); in.Load() > flowLimit {
		b.t.Errorf("%d connections of one source passed a limit of %d", in.Load(), flowLimit)
	}
}
