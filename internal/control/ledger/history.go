package ledger

import (
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// HistoryKey holds the timelines. Each server adds one when it loads the data.
func HistoryKey() Key { return Key{KindMeta, "history"} }

type historyRecord struct {
	// Timelines ends with the current one, whose Until is zero.
	Timelines api.History `json:"timelines"`
	Began     time.Time   `json:"began"`
	// Directory identifies the data directory of an embedded etcd at that time.
	Directory string `json:"directory,omitempty"`
}

// timelines returns the history, with the current timeline left open. An
// epoch's first timeline has the epoch's ID, and is not stored.
func (s *State) timelines() api.History {
	if stored := s.recovery.history.value.Timelines; len(stored) > 0 {
		return stored
	}
	epoch := s.epoch.value
	var before api.History
	if epoch.From != nil {
		before = epoch.From.History
	}
	return extended(before, api.Timeline{ID: epoch.ID, Epoch: epoch.ID})
}

func extended(h api.History, next api.Timeline) api.History {
	return slices.Concat(h[max(0, len(h)+1-api.MaxHistory):], api.History{next})
}

// upTo returns the timelines up to the one that has a revision of this epoch.
func (s *State) upTo(revision int64) api.History {
	all := s.timelines()
	n := len(all)
	for n > 1 && all[n-2].Epoch == s.epoch.value.ID && revision <= all[n-2].Until {
		n--
	}
	return all[:n]
}

// History returns what led to a revision of this epoch.
func (s *State) History(revision int64) api.History {
	h := slices.Clone(s.upTo(revision))
	h[len(h)-1].Until = revision
	return h
}

// Position returns where in the history a revision of this epoch lies.
func (s *State) Position(revision int64) api.Position {
	p := s.upTo(revision).End()
	p.Revision = revision
	return p
}

// HistoryRevision returns when the current timeline was stored, or zero.
func (s *State) HistoryRevision() int64 { return s.recovery.history.revision }

// fromBackup reports whether a record has not been written since a restore,
// which stores the epoch last.
func (s *State) fromBackup(revision int64) bool {
	return revision < s.epoch.value.RestoredAt
}

// writtenAt returns a position by which a record had its present value.
func (s *State) writtenAt(revision int64) api.Position {
	if s.fromBackup(revision) {
		return s.epoch.value.From.History.End()
	}
	return s.Position(revision)
}

// Moved reports whether the data lies in another directory than when the
// current timeline began. It may then be an older copy. Data that several etcd
// members hold has no directory.
func (s *State) Moved(directory string) bool {
	was := s.recovery.history.value.Directory
	return was != "" && directory != "" && was != directory
}

// BeginTimeline ends the current timeline at head, the latest revision that was
// loaded. It may be committed only if no other server has committed since.
func (s *State) BeginTimeline(id string, head int64, directory string, now time.Time) Txn {
	timelines := extended(s.History(head), api.Timeline{ID: id, Epoch: s.epoch.value.ID})
	var txn Txn
	txn.put(HistoryKey(), encode(historyRecord{Timelines: timelines, Began: now.UTC(), Directory: directory}))
	return txn
}
