package ledger

import (
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

func TestEveryTransitionOfRecovery(t *testing.T) {
	states := []recoveryState{live, awaiting, unchecked, unreported, refused, receiving, frozen}
	// The columns are those states, and a dot is for no change.
	for event, row := range map[recoveryEvent]string{
		backupRestored:  "awaiting   .           awaiting    awaiting   awaiting   awaiting    awaiting",
		dataCopied:      "unchecked  .           .           unchecked  .          .           unchecked",
		agentChecked:    ".          .           live        .          .          .           .",
		reportRefused:   "refused    .           .           .          .          refused     refused",
		reportBegan:     "receiving  receiving   receiving   receiving  receiving  .           receiving",
		reportEnded:     ".          .           .           .          .          live        .",
		adapterReported: ".          unreported  .           .          .          .           .",
		adminRecovered:  ".          unreported  unreported  .          awaiting   unreported  .",
		rangesFrozen:    "frozen     .           .           frozen     .          .           .",
		rangesThawed:    ".          .           .           .          .          .           live",
	} {
		for i, cell := range strings.Fields(row) {
			want := recoveryState(strings.NewReplacer(".", string(states[i]), "live", "").Replace(cell))
			if got := states[i].after(event); got != want {
				t.Errorf("event %d in state %q leads to %q, want %q", event, states[i], got, want)
			}
		}
	}
}

func TestTheFlagsOfFormat1BecomeOneState(t *testing.T) {
	const recovering = `"status":{"recovering":true}`
	for record, want := range map[string]recoveryState{
		`"reported":true,"keptSince":7`:                                            live,
		`"awaited":true,` + recovering:                                             awaiting,
		`"awaited":true`:                                                           unreported,
		`"unconfirmed":true,` + recovering:                                         unchecked,
		`"refused":true,` + recovering:                                             refused,
		`"awaited":true,"receiving":"r",` + recovering:                             receiving,
		`"status":{"recovering":true,"keptRanges":[{"name":"db","ports":"5432"}]}`: frozen,
	} {
		n, err := decodeNode(Record{Value: []byte("{" + record + "}")})
		if err != nil || n.Recovery != want || n.Status.Recovering == want.takesClaims() {
			t.Errorf("%s is read as %+v, %v; want %q", record, n, err, want)
		}
	}
}

func TestRaisingTheFormatKeepsWhichRecordsCameFromABackup(t *testing.T) {
	w := newWorld(t, "default=100-109")
	old := w.revision
	w.commit(nil, Txn{Writes: []Record{Epoch{ID: "restored", Format: 1, From: &Origin{Epoch: "first", Revision: old}}.Record()}})
	w.claim("100", "since", "x")
	since := w.revision
	w.commit(nil, w.state.RaiseFormat())
	s := w.reloaded()
	if s.Epoch().Format != 2 || !s.fromBackup(old) || s.fromBackup(since) || s.writtenAt(old).Timeline != "first" || len(s.RaiseFormat().Writes) > 0 {
		t.Errorf("the epoch is %+v", s.Epoch())
	}
}

func TestAnAdaptersReportCountsOnlyOnARestoredNodeWithoutAnAgent(t *testing.T) {
	w := newEnforcedWorld(t)
	w.claim("100", "ended", "x", `{"node":"n2"}`)
	w.claim("101", "other", "x", `{"node":"n2"}`)
	restore := w.backUp()
	w.release("ended")
	held := w.claim("100", "pod", "x,host=100", `{"node":"n2"}`)
	restore()
	w.reportHoldings("n1")
	w.refused(w.try("early", "x"), api.CodeUnavailable, "has not yet reported")
	w.reportHoldings("n2", held)
	w.live("a@100", "other@101", "pod@100")
	w.release("pod")
	held.UID = "again"
	w.reportHoldings("n2", held)
	w.live("a@100", "other@101")
	w.claim("102", "next", "x", `{"node":"n2"}`)
}

func TestAHeartbeatFromBeforeTheRangesWereGivenUpDoesNotFreezeThemAgain(t *testing.T) {
	w := newEnforcedWorld(t)
	beat := func(revision int64, kept []api.KeptRange) {
		h := api.Heartbeat{Agent: "agent", Position: api.Position{Revision: revision}, KeptRanges: kept}
		w.must(w.decide(func(b *Batch) Decision { return b.Heartbeat("n1", h, true) }).Err)
	}
	db := []api.KeptRange{{Name: "db", Ports: api.Spans{{First: 50, Last: 50}}}}
	beat(w.revision, db)
	beat(w.revision, nil) // it says nothing of them
	w.refused(w.try("b", "x"), api.CodeUnavailable, "db (50)")
	before := w.revision
	w.must(w.recoverNode("n1", true))
	beat(before, db)
	w.claim("101", "b", "x")
}

func TestKeptBansAreLiftedOnlyByForce(t *testing.T) {
	w := newEnforcedWorld(t)
	w.setStatus(func(s *api.NodeStatus) { s.KeptBans = "flood" })
	w.refused(w.recoverNode("n1", false), api.CodeRangeInUse, "flood")
	confirmed := w.confirmation()
	w.must(w.recoverNode("n1", true))
	if got := w.state.NodeEnforcement("n1", nil, w.revision, confirmed); got.Cause != api.CauseUnconfirmed {
		t.Errorf("before the agent has heard of it, the node is %+v", got)
	}
}
