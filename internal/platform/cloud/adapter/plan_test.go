package adapter

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/export"
)

// The generated policies are about the ports 1 to 6, and eight addresses in each family.
const lastPort = 6

func drawSources(t *rapid.T, least, most int) []api.Source {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) api.Source {
		a := netip.MustParseAddr(fmt.Sprint(rapid.SampledFrom([]string{"192.0.2.", "192.0.2.", "2001:db8::"}).Draw(t, "family"), rapid.IntRange(0, 7).Draw(t, "host")))
		return api.Source(netip.PrefixFrom(a, a.BitLen()-rapid.IntRange(0, 3).Draw(t, "bits")).Masked().String())
	}), least, most).Draw(t, "sources")
}

func drawPolicy(t *rapid.T) (p export.Policy) {
	names := rapid.Permutation([]string{"a", "b", "c"}).Draw(t, "names")
	spans := map[string][]api.Span{}
	for port := api.HostPort(1); port <= lastPort; port++ {
		name := rapid.SampledFrom([]string{"", names[0], names[0], names[1]}).Draw(t, "range")
		spans[name] = append(spans[name], api.Span{First: port, Last: port})
	}
	for _, name := range names {
		if len(spans[name]) == 0 {
			continue
		}
		r := api.Range{Name: name, Ports: api.MergeSpans(spans[name]...), Allow: drawSources(t, 0, 3), Deny: drawSources(t, 0, 1), Exempt: drawSources(t, 0, 1), Open: api.OpenAlways}
		r.Protocol = rapid.SampledFrom([]api.Protocol{"", api.TCP, api.UDP}).Draw(t, "protocol")
		p.Ranges = append(p.Ranges, r)
		for i := range rapid.IntRange(0, 2).Draw(t, "grants") {
			port := api.Port{Name: "p", Range: name, Protocol: r.Protocols(), HostPort: rapid.SampledFrom(spans[name]).Draw(t, "port").First}
			claim := api.Claim{Name: fmt.Sprint(name, port.HostPort), UID: "1", Ports: []api.Port{port}}
			g := api.Grant{Name: fmt.Sprint(name, i), Claim: claim.Name, UID: "1", From: drawSources(t, 1, 2), Expires: time.Unix(4e9+rapid.Int64Range(0, 1).Draw(t, "end"), 0)}
			p.Grants = append(p.Grants, firewall.HeldGrant{Grant: g, Holder: claim})
		}
	}
	return p
}

func packets() (all []firewall.Packet) {
	for _, protocol := range api.TCPUDP.Each() {
		for port := api.HostPort(1); port <= lastPort; port++ {
			for host := range 8 {
				for _, family := range []string{"192.0.2.", "2001:db8::"} {
					all = append(all, firewall.Packet{Protocol: protocol, Port: port, Source: netip.MustParseAddr(fmt.Sprint(family, host))})
				}
			}
		}
	}
	return all
}

// byAgent says of each packet whether an agent's rules let it into a range.
func byAgent(p export.Policy) (in []bool) {
	rules := firewall.NewRules(api.Node{Address: netip.MustParseAddr("198.51.100.1")}, p.Ranges, nil)
	for _, g := range p.Grants {
		rules.Update(nil, []api.Claim{g.Holder})
	}
	rules.UpdateAccess(firewall.Access{Grants: p.Grants})
	for _, packet := range packets() {
		v := rules.Verdict(packet)
		in = append(in, v.Allowed && v.Range != "")
	}
	return in
}

func byCloud(l Listing) (in []bool) {
	for _, p := range packets() {
		in = append(in, slices.ContainsFunc(l.Own, func(r Own) bool { return r.Has(p.Protocol, p.Port, p.Source) }))
	}
	return in
}

// follow makes a plan's writes one rule at a time, as far as a quota lets it, and shows the listing after each.
func follow(t rapid.TB, cloud api.Cloud, policy export.Policy, l Listing, quota int, each func(Listing)) (Listing, *plan) {
	var refusals []refusal
	for range 500 {
		p := newPlan(cloud, policy.For(cloud), l, refusals)
		next := p.next()
		switch {
		case next.empty():
			return l, p
		case len(next.appliedTo(l).Own) > max(quota, len(l.Own)):
			refusals = append(refusals, refusal{next, "quota"})
			continue
		case len(next.remove) > 0:
			refusals = nil
		}
		for _, r := range next.put {
			l = step{put: []export.CloudRule{r}}.appliedTo(l)
			each(l)
		}
		for _, r := range next.remove {
			l = step{remove: []Own{r}}.appliedTo(l)
			each(l)
		}
	}
	t.Fatal("the plan does not end")
	return l, nil
}

func TestAChangeClosesFirstAndInterruptsNobody(t *testing.T) {
	for _, cloud := range []api.Cloud{api.AWS, api.GCP} {
		t.Run(string(cloud), rapid.MakeCheck(func(t *rapid.T) {
			l, _ := follow(t, cloud, drawPolicy(t), Listing{}, 1000, func(Listing) {})
			policy, room := drawPolicy(t), rapid.SampledFrom([]int{0, 1, 3, 1000, 1000}).Draw(t, "room")
			had, want, all := byCloud(l), byAgent(policy), packets()
			// Where there is no room, only a range's rules are sure to keep a caller in.
			sure := byCloud(Listing{Own: slices.DeleteFunc(slices.Clone(l.Own), func(r Own) bool { return room < 1000 && r.For.Grant != "" })})
			l, p := follow(t, cloud, policy, l, len(l.Own)+room, func(l Listing) {
				var opened, unclosed bool
				for i, in := range byCloud(l) {
					if sure[i] && want[i] && !in || in && !had[i] && !want[i] {
						t.Fatalf("%+v should be let in: %t; the rules are %v", all[i], want[i], l.Own)
					}
					opened, unclosed = opened || in && !had[i], unclosed || in && !want[i]
				}
				if opened && unclosed && room == 1000 {
					t.Fatalf("something opened before all had closed: %v", l.Own)
				}
			})
			gaps := p.gaps()
			if exact := slices.Equal(byCloud(l), want); !exact && len(gaps) == 0 || room == 1000 && len(gaps)+len(p.spare) > 0 {
				t.Fatalf("exact: %t, with the gaps %v and the rules %v", exact, gaps, l.Own)
			}
			if slices.ContainsFunc(gaps, func(g api.CloudGap) bool { return g.Refused == "" }) {
				t.Fatalf("a gap that stays has no reason: %v", gaps)
			}
		}))
	}
}

func TestWhatACloudCannotHoldIsRefusedAlone(t *testing.T) {
	var long []netip.Prefix
	for i := range 5001 {
		long = append(long, netip.PrefixFrom(netip.AddrFrom4([4]byte{11, byte(i >> 8), byte(i), 0}), 24))
	}
	sources := api.NamedSources{"country": {Networks: api.NewNetworkSet(long...)}, "vpn": {Interface: "wg0"}}
	for name, c := range map[string]struct {
		cloud  api.Cloud
		change func(*api.Range)
	}{
		"10002 rules":      {api.AWS, func(r *api.Range) { r.Allow = []api.Source{"country"} }},
		"5001 networks":    {api.GCP, func(r *api.Range) { r.Allow = []api.Source{"country"} }},
		"would let it in":  {api.GCP, func(r *api.Range) { r.Deny = []api.Source{"vpn"} }},
		"at every address": {api.AWS, func(r *api.Range) { r.Network = netip.MustParsePrefix("10.9.0.0/24") }},
		"--label":          {api.GCP, func(r *api.Range) { r.Nodes = api.Labels{"pool": "edge"} }},
	} {
		ranges := []api.Range{{Name: "bad", Ports: api.Spans{{First: 1, Last: 1}}, Allow: []api.Source{"192.0.2.1"}}, {Name: "good", Ports: api.Spans{{First: 2, Last: 2}}, Allow: []api.Source{"192.0.2.2"}}}
		c.change(&ranges[0])
		wanted := export.Policy{Ranges: ranges, Sources: sources}.For(c.cloud)
		first := newPlan(c.cloud, wanted, Listing{}, nil).next()
		p := newPlan(c.cloud, wanted, first.appliedTo(Listing{}), nil)
		if gaps := p.gaps(); first.subject.Range != "good" || !p.next().empty() || len(gaps) != 1 || !strings.Contains(gaps[0].Refused, name) {
			t.Errorf("%s: it writes %s, and has the gaps %v", name, first.subject, gaps)
		}
	}
}

func TestWhichRulesOfOthersAreWider(t *testing.T) {
	wanted := export.Policy{Ranges: []api.Range{{Name: "tools", Ports: api.Spans{{First: 10, Last: 19}}, Protocol: api.TCP, Allow: []api.Source{"10.1.0.0/24", "192.0.2.0/24"}}}}.For(api.AWS)
	for _, c := range []struct {
		protocol api.Protocol
		last     api.HostPort
		source   api.Source
		wider    bool
	}{
		{api.TCPUDP, 10, "0.0.0.0/0", true}, {api.TCP, 10, "203.0.113.7", true}, {api.TCP, 10, "10.0.0.0/8", true},
		{api.TCP, 9, "0.0.0.0/0", false}, {api.UDP, 10, "0.0.0.0/0", false}, {api.TCP, 10, "192.0.2.7", false}, {api.TCP, 10, "10.128.0.0/9", false},
	} {
		other := Other{Flows: export.Flows{Protocol: c.protocol, Ports: api.Spans{{First: 1, Last: c.last}}, Sources: api.Networks([]api.Source{c.source})}}
		if got := widerRules(wanted, []Other{other}); len(got) > 0 != c.wider {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestAnEndedGrantGoesEvenIfARefusedOneLeansOnIt(t *testing.T) {
	rule := func(grant string, source api.Source) export.CloudRule {
		flows := export.Flows{Protocol: api.TCP, Ports: api.Spans{{First: 1, Last: 1}}, Sources: api.Networks([]api.Source{source})}
		return export.CloudRule{Name: export.AWSName(flows), For: api.GrantInCloud(grant), Flows: flows}
	}
	wanted, l := export.Wanted{Rules: []export.CloudRule{rule("new", "192.0.2.7")}}, Listing{Own: []Own{{CloudRule: rule("ended", "192.0.2.0/24")}}}
	first := newPlan(api.AWS, wanted, l, nil).next()
	if second := newPlan(api.AWS, wanted, l, []refusal{{first, "quota"}}).next(); len(first.put) != 1 || len(second.remove) != 1 {
		t.Errorf("it tries %+v, and then %+v", first, second)
	}
}

func TestAChangeWhoseResultFitsNeedsRoomForOneRule(t *testing.T) {
	var hosts []api.Source
	for i := range 32 {
		hosts = append(hosts, api.Source(fmt.Sprint("198.51.100.", 2*i+1)))
	}
	open := func(name string, first, last api.HostPort, to ...api.Source) api.Range {
		return api.Range{Name: name, Ports: api.Spans{{First: first, Last: last}}, Protocol: api.TCP, Allow: to}
	}
	for name, c := range map[string]struct {
		cloud         api.Cloud
		quota         int
		before, after []api.Range
	}{
		"fewer ports":                       {api.AWS, 33, []api.Range{open("a", 10, 19, hosts...)}, []api.Range{open("a", 10, 14, hosts...)}},
		"more ports":                        {api.AWS, 33, []api.Range{open("a", 10, 19, hosts...)}, []api.Range{open("a", 10, 29, hosts...)}},
		"two become one":                    {api.AWS, 60, []api.Range{open("a", 15, 16, "198.51.100.0/24"), open("b", 17, 29, "198.51.100.0/24")}, []api.Range{open("c", 10, 19, hosts...)}},
		"another name, with no room at all": {api.GCP, 1, []api.Range{open("a", 10, 19, "198.51.100.0/24")}, []api.Range{open("b", 10, 19, hosts...)}},
	} {
		l, _ := follow(t, c.cloud, export.Policy{Ranges: c.before}, Listing{}, c.quota, func(Listing) {})
		l, p := follow(t, c.cloud, export.Policy{Ranges: c.after}, l, c.quota, func(Listing) {})
		if len(p.outgoing) > 0 || slices.ContainsFunc(p.wanted.Rules, func(r export.CloudRule) bool { return !r.Within(p.steady...) }) {
			t.Errorf("%s: it ends with %d rules, and the gaps %v", name, len(l.Own), p.gaps())
		}
	}
}
