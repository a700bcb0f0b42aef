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
