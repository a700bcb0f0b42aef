// Package relay places each ADS stream of a node's proxies on an xDS server of
// its own choosing, and keeps the streams spread evenly over the servers.
//
// Messages pass through as bytes, so one relay serves every version and form
// of the protocol, for Berth's servers and for Consul's.
package relay

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/wait"
)

// MaxMessage is the largest message that passes, in either direction.
const MaxMessage = 50 << 20

// DefaultPatience is the default of Timing.Patience.
const DefaultPatience = 5 * time.Second

// Config says where the servers are.
type Config struct {
	// Upstreams are the servers. A name stands for all its addresses.
	Upstreams []Address
	// Discover, if set, is asked again and again for further servers.
	Discover func(context.Context) []Address
	// Prefer, if set, gets every stream that it will take.
	Prefer *Address
	// TLS is used for every server but those on unix sockets or written with
	// http://. If it is nil, loopback is spoken to in plain text, and all other
	// servers are checked against the system's CAs.
	TLS *tls.Config
	// FollowTLS, if set, has the CAs for each new connection, in place of those of TLS.
	FollowTLS pki.Client
	// ConsulNode is put into each proxy's node metadata as node_name, unless it has one.
	ConsulNode string
	// Consul, if set, is asked again and again for the node's name and further
	// servers, and is the preferred server. ConsulNode and Prefer go before it.
	Consul *ConsulAgent
	// Lookup resolves a name. Nil means the system's resolver.
	Lookup func(ctx context.Context, host string) ([]netip.Addr, error)
	Timing Timing
	Log    *slog.Logger
}

// Timing holds the relay's intervals. A zero field means its default.
type Timing struct {
	// Patience is how long a server may stay silent before its first response.
	Patience time.Duration
	// GiveUp is how long a stream is tried on server after server before its proxy gets the error.
	GiveUp time.Duration
	// Rest is how long a server is passed over after a first refusal. Further
	// refusals double that, up to twelve times as long.
	Rest time.Duration
	// Spread is how long a server that joins takes to get its share, and the
	// longest time between two questions to servers that tell their load.
	Spread time.Duration
	// Resolve is how often names are looked up, and Consul is asked.
	// An address that stays out of the answers is given up
	// after twelve times as long.
	Resolve time.Duration
}

func (t Timing) withDefaults() Timing {
	return Timing{
		Patience: cmp.Or(t.Patience, DefaultPatience),
		GiveUp:   cmp.Or(t.GiveUp, 20*time.Second),
		Rest:     cmp.Or(t.Rest, time.Second),
		Spread:   cmp.Or(t.Spread, 10*time.Second),
		Resolve:  cmp.Or(t.Resolve, 5*time.Second),
	}
}

// Relay is an ADS server that answers from other servers. It is a
// prometheus.Collector.
type Relay struct {
	cfg     Config
	pool    *pool
	metrics metrics
	dial    func(context.Context, Address) (net.Conn, error)
	// consul is the last answer of Config.Consul. It is never nil.
	consul atomic.Pointer[consulView]
	// background holds the goroutines that look after the servers.
	background sync.WaitGroup
}

// New returns a relay that does nothing until Serve is called.
func New(cfg Config) *Relay {
	cfg.Timing = cfg.Timing.withDefaults()
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	if cfg.Lookup == nil {
		cfg.Lookup = func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		}
	}
	r := &Relay{cfg: cfg, pool: newPool(cfg.Timing), metrics: newMetrics(), dial: dialSocket}
	r.consul.Store(&consulView{})
	return r
}

// Serve relays the streams that arrive on l until ctx ends, and closes l.
func (r *Relay) Serve(ctx context.Context, l net.Listener) error {
	server := grpc.NewServer(
		grpc.ForceServerCodecV2(verbatim{}),
		grpc.UnknownServiceHandler(r.handle),
		grpc.MaxRecvMsgSize(MaxMessage),
		// Most connections carry one quiet stream, so buffers would be most of their cost.
		grpc.ReadBufferSize(0),
		xds.AcceptPings(),
		grpc.WaitForHandlers(true),
	)
	defer r.background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r.background.Go(func() {
		<-ctx.Done()
		server.Stop()
	})
	// The first streams must find all servers known, or they would crowd on one.
	r.resolve(ctx)
	r.background.Go(func() {
		for wait.For(ctx, wait.Jitter(r.resolveInterval())) {
			r.resolve(ctx)
		}
	})
	r.background.Go(func() { r.level(ctx) })
	if err := server.Serve(l); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
		return fmt.Errorf("relaying on %s: %w", l.Addr(), err)
	}
	return nil
}
