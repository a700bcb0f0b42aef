package ledger

import (
	"fmt"
	"testing"

	"github.com/berth/berth/api"
)

// together decides requests in one batch, and commits it.
func (w *world) together(requests ...func(*Batch) Decision) (decisions []Decision) {
	b := w.state.NewBatch(w.now)
	for _, request := range requests {
		decisions = append(decisions, request(b))
	}
	w.commit(b.Conditions(), b.Parts()...)
	return decisions
}

func (w *world) claiming(name string, specs ...string) func(*Batch) Decision {
	return func(b *Batch) Decision { return b.Claim(admin(), w.request(name, specs...), w.uid()) }
}

func removingN1(b *Batch) Decision { return b.RemoveNode("n1", false) }

func TestABatchThatGoesBackToANodeRemembersWhatItGrantedThere(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.together(w.claiming("a", "x"), w.claiming("b", "x", `{"node":"n2"}`), w.claiming("c", "x"))
	w.live("a@100", "b@100", "c@101")
}

func TestABatchDoesNotGrantANumberThatItHasJustObserved(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.together(w.claiming("a", "x,host=100", `{"managedBy":"nomad"}`), w.claiming("b", "x"))
	w.live("a@100", "b@101")
}

func TestANameDoesNotGetBackANumberThatItsBatchHasJustGranted(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "b", "x")
	w.release("b")
	w.together(w.claiming("a", "x,host=100"), w.claiming("b", "x"))
	w.live("a@100", "b@101")
}

func TestARequestWaitsIfItsBatchHasChangedWhatItDependsOn(t *testing.T) {
	for name, requests := range map[string]func(*world) []Decision{
		"one name on two nodes": func(w *world) []Decision {
			return w.together(w.claiming("a", "x"), w.claiming("a", "x", `{"node":"n2"}`))
		},
		"a claim on a removed node":   func(w *world) []Decision { return w.together(removingN1, w.claiming("a", "x")) },
		"removing a claim's new node": func(w *world) []Decision { return w.together(w.claiming("a", "x"), removingN1) },
	} {
		t.Run(name, func(t *testing.T) {
			if d := requests(newWorld(t, "default=100-109")); !d[0].Writes || !d[1].Later {
				t.Errorf("the decisions are %+v", d)
			}
		})
	}
}

func TestAClaimSeesAChangeOfItsNodeThatRacedIt(t *testing.T) {
	for name, change := range map[string]func(*Batch) Decision{
		"removed": removingN1,
		"drained": func(b *Batch) Decision { return b.SetStatus("n1", func(s *api.NodeStatus) { s.Draining = true }) },
	} {
		w := newWorld(t, "default=100-109")
		stale := w.reloaded().NewBatch(w.now)
		w.must(w.claiming("a", "x")(stale).Err)
		w.must(w.decide(change).Err)
		if w.commit(stale.Conditions(), stale.Parts()...)[0] {
			t.Errorf("a claim was committed on a node that was %s", name)
		}
	}
}

// A restore begins by writing the epoch, and has touched no other key by then.
func TestAClaimSeesARestoreThatRacedIt(t *testing.T) {
	w := newWorld(t, "default=100-109")
	stale := w.reloaded().NewBatch(w.now)
	w.must(w.claiming("a", "x")(stale).Err)
	w.commit(nil, Txn{Writes: []Record{Epoch{ID: "second", Format: Format, Restoring: true}.Record()}})
	if w.commit(stale.Conditions(), stale.Parts()...)[0] {
		t.Error("a claim was committed into a restore")
	}
}

func TestABatchOnOneNodeFitsEtcdsLimitOnOperations(t *testing.T) {
	const limit = 128
	w := newWorld(t, "default=100-999")
	b := w.state.NewBatch(w.now)
	for i := range 2 * limit {
		w.must(w.claiming(fmt.Sprint("c", i), "x")(b).Err)
	}
	if part := b.Parts()[0]; max(len(part.Conditions), len(part.Writes))+maxParts > limit {
		t.Errorf("a part has %d conditions and %d writes", len(part.Conditions), len(part.Writes))
	}
}
