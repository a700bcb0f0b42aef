package adapter

import (
	"fmt"

	"github.com/berth/berth/api"
)

// The cloud keeps a note of the position in the servers' history from which its rules came.
// So the adapter needs no disk to tell that servers have lost data, or are another cluster's.

const noteFormat = "epoch %s timeline %s revision %d"

func noteOf(at api.Position) string {
	return fmt.Sprintf(noteFormat, at.Epoch, at.Timeline, at.Revision)
}

// positionOf returns, for a damaged note, a position that is in no history.
func positionOf(note string) (at api.Position) {
	_, _ = fmt.Sscanf(note, noteFormat, &at.Epoch, &at.Timeline, &at.Revision)
	return at
}

// distrust says why the cloud must not follow the servers, or returns nil.
func (a *Adapter) distrust(d desire, l Listing, p *plan) error {
	if d.away != nil {
		return fmt.Errorf("it cannot follow the servers, so only ended grants are removed: %w", d.away)
	}
	noted := l.Note != "" && d.history.Contains(positionOf(l.Note))
	older := l.Note != "" && !noted || a.unnoted != (api.Position{}) && !d.history.Contains(a.unnoted)
	switch {
	case d.empty && (older || !noted && len(l.Own) > 0):
		return fmt.Errorf("the servers have no ranges, and may have lost their data, so only ended grants are removed; define the ranges with berth apply")
	case older && !p.next().empty():
		return fmt.Errorf("the rules came from data that these servers lack, so only ended grants are removed. If another cluster or a second berth-cloud made them, give each its own --cluster. "+
			"Otherwise see with --dry-run which ranges or grants differ, and put those back, or accept the difference by deleting %s", a.cfg.NoteName)
	}
	return nil
}

// noteDue returns the step that brings the note up to date. It is also due
// in each new timeline, since the servers forget old ones.
func (a *Adapter) noteDue(d desire, l Listing) step {
	stale := positionOf(l.Note).Timeline != d.at.Timeline || !d.history.Contains(positionOf(l.Note))
	if a.unnoted != (api.Position{}) || stale && (l.Note != "" || !d.empty) {
		return step{note: noteOf(d.at)}
	}
	return step{}
}
