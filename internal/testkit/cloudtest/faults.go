// Package cloudtest has a stand-in for Google's firewall API, and a front for moto.
// Both add the troubles of a real cloud, by counting calls and never by time.
package cloudtest

import (
	"sync"
	"time"
)

// Faults are those that a stand-in adds. The zero Faults has none.
type Faults struct {
	// ThrottleEvery refuses each call whose number it divides, so 1 refuses all.
	ThrottleEvery int
	// Paged cuts each listing into pages.
	Paged bool
	// Late is how many listings after a write still show the rules as they were.
	Late int
	// Slow is how many waits for one of Google's operations return before it is done.
	Slow int
}

// Calls counts what a stand-in has been asked.
type Calls struct {
	All, Throttled, Writes int
	// LastWrite is when the latest write of a rule arrived, other than a note.
	LastWrite time.Time
}

// meter is the part that both stand-ins have. Its lock guards the whole stand-in.
type meter struct {
	mu     sync.Mutex
	faults Faults
	calls  Calls
	// stale is how many more listings are to be late.
	stale int
}

// SetFaults replaces the faults.
func (m *meter) SetFaults(f Faults) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.faults, m.stale = f, min(m.stale, f.Late)
}

// Calls returns the counts so far.
func (m *meter) Calls() Calls {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.calls
}

// admit counts a call, and reports whether it escapes throttling.
func (m *meter) admit() bool {
	m.calls.All++
	throttled := m.faults.ThrottleEvery > 0 && m.calls.All%m.faults.ThrottleEvery == 0
	if throttled {
		m.calls.Throttled++
	}
	return !throttled
}

func (m *meter) countWrite(note bool) {
	if m.calls.Writes++; !note {
		m.calls.LastWrite = time.Now()
	}
}

// late reports whether a listing that begins now is to show the rules as the last one did.
func (m *meter) late() bool {
	m.stale--
	return m.stale >= 0
}
