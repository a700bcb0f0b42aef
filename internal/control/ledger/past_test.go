package ledger

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func applyAll(t *testing.T, s *State, txn Txn) {
	t.Helper()
	for _, r := range txn.Writes {
		if err := s.Apply(r); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAFullHistoryTakesFromTheLargest(t *testing.T) {
	s, now := NewState(), time.Unix(1e9, 0)
	volumes := map[string]int{"small": 2, "a": 30, "b": 20, "c": 20, "d": 20, "e": 20, "f": 20}
	for owner, n := range volumes {
		for i := range n {
			var b binder
			var txn Txn
			b.add(shelfID{owner, api.HistoryClaim}, now.UnixNano()-int64(n*i), strings.Repeat("x", 1000-len(owner)))
			b.bind(&txn)
			applyAll(t, s, txn)
		}
	}
	each := s.past.bytes / 132
	applyAll(t, s, s.TrimPast(Retention{For: time.Hour, Bytes: 92 * each}, now))
	for owner, n := range volumes {
		sh := s.past.shelves[shelfID{owner, api.HistoryClaim}]
		if _, cut := s.past.cuts.value[owner]; len(sh.volumes) != min(n, 15) || sh.volumes[len(sh.volumes)-1].newest != now.UnixNano() || cut != (n > 15) {
			t.Errorf("%s keeps %d of %d volumes, or not the newest; its cut is noted: %v", owner, len(sh.volumes), n, cut)
		}
	}
}

func TestEntriesNeverMakeAChangeTooLarge(t *testing.T) {
	s := NewState()
	var put, remove Txn
	for i := range 60 {
		b := api.Ban{Name: fmt.Sprint("ban-", i), Owner: "admin"}
		for j := range api.MaxSources {
			b.From = append(b.From, api.Source(fmt.Sprintf("2001:db8:%x::%x", i, j)))
		}
		put.put(Key{KindBan, b.Name}, encode(b))
		remove.delete(Key{KindBan, b.Name})
	}
	applyAll(t, s, put)
	now, size := time.Unix(1e9, 0), 0
	s.Chronicle(&remove, "admin", now)
	for _, r := range remove.Writes {
		size += len(r.Value)
	}
	applyAll(t, s, remove)
	search, err := s.SearchPast(PastQuery{Caller: api.Token{Role: api.RoleAdmin}, Source: api.Networks([]api.Source{"2001:db8:3b::fff"})[0], Since: now, Limit: 100}, now)
	if err != nil {
		t.Fatal(err)
	}
	found := false
	for _, e := range search.Page().Items {
		found = found || e.Name == "ban-59" && e.Unsure
	}
	if size > maxTxnBytes || !found {
		t.Errorf("the change has %d bytes; a shortened ban is listed as unsure: %v", size, found)
	}
}
