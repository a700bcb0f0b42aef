//go:build e2e && linux

package firewall_test

import (
	"encoding/json"
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/testkit/lab"
)

// everyKindOfRule has each mode of range, and each thing that a claim can ask for.
func everyKindOfRule() *firewall.Rules {
	ranges := append(standardRanges(),
		newRange("always", 7200, 7299, "10.1.0.0/24"), newRange("held", 7300, 7399), newRange("own-address", 7400, 7499, "any"),
		newRange("media", 10000, 29999, "10.1.0.2", "10.1.0.3"))
	ranges[0].GuardTarget, ranges[5].GuardTarget = new(true), new(true)
	ranges[2].Open = api.OpenAlways
	ranges[4].Network = netip.MustParsePrefix("10.1.0.0/24")
	meshed := func(name, target string, port, twin api.HostPort) api.Claim {
		c := claim(name, target, api.Port{Name: "http", HostPort: port, TwinPort: twin})
		c.Mesh = &api.Mesh{Port: "http"}
		return c
	}
	r := firewall.NewRules(api.Node{Address: ip(node4)}, ranges, api.Spans{{First: 7290, Last: 7399}})
	r.Update(nil, []api.Claim{
		claim("plain", "", api.Port{HostPort: 7000, Count: 2, Protocol: api.TCPUDP}, api.Port{HostPort: 7100, TwinPort: 31000},
			api.Port{HostPort: 7003, HostAddress: ip(nodeOuter4)}, api.Port{HostPort: 7300}, api.Port{HostPort: 20000, Count: 5000}),
		claim("v4", "10.244.0.2", api.Port{HostPort: 7002, TargetPort: 80}, api.Port{HostPort: 7400, TargetPort: 81},
			api.Port{HostPort: 7010, HostAddress: ip("127.0.0.1")}, api.Port{HostPort: 10001, Count: 3000, Protocol: api.UDP},
			api.Port{HostPort: 15000, TargetPort: 1000, Count: 200, Protocol: api.TCPUDP}),
		claim("v6", "fd44::2", api.Port{HostPort: 7020, TargetPort: 80, Protocol: api.UDP}, api.Port{HostPort: 7021, HostAddress: ip(node6)}),
		meshed("shut", "", 7201, 31001), meshed("shut-forward", "10.244.0.3", 7030, 0),
	})
	return r
}

func (s *site) listing() (listing firewall.Listing) {
	s.t.Helper()
	must(s.t, s.node.Do(func() (err error) {
		listing, err = nft.Show()
		return err
	}))
	return listing
}

// repair waits until the firewall has noticed a change, and then repairs it.
func (s *site) repair(k *nft.Kernel) {
	s.t.Helper()
	select {
	case <-k.Altered():
	case <-time.After(lab.Patience):
		s.t.Fatal("the change to the table went unnoticed")
	}
	must(s.t, k.Repair())
}

func TestATableThatWasFoundIsRepaired(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 7100)
	serve(s.container(2), 80)
	k := s.open()
	if _, ok := k.Found(); ok {
		t.Error("a table was found on a new host")
	}
	must(t, k.Install(everyKindOfRule()))
	before, stamp := s.listing(), k.Stamp()
	k.Close()

	k = s.open()
	found, ok := k.Found()
	if !ok || found.Stamp != stamp || found.Node.Address != ip(node4) {
		t.Fatalf("found: %v, with stamp %d (want %d) and node %v", ok, found.Stamp, stamp, found.Node)
	}
	if change := everyKindOfRule().Diff(found.Rules()); len(change.Add)+len(change.Remove) > 0 {
		t.Errorf("the rules that were found differ by %+v", change)
	}
	s.node.Run(lab.Peer(t, "nft"), "flush ruleset")
	s.repair(k)
	if diff := cmp.Diff(jsonText(t, before), jsonText(t, s.listing())); diff != "" || k.Stamp() != stamp {
		t.Errorf("the repair moved the stamp from %d to %d, or changed the table:\n%s", stamp, k.Stamp(), diff)
	}
	s.answers(s.office, "node", "tcp 10.1.0.1:7100")
	s.answers(s.node, "container2", "tcp 127.0.0.1:7002")
	s.closed(s.outside, "tcp 10.1.0.1:7100")
}

func TestATableThatLostItsRulesWhileNoAgentRanIsRepaired(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 7100)
	s.firewall(standardRanges(), claim("a", "", api.Port{HostPort: 7100})).Close()
	s.node.Run(lab.Peer(t, "nft"), "flush table inet berth; delete set inet berth stamp")
	k := s.open()
	if found, ok := k.Found(); !ok || found.Stamp != 0 {
		t.Errorf("found: %v, with stamp %d", ok, found.Stamp)
	}
	s.repair(k)
	s.answers(s.office, "node", "tcp 10.1.0.1:7100")
	s.closed(s.outside, "tcp 10.1.0.1:7100")
}

func TestTheStampGrowsWithEachChangeAndNoOtherTime(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	c := []api.Claim{claim("a", "", api.Port{HostPort: 7000})}
	k := s.firewall(standardRanges())
	installed := k.Stamp()
	must(t, k.Update(nil, c))
	claimed := k.Stamp()
	must(t, k.Update(nil, c))
	k.Close()
	if kept := s.open().Stamp(); installed == 0 || claimed <= installed || kept != claimed {
		t.Errorf("the stamps are %d after Install, %d after a claim, and %d after a renewal and a restart", installed, claimed, kept)
	}
}

func TestTheFirstInstallCutsWhatTheFoundTableForwarded(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.container(2), 80)
	serve(s.node, 7000)
	k := s.firewall(standardRanges(), claim("old", "10.244.0.2", api.Port{HostPort: 7000, TargetPort: 80, Protocol: api.UDP}))
	caller := s.connect(s.office, "udp 10.1.0.1:7000")
	k.Close()
	s.firewall(standardRanges(), claim("new", "", api.Port{HostPort: 7000, Protocol: api.UDP}))
	s.carries(caller, "node")
}

func jsonText(t testing.TB, value any) string {
	t.Helper()
	text, err := json.MarshalIndent(value, "", " ")
	must(t, err)
	return string(text)
}
