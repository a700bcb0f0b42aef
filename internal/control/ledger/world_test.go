package ledger

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// tester is what *testing.T and *rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// world is a store in a map, and a State that follows it.
type world struct {
	t        tester
	records  map[Key]Record
	revision int64
	state    *State
	now      time.Time
	uids     int
}

func admin() api.Token { return api.Token{Name: api.AdminToken, Role: api.RoleAdmin} }

// newWorld has these ranges, written NAME=PORTS, and the nodes n1 and n2.
func newWorld(t tester, ranges ...string) *world {
	w := &world{t: t, records: map[Key]Record{}, state: NewState(), now: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)}
	w.commit(nil, Txn{Writes: []Record{Epoch{ID: "first", Format: Format}.Record()}})
	w.must(w.apply(api.Apply{Ranges: w.ranges(ranges...)}))
	for i, name := range []string{"n1", "n2"} {
		w.must(w.putNode(api.Node{Name: name, Address: netip.AddrFrom4([4]byte{10, 0, 0, byte(i + 1)})}))
	}
	return w
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatalf("unexpected error: %v", err)
	}
}

func (w *world) refused(err error, code api.Code, text string) {
	w.t.Helper()
	if api.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		w.t.Fatalf("got %v (%s), want %s with %q", err, api.CodeOf(err), code, text)
	}
}

func (w *world) ranges(specs ...string) (ranges []api.Range) {
	for _, spec := range specs {
		name, ports, _ := strings.Cut(spec, "=")
		spans, err := api.ParseSpans(ports)
		w.must(err)
		ranges = append(ranges, api.Range{Name: name, Ports: spans})
	}
	return ranges
}

// define sets ranges that are written in JSON.
func (w *world) define(specs ...string) {
	w.t.Helper()
	w.must(w.redefine(specs...))
}

func (w *world) redefine(specs ...string) error {
	var ranges []api.Range
	w.must(json.Unmarshal([]byte("["+strings.Join(specs, ",")+"]"), &ranges))
	return w.apply(api.Apply{Ranges: ranges})
}

// commit does what the store does, and reports which parts went in.
func (w *world) commit(shared []Condition, parts ...Txn) []bool {
	holds := func(conditions []Condition) bool {
		for _, g := range conditions {
			if w.records[g.Key].Revision != g.Revision {
				return false
			}
		}
		return true
	}
	ok := make([]bool, len(parts))
	for i, part := range parts {
		ok[i] = holds(shared) && holds(part.Conditions)
	}
	w.revision++
	for i, part := range parts {
		for _, r := range part.Writes {
			if !ok[i] {
				break
			}
			if r.Revision = w.revision; w.records[r.Key].Revision == w.revision {
				w.t.Fatalf("%s is written twice in one commit, which etcd refuses", r.Key)
			}
			if w.records[r.Key] = r; r.Deleted {
				delete(w.records, r.Key)
			}
			w.must(w.state.Apply(r))
		}
	}
	return ok
}

// reloaded returns the State of a server that starts now.
func (w *world) reloaded() *State {
	s := NewState()
	for _, r := range w.records {
		w.must(s.Apply(r))
	}
	return s
}

func (w *world) decide(f func(*Batch) Decision) Decision {
	w.t.Helper()
	w.now = w.now.Add(time.Millisecond)
	b := w.state.NewBatch(w.now)
	d := f(b)
	if !w.commit(b.Conditions(), b.Parts()...)[d.Part] {
		w.t.Fatalf("a decision on the current state failed its conditions")
	}
	return d
}

func (w *world) steps(next func() Step) error {
	for range 100 {
		step := next()
		if !w.commit(nil, step.Txn)[0] {
			w.t.Fatalf("a step on the current state failed its conditions")
		}
		if !step.Again {
			return step.Err
		}
	}
	w.t.Fatalf("the steps do not end")
	return nil
}

func (w *world) apply(a api.Apply) error {
	id := w.uid()
	return w.steps(func() Step {
		step, _ := w.state.Reconfigure(Reconfigure{Apply: a, ID: id}, w.now)
		return step
	})
}

func (w *world) putNode(n api.Node) error {
	return w.decide(func(b *Batch) Decision { return b.PutNode(admin(), n, false) }).Err
}

func (w *world) uid() string {
	w.uids++
	return fmt.Sprint("uid", w.uids)
}

// request builds a claim on n1. Each spec is a one-line port, or a JSON
// object of further fields.
func (w *world) request(name string, specs ...string) api.Claim {
	w.t.Helper()
	c := api.Claim{Name: name, Node: "n1"}
	for _, spec := range specs {
		if strings.HasPrefix(spec, "{") {
			w.must(json.Unmarshal([]byte(spec), &c))
			continue
		}
		p, err := api.ParsePort(spec)
		w.must(err)
		c.Ports = append(c.Ports, p)
	}
	c, err := c.Normalize()
	w.must(err)
	return c
}

func (w *world) put(caller api.Token, c api.Claim) Decision {
	uid := w.uid()
	return w.decide(func(b *Batch) Decision { return b.Claim(caller, c, uid) })
}

func (w *world) try(name string, specs ...string) error {
	return w.put(admin(), w.request(name, specs...)).Err
}

// claim makes a claim, and checks that its ports get these numbers.
func (w *world) claim(want, name string, specs ...string) api.Claim {
	w.t.Helper()
	d := w.put(admin(), w.request(name, specs...))
	w.must(d.Err)
	if got := numbers(d.Claim); got != want {
		w.t.Fatalf("claim %s got %s, want %s", name, got, want)
	}
	return d.Claim
}

func numbers(c api.Claim) string {
	var spans []string
	for _, p := range c.Ports {
		spans = append(spans, p.Span().String())
	}
	return strings.Join(spans, " ")
}

func (w *world) release(name string) {
	w.must(w.decide(func(b *Batch) Decision { return b.Release(admin(), name, "") }).Err)
}

// wait lets time pass, and cooldowns end.
func (w *world) wait(d time.Duration) {
	w.now = w.now.Add(d)
	w.commit(nil, w.state.Cooled(w.now, 1000))
}

func (w *world) live(want ...string) {
	w.t.Helper()
	claims, _ := w.state.FreezeClaims("").Next(1000, api.ClaimFilter{})
	var got []string
	for _, c := range claims {
		got = append(got, c.Name+"@"+numbers(c))
	}
	if strings.Join(got, ", ") != strings.Join(want, ", ") {
		w.t.Fatalf("live claims are %q, want %q", got, want)
	}
}

// backUp returns a function that restores the world as it is now.
func (w *world) backUp() (restore func()) {
	saved, origin := maps.Clone(w.records), Origin{Epoch: w.state.Epoch().ID, Revision: w.revision, History: w.state.History(w.revision)}
	return func() {
		w.records, w.state = map[Key]Record{}, NewState()
		for _, r := range saved {
			r, keep, err := Restored(r)
			if w.must(err); keep {
				w.commit(nil, Txn{Writes: []Record{r}})
			}
		}
		w.commit(nil, Txn{Writes: []Record{Epoch{ID: w.uid(), Format: Format, From: &origin, Began: w.now}.Record()}})
		w.commit(nil, w.state.BeginTimeline(w.uid(), w.revision, "", w.now))
	}
}
