package relay

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/internal/wait"
)

// awaitMoved is how long a moved stream's place is kept for its proxy's return.
const awaitMoved = 30 * time.Second

// standing is what the pool knows of a server. The pool's lock guards it.
type standing struct {
	streams map[*stream]struct{}
	// awaited holds a deadline for each stream that was ended in order to come here.
	awaited []time.Time
	// listed is when the server was last among the configured or resolved ones.
	listed time.Time
	// down is set while it cannot be connected to, and retired once it is no longer listed.
	down, retired bool
	// After a refusal it is passed over until restUntil, for longer with each strike.
	restUntil time.Time
	strikes   int
	// owed is set from when it joins, returns or refuses until it has its share.
	owed bool
	// doubted has it asked before a stream is ended for it: once, or each time if it was full.
	doubted, wasFull bool
}

func (s *standing) load() int { return len(s.streams) + len(s.awaited) }

func (s *standing) usable(now time.Time) bool {
	return !s.down && !s.retired && !now.Before(s.restUntil)
}

// pool decides which stream belongs on which server.
//
// Each relay ranks the servers in a random order of its own, and deals its
// streams out in that order. So the streams that are left over after an even
// split, which in a small relay are all of them, fall evenly across relays.
// Where servers tell their load, the leftovers are evened out too; see [Relay.level].
type pool struct {
	timing Timing
	seed   maphash.Seed

	mu      sync.Mutex
	servers []*server // by rank
	// problem is why the last lookup failed, if it did.
	problem error
}

func newPool(timing Timing) *pool { return &pool{timing: timing, seed: maphash.MakeSeed()} }

// relist notes that a server is listed, and reports whether it is known.
func (p *pool) relist(name string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.servers, func(s *server) bool { return s.name == name })
	if i >= 0 {
		s := p.servers[i]
		s.listed, s.owed, s.retired = time.Now(), s.owed || s.retired, false
	}
	return i >= 0
}

func (p *pool) add(s *server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s.standing = standing{streams: map[*stream]struct{}{}, listed: time.Now(), owed: true, doubted: true}
	p.servers = append(p.servers, s)
	slices.SortFunc(p.servers, func(a, b *server) int {
		return cmp.Compare(maphash.String(p.seed, a.name), maphash.String(p.seed, b.name))
	})
}

// retireUnlisted ends a round of lookups that began at the given time. Some
// DNS servers answer with only a few of a name's addresses, so one absence
// retires only a server that is down too; and a failed lookup retires none.
func (p *pool) retireUnlisted(began time.Time, problem error) (newProblem bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	newProblem, p.problem = problem != nil && p.problem == nil, problem
	for _, s := range p.servers {
		if absent := began.Sub(s.listed); problem == nil && absent > 0 && (s.down || absent > 12*p.timing.Resolve) {
			s.retired = true
		}
	}
	return newProblem
}

// dropIfDone forgets a retired server that has no streams left.
func (p *pool) dropIfDone(s *server) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	done := s.retired && len(s.streams) == 0
	if done {
		p.servers = slices.DeleteFunc(p.servers, func(other *server) bool { return other == s })
	}
	return done
}

// setDown notes whether a server can be connected to, and reports whether that is news.
func (p *pool) setDown(s *server, down bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.down == down {
		return false
	}
	s.down, s.owed, s.doubted, s.wasFull = down, true, true, false
	s.awaited, s.restUntil, s.strikes = nil, time.Time{}, 0
	return true
}

// needed reports whether streams may be placed on s, so that it is worth a connection.
func (p *pool) needed(s *server) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	return s.preferred || !slices.ContainsFunc(p.servers, func(other *server) bool { return other.preferred && other.usable(now) })
}

// rest has a server passed over for a while, and reports whether this is its first strike.
func (p *pool) rest(s *server, isFull bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	s.awaited, s.owed, s.doubted, s.wasFull = nil, true, true, s.wasFull || isFull
	now := time.Now()
	if now.Before(s.restUntil) {
		return false
	}
	s.restUntil = now.Add(wait.Backoff(s.strikes, p.timing.Rest, 12*p.timing.Rest))
	s.strikes++
	return s.strikes == 1
}

// place puts a stream on the best server that it has not tried, if there is one.
func (p *pool) place(st *stream, tried map[*server]bool) *server {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	// A resting server comes last, but is better than none. A preferred one is
	// always asked, since a stream that went elsewhere would have to move later.
	cost := func(s *server) []int {
		return []int{oneIf(!s.preferred), oneIf(!s.usable(now)), oneIf(len(s.awaited) == 0), s.load()}
	}
	var best *server
	for _, s := range p.servers {
		if !tried[s] && !s.down && !s.retired && (best == nil || slices.Compare(cost(s), cost(best)) < 0) {
			best = s
		}
	}
	if best != nil {
		best.streams[st] = struct{}{}
		best.awaited = best.awaited[min(1, len(best.awaited)):]
	}
	return best
}

func oneIf(b bool) int {
	if b {
		return 1
	}
	return 0
}

func (p *pool) remove(st *stream, from *server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(from.streams, st)
}

func (p *pool) answered(st *stream, sample request, told bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	st.answered, st.sample, st.movable = true, sample, told
}

// whyNone says why no server could even be asked.
func (p *pool) whyNone() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.servers) == 0 {
		return cmp.Or(p.problem, errors.New("no server is known yet"))
	}
	names := make([]string, len(p.servers))
	for i, s := range p.servers {
		names[i] = s.name
	}
	return fmt.Errorf("cannot connect to %s", strings.Join(names, ", "))
}

// serverReport is one server's line in the metrics.
type serverReport struct {
	name    string
	streams int
	up      bool
}

func (p *pool) report() []serverReport {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := make([]serverReport, len(p.servers))
	for i, s := range p.servers {
		all[i] = serverReport{name: s.name, up: !s.down}
		for st := range s.streams {
			all[i].streams += oneIf(st.answered)
		}
	}
	return all
}
