package up

import (
	"fmt"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
)

func TestARangeIsKeptOnlyForClaimsOfItsProtocol(t *testing.T) {
	in := func(name string, protocol api.Protocol) api.Range {
		return api.Range{Name: name, Ports: api.Spans{{First: 7000, Last: 7009}}, Protocol: protocol}
	}
	game, console, both := in("game", api.UDP), in("console", api.TCP), in("game", "")
	for _, c := range []struct {
		stored, file []api.Range
		held         api.Protocol
		want         string
	}{
		{[]api.Range{game, console}, []api.Range{game}, api.UDP, "game 7000-7009/udp; "},
		{[]api.Range{game, console}, []api.Range{game}, api.TCP, "game 7000-7009/udp; console 7000-7009/tcp; "},
		{[]api.Range{both}, []api.Range{game, console}, api.UDP, "game 7000-7009/udp; console 7000-7009/tcp; "},
		{[]api.Range{both}, []api.Range{game, console}, api.TCP, "game 7000-7009/tcp+udp; "},
	} {
		claim := api.Claim{Name: "box", Ports: []api.Port{{HostPort: 7001, Protocol: c.held}}}
		change, _ := stored{ranges: c.stored}.replaceRanges(config.File{Ranges: c.file}, []api.Claim{claim})
		got := ""
		for _, r := range change.Ranges {
			got += fmt.Sprintf("%s %s/%s; ", r.Name, r.Ports, r.Protocols())
		}
		if got != c.want {
			t.Errorf("with a %s claim, from %v: got %s want %s", c.held, c.stored, got, c.want)
		}
	}
}

func TestARangeIsRenamedUnderAnotherSystemsPorts(t *testing.T) {
	old := api.Range{Name: "old", Ports: api.Spans{{First: 7000, Last: 7009}}}
	renamed, elsewhere := old, old
	renamed.Name, elsewhere.Name, elsewhere.Nodes = "new", "new", api.Labels{"pool": "edge"}
	s := stored{ranges: []api.Range{old}, reservations: []api.Reservation{{Name: "r", Range: "old", HostPort: 7002}}}
	job := []api.Claim{{Name: "job", ManagedBy: api.ManagedByNomad, Ports: []api.Port{{HostPort: 7001}}}}
	if change, kept := s.replaceRanges(config.File{Ranges: []api.Range{renamed}}, job); len(change.Ranges) != 1 || len(kept) > 0 {
		t.Errorf("got %+v, and %v", change.Ranges, kept)
	}
	if _, kept := s.replaceRanges(config.File{Ranges: []api.Range{elsewhere}}, job); len(kept) != 1 {
		t.Errorf("with a range for fewer nodes, it keeps %v", kept)
	}
}
