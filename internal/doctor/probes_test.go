package doctor

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor/foreign"
	"github.com/berth/berth/internal/node/firewall"
)

func TestCallersComeFromEveryZone(t *testing.T) {
	prefixes := func(text string) (all []netip.Prefix) {
		for field := range strings.FieldsSeq(text) {
			all = append(all, netip.MustParsePrefix(field))
		}
		return all
	}
	own := []netip.Addr{netip.MustParseAddr("10.1.0.1")}
	for _, c := range []struct{ name, sources, networks, shutOut, want string }{
		{"no firewalld", "10.1.0.0/24 10.2.0.0/24", "", "", "[10.1.0.2 10.2.0.2]"},
		{"each source", "10.1.0.0/24 10.2.0.0/24", "10.0.0.0/8", "", "[10.1.0.2 10.2.0.2]"},
		{"a family that the host lacks", "0.0.0.0/0 ::/0", "10.1.0.0/24", "", "[10.1.0.2 203.0.113.9]"},
		{"a part and the rest", "10.1.0.0/24", "10.1.0.0/28 10.1.0.16/28", "", "[10.1.0.2 10.1.0.18 10.1.0.32]"},
		{"parts that leave no rest", "10.1.0.0/24", "10.1.0.0/25 10.1.0.128/25", "", "[10.1.0.0 10.1.0.2 10.1.0.130]"},
		{"a part that is shut out", "10.1.0.0/24", "10.1.0.0/28", "10.1.0.0/25", "[10.1.0.128]"},
	} {
		got := callers(firewall.Guard{Sources: prefixes(c.sources)}, foreign.Zoning{Networks: prefixes(c.networks), ShutOut: prefixes(c.shutOut)}, own)
		if fmt.Sprint(got) != c.want {
			t.Errorf("%s: got %v, want %s", c.name, got, c.want)
		}
	}
}

func TestAPortIsTriedInTheRangeOfItsProtocol(t *testing.T) {
	game := api.Range{Name: "game", Ports: api.Spans{{First: 27015, Last: 27015}}, Protocol: api.UDP}
	rest := api.Range{Name: "rest", Ports: api.OtherPorts()}
	h := Host{Ranges: []api.Range{game, rest}}
	console := api.Claim{ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 27015, Protocol: api.TCP}}}
	if inGame, inRest := h.heldIn(game, console, console.Ports), h.heldIn(rest, console, console.Ports); len(inGame) != 0 || len(inRest) != 1 {
		t.Errorf("27015/tcp is tried %d times in game, and %d times in rest", len(inGame), len(inRest))
	}
}
