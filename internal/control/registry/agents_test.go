package registry

import (
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

func TestWhichSilentNodesAreWithdrawn(t *testing.T) {
	began := time.Now()
	at := func(seconds int) time.Time { return began.Add(time.Duration(seconds) * time.Second) }
	r := New(nil, Config{})
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		record := ledger.Record{Key: ledger.Key{Kind: ledger.KindNode, Name: name}, Value: []byte(`{"address":"10.0.0.1","status":{"agent":true}}`)}
		if err := r.state.Apply(record); err != nil {
			t.Fatal(err)
		}
	}
	for _, step := range []struct {
		why   string
		now   int
		heard map[string]int
		want  []string
	}{
		{"a server that has just started has heard nobody", 10, nil, nil},
		{"one of five is silent", 40, map[string]int{"a": 5, "b": 39, "c": 39, "d": 39, "e": 39}, []string{"a"}},
		{"most fall silent, and the first passes the limit", 100, map[string]int{"a": 69, "b": 72, "c": 73, "d": 99, "e": 99}, nil},
		{"most stay silent", 200, map[string]int{"d": 199, "e": 199}, nil},
		{"they begin to come back", 202, map[string]int{"c": 201}, nil},
		{"one has not come back", 240, map[string]int{"b": 239, "c": 239, "d": 239, "e": 239}, []string{"a"}},
	} {
		for node, seconds := range step.heard {
			r.agents.take(beat{Node: node}, at(seconds))
		}
		if got := r.overdue(at(step.now), began); !slices.Equal(got, step.want) {
			t.Errorf("%s: withdrew %v, want %v", step.why, got, step.want)
		}
	}
}

func TestLagIsTheWaitOfTheOldestUnconfirmedChange(t *testing.T) {
	began := time.Now()
	var p pulse
	p.await(change{5, began})
	p.await(change{9, began.Add(3 * time.Second)})
	for _, step := range [][2]int64{{4, 10}, {5, 7}, {9, 0}} {
		if lag := p.confirm(step[0], began.Add(10*time.Second)); lag != api.Duration(step[1])*api.Duration(time.Second) {
			t.Errorf("at revision %d the lag is %s, want %ds", step[0], lag, step[1])
		}
	}
}

func TestDropsSurviveARestartOfTheCounters(t *testing.T) {
	r := New(nil, Config{})
	for _, n := range []uint64{5, 8, 2} {
		r.agents.take(beat{Node: "a", Drops: map[string]uint64{"tools": n}}, time.Now())
	}
	if got := r.agents.drops["tools"]; got != 10 {
		t.Errorf("counted %d drops, want 10", got)
	}
}

func TestWhichHeartbeatsConfirmARevision(t *testing.T) {
	for name, c := range map[string]struct {
		next beat
		want int64
	}{
		"a newer one":                 {beat{Agent: "a", Revision: 9, Checked: true}, 9},
		"an older one from the store": {beat{Agent: "a", Revision: 3, Checked: true}, 5},
		"one about other data":        {beat{Agent: "a", Revision: 9}, 5},
		"the join of another agent":   {beat{Agent: "b"}, 0},
	} {
		var p pulse
		p.hear(beat{Agent: "a", Revision: 5, Checked: true}, time.Now())
		p.hear(c.next, time.Now())
		if p.confirmed != c.want {
			t.Errorf("after %s, revision %d is confirmed, want %d", name, p.confirmed, c.want)
		}
	}
}

// The data that is loaded may be older, and count its revisions anew.
func TestConfirmationsDoNotOutlastALoadOfTheData(t *testing.T) {
	r := New(nil, Config{})
	r.agents.take(beat{Node: "n1", Agent: "a", Revision: 90, Checked: true}, time.Now())
	r.agents.reloaded(time.Now())
	r.agents.take(beat{Node: "n1", Agent: "a", Revision: 90}, time.Now().Add(time.Second))
	if c := r.Confirmation("n1"); !c.Heard || c.Revision != 0 || r.agents.hasChecked("n1") {
		t.Errorf("the confirmation is %+v, and checked is %t", c, r.agents.hasChecked("n1"))
	}
}
