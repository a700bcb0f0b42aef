package ledger

import (
	"slices"
	"testing"

	"github.com/berth/berth/api"
)

func TestAnIndexFindsWhatAWalkOfAllClaimsFinds(t *testing.T) {
	w := newWorld(t, "default=100-399", "tools=500-509")
	w.claim("100-399", "block", "p,count=300")
	w.claim("500 501", "two", "a,range=tools", "b,range=tools")
	for _, c := range []api.Claim{
		{Name: "fixed", Node: "n2", Service: "web", Ports: []api.Port{{Name: "p", HostPort: 500}}},
		{Name: "twin", Node: "n2", ManagedBy: api.ManagedByNomad, Ports: []api.Port{{Name: "p", HostPort: 900, TwinPort: 501}}},
		{Name: "gone", Node: "n2", ManagedBy: api.ManagedByNomad, Ports: []api.Port{{Name: "p", HostPort: 901, TwinPort: 502}}},
	} {
		c, err := c.Normalize()
		w.must(err)
		w.must(w.put(admin(), c).Err)
	}
	w.release("gone")
	names := func(c *Cursor, f api.ClaimFilter) (names []string) {
		claims, _ := c.Next(100, f)
		for _, claim := range claims {
			names = append(names, claim.Name)
		}
		return names
	}
	for f, want := range map[api.ClaimFilter][]string{
		{Port: 500}:             {"fixed", "two"},
		{Port: 501}:             {"twin", "two"},
		{Port: 501, Node: "n2"}: {"twin"},
		{Port: 502}:             nil,
		{Port: 300}:             {"block"},
		{Range: "default"}:      {"block"},
		{Range: "tools"}:        {"fixed", "two"},
		{Service: "web"}:        {"fixed"},
		{Node: "n2"}:            {"fixed", "twin"},
		{Node: "unknown"}:       nil,
	} {
		indexed, walked := names(w.state.IndexedClaims(f, "", 0), f), names(w.state.FreezeClaims(""), f)
		if !slices.Equal(indexed, want) || !slices.Equal(walked, want) {
			t.Errorf("%+v: the index gives %v and a walk %v, want %v", f, indexed, walked, want)
		}
	}
	if w.state.IndexedClaims(api.ClaimFilter{Node: "n2"}, "", 1) != nil {
		t.Error("an index was used for more claims than were asked for")
	}
}
