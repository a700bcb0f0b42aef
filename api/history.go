package api

import "slices"

// MaxHistory is how many timelines a [History] remembers.
const MaxHistory = 64

// Timeline is a stretch of commits. A new one begins whenever a server loads
// the data, so a server that starts on an older copy counts the same revision
// numbers again, but in another timeline.
type Timeline struct {
	ID    string `json:"id"`
	Epoch string `json:"epoch"`
	// Until is the last revision of the timeline that the history includes.
	Until int64 `json:"until"`
}

// History lists the timelines that led to a state, oldest first. It reaches
// back through restores.
type History []Timeline

// Position is one point in a history.
type Position struct {
	Epoch    string `json:"epoch"`
	Timeline string `json:"timeline"`
	Revision int64  `json:"revision"`
}

// End returns the latest position of the history.
func (h History) End() Position {
	if len(h) == 0 {
		return Position{}
	}
	last := h[len(h)-1]
	return Position{Epoch: last.Epoch, Timeline: last.ID, Revision: last.Until}
}

// Contains reports whether the history passed through p, so that a state with
// this history knows of every change up to p. A position from before the
// oldest timeline of a full history counts as contained.
func (h History) Contains(p Position) bool {
	same := func(t Timeline) bool { return t.ID == p.Timeline }
	if slices.ContainsFunc(h, same) {
		return slices.ContainsFunc(h, func(t Timeline) bool { return same(t) && p.Revision <= t.Until })
	}
	return len(h) == MaxHistory && h[0].Epoch == p.Epoch && p.Revision <= h[0].Until
}
