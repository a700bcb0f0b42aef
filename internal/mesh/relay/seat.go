package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/wait"
)

// search is one stream's hunt for a server. It goes in rounds, in each of which every server is asked.
type search struct {
	relay    *Relay
	stream   *stream
	patience time.Duration
	// mayConnect allows a new connection to each address, once the first round has failed.
	mayConnect bool
	// askAsNew hides what the proxy already has, once a server has been silent.
	askAsNew bool
	// silentOn holds the connections that were silent in the last round. They sit out the next.
	silentOn map[*connection]bool
	// last is the latest refusal.
	last error
}

// seat tries server after server until one responds. The proxy sees none of it.
func (r *Relay) seat(ctx context.Context, st *stream) (*link, error) {
	s := &search{relay: r, stream: st, patience: r.cfg.Timing.Patience, silentOn: map[*connection]bool{}}
	for round, began := 0, time.Now(); ; round++ {
		// After the first round, a load balancer has had its chance to pick another server.
		if l, verdict := s.round(ctx); l != nil || verdict != nil && s.mayConnect {
			return l, verdict
		}
		s.mayConnect = true
		if len(s.silentOn) > 0 {
			s.patience, s.askAsNew = 2*s.patience, true
		}
		if time.Since(began) >= r.cfg.Timing.GiveUp || !wait.For(ctx, wait.Backoff(round, r.cfg.Timing.Rest/8, 4*r.cfg.Timing.Rest)) {
			break
		}
	}
	why := s.whyNone()
	if ctx.Err() == nil {
		r.cfg.Log.Warn("no server took a stream", "error", why)
	}
	return nil, status.Errorf(codes.Unavailable, "no xDS server took the stream; %v", why)
}

func (s *search) whyNone() error {
	switch node := s.relay.consulNode(); {
	case s.last == nil:
		return s.relay.pool.whyNone()
	case !errors.Is(s.last, errSilent) || s.relay.cfg.Discover != nil:
		return s.last
	case node == "":
		return fmt.Errorf("%w (a Consul server stays silent to another node's proxy without --consul or --consul-node)", s.last)
	default:
		return fmt.Errorf("%w (Consul stays silent unless its catalog has the proxy on node %q; run berth relay check)", s.last, node)
	}
}

// round asks each server. If all reject the stream, the verdict is the first one's.
func (s *search) round(ctx context.Context) (l *link, verdict error) {
	r, tried, triedConnections := s.relay, map[*server]bool{}, s.silentOn
	s.silentOn = map[*connection]bool{}
	// A failure may be about this proxy alone, as when its token is wrong, or Consul cannot
	// render its configuration. It is a server's fault only if another has an answer.
	suspects, undecided := map[*server]error{}, false
	for to := r.pool.place(s.stream, tried); to != nil; to = r.pool.place(s.stream, tried) {
		l, err := s.ask(ctx, to, triedConnections)
		if l != nil {
			for other, err := range suspects {
				r.blame(other, err)
			}
			return l, nil
		}
		r.pool.remove(s.stream, to)
		if tried[to] = true; err == nil {
			continue
		}
		s.last = &refusal{to.name, err}
		if ctx.Err() != nil {
			return nil, nil
		}
		if verdict, undecided = cmp.Or(verdict, err), undecided || reasonOf(err) != rejected; reasonOf(err) == full {
			r.blame(to, err)
		} else {
			suspects[to] = err
		}
	}
	if undecided {
		return nil, nil
	}
	return nil, verdict
}

// ask tries the connections to one address. Both results are nil if there was none to try.
func (s *search) ask(ctx context.Context, to *server, tried map[*connection]bool) (l *link, err error) {
	askAsNew := s.askAsNew // a replay may outlast its round
	send := func(ctx context.Context, to grpc.ClientStream) {
		s.stream.requests.replay(ctx, to, func(req request) request {
			if askAsNew {
				req = s.stream.fresh(req)
			}
			return s.stream.named(req, s.relay.consulNode())
		})
	}
	for {
		c, added := to.take(tried, s.mayConnect)
		if c == nil {
			return nil, err
		}
		tried[c] = true
		l, err = s.stream.dial(ctx, to, c, s.patience, send)
		wasSilent := errors.Is(err, errSilent)
		if wasSilent {
			s.silentOn[c] = true
		}
		if added || err == nil || wasSilent {
			return l, err
		}
	}
}

// blame counts a refusal against a server.
func (r *Relay) blame(s *server, err error) {
	r.metrics.refusals.WithLabelValues(s.name, string(reasonOf(err))).Inc()
	r.passOver(s, err)
}

func (r *Relay) passOver(s *server, err error) {
	if first := r.pool.rest(s, reasonOf(err) == full); first {
		r.cfg.Log.Warn("passing over an xDS server for now", "error", &refusal{s.name, err})
	}
}
