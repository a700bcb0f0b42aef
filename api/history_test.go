package api_test

import (
	"testing"

	"github.com/berth/berth/api"
)

func TestAHistoryContainsOnlyWhatItPassedThrough(t *testing.T) {
	// A server was started on a copy that was taken at revision 50.
	copied := api.History{{ID: "a", Epoch: "e", Until: 50}, {ID: "c", Epoch: "e", Until: 900}}
	for position, want := range map[api.Position]bool{
		{Epoch: "e", Timeline: "a", Revision: 50}:  true,
		{Epoch: "e", Timeline: "a", Revision: 51}:  false,
		{Epoch: "e", Timeline: "b", Revision: 60}:  false,
		{Epoch: "e", Timeline: "c", Revision: 900}: true,
		{Epoch: "e", Timeline: "c", Revision: 901}: false,
		{Epoch: "other", Revision: 1}:              false,
	} {
		if got := copied.Contains(position); got != want {
			t.Errorf("%+v: got %t", position, got)
		}
	}
}

func TestATTLThatCannotBeStoredIsRefused(t *testing.T) {
	_, err := api.Claim{Name: "a", Node: "n1", Ports: []api.Port{{}}, TTL: api.MaxTTL + 1}.Normalize()
	if api.CodeOf(err) != api.CodeInvalid {
		t.Errorf("got %v", err)
	}
}
