// Package relaytest has stand-ins for both ends of a relay: agents that act as
// those of Consul 1.14 and later do, and proxies that subscribe as Envoy does.
package relaytest

import (
	"cmp"
	"context"
	"crypto/tls"
	"maps"
	"net"
	"sync"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/wait"
)

// Unlimited is the cap of a Consul that takes every stream.
const Unlimited = 1 << 30

// Consul is an agent's gRPC port. It negotiates no ALPN, speaks v3 delta only,
// allows a ping every 15 s and 2,048 streams on a connection. A client agent
// serves its own node's proxies. A server also serves those whose node_name
// is their node in the catalog, up to a cap, and drains the streams above it.
type Consul struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer
	// Name is the agent's node. Address stays the same when it is started again.
	Name, Address string

	dc       *Datacenter
	isServer bool
	tls      *tls.Config
	listen   func() net.Listener
	stop     func()

	// The datacenter's lock guards the rest.
	alive, mute bool
	// store is the agent's own copy of the catalog once it is cut off. Until then it has the datacenter's.
	store catalog
	// failure, if set, is its answer to every new stream. Delay comes before any answer.
	failure error
	delay   time.Duration
	// fixedCap is nil while the cap follows the catalog.
	fixedCap *int
	// capped holds the streams that count against the cap.
	capped        map[*session]struct{}
	open, arrived int
}

// StartServer runs a server until the test ends. An empty address means a free loopback port, and nil no TLS.
func (d *Datacenter) StartServer(node, address string, config *tls.Config) *Consul {
	port := HoldPort(d.t, cmp.Or(address, "127.0.0.1:0"))
	return d.start(&Consul{Name: node, Address: port.Address(), listen: port.Listen, tls: config, isServer: true})
}

// StartClient runs a client agent without TLS until the test ends.
func (d *Datacenter) StartClient(node string) *Consul {
	port := HoldPort(d.t, "127.0.0.1:0")
	return d.start(&Consul{Name: node, Address: port.Address(), listen: port.Listen})
}

// StartServerOn runs a server without TLS on a listener. It cannot be started again.
func (d *Datacenter) StartServerOn(node string, l net.Listener) *Consul {
	return d.start(&Consul{Name: node, Address: l.Addr().String(), listen: func() net.Listener { return l }, isServer: true})
}

func (d *Datacenter) start(c *Consul) *Consul {
	c.dc, c.capped = d, map[*session]struct{}{}
	c.Start()
	d.change(func() { d.agents = append(d.agents, c) })
	d.t.Cleanup(c.Kill)
	return c
}

// Start brings a killed agent back.
func (c *Consul) Start() {
	l := c.listen()
	if c.tls != nil {
		l = tls.NewListener(l, c.tls) // gRPC's own TLS would add ALPN
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.MaxConcurrentStreams(2048), grpc.MaxRecvMsgSize(50<<20),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 15 * time.Second}))
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(server, c)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = server.Serve(l) })
	running.Go(func() {
		for wait.For(ctx, c.dc.drainPause()) {
			c.drainOne()
		}
	})
	c.stop = func() {
		cancel()
		server.Stop()
		running.Wait()
	}
	c.dc.change(func() { c.alive = true })
}

// Kill closes the agent's connections, and has new ones cut off.
func (c *Consul) Kill() {
	c.dc.change(func() { c.alive = false })
	c.stop()
}

// Cap fixes how many streams the server takes, whatever the catalog holds.
func (c *Consul) Cap(limit int) { c.dc.change(func() { c.fixedCap = &limit }) }

// Mute has the agent stay silent to new streams, as it does while it waits for a certificate.
func (c *Consul) Mute(mute bool) { c.dc.change(func() { c.mute = mute }) }

// CutOff keeps the agent from Raft, while gossip still finds it alive. It learns of no later proxy, token or update.
func (c *Consul) CutOff() { c.dc.change(func() { c.store = maps.Clone(c.dc.catalog) }) }

// Fail has the agent answer every new stream with a status, as it does when it cannot
// resolve a token (Internal), watch a proxy (Internal, Unknown) or reach a leader (Unavailable).
func (c *Consul) Fail(code codes.Code) {
	c.dc.change(func() { c.failure = status.Error(code, "the agent is sick") })
}

// Delay has the agent wait before it looks at a new stream.
func (c *Consul) Delay(d time.Duration) { c.dc.change(func() { c.delay = d }) }

// known returns what the agent has of the catalog. The caller holds the datacenter's lock.
func (c *Consul) known() catalog {
	if c.store != nil {
		return c.store
	}
	return c.dc.catalog
}

// Streams returns how many streams are open.
func (c *Consul) Streams() int {
	c.dc.mu.Lock()
	defer c.dc.mu.Unlock()
	return c.open
}

// Arrived returns how many streams were ever opened, refused ones too.
func (c *Consul) Arrived() int {
	c.dc.mu.Lock()
	defer c.dc.mu.Unlock()
	return c.arrived
}

func (c *Consul) limit() int {
	if c.fixedCap != nil {
		return *c.fixedCap
	}
	return c.dc.fairCap()
}

func tooManyStreams() error {
	return status.Error(codes.ResourceExhausted, "this server has too many xDS streams open, please try another")
}

func (c *Consul) drainOne() {
	c.dc.mu.Lock()
	defer c.dc.mu.Unlock()
	if len(c.capped) <= c.limit() {
		return
	}
	for s := range c.capped { // in no order
		delete(c.capped, s)
		s.end(tooManyStreams())
		return
	}
}
