package history

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/servertest"
)

func TestTheChecker(t *testing.T) {
	a, b := grant{"a", "uid-a", "n", 7000}, grant{"b", "uid-b", "n", 7000}
	claimA := operation{kind: claim, name: 0, node: "n", service: "a", grant: a}
	claimB := operation{kind: claim, name: 1, node: "n", service: "b", grant: b}
	lostA := operation{kind: claim, name: 0, node: "n", service: "a", code: api.CodeOutcomeUnknown}
	refusedA := operation{kind: claim, name: 0, node: "n", service: "a", code: api.CodeUnavailable}
	releaseA := operation{kind: release, name: 0, uid: "uid-a"}
	lostRelease := operation{kind: release, name: 0, uid: "uid-a", code: api.CodeOutcomeUnknown}
	seesA, seesNone := operation{kind: read, name: 0, grant: a}, operation{kind: read, name: 0, code: api.CodeNotFound}
	for name, tc := range map[string]struct {
		ops  []operation
		want error
	}{
		"a number is used again after its release":     {[]operation{claimA, releaseA, claimB, seesNone}, nil},
		"a claim without a reply shows up":             {[]operation{lostA, seesNone, seesA}, nil},
		"a release without a reply took effect":        {[]operation{claimA, lostRelease, claimB}, nil},
		"a release without a reply did not":            {[]operation{claimA, lostRelease, seesA}, nil},
		"a number is granted twice":                    {[]operation{claimA, claimB}, ErrIllegal},
		"it is granted twice, once without a reply":    {[]operation{claimB, lostA, seesA}, ErrIllegal},
		"an acknowledged claim is lost":                {[]operation{claimA, seesNone}, ErrIllegal},
		"a released claim comes back":                  {[]operation{claimA, releaseA, seesA}, ErrIllegal},
		"a claim that was called unavailable shows up": {[]operation{refusedA, seesA}, ErrIllegal},
		"a range with room is called full":             {[]operation{{kind: claim, node: "n", code: api.CodeRangeExhausted}}, ErrIllegal},
	} {
		for i := range tc.ops {
			tc.ops[i].call, tc.ops[i].done = int64(10*i), int64(10*i+5)
		}
		if err := (&History{operations: tc.ops}).Check(); !errors.Is(err, tc.want) {
			t.Errorf("%s: got %v, want %v", name, err, tc.want)
		}
	}
}

func TestTheCheckerNamesWhatItCannotExplain(t *testing.T) {
	a := grant{"a", "uid-a", "n", 7000}
	err := (&History{operations: []operation{
		{kind: read, name: 1, code: api.CodeNotFound, call: 1, done: 2},
		{kind: claim, node: "n", service: "a", grant: a, call: 10, done: 25},
		{kind: claim, node: "n", service: "b", code: api.CodeRangeExhausted, call: 20, done: 30},
		{kind: release, uid: "uid-a", call: 40, done: 50},
	}}).Check()
	want := `
After 2 of 4 operations these are held: name 0: 7000 on n for a, uid uid-a
             FROM  TO    CALL                     ANSWER
             10ns  25ns  claim name 0 on n for a  7000 on n for a, uid uid-a
unexplained  20ns  30ns  claim name 0 on n for b  range_exhausted
`
	if err == nil || !strings.HasSuffix(err.Error(), want) {
		t.Errorf("got %v\nwant %s", err, want)
	}
}

// forgetful loses every seventh reply to a commit.
type forgetful struct {
	*store.Store
	commits atomic.Int64
}

func (f *forgetful) Commit(ctx context.Context, shared []ledger.Condition, parts ...ledger.Txn) (store.Outcome, error) {
	out, err := f.Store.Commit(ctx, shared, parts...)
	if f.commits.Add(1)%7 == 0 {
		return store.Outcome{}, errors.New("the reply was lost")
	}
	return out, err
}

// unconditional commits without the nodes' conditions, so that servers do grant a number twice.
type unconditional struct{ *store.Store }

func (u unconditional) Commit(ctx context.Context, shared []ledger.Condition, parts ...ledger.Txn) (store.Outcome, error) {
	for i, part := range parts {
		parts[i].Conditions = nil
		for _, g := range part.Conditions {
			if g.Kind != ledger.KindNodeVersion {
				parts[i].Conditions = append(parts[i].Conditions, g)
			}
		}
	}
	return u.Store.Commit(ctx, shared, parts...)
}

// race runs three servers on one store, and returns a function that drives
// them for a while and checks the history so far.
func race(t *testing.T, opts servertest.Options) (h *History, round func() error) {
	var servers []*client.Client
	for range 3 {
		c, err := client.New(client.Config{Servers: []string{servertest.StartWith(t, opts).URL}, RetryFor: -1})
		if err != nil {
			t.Fatal(err)
		}
		servers = append(servers, c)
	}
	h, err := Start(t.Context(), servers[0])
	if err != nil {
		t.Fatal(err)
	}
	id := 0
	return h, func() error {
		var clients sync.WaitGroup
		for range 12 {
			id++
			own := id
			clients.Go(func() { h.Drive(t.Context(), own, 100, 0, servers) })
		}
		clients.Wait()
		if err := h.Finish(t.Context(), servers[0]); err != nil {
			t.Fatal(err)
		}
		return h.Check()
	}
}

func TestThreeServersThatLoseRepliesActAsOne(t *testing.T) {
	h, round := race(t, servertest.Options{Store: &forgetful{Store: servertest.OpenStore(t)}})
	if err := round(); err != nil {
		t.Fatal(err)
	}
	if tally := h.Tally(); tally.Granted < 20 || tally.Released < 20 || tally.Refused < 20 {
		t.Errorf("too little happened to show anything: %+v", tally)
	}
}

func TestTheCheckerCatchesServersWithoutGuards(t *testing.T) {
	_, round := race(t, servertest.Options{Store: unconditional{servertest.OpenStore(t)}})
	for range 50 {
		if errors.Is(round(), ErrIllegal) {
			return
		}
	}
	t.Error("servers without conditions passed the check")
}
