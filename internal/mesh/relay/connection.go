package relay

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	expcredentials "google.golang.org/grpc/experimental/credentials"
	"google.golang.org/grpc/keepalive"
)

const (
	// pingEvery is twice the least pause that Consul allows. It allows no ping
	// at all on a connection without streams.
	pingEvery = 30 * time.Second
	// streamsPerConnection is below Consul's 2,048, past which a stream would wait for ever.
	streamsPerConnection = 2000
)

// route says how to reach one address of a server.
type route struct {
	at    Address
	creds credentials.TransportCredentials
	// authority is the name that the server's certificate must hold.
	authority string
}

// route returns how to speak to the address at, which was listed as a.
func (r *Relay) route(a, at Address) route {
	if at.Path != "" {
		return route{at, insecure.NewCredentials(), "localhost"}
	}
	if at.local() && (a.Scheme == "http" || a.Scheme == "" && r.cfg.TLS == nil) {
		return route{at, insecure.NewCredentials(), a.String()}
	}
	config := cmp.Or(r.cfg.TLS, &tls.Config{MinVersion: tls.VersionTLS12}).Clone()
	config.ServerName = cmp.Or(a.serverName, config.ServerName)
	// Consul's gRPC port negotiates no ALPN, which gRPC's usual credentials insist on.
	creds := expcredentials.NewTLSWithALPNDisabled(config)
	if r.cfg.FollowTLS != nil {
		creds = r.cfg.FollowTLS.Credentials(func(current *tls.Config) credentials.TransportCredentials {
			next := config.Clone()
			next.RootCAs = current.RootCAs
			return expcredentials.NewTLSWithALPNDisabled(next)
		})
	}
	return route{at, creds, cmp.Or(config.ServerName, a.String())}
}

func dialSocket(ctx context.Context, at Address) (net.Conn, error) {
	if at.Path != "" {
		return new(net.Dialer).DialContext(ctx, "unix", at.Path)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", at.String())
}

// connection leads to whichever server is behind an address. It dials at its first use.
type connection struct {
	// V2 streams go without pings, since the servers that speak v2 hang up on them.
	v3, v2 *grpc.ClientConn
	// streams counts those that are open or being tried. The lock of connections guards it.
	streams int
}

func (r *Relay) connect(to route) (c *connection, err error) {
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(to.creds),
		grpc.WithAuthority(to.authority),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return r.dial(ctx, to.at) }),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(verbatim{}), grpc.MaxCallRecvMsgSize(MaxMessage)),
		grpc.WithDisableRetry(),
		grpc.WithIdleTimeout(0),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: r.cfg.Timing.Rest / 4, Multiplier: 1.6, Jitter: 0.4, MaxDelay: 4 * r.cfg.Timing.Rest},
			MinConnectTimeout: max(r.cfg.Timing.Patience, DefaultPatience),
		}),
	}
	c = &connection{}
	if c.v2, err = grpc.NewClient("passthrough:///server", options...); err != nil {
		return nil, err
	}
	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingEvery, Timeout: 10 * time.Second})
	if c.v3, err = grpc.NewClient("passthrough:///server", append(options, pings)...); err != nil {
		return nil, errors.Join(err, c.v2.Close())
	}
	return c, nil
}

func (c *connection) open(ctx context.Context, d dialect) (grpc.ClientStream, error) {
	conn := c.v3
	if d.v2 {
		conn = c.v2
	}
	return conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, d.method)
}

func (c *connection) close() {
	_, _ = c.v3.Close(), c.v2.Close() // these fail only when closed twice
}

// connections are those to one address. A load balancer there gives each to a
// server of its own choosing, so a stream that one refused may be taken on another.
//
// A further connection is made only for a stream that all others have refused,
// and lasts only while it has streams. So there is about one for each server.
type connections struct {
	// first always stays, and shows whether the address is up.
	first   *connection
	connect func() (*connection, error)
	// pause is the least time between two further connections, so that servers
	// that are all full are not flooded with handshakes.
	pause time.Duration

	mu       sync.Mutex
	further  []*connection
	lastMade time.Time
}

// take returns the connection with the fewest streams among those not tried, or
// nil. It adds one if mayAdd is set, or if a connection has no room. Release undoes it.
func (cs *connections) take(tried map[*connection]bool, mayAdd bool) (best *connection, added bool) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for _, c := range append([]*connection{cs.first}, cs.further...) {
		if c.streams >= streamsPerConnection {
			mayAdd = true
		} else if !tried[c] && (best == nil || c.streams < best.streams) {
			best = c
		}
	}
	if added = best == nil; added {
		if !mayAdd || time.Since(cs.lastMade) < cs.pause {
			return nil, false
		}
		made, err := cs.connect()
		if err != nil { // it would have failed for the first too
			return nil, false
		}
		best, cs.further, cs.lastMade = made, append(cs.further, made), time.Now()
	}
	best.streams++
	return best, added
}

func (cs *connections) release(c *connection) {
	cs.mu.Lock()
	c.streams--
	unused := c.streams == 0 && c != cs.first
	if unused {
		cs.further = slices.DeleteFunc(cs.further, func(other *connection) bool { return other == c })
	}
	cs.mu.Unlock()
	if unused {
		c.close()
	}
}
