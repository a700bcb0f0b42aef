package ledger

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func TestRangesStayUnderLiveClaims(t *testing.T) {
	w := newWorld(t, "game=100-109", "tools=200-209")
	w.claim("105", "a", "x,host=105,protocol=udp")
	w.refused(w.apply(api.Apply{Ranges: w.ranges("game=100-104")}), api.CodeRangeInUse, `claim "a" holds 105 on node n1`)
	w.refused(w.apply(api.Apply{Ranges: w.ranges("tools=200-209"), Prune: true}), api.CodeRangeInUse, `cannot remove range "game"`)
	w.refused(w.apply(api.Apply{Ranges: w.ranges("game=100-104", "tools=105-209")}), api.CodeRangeInUse, `"a"`)
	w.refused(w.apply(api.Apply{Ranges: w.ranges("new=1-2", "late=109-110")}), api.CodeRangeOverlap, `range "game"`)
	selective := w.ranges("game=100-109")
	selective[0].Nodes = api.Labels{"pool": "edge"}
	w.refused(w.apply(api.Apply{Ranges: selective}), api.CodeRangeInUse, `"a"`)
	if got := len(w.state.Ranges()); got != 2 {
		t.Fatalf("refused changes left %d ranges", got)
	}

	node := api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.1"), Labels: api.Labels{"pool": "edge"}}
	w.must(w.putNode(node))
	w.must(w.apply(api.Apply{Ranges: selective}))
	node.Labels = nil
	w.refused(w.putNode(node), api.CodeRangeInUse, `would lose range "game"`)
	w.must(w.apply(api.Apply{Ranges: w.ranges("game=105-150"), Prune: true}))
}

func TestAShrinkSeesAClaimThatRacedIt(t *testing.T) {
	w := newWorld(t, "default=100-109")
	req := Reconfigure{Apply: api.Apply{Ranges: w.ranges("default=105-109")}, ID: "shrink"}
	mark, _ := w.state.Reconfigure(req, w.now)
	w.claim("100", "quick", "x")
	if !mark.Again || !w.commit(nil, mark.Txn)[0] {
		t.Fatalf("the first step is %+v", mark)
	}

	w.claim("105", "during", "x")
	w.refused(w.try("fixed", "x,host=102"), api.CodeUnavailable, "being taken out")
	w.refused(w.steps(func() Step { step, _ := w.state.Reconfigure(req, w.now); return step }), api.CodeRangeInUse, `"quick"`)
	w.claim("101", "after", "x")
}

func TestAClaimSeesAShrinkThatRacedIt(t *testing.T) {
	w := newWorld(t, "default=100-109")
	stale := w.reloaded().NewBatch(w.now)
	w.must(stale.Claim(admin(), w.request("a", "x"), "stale").Err)
	w.must(w.apply(api.Apply{Ranges: w.ranges("default=105-109")}))
	if w.commit(stale.Conditions(), stale.Parts()...)[0] {
		t.Error("a claim outside its range was committed")
	}
}

func TestAnAbandonedShrinkIsCleared(t *testing.T) {
	w := newWorld(t, "default=100")
	mark, _ := w.state.Reconfigure(Reconfigure{Apply: api.Apply{Remove: []string{"default"}}, ID: "dead"}, w.now)
	w.commit(nil, mark.Txn)
	w.commit(nil, w.state.AbandonedShrink(w.now))
	w.refused(w.try("a", "x"), api.CodeRangeExhausted, "leaving the range")
	w.commit(nil, w.state.AbandonedShrink(w.now.Add(time.Minute)))
	w.claim("100", "a", "x")
}

func (w *world) reserveAll(items ...api.Reservation) (got Reserved, err error) {
	err = w.steps(func() (step Step) {
		step, got = w.state.Reserve(Reserve{Caller: admin(), Items: items}, w.now)
		return step
	})
	return got, err
}

func (w *world) reserve(req api.Reservation) (api.Reservation, error) {
	got, err := w.reserveAll(req)
	if err != nil {
		return api.Reservation{}, err
	}
	return got.Items[0], nil
}

func TestSeveralReservationsAreAllOrNone(t *testing.T) {
	w := newWorld(t, "default=100-103")
	items := []api.Reservation{{Name: "a", Range: "default"}, {Name: "b", Range: "default"}, {Name: "fixed", HostPort: 100}}
	if step, got := w.state.Reserve(Reserve{Caller: admin(), Items: items, AtOnce: true}, w.now); step.Again || !step.Alone || fmt.Sprint(got.Items[0].HostPort, got.Items[1].HostPort) != "101 102" {
		t.Errorf("at once, the step is %+v, with %+v", step, got)
	}

	first, _ := w.state.Reserve(Reserve{Caller: admin(), Items: items}, w.now)
	w.claim("100", "racer", "x")
	w.commit(nil, first.Txn)
	got, err := w.reserveAll(items...)
	if w.refused(err, api.CodePortTaken, `claim "racer"`); got.Refused != 2 || len(w.state.Reservations()) > 0 {
		t.Errorf("item %d is refused, and %+v are left", got.Refused, w.state.Reservations())
	}
	_, err = w.reserveAll(api.Reservation{Name: "a", HostPort: 103}, api.Reservation{Name: "b", HostPort: 103})
	w.refused(err, api.CodePortTaken, `reservation "b"`)
}

func TestReservationsThatCannotMeetShareANumber(t *testing.T) {
	w := newWorld(t, "default=100-103")
	reserve := func(name string, pools ...string) error {
		_, err := w.reserve(api.Reservation{Name: name, HostPort: 100, Only: api.Constraints{"pool": {In: pools}}})
		return err
	}
	w.must(reserve("a", "edge"))
	w.must(reserve("b", "core", "batch"))
	w.refused(reserve("c", "batch"), api.CodePortTaken, `reservation "b"`)
	w.refused(reserve("c"), api.CodePortTaken, `reservation "a"`)
	w.refused(reserve("a", "edge", "core"), api.CodePortTaken, `reservation "b"`)
	w.commit(nil, w.state.Unreserve(admin(), "a").Txn)
	w.refused(w.try("c", "x,host=100"), api.CodePortTaken, `reservation "b"`)
}

func TestAReservationHoldsOnEveryNode(t *testing.T) {
	w := newWorld(t, "default=100-103")
	w.claim("100", "a", "x", `{"node":"n2"}`)
	req := api.Reservation{Name: "r", Range: "default"}
	first, _ := w.state.Reserve(Reserve{Caller: admin(), Items: []api.Reservation{req}}, w.now)
	w.claim("101", "racer", "x,host=101,protocol=udp")
	w.commit(nil, first.Txn)
	for range 2 {
		if got, err := w.reserve(req); err != nil || got.HostPort != 102 {
			t.Fatalf("reserved %+v, %v; want 102", got, err)
		}
	}
	w.claim("100 101 103", "b", "x", "y", "z")
	w.refused(w.try("c", "x,host=102", `{"node":"n2"}`), api.CodePortTaken, `reservation "r"`)
	w.claim("102", "job", "x,host=102", `{"managedBy":"nomad"}`)
	w.refused(w.apply(api.Apply{Ranges: w.ranges("default=100-101,103")}), api.CodeRangeInUse, `reservation "r"`)
	_, err := w.reserve(api.Reservation{Name: "s", HostPort: 103})
	w.refused(err, api.CodePortTaken, `claim "b"`)
	_, err = w.reserve(api.Reservation{Name: "s", Range: "default"})
	w.refused(err, api.CodeRangeExhausted, "free on every node")
	w.refused(w.state.Unreserve(api.Token{Name: "other", Role: api.RoleAdapter}, "r").Err, api.CodeForbidden, "another token")
	w.commit(nil, w.state.Unreserve(admin(), "r").Txn)
	w.claim("102", "c", "x,host=102", `{"node":"n2"}`)
}

func TestPoliciesArePrunedWithoutTouchingARange(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.must(w.apply(api.Apply{Services: []api.ServicePolicy{{Name: "old"}, {Name: "listed"}}}))
	step, applied := w.state.Reconfigure(Reconfigure{Apply: api.Apply{Services: []api.ServicePolicy{{Name: "listed"}}, PruneServices: true}}, w.now)
	if step.Err != nil || len(applied.Ranges) > 0 || len(applied.Services) != 1 || applied.Services[0].Name != "old" || applied.Services[0].After != nil {
		t.Errorf("got %+v, %v", applied, step.Err)
	}
}

func TestNumbersThatAnotherSystemChoseMayPassToAnotherRange(t *testing.T) {
	w := newWorld(t, "old=100-109")
	w.claim("105", "job", "x,host=105,protocol=tcp+udp", `{"managedBy":"nomad"}`)
	_, err := w.reserve(api.Reservation{Name: "r", HostPort: 101})
	w.must(err)
	become := func(ranges []api.Range, ofClaim, ofReservation string) {
		t.Helper()
		w.must(w.apply(api.Apply{Ranges: ranges, Prune: true}))
		if c, _ := w.state.Claim("job"); c.Ports[0].Range != ofClaim || w.state.Reservations()[0].Range != ofReservation {
			t.Errorf("got %+v and %+v, want them in %s and %s", c, w.state.Reservations(), ofClaim, ofReservation)
		}
	}
	become(w.ranges("new=100-109"), "new", "new")
	become(w.ranges("low=100-104", "high=105-109"), "high", "low")
	become(w.ranges("all=90-120"), "all", "all")

	// Nothing that is held may end up in no range.
	w.refused(w.apply(api.Apply{Ranges: w.ranges("next=100-104"), Prune: true}), api.CodeRangeInUse, `claim "job"`)
	w.refused(w.apply(api.Apply{Ranges: w.ranges("next=105-109"), Prune: true}), api.CodeRangeInUse, `reservation "r"`)
	elsewhere, tcp := w.ranges("next=90-120"), w.ranges("low=90-104", "next=105-120")
	elsewhere[0].Nodes, tcp[1].Protocol = api.Labels{"pool": "edge"}, api.TCP
	for _, partly := range [][]api.Range{elsewhere, tcp} {
		w.refused(w.apply(api.Apply{Ranges: partly, Prune: true}), api.CodeRangeInUse, `claim "job"`)
	}
}
