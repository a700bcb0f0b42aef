package registry

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/wait"
)

// agentGrace is how long after loading the data a server waits to hear from a
// node's agent before it grants numbers there. Only the agent can tell that
// the data is older than it was. It covers a heartbeat's way through another server.
const agentGrace = 6 * time.Second

var errOvertaken = errors.New("another server has committed meanwhile")

// loaded is a state that has been listed, and is not being served yet.
type loaded struct {
	*ledger.State
	// head is the revision of the latest commit in State.
	head int64
	// listed is the revision after which the watch begins.
	listed int64
}

// beginTimeline marks in the store that its history may fork here. If there is
// a sign that the data is an older copy, it first makes the nodes wait for their agents.
func (r *Registry) beginTimeline(ctx context.Context, l *loaded) error {
	// The commits below belong to the new timeline: an agent may have seen others under their revisions.
	listedHead := l.head
	if txn := l.RaiseFormat(); len(txn.Writes) > 0 {
		r.cfg.Log.Info("raising the data's format; servers of earlier releases will refuse it", "format", ledger.Format)
		if err := r.commitAlone(ctx, l, txn); err != nil && !errors.Is(err, store.ErrNoSpace) {
			return err
		}
	}
	var rolledBack bool
	r.View(func(served *ledger.State) {
		// The data ends in the middle of the history that this server has served.
		was, is := served.Position(r.revision), l.Position(listedHead)
		rolledBack = was != is && was.Epoch == is.Epoch && served.History(r.revision).Contains(is)
	})
	if rolledBack || l.Moved(r.store.Directory()) {
		r.cfg.Log.Warn("the data may be an older copy; nodes take no new claims until their agents have checked it")
		for txn := l.AwaitAgents(); len(txn.Writes) > 0; txn = l.AwaitAgents() {
			if err := r.commitAlone(ctx, l, txn); err != nil {
				return err
			}
		}
	}
	err := r.commitAlone(ctx, l, l.BeginTimeline(rand.Text()[:12], listedHead, r.store.Directory(), time.Now()))
	r.lacksTimeline.Store(errors.Is(err, store.ErrNoSpace))
	// A server that commits has either seen this data all along, or begun a timeline itself.
	if errors.Is(err, errOvertaken) && !rolledBack || errors.Is(err, store.ErrNoSpace) {
		return nil
	}
	return err
}

// commitAlone commits if nobody else has since l was listed, and applies the result to l.
func (r *Registry) commitAlone(ctx context.Context, l *loaded, txn ledger.Txn) error {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	out, err := r.store.Commit(ctx, []ledger.Condition{store.Unchanged(l.head)}, txn)
	if err != nil {
		return err
	}
	if !out.Committed[0] {
		return errOvertaken
	}
	l.head, l.listed = out.Head, out.Head
	for _, record := range txn.Writes {
		record.Revision = out.Head
		if err := l.Apply(record); err != nil {
			return err
		}
	}
	return nil
}

// checkTimeline notices an etcd that was rolled back, and that another server
// has since written to until it passed this server's revision.
func (r *Registry) checkTimeline(ctx context.Context) {
	var known, reached int64
	r.View(func(s *ledger.State) { known, reached = s.HistoryRevision(), r.revision })
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	stored, err := r.store.Revision(ctx, ledger.HistoryKey())
	missed := err == nil && stored != known && stored <= reached
	if missed || err == nil && r.lacksTimeline.Load() && r.Writable() == nil {
		r.interruptMirror(true)
	}
}

// awaitAgents holds a request back for what is left of agentGrace, while any
// of the nodes that pick returns has an agent that has not checked the data.
func (r *Registry) awaitAgents(ctx context.Context, pick func(*ledger.State) []string) {
	for time.Since(r.agents.loadedAt()) < agentGrace {
		unchecked := false
		r.View(func(s *ledger.State) {
			for _, name := range pick(s) {
				n, _ := s.Node(name)
				unchecked = unchecked || n.Status.Agent && !n.Status.Silent && !r.agents.hasChecked(name)
			}
		})
		if !unchecked || !wait.For(ctx, 20*time.Millisecond) {
			return
		}
	}
}

// Incomplete returns why live claims may be missing from the mirror, or nil.
func (r *Registry) Incomplete() (err error) {
	r.View(func(s *ledger.State) { err = s.Incomplete(time.Now()) })
	return err
}
