package relay

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/discovery/xds"
)

// firstRequestWithin is how long a proxy may keep a stream open without a request.
const firstRequestWithin = time.Minute

// stream is one proxy's stream.
type stream struct {
	dialect
	proxy grpc.ServerStream
	// header is the proxy's own metadata, with its token.
	header   metadata.MD
	requests *requests
	// end closes the stream with a gRPC status.
	end context.CancelCauseFunc

	// The pool's lock guards the rest.

	// sample is set with the first response, as is answered.
	sample   request
	answered bool
	// movable is set on Berth's servers. Each Consul agent gives a proxy a
	// certificate of its own, and Envoy drains its connections when that changes.
	movable bool
	// pinned keeps a stream where it is, since another server refused its token.
	pinned bool
}

// handle serves one stream, from the proxy's first request to its end.
func (r *Relay) handle(_ any, proxy grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(proxy)
	d, ok := dialectOf(method)
	if !ok {
		return status.Errorf(codes.Unimplemented, "the relay passes on ADS streams only, not %.200s", method)
	}
	ctx, end := context.WithCancelCause(proxy.Context())
	defer end(nil)
	s := &stream{dialect: d, proxy: proxy, end: end, requests: newRequests()}
	s.header, _ = metadata.FromIncomingContext(ctx)
	s.header.Delete("grpc-accept-encoding") // compression is agreed hop by hop
	s.header.Delete(xds.AskLoadHeader)      // the answer would read as a refusal
	go s.read(ctx)
	select {
	case <-s.requests.begun:
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(firstRequestWithin):
		return status.Errorf(codes.DeadlineExceeded, "no request came within %s", firstRequestWithin)
	}
	link, err := r.seat(ctx, s)
	if err == nil {
		err = r.forward(s, link)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// read passes the proxy's requests on until it has no more.
func (s *stream) read(ctx context.Context) {
	for s.requests.awaitRoom(ctx) {
		var req request
		if err := s.proxy.RecvMsg(&req); errors.Is(err, io.EOF) {
			if !s.requests.finish() {
				s.end(status.Error(codes.InvalidArgument, "the stream ended before its first request"))
			}
			return
		} else if err != nil {
			s.end(err)
			return
		}
		s.requests.add(req)
	}
}

// link is a stream's leg to one server.
type link struct {
	grpc.ClientStream
	server *server
	// close is called once.
	close func()
	// next is the response that was received last.
	next response
}

// dial opens a stream with the proxy's metadata, has send write to it, and
// waits for the first response. It releases c when the link is closed, or on failure.
func (s *stream) dial(ctx context.Context, to *server, c *connection, patience time.Duration, send func(context.Context, grpc.ClientStream)) (*link, error) {
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(ctx, s.header))
	timer := time.AfterFunc(patience, cancel)
	l := &link{server: to, close: func() {
		cancel()
		to.release(c)
	}}
	var err error
	if l.ClientStream, err = c.open(ctx, s.dialect); err == nil {
		go send(ctx, l.ClientStream)
		err = l.RecvMsg(&l.next)
	}
	if !timer.Stop() && !refusedToken(err) {
		err = errSilent
	}
	if err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

// sampleAt puts one request to a server in the stream's name, and waits for the response.
func (s *stream) sampleAt(ctx context.Context, to *server, patience time.Duration, sample request) (*link, error) {
	c, _ := to.take(nil, false)
	if c == nil {
		return nil, status.Error(codes.Unavailable, "its connections have no room for a stream")
	}
	return s.dial(ctx, to, c, patience, func(_ context.Context, to grpc.ClientStream) {
		_ = to.SendMsg(sample) // dial learns why the stream ended
	})
}

// forward passes responses on until the stream ends. From the first of them
// on, the proxy's state is tied to this server, so nothing can be replayed.
func (r *Relay) forward(s *stream, l *link) error {
	defer l.close()
	defer r.pool.remove(s, l.server)
	header, _ := l.Header() // it came before the first response
	header.Delete("grpc-accept-encoding")
	_, told := xds.TakeLoad(header)
	r.pool.answered(s, s.dialect.sample(s.named(s.requests.settle(), r.consulNode())), told)
	_ = s.proxy.SetHeader(header) // this fails only once headers have been sent
	var err error
	for err == nil {
		if err := s.proxy.SendMsg(&l.next); err != nil {
			return err
		}
		err = l.RecvMsg(&l.next)
	}
	s.proxy.SetTrailer(l.Trailer())
	if errors.Is(err, io.EOF) {
		return nil
	}
	// Consul's Unavailable is about one proxy, and a lost connection is noticed by
	// itself. A preferred server may be a relay that is moving the stream; if it
	// is full, it will say so again.
	if reason := reasonOf(err); (reason == full || told && reason != rejected) && !l.server.preferred {
		r.passOver(l.server, err)
	}
	return err
}
