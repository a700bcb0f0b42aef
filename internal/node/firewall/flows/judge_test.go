package flows

import (
	"net/netip"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/addresses"
	"github.com/berth/berth/internal/node/firewall"
)

func at(text string) netip.AddrPort { return netip.MustParseAddrPort(text) }

// visit is a flow that a peer began, and call one that began on this side.
func visit(peer, dialled, reached string) trackedFlow {
	return trackedFlow{protocol: api.UDP, original: tuple{at(peer), at(dialled)}, reply: tuple{at(reached), at(peer)}, live: true}
}

func call(from, leaves, peer string) trackedFlow {
	return trackedFlow{protocol: api.UDP, original: tuple{at(from), at(peer)}, reply: tuple{at(peer), at(leaves)}, live: true, called: true}
}

func TestWhichFlowsEndWithARelease(t *testing.T) {
	const peer = "192.0.2.9:5000"
	published := func(name string, p api.Port) api.Claim {
		p.Protocol = api.UDP
		return api.Claim{Name: name, ManagedBy: api.ManagedByDocker, Ports: []api.Port{p}}
	}
	rules := firewall.NewRules(api.Node{}, []api.Range{{Name: "game", Ports: api.Spans{{First: 7000, Last: 7099}}, Allow: []api.Source{"any"}}}, nil)
	released := []api.Claim{
		published("at another address", api.Port{HostPort: 7000, HostAddress: netip.MustParseAddr("10.1.0.2")}),
		published("in the other family", api.Port{HostPort: 7000, Family: api.IPv6}),
		published("gone", api.Port{HostPort: 7001}),
	}
	rules.Update(nil, append(released, published("stays", api.Port{HostPort: 7000, HostAddress: netip.MustParseAddr("10.1.0.1")})))
	var due Sweep
	due.Note(rules.Update(released, nil))
	due.merge()
	networks := func(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }
	j := judge{rules, &due, Host{Host: addresses.Host{Own: networks("10.1.0.0/30")}, Former: addresses.Host{Own: networks("10.9.0.1/32")}}}

	ownPort := call("172.17.0.2:7001", "10.1.0.1:7001", peer)
	ownPort.fromWorkload = true
	for name, c := range map[string]struct {
		trackedFlow
		want fate
	}{
		"a player of the container that stays":             {visit(peer, "10.1.0.1:7000", "172.17.0.2:80"), fateKeep},
		"a player of the one at the other address":         {visit(peer, "10.1.0.2:7000", "172.17.0.3:80"), fateCut},
		"a player at an address that is away":              {visit(peer, "10.9.0.1:7001", "172.17.0.3:80"), fateCut},
		"a caller who now passes through to that one":      {visit(peer, "10.9.0.1:7001", "10.9.0.1:7001"), fateKeep},
		"a Service's caller":                               {visit(peer, "10.96.0.50:7001", "10.244.0.2:80"), fateKeep},
		"a Pod's call, masqueraded to the number":          {call("10.244.0.2:40000", "10.1.0.1:7001", peer), fateKeep},
		"the container's own call from its port":           {ownPort, fateCut},
		"a peer to whom the released program has sent":     {call("10.1.0.1:7001", "10.1.0.1:7001", peer), fateCut},
		"a program's call from a number that was nobody's": {call("10.1.0.1:7002", "10.1.0.1:7002", peer), fateKeep},
	} {
		if _, got := j.fateOf(c.trackedFlow); got != c.want {
			t.Errorf("%s: fate %d, want %d", name, got, c.want)
		}
	}
}
