//go:build e2e && linux

package firewall_test

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/testkit/lab"
)

// The addresses of a site's callers. The node's eth0 leads to the office.
const (
	office4  = "10.1.0.2"
	outside4 = "198.51.100.2"
)

func list(networks ...string) api.NamedSource {
	var all []netip.Prefix
	for _, text := range networks {
		all = append(all, netip.MustParsePrefix(text))
	}
	return api.NamedSource{Networks: api.NewNetworkSet(all...)}
}

// policy is a site with rules in force, and a second copy of them that predicts.
type policy struct {
	*site
	kernel *nft.Kernel
	model  *firewall.Rules
}

func (s *site) enforce(sources api.NamedSources, ranges []api.Range, claims ...api.Claim) policy {
	p, inKernel := policy{s, s.open(), rules(ranges, nil, claims...)}, rules(ranges, nil, claims...)
	p.model.Sources, inKernel.Sources = sources, sources
	must(s.t, p.kernel.Install(inKernel))
	return p
}

func (p policy) setSource(name string, source api.NamedSource) {
	p.model.Sources = maps.Clone(p.model.Sources)
	p.model.Sources[name] = source
	must(p.t, p.kernel.UpdateSources(p.model.Sources))
}

func (p policy) update(removed, put []api.Claim) {
	p.model.Update(removed, put)
	must(p.t, p.kernel.Update(removed, put))
}

func (p policy) access(change firewall.Access) {
	p.model.UpdateAccess(change)
	must(p.t, p.kernel.UpdateAccess(change))
}

// lets checks, by packets and by the rules' verdict, who gets in at targets such as "tcp 10.1.0.1:7000".
func (p policy) lets(who string, targets ...string) {
	p.t.Helper()
	for _, c := range []struct {
		host         *lab.Host
		link, v4, v6 string
	}{{p.office, "eth0", office4, "fd01::2"}, {p.outside, "eth1", outside4, "fd02::2"}} {
		want := strings.Contains(who, c.host.Name)
		for _, target := range targets {
			protocol, address, _ := strings.Cut(target, " ")
			to, from := netip.MustParseAddrPort(address), ip(c.v4)
			if to.Addr().Is6() {
				from = ip(c.v6)
			}
			if v := p.model.Verdict(firewall.Packet{Source: from, Interface: c.link, Destination: to.Addr(), Protocol: api.Protocol(protocol), Port: api.HostPort(to.Port())}); v.Allowed != want {
				p.t.Errorf("for %s at %s the rules say: %s", c.host.Name, target, v)
			}
		}
		if want {
			p.answers(c.host, "", targets...)
		} else {
			p.closed(c.host, targets...)
		}
	}
}

// serveAt answers UDP from the address that was called, which a socket at every address does not.
func serveAt(h *lab.Host, port int, addresses ...string) {
	serveTCP(h, port)
	for _, address := range addresses {
		serveUDP(h, fmt.Sprint(address, ":", port))
	}
}

func always(r api.Range) api.Range {
	r.Open = api.OpenAlways
	return r
}

func TestNamedSourcesAllowWhatTheyHaveNow(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serveAt(s.node, 7000, node4)
	serve(s.node, 7001, 7002)
	p := s.enforce(api.NamedSources{"cdn": list("198.51.100.0/24", "fd02::/64", "192.0.2.7/32"), "vpn": {Interface: "eth0"}},
		[]api.Range{always(newRange("web", 7000, 7000, "cdn")), always(newRange("admin", 7001, 7001, "vpn")), always(newRange("home", 7002, 7002, "home"))})
	s.awaitEarlyRefusals()
	p.lets("outside", "tcp 10.1.0.1:7000", "udp 10.1.0.1:7000", "tcp [fd01::1]:7000")
	p.lets("office", "tcp 10.1.0.1:7001", "tcp [fd01::1]:7001")
	p.lets("nobody", "tcp 10.1.0.1:7002")

	t.Log("a caller that stays keeps its flow, and one that goes loses it")
	stays := s.connect(s.outside, "tcp 10.1.0.1:7000")
	p.setSource("cdn", list("198.51.100.0/24", "10.1.0.2/32"))
	p.setSource("home", list("10.1.0.2/32"))
	s.carries(stays, "node")
	p.lets("office outside", "tcp 10.1.0.1:7000")
	p.lets("nobody", "tcp [fd01::1]:7000")
	goes, byInterface := s.connect(s.office, "tcp 10.1.0.1:7002"), s.connect(s.office, "udp 10.1.0.1:7001")
	p.setSource("home", list("198.51.100.2/32"))
	p.lets("outside", "tcp 10.1.0.1:7002")
	if answer, err := exchange(goes); err == nil {
		t.Errorf("the former address still gets %q", answer)
	}
	s.carries(byInterface, "node")

	t.Log("a repair puts the lists back")
	s.nft("flush ruleset")
	s.repair(p.kernel)
	p.lets("outside", "tcp 10.1.0.1:7002")
	if got := s.listing().Ranges; len(got) != 3 || !slices.Equal(got[1].SourceNames, []string{"vpn"}) {
		t.Errorf("the table lists %+v", got)
	}
}

func TestDenyAndBansSpareTheExempt(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 7000, 7001, 7002, 7003)
	denies, exempts, many, limits := always(newRange("denies", 7000, 7000, "any")), always(newRange("exempts", 7001, 7001, "any")), always(newRange("many", 7002, 7002, "any")), always(newRange("limits", 7003, 7003, "any"))
	denies.Deny, exempts.Deny, exempts.Exempt = []api.Source{"feed"}, []api.Source{"feed"}, []api.Source{"10.1.0.0/24"}
	for i := range 20 {
		many.Deny = append(many.Deny, api.Source(fmt.Sprint("198.51.100.", i)))
	}
	limits.PerSource.Flows, limits.Exempt = 1, []api.Source{"vpn"}
	p := s.enforce(api.NamedSources{"feed": list("10.0.0.0/8", "198.51.100.0/24"), "vpn": {Interface: "eth0"}}, []api.Range{denies, exempts, many, limits})
	p.lets("nobody", "tcp 10.1.0.1:7000")
	p.lets("office", "tcp 10.1.0.1:7001", "tcp 10.1.0.1:7002")
	p.lets("office outside", "tcp [fd01::1]:7000")

	for _, h := range []*lab.Host{s.office, s.office, s.outside} {
		s.connect(h, "tcp 10.1.0.1:7003")
	}
	s.answers(s.office, "node", "tcp 10.1.0.1:7003")
	s.closed(s.outside, "tcp 10.1.0.1:7003")

	t.Log("a ban of a named source follows its value, and the kernel ends it")
	p.setSource("feed", list("192.0.2.0/24"))
	p.setSource("list", list("10.1.0.0/24", "fd02::/64"))
	p.access(firewall.Access{Bans: []api.Ban{{Name: "b", Source: "list"}}})
	p.lets("outside", "tcp 10.1.0.1:7000")
	p.lets("office", "tcp [fd01::1]:7000")
	p.lets("office outside", "tcp 10.1.0.1:7001")
	if got := s.listing().Access; len(got) != 2 || got[0].List != "list" {
		t.Errorf("the table lists %+v", got)
	}
	p.access(firewall.Access{Bans: []api.Ban{{Name: "b", Source: "list", Expires: time.Now().Add(time.Second)}}})
	p.kernel.Close()
	s.answers(s.office, "node", "tcp 10.1.0.1:7000")
}

func TestAWorkloadSendsNothingToADeniedPeer(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	game := always(newRange("game", 7000, 7000, "any"))
	game.Deny, game.Exempt = []api.Source{"feed"}, []api.Source{office4}
	s.enforce(api.NamedSources{"feed": list("10.0.0.0/8", "198.51.100.0/24")}, []api.Range{game})
	denied, exempt, socket := serveUDP(s.outside, ":9000"), serveUDP(s.office, ":9000"), s.node.ListenPacket("udp", ":7000")
	for _, peer := range []string{outside4, office4} {
		_, err := socket.WriteTo([]byte("hello"), net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip(peer), 9000)))
		must(t, err)
	}
	lab.Eventually(t, "the exempt peer to be called", func() error {
		if exempt.Load() == 0 {
			return errors.New("it has got nothing")
		}
		return nil
	})
	if denied.Load() > 0 {
		t.Error("the denied peer was called")
	}
}

func TestRangesShareANumberByProtocolAndByAddress(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serveAt(s.node, 27015, node4)
	serveAt(s.node, 27016, node4)
	serveTCP(s.node, 443)
	game, console, site, intranet := newRange("game", 27015, 27030, "any"), newRange("console", 27000, 27015, "10.1.0.0/24"), newRange("site", 443, 443, "any"), newRange("intranet", 443, 443, "10.1.0.0/24")
	game.Protocol, console.Protocol, site.Network, intranet.Network = api.UDP, api.TCP, netip.MustParsePrefix("198.51.100.1/32"), netip.MustParsePrefix("10.1.0.0/24")
	p := s.enforce(nil, []api.Range{game, console, site, intranet}, claim("a", "", api.Port{HostPort: 27015, Protocol: api.TCPUDP}, api.Port{HostPort: 443}))
	s.awaitEarlyRefusals()
	p.lets("office outside", "udp 10.1.0.1:27015", "tcp 198.51.100.1:443", "tcp 10.1.0.1:27016", "tcp [fd01::1]:443")
	p.lets("office", "tcp 10.1.0.1:27015", "tcp 10.1.0.1:443")
	p.lets("nobody", "udp 10.1.0.1:27016")
	var listed []string
	for _, r := range s.listing().Ranges {
		listed = append(listed, fmt.Sprint(r.Name, " ", r.Ports, " ", r.Protocol))
	}
	if slices.Sort(listed); fmt.Sprint(listed) != "[console 27000-27015 tcp game 27015-27030 udp intranet 443  site 443 ]" {
		t.Errorf("the table lists %q", listed)
	}

	t.Log("own sources cannot hold in two ranges, so the port is closed")
	p.update(nil, []api.Claim{claim("a", "", api.Port{HostPort: 443, Allow: []api.Source{office4}})})
	p.lets("nobody", "tcp 198.51.100.1:443", "tcp 10.1.0.1:443")
}

func TestAPortsOwnSourcesHoldWithinWhatItsRangePermits(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 7000, 7001, 7100, 7101, 7200, 7201)
	serve(s.container(2), 80)
	wide := newRange("wide", 7200, 7299)
	wide.Permit = []api.Source{"any"}
	own := func(name string, port api.HostPort, allow ...api.Source) api.Claim {
		return claim(name, "", api.Port{Name: "p", HostPort: port, Allow: allow})
	}
	forwarded := claim("forwarded", "10.244.0.2", api.Port{HostPort: 7002, TargetPort: 80, Allow: []api.Source{"vpn"}})
	p := s.enforce(api.NamedSources{"vpn": {Interface: "eth0"}}, append(standardRanges(), wide), own("plain", 7001), own("closed", 7101, api.NoSource), own("shut", 7201))
	s.awaitEarlyRefusals()
	before := s.nft("list chains")
	claims := []api.Claim{own("narrows", 7000, "vpn"), own("beyond", 7100, "any"), own("widens", 7200, outside4), forwarded}
	p.update(nil, claims)
	p.lets("office", "tcp 10.1.0.1:7000", "tcp [fd01::1]:7000", "tcp 10.1.0.1:7100", "tcp 10.1.0.1:7002", "tcp 10.244.0.2:80")
	p.lets("outside", "tcp 10.1.0.1:7200")
	p.lets("office outside", "tcp 10.1.0.1:7001")
	p.lets("nobody", "tcp 10.1.0.1:7101", "tcp 10.1.0.1:7201")
	if ports := s.listing().Ports; !slices.ContainsFunc(ports, func(p firewall.ListedPort) bool { return p.Range == "game" && p.Allow == "vpn" }) {
		t.Errorf("the table lists %+v", ports)
	}

	t.Log("grants and bans of the range hold too")
	grant := firewall.HeldGrant{Grant: api.Grant{Name: "g", Claim: forwarded.Name, From: []api.Source{outside4}, Expires: time.Now().Add(time.Hour)}, Holder: forwarded}
	p.access(firewall.Access{Grants: []firewall.HeldGrant{grant}, Bans: []api.Ban{{Name: "b", Range: "game", From: []api.Source{office4}}}})
	p.lets("outside", "tcp 10.1.0.1:7002", "tcp 10.244.0.2:80")
	p.access(firewall.Access{RemovedGrants: []string{"g"}, RemovedBans: []string{"b"}})

	t.Log("the number's next holder has the range's sources, and the chains go")
	p.update(claims, []api.Claim{own("next", 7000)})
	p.lets("office outside", "tcp 10.1.0.1:7000")
	if after := s.nft("list chains"); strings.Count(after, "/") != strings.Count(before, "/") {
		t.Errorf("the chains are now:\n%s", after)
	}
}

func TestOtherPortsAreClosedFromAContainersFirstPacket(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 8080, 9000)
	serve(s.container(2), 80)
	s.ip(s.node, "link set br2 down") // Linux 6.1 renames no link that is up
	s.ip(s.node, "link set br2 name docker0 up")
	// As Docker publishes 8000 and 7001, and a router's owner forwards 9100.
	serve(s.office, 9100)
	s.nft(`add table ip docker; add chain ip docker pre { type nat hook prerouting priority -100; }
		add rule ip docker pre fib daddr type local tcp dport { 8000, 7001, 7002 } dnat to 10.244.0.2:80
		add rule ip docker pre fib daddr type local tcp dport 9100 dnat to 10.1.0.2`)
	rest, voice := api.Range{Name: "rest", Ports: api.OtherPorts(), Permit: []api.Source{"any"}}, newRange("voice", 7002, 7002, "any")
	voice.Protocol = api.UDP
	p := s.enforce(nil, []api.Range{rest, voice, always(newRange("game", 7001, 7001, "any"))})
	p.kernel.Close()
	s.closed(s.outside, "tcp 10.1.0.1:8000", "tcp 10.1.0.1:7002")
	s.answers(s.outside, "container2", "tcp 10.1.0.1:7001")
	s.answers(s.outside, "node", "tcp 10.1.0.1:9000")
	s.answers(s.outside, "office", "tcp 10.1.0.1:9100")

	t.Log("once the agent has seen them, also the ports of Docker's proxy; and a label opens one")
	ports := []api.Port{{HostPort: 8000, TargetPort: 80, Allow: []api.Source{office4}}, {HostPort: 8080, TargetPort: 81}}
	seen, claimed := firewall.ContainerTargets("", ip("10.244.0.2"), ports, nil)[0], api.Claim{Name: "web", ManagedBy: api.ManagedByDocker, Ports: ports}
	p = s.enforce(nil, []api.Range{rest}, seen)
	p.lets("nobody", "tcp 10.1.0.1:8000", "tcp [fd01::1]:8080")
	p.update(nil, []api.Claim{claimed})
	p.lets("office", "tcp 10.1.0.1:8000", "tcp 10.244.0.2:80")
	p.lets("nobody", "tcp [fd01::1]:8080")
	p.lets("office outside", "tcp 10.1.0.1:9000")
	if got := s.listing().Ranges; len(got) != 1 || got[0].Ports.String() != "other" {
		t.Errorf("the table lists %+v", got)
	}

	t.Log("a program of the host may have the number afterwards")
	p.update([]api.Claim{seen, claimed}, nil)
	p.lets("office outside", "tcp [fd01::1]:8080")
}

func TestAContainersPortWithOwnSourcesIsClosedOutsideEveryRange(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.node, 8080, 9000)
	web := api.Claim{Name: "web", ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 8080, Allow: []api.Source{office4}}, {HostPort: 9000}}}
	p := s.enforce(nil, []api.Range{newRange("game", 7001, 7001, "any")}, web)
	p.lets("nobody", "tcp 10.1.0.1:8080", "tcp [fd01::1]:8080")
	p.lets("office outside", "tcp 10.1.0.1:9000")
	p.update([]api.Claim{web}, nil)
	p.lets("office outside", "tcp 10.1.0.1:8080")
}
