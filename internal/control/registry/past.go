package registry

import (
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// DefaultHistory is how long the history keeps what has ended.
const DefaultHistory = 30 * 24 * time.Hour

// NoHistory, as Config.History, keeps none.
const NoHistory time.Duration = -1

// The history takes at most this much, and at most this part of the store's quota.
const (
	maxHistoryBytes = 128 << 20
	quotaPerHistory = 32
)

func (r *Registry) keepsHistory() bool { return r.cfg.History > 0 }

// History returns a page of what was in force since a time.
func (r *Registry) History(ctx context.Context, q ledger.PastQuery) (page api.HistoryPage, err error) {
	now, kept := time.Now(), max(r.cfg.History, 0)
	// Where the period is just as long, a moment has passed since its start was worked out.
	beyond := now.Sub(q.Since) > kept+time.Minute
	if horizon := now.Add(-kept); q.Since.Before(horizon) {
		q.Since = horizon
	}
	var search *ledger.PastSearch
	var refusal error
	if err := r.Read(ctx, func(s *ledger.State) { search, refusal = s.SearchPast(q, now) }); err != nil {
		return page, err
	} else if refusal != nil {
		return page, refusal
	}
	switch page = search.Page(); {
	case !r.keepsHistory():
		page.Incomplete = "this server keeps no history, so this is only what holds now"
	case beyond && page.Incomplete == "":
		page.Incomplete = fmt.Sprintf("the history keeps only what has ended within %s", api.Duration(kept))
	}
	return page, nil
}

// trimHistory drops what is too old or too much, and has the store count the rest beside its quota.
func (r *Registry) trimHistory(ctx context.Context) error {
	asking, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	quota, err := r.store.Quota(asking)
	if err != nil {
		return err
	}
	keep := ledger.Retention{For: max(r.cfg.History, 0), Bytes: min(maxHistoryBytes, quota/quotaPerHistory)}
	due := false
	r.View(func(s *ledger.State) {
		due = len(s.TrimPast(keep, time.Now()).Writes) > 0
		// etcd's pages may be half empty.
		r.store.SetAside(2 * min(s.PastBytes(), keep.Bytes))
	})
	if !due {
		return nil
	}
	return r.transact(ctx, func(s *ledger.State) ledger.Step { return ledger.Step{Txn: s.TrimPast(keep, time.Now()), Again: true} })
}
