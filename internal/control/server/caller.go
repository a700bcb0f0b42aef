package server

import (
	"context"
	"net"
	"net/http"
	"syscall"
	"time"

	"github.com/berth/berth/internal/control/registry"
)

type (
	peerKey   struct{}
	socketKey struct{}
)

// withConnection lets the requests of a connection find its peer, and for TCP its socket.
func withConnection(ctx context.Context, conn net.Conn) context.Context {
	ctx = context.WithValue(ctx, peerKey{}, PeerAt(conn.LocalAddr(), conn.RemoteAddr()))
	for {
		wrapper, ok := conn.(interface{ NetConn() net.Conn }) // TLS, and the gate
		if !ok {
			break
		}
		conn = wrapper.NetConn()
	}
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return ctx
	}
	socket, err := tcp.SyscallConn()
	if err != nil {
		return ctx // it is closed, and carries no request
	}
	return context.WithValue(ctx, socketKey{}, socket)
}

// trackCaller tells the registry who waits for a call's changes.
//
// A request's context is not enough. net/http cancels it a moment after it finds
// the connection closed, which may be too late for a request that it read from
// that same closed connection.
func (s *Server) trackCaller(rt route, c *call) *registry.Caller {
	if rt.method == http.MethodGet {
		return &registry.Caller{}
	}
	ctx, caller := s.registry.WithCaller(c.r.Context())
	began := time.Now()
	c.r = c.r.WithContext(ctx)
	caller.Urgent = rt.closes()
	if socket, ok := ctx.Value(socketKey{}).(syscall.RawConn); ok {
		caller.Gone = func() error { return checkSocket(socket, began) }
	}
	return caller
}
