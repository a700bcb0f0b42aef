package relay

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/wait"
)

// survey is one stream, and the servers that it could be on.
type survey struct {
	stream  *stream
	sample  request
	from    *server
	servers []*server
	// among is how many streams it was drawn from.
	among int
}

// level evens out what no relay can by itself: the streams that are left over
// after its own even split. It needs servers that tell their load, and returns
// when ctx ends.
func (r *Relay) level(ctx context.Context) {
	for delay := r.cfg.Timing.Spread; wait.For(ctx, wait.Jitter(delay)); {
		delay = r.cfg.Timing.Spread
		s, ok := r.pool.draw()
		if !ok {
			continue
		}
		if to, chance := r.pool.lighter(s, r.askLoads(ctx, s)); to != nil {
			if delay /= 4; rand.Float64() < chance {
				r.carryOut(ctx, move{stream: s.stream, from: s.from, to: to})
			}
		}
	}
}

// draw picks a stream at random, unless the relay's own split is still moving.
func (p *pool) draw() (survey, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var drawn survey
	now := time.Now()
	for _, s := range p.servers {
		if s.preferred || !s.usable(now) {
			continue
		}
		if len(s.awaited) > 0 || s.owed && !s.wasFull {
			return drawn, false
		}
		drawn.servers = append(drawn.servers, s)
		for st := range s.streams {
			if st.sample == nil || st.pinned || !st.movable {
				continue
			}
			if drawn.among++; rand.N(drawn.among) == 0 {
				drawn.stream, drawn.sample, drawn.from = st, st.sample, s
			}
		}
	}
	return drawn, drawn.stream != nil && len(drawn.servers) > 1
}

// askLoads asks in the stream's own name, so a server that answers would also
// serve it. One that is slow is left out, or the others' answers would be stale.
func (r *Relay) askLoads(ctx context.Context, s survey) map[*server]xds.Load {
	ctx, cancel := context.WithTimeout(metadata.NewOutgoingContext(ctx, s.stream.header), r.cfg.Timing.Spread/10)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, xds.AskLoadHeader, "true")
	var (
		asking sync.WaitGroup
		mu     sync.Mutex
		loads  = map[*server]xds.Load{}
	)
	for _, to := range s.servers {
		asking.Go(func() {
			question, err := to.first.open(ctx, s.stream.dialect)
			if err != nil {
				return
			}
			_ = question.SendMsg(s.sample) // a failure leaves the header empty
			header, _ := question.Header()
			if load, ok := xds.TakeLoad(header); ok {
				mu.Lock()
				defer mu.Unlock()
				loads[to] = load
			}
		})
	}
	asking.Wait()
	return loads
}

// lighter returns the server on which the stream would be better off, if any,
// and the chance with which it should go. Every relay sees the same loads, so
// the chance is such that together they move just the excess. A move never
// makes this relay's own split less even, and a gap within a tenth of the mean
// is left alone: that is why moves end.
func (p *pool) lighter(s survey, loads map[*server]xds.Load) (to *server, chance float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	total, count := 0, 0
	for _, other := range s.servers {
		load, known := loads[other]
		if !known || load.Full && other != s.from {
			continue
		}
		total, count = total+load.Streams, count+1
		if other.load() < s.from.load() && (to == nil || load.Streams < loads[to].Streams) {
			to = other
		}
	}
	here := loads[s.from].Streams
	if to == nil || here*count <= total || here-loads[to].Streams <= max(1, total/count/10) {
		return nil, 0
	}
	excess := float64(here) - float64(total)/float64(count)
	return to, excess / float64(here) * float64(s.among)
}
