package xds

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/gate"
)

// firstRequestWithin is how long a stream may stay open without saying who it is.
const firstRequestWithin = 30 * time.Second

// streamBytes is about what a stream takes while it waits for its first request.
const streamBytes = 16 << 10

// replayed is a stream whose first request has been read, and is read again.
type replayed[Request, Response any] struct {
	grpc.BidiStreamingServer[Request, Response]
	first *Request
}

func (r *replayed[Request, Response]) Recv() (*Request, error) {
	if first := r.first; first != nil {
		r.first = nil
		return first, nil
	}
	return r.BidiStreamingServer.Recv()
}

// peek waits for the first request, which alone says who the client is. Decoded,
// a request can take many times its size, so a large one is decoded only
// for a client whose header has a valid token.
func peek[Request, Response any, Message interface {
	*Request
	proto.Message
}](s *Server, stream grpc.BidiStreamingServer[Request, Response]) (*replayed[Request, Response], error) {
	// A header's token is looked at first, so that what its holder sends counts against no bound on unknown callers.
	caller := newStream(stream.Context(), nil)
	if caller.secret != "" {
		_, _ = s.cfg.Authenticate(caller.secret, caller.local, caller.remote) // a wrong one is refused later
	}
	gate.Charge(caller.remote, streamBytes)
	data, err := receiveBytes(stream)
	if err != nil {
		return nil, err
	}
	if len(data) > api.MaxRequestBytes {
		if _, err := s.check(caller); err != nil {
			refusal := status.Convert(err)
			return nil, status.Errorf(refusal.Code(), "a first request of more than %d MiB needs a token in the authorization header: %s", api.MaxRequestBytes>>20, refusal.Message())
		}
	}
	first := new(Request)
	if err := proto.Unmarshal(data, Message(first)); err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the first request cannot be read: %v", err)
	}
	return &replayed[Request, Response]{stream, first}, nil
}

// receiveBytes returns a stream's first message as it was sent.
func receiveBytes(stream grpc.ServerStream) ([]byte, error) {
	var message emptypb.Empty // knows no field, and so keeps them all as bytes
	received := make(chan error, 1)
	go func() { received <- stream.RecvMsg(&message) }() // the handler's return ends this
	select {
	case err := <-received:
		return message.ProtoReflect().GetUnknown(), err
	case <-time.After(firstRequestWithin):
		return nil, status.Errorf(codes.DeadlineExceeded, "no request came within %s", firstRequestWithin)
	}
}
