package runner

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// A program is crashing once it has ended crashLimit times within crashWindow.
const (
	crashLimit  = 3
	crashWindow = 10 * time.Minute
)

// Trouble is why one program of a group does not keep running.
type Trouble struct {
	Claim string `json:"claim"`
	// StartError is set if the last attempt to start it failed.
	StartError string `json:"startError,omitempty"`
	// Ends is how often it has ended lately, and Status the last exit status.
	Ends   int `json:"ends,omitzero"`
	Status int `json:"status,omitzero"`
	// Steady says that it has since run for longer than the longest pause between restarts.
	Steady bool `json:"steady,omitzero"`
}

// records has what became of a group's programs, by claim. It is safe for concurrent use.
type records struct {
	mu  sync.Mutex
	all map[string]record
}

type record struct {
	StartError string `json:"startError,omitempty"`
	// Since is when the program started, and zero unless it runs.
	Since  time.Time   `json:"since,omitzero"`
	Ends   []time.Time `json:"ends,omitempty"`
	Status int         `json:"status,omitzero"`
}

func (r record) recentEnds(now time.Time) []time.Time {
	return slices.DeleteFunc(slices.Clone(r.Ends), func(end time.Time) bool { return now.Sub(end) > crashWindow })
}

func (rs *records) edit(claim string, edit func(*record)) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.all == nil {
		rs.all = map[string]record{}
	}
	r := rs.all[claim]
	edit(&r)
	rs.all[claim] = r
}

func (rs *records) failed(claim string, err error) {
	rs.edit(claim, func(r *record) { r.StartError = err.Error() })
}

// started returns since when the program has run, which for one that was handed over is before now.
func (rs *records) started(claim string, now time.Time) (since time.Time) {
	rs.edit(claim, func(r *record) {
		since = cmp.Or(r.Since, now)
		r.StartError, r.Since = "", since
	})
	return since
}

func (rs *records) ended(claim string, status int, now time.Time) {
	rs.edit(claim, func(r *record) { r.Since, r.Ends, r.Status = time.Time{}, append(r.recentEnds(now), now), status })
}

func (rs *records) keepOnly(keep func(claim string) bool) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	maps.DeleteFunc(rs.all, func(claim string, _ record) bool { return !keep(claim) })
}

func (rs *records) troubles(now time.Time) (troubles []Trouble) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, claim := range slices.Sorted(maps.Keys(rs.all)) {
		r := rs.all[claim]
		if ends := len(r.recentEnds(now)); r.StartError != "" || ends >= crashLimit {
			steady := !r.Since.IsZero() && now.Sub(r.Since) > longestPause
			troubles = append(troubles, Trouble{claim, r.StartError, ends, r.Status, steady})
		}
	}
	return troubles
}

// Troubles returns the programs that cannot be started or keep ending. Any goroutine may call it.
func (g *Group) Troubles() []Trouble { return g.records.troubles(time.Now()) }
