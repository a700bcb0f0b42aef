package registry

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/wait"
)

// The state cannot tell whether a commit without a reply has landed, since
// others may have undone it by now. So each commit carries an ID, and the
// mirror, which sees every commit, notes what the one with that ID wrote.

// errUnknownOutcome marks a commit that may have landed. Its requests must not be decided again.
var errUnknownOutcome = errors.New("the store did not confirm the commit")

// receipt is what the mirror has seen of one commit.
type receipt struct {
	// written is nil until the commit has been seen.
	written []ledger.Record
	// missed is set if the mirror has loaded the state anew, and so has skipped commits.
	missed bool
}

// receipts holds those of the commits that are under way, by their IDs.
type receipts struct {
	mu   sync.Mutex
	open map[string]receipt
}

// expect returns the ID for a commit. Call forget when it is settled.
func (rs *receipts) expect() string {
	id := rand.Text()
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.open[id] = receipt{}
	return id
}

func (rs *receipts) forget(id string) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	delete(rs.open, id)
}

func (rs *receipts) get(id string) receipt {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return rs.open[id]
}

func (rs *receipts) observe(commit []ledger.Record) {
	id := store.CommitID(commit)
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if _, expected := rs.open[id]; expected {
		rs.open[id] = receipt{written: commit}
	}
}

func (rs *receipts) reloaded() {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for id, r := range rs.open {
		r.missed = true
		rs.open[id] = r
	}
}

// outcome says which parts went in, once the mirror has passed the last point
// at which the commit could land. A part that writes nothing counts as failed.
func (r receipt) outcome(parts []ledger.Txn) (store.Outcome, error) {
	if r.written == nil && r.missed {
		return store.Outcome{}, fmt.Errorf("%w, and this server has had to load the state anew", errUnknownOutcome)
	}
	out, written := store.Outcome{Committed: make([]bool, len(parts))}, map[ledger.Key]bool{}
	for _, record := range r.written {
		out.Head, written[record.Key] = record.Revision, true
	}
	for i, part := range parts {
		out.Committed[i] = slices.ContainsFunc(part.Writes, func(w ledger.Record) bool { return written[w.Key] })
	}
	return out, nil
}

// unansweredKey is rewritten to stop a commit that got no reply, and may still be on its way.
func unansweredKey() ledger.Key { return ledger.Key{Kind: ledger.KindMeta, Name: "unanswered"} }

// findOutcome settles a commit that got no reply. It first makes sure that the
// commit can land no more, and then reads its receipt.
func (r *Registry) findOutcome(ctx context.Context, deadline time.Time, id string, p proposal, cause error) (store.Outcome, error) {
	// Whether or not the proposal's conditions hold for this, they never hold after it.
	stop := ledger.Txn{Writes: []ledger.Record{{Key: unansweredKey()}}, Closes: true}
	for r.receipts.get(id).written == nil {
		if time.Now().After(deadline) || !wait.For(ctx, 50*time.Millisecond) {
			return store.Outcome{}, fmt.Errorf("%w: %w", errUnknownOutcome, cause)
		}
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		out, err := r.store.Commit(attempt, p.conditions, stop)
		cancel()
		if err == nil {
			err = r.await(ctx, out.Head)
		}
		if cause = err; err == nil {
			break
		}
	}
	return r.receipts.get(id).outcome(p.parts)
}
