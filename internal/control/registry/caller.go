package registry

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"golang.org/x/sync/singleflight"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/wait"
)

// A change whose caller has given up must not land afterwards, even if this
// server was frozen while it held the change. Two things see to that. The
// caller is checked right before each commit is sent. And each commit is
// conditional on the fences, keys that other servers rewrite, so one that was
// held up after the check fails, and its callers are checked again.

// Caller is whoever waits for a change. A context without one stands for the
// server itself.
type Caller struct {
	// Name is that of the caller's token. Callers take turns by name.
	Name string
	// Urgent puts the change ahead of others, as for a release.
	Urgent bool
	// DryRun has each change decided and answered as usual, but not committed.
	DryRun bool
	// Gone, if set, returns an error once the caller may have stopped waiting.
	Gone func() error
}

// visit is one request of a caller.
type visit struct {
	Caller
	began time.Time
	// gaveUp is the revision of gaveUpKey when the request began.
	gaveUp int64
}

type visitKey struct{}

// WithCaller returns the context for the changes of a request that begins now.
// It may fill in the caller's name until it makes the first.
func (r *Registry) WithCaller(ctx context.Context) (context.Context, *Caller) {
	v := &visit{}
	r.View(func(s *ledger.State) { v.gaveUp = s.MetaCondition(gaveUpKey()).Revision })
	v.began = time.Now()
	return context.WithValue(ctx, visitKey{}, v), &v.Caller
}

func visitOf(ctx context.Context) *visit {
	if v, ok := ctx.Value(visitKey{}).(*visit); ok {
		return v
	}
	return &visit{}
}

// SoonestGiveUp is about the least time after which a client leaves a server
// that does not answer.
const SoonestGiveUp = 900 * time.Millisecond

var errPerhapsGivenUp = errors.New("the request has been waiting, and its token has told another server that it gave up on one; send it again")

// abandoned returns why a change must not be committed any more, or nil. Call
// it after reading the fences that the commit will be conditional on.
func (r *Registry) abandoned(ctx context.Context) error {
	v := visitOf(ctx)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case v.Gone == nil:
		return nil
	case time.Since(v.began) > SoonestGiveUp && r.lastGaveUp(v.Name) > v.gaveUp:
		// A proxy may keep the connection of a caller who has gone.
		return errPerhapsGivenUp
	}
	return v.Gone()
}

// gaveUpKey is rewritten, with their tokens' names, when callers say that they gave up on a request.
func gaveUpKey() ledger.Key { return ledger.Key{Kind: ledger.KindMeta, Name: "gave-up"} }

// giveUps has the revisions at which gaveUpKey was written. The registry's mu guards it.
type giveUps struct {
	byName map[string]int64
	// unseen is the last before the state was loaded, which may have been anybody's.
	unseen int64
}

func (g *giveUps) observe(record ledger.Record) {
	var names []string
	if record.Key == gaveUpKey() && json.Unmarshal(record.Value, &names) == nil {
		for _, name := range names {
			g.byName[name] = record.Revision
		}
	}
}

func (r *Registry) lastGaveUp(name string) int64 {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return max(r.giveUps.unseen, r.giveUps.byName[name])
}

// fences are the conditions that stop a commit which has been held up.
type fences struct {
	gaveUp ledger.Condition
	// announced fails within seconds, for callers who do not say that they gave up.
	announced ledger.Condition
	// unanswered fails once a server has stopped waiting for the reply to a commit.
	unanswered ledger.Condition
}

func fencesOf(s *ledger.State) fences {
	return fences{gaveUp: s.MetaCondition(gaveUpKey()), announced: s.MetaCondition(serverKey()), unanswered: s.MetaCondition(unansweredKey())}
}

func (f fences) conditions() []ledger.Condition {
	return []ledger.Condition{f.gaveUp, f.announced, f.unanswered}
}

// fenceEvery limits how often this server rewrites gaveUpKey, since each time
// makes the commits that are under way start again.
const fenceEvery = 200 * time.Millisecond

// fencer lets all who ask at about one time share a rewrite.
type fencer struct {
	rounds singleflight.Group
	mu     sync.Mutex // held during a round
	last   time.Time
	// names is the set of tokens that the next rewrite is for.
	names sync.Map
}

// Fence returns once no server can commit what it decided before the call,
// and each will drop the changes of this token that have been waiting.
func (r *Registry) Fence(ctx context.Context, token string) error {
	if r.Writable() != nil {
		return nil // nothing that opens a port or takes one can land
	}
	f := &r.fencer
	f.names.Store(token, true)
	round := f.rounds.DoChan("", func() (any, error) {
		ctx := context.Background() // the round outlives any one caller; Patience bounds it
		f.mu.Lock()
		defer f.mu.Unlock()
		wait.For(ctx, time.Until(f.last.Add(fenceEvery)))
		f.rounds.Forget("") // whoever asks from here on needs a later write
		var names []string
		for name := range f.names.Range {
			f.names.Delete(name)
			names = append(names, name.(string))
		}
		err := r.broadcast(ctx, gaveUpKey(), names)
		for i := 0; err != nil && i < len(names); i++ {
			f.names.Store(names[i], true) // its caller may be waiting for the next round
		}
		f.last = time.Now()
		return nil, err
	})
	select {
	case result := <-round:
		if result.Err != nil {
			return unavailable("cannot cancel the request that was given up: %v", result.Err)
		}
		return nil
	case <-ctx.Done():
		return unavailable("the request ended: %v", ctx.Err())
	}
}
