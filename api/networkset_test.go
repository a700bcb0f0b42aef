package api_test

import (
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/berth/berth/api"
)

func TestANetworkSetActsAsAMapDoes(t *testing.T) {
	address := rapid.Custom(func(t *rapid.T) netip.Addr {
		if low := rapid.Byte().Draw(t, "low"); rapid.Bool().Draw(t, "is4") {
			return netip.AddrFrom4([4]byte{10, 0, low % 4, low})
		}
		return netip.AddrFrom16([16]byte{0: 0xfd, 15: rapid.Byte().Draw(t, "low")})
	})
	networks := rapid.SliceOf(rapid.Custom(func(t *rapid.T) netip.Prefix {
		a := address.Draw(t, "address")
		return netip.PrefixFrom(a, a.BitLen()-rapid.IntRange(0, 10).Draw(t, "host bits")).Masked()
	}))
	sorted := func(all []netip.Prefix) []netip.Prefix {
		return slices.SortedFunc(slices.Values(all), netip.Prefix.Compare)
	}
	rapid.Check(t, func(t *rapid.T) {
		var set api.NetworkSet
		model := map[netip.Prefix]bool{}
		for range 5 {
			add, remove, before := networks.Draw(t, "add"), networks.Draw(t, "remove"), sorted(slices.Collect(set.All()))
			next := set.With(add, remove)
			maps.DeleteFunc(model, func(p netip.Prefix, _ bool) bool { return slices.Contains(remove, p) })
			for _, p := range add {
				model[p] = true
			}
			want := sorted(slices.Collect(maps.Keys(model)))
			added, removed := set.Diff(next)
			if !slices.Equal(sorted(slices.Collect(next.All())), want) || next.Len() != len(want) || !slices.Equal(sorted(slices.Collect(set.All())), before) {
				t.Fatalf("the set is %v, want %v; or the one before it has changed", slices.Collect(next.All()), want)
			}
			if !set.With(added, removed).Equal(next) || len(before)+len(added)-len(removed) != len(want) {
				t.Fatalf("the difference is +%v -%v", added, removed)
			}
			a := address.Draw(t, "caller")
			if p, found := next.Lookup(a); found != slices.ContainsFunc(want, func(p netip.Prefix) bool { return p.Contains(a) }) || found && (!model[p] || !p.Contains(a)) {
				t.Fatalf("looking up %s gave %s, %t", a, p, found)
			}
			text, _ := json.Marshal(next)
			if err := json.Unmarshal(text, &set); err != nil || !set.Equal(next) {
				t.Fatalf("%s is read back as %v, %v", text, slices.Collect(set.All()), err)
			}
		}
	})
}

// The store's keys depend on it.
func TestTheShardOfANetworkNeverChanges(t *testing.T) {
	if got := [2]int{api.ShardOf(netip.MustParsePrefix("192.0.2.0/24")), api.ShardOf(netip.MustParsePrefix("2001:db8::/32"))}; got != [2]int{307, 430} {
		t.Errorf("got %v", got)
	}
}
