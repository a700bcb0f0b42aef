// Package dns serves endpoints as SRV, A and AAAA records. It is authoritative
// for its zone and never recurses.
package dns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/internal/discovery"
)

// maxConnections keeps idle TCP clients, who need no token, from using up the
// file descriptors of the API.
const maxConnections = 512

// Listener is one address, bound in both UDP and TCP.
type Listener struct {
	udp net.PacketConn
	tcp net.Listener
}

// Listen binds address. Port 0 picks a number that is free in both protocols.
func Listen(address string) (*Listener, error) {
	_, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	for tries := 1; ; tries++ {
		tcp, err := net.Listen("tcp", address)
		if err != nil {
			return nil, err
		}
		udp, err := net.ListenPacket("udp", tcp.Addr().String())
		if err == nil {
			return &Listener{udp, tcp}, nil
		}
		_ = tcp.Close()
		if port != "0" || tries == 20 {
			return nil, err
		}
	}
}

// Addr returns the bound address.
func (l *Listener) Addr() net.Addr { return l.tcp.Addr() }

// Close frees the address.
func (l *Listener) Close() error { return errors.Join(l.udp.Close(), l.tcp.Close()) }

// Serve answers queries on l until ctx ends, and closes l.
func Serve(ctx context.Context, l *Listener, src discovery.Source) error {
	z := &zone{src: src, changes: discovery.Follow(src)}
	defer z.changes.Close()
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		_ = w.WriteMsg(z.answer(query, w.LocalAddr().Network() == "tcp")) // a client that misses it asks again
	})
	group, running := errgroup.WithContext(ctx)
	for _, server := range []*dns.Server{
		{PacketConn: l.udp, Handler: handler, UDPSize: dns.DefaultMsgSize},
		{Listener: netutil.LimitListener(l.tcp, maxConnections), Handler: handler},
	} {
		server.NotifyStartedFunc = func() { context.AfterFunc(running, func() { shutDown(server) }) }
		group.Go(server.ActivateAndServe)
	}
	err := group.Wait()
	_ = l.Close() // already closed, unless a server failed to start
	if err != nil {
		return fmt.Errorf("serving DNS on %s: %w", l.Addr(), err)
	}
	return nil
}

func shutDown(server *dns.Server) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = server.ShutdownContext(ctx) // it closes the sockets in any case
}
