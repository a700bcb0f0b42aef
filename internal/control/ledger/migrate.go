package ledger

import "github.com/berth/berth/api"

// This file reads the records of earlier formats. They stay in the store, and
// in backups, until they are next written.

// decodeNode reads a node's record. Format 1 had flags in place of a recoveryState.
func decodeNode(r Record) (nodeRecord, error) {
	stored, err := decodeOrZero[struct {
		nodeRecord
		Awaited     bool `json:"awaited"`
		Unconfirmed bool `json:"unconfirmed"`
		Refused     bool `json:"refused"`
	}](r)
	n := stored.nodeRecord
	switch {
	case stored.Refused:
		n.Recovery = refused
	case n.Receiving != "":
		n.Recovery = receiving
	case stored.Unconfirmed:
		n.Recovery = unchecked
	case stored.Awaited && n.Status.Recovering:
		n.Recovery = awaiting
	case stored.Awaited:
		n.Recovery = unreported
	}
	n.move()
	return n, err
}

// completeEpoch fills in what an epoch's record leaves out. It was stored at a revision.
func completeEpoch(e *Epoch, revision int64) {
	if e.From == nil {
		return
	}
	if e.RestoredAt == 0 {
		e.RestoredAt = revision
	}
	if o := e.From; len(o.History) == 0 { // the backup's server kept none
		o.History = api.History{{ID: o.Epoch, Epoch: o.Epoch, Until: o.Revision}}
	}
}

// RaiseFormat returns a transaction that marks the data as of this release's
// Format, so that earlier releases refuse it. It is empty if the data is.
func (s *State) RaiseFormat() (txn Txn) {
	if e := s.epoch.value; e.Format < Format {
		e.Format = Format
		txn.Writes = []Record{e.Record()}
	}
	return txn
}
