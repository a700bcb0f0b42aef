package firewall

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/berth/berth/api"
)

func ip(text string) netip.Addr { return netip.MustParseAddr(text) }

func testRules(claims ...api.Claim) *Rules {
	office := []api.Source{"10.1.0.0/24", "10.1.0.128/25", "fd01::/64"}
	span := func(first api.HostPort) api.Spans { return api.Spans{{First: first, Last: first + 9}} }
	r := NewRules(api.Node{Address: ip("10.1.0.1"), Labels: api.Labels{"pool": "edge"}}, []api.Range{
		{Name: "game", Ports: span(7000), Allow: []api.Source{"any"}, Nodes: api.Labels{"pool": "edge"}},
		{Name: "tools", Ports: span(7010), Allow: office},
		{Name: "nomad", Ports: span(7020), Allow: office, Open: api.OpenAlways, Network: netip.MustParsePrefix("10.2.0.0/24")},
		{Name: "new", Ports: span(7030), Allow: office},
		{Name: "elsewhere", Ports: span(7040), Nodes: api.Labels{"pool": "core"}},
	}, span(7030))
	r.Update(nil, claims)
	return r
}

func TestVerdict(t *testing.T) {
	r := testRules(
		api.Claim{Name: "arena", Ports: []api.Port{
			{Name: "game", HostPort: 7000, Protocol: api.UDP},
			{Name: "debug", HostPort: 7010, Range: "game", TwinPort: 25000},
			{Name: "bound", HostPort: 7001, HostAddress: ip("10.1.0.9")},
			{Name: "early", HostPort: 7030},
		}},
		api.Claim{Name: "pod", TargetAddress: ip("10.244.0.3"), Ports: []api.Port{
			{Name: "rtp", HostPort: 7002, Count: 3, TargetPort: 100},
			{Name: "stray", HostPort: 7040},
			{Name: "astray", HostPort: 7021},
		}},
		api.Claim{Name: "seen", ManagedBy: "agones", TargetAddress: ip("10.244.0.4"), Ports: []api.Port{{Name: "p", HostPort: 7008}}},
		api.Claim{Name: "meshed", Mesh: &api.Mesh{Port: "http"}, Ports: []api.Port{{Name: "http", HostPort: 7020, TwinPort: 25001}}},
	)
	for _, c := range []struct {
		source, destination string
		protocol            api.Protocol
		port                api.HostPort
		want                string
	}{
		{"8.8.8.8", "", api.UDP, 7000, `allowed: claim "arena" holds it as port "game", and range "game" allows 0.0.0.0/0`},
		{"2001:db8::1", "", api.UDP, 7000, `allows ::/0`},
		{"8.8.8.8", "", api.TCP, 7000, `dropped: no claim holds`},
		{"10.1.0.200", "", api.TCP, 7010, `range "tools" allows 10.1.0.0/24`},
		{"::ffff:10.1.0.2", "", api.TCP, 7010, `range "tools" allows 10.1.0.0/24`},
		{"10.1.1.0", "", api.TCP, 7010, `dropped: range "tools" does not allow`},
		{"127.0.0.1", "", api.TCP, 7011, `allowed: the host's own`},
		{"8.8.8.8", "", api.TCP, 7001, `dropped: no claim holds`},
		{"8.8.8.8", "10.1.0.9", api.TCP, 7001, `as port "bound"`},
		{"8.8.8.8", "", api.TCP, 7004, `; forwarded to 10.244.0.3:102`},
		{"127.0.0.1", "127.0.0.1", api.TCP, 7002, `; forwarded to 10.244.0.3:100`},
		{"2001:db8::1", "", api.TCP, 7002, `dropped: no claim holds`},
		{"8.8.8.8", "", api.TCP, 7008, `range "game" allows 0.0.0.0/0`},
		{"8.8.8.8", "", api.TCP, 7040, `no range guards this port at this address`},
		{"8.8.8.8", "", api.TCP, 7021, `no range guards this port at this address`},
		{"8.8.8.8", "10.2.0.1", api.TCP, 7021, `dropped: range "nomad"`},
		{"10.1.0.2", "10.2.0.1", api.TCP, 7022, `always open to 10.1.0.0/24`},
		{"10.1.0.2", "10.2.0.1", api.TCP, 7020, `claim "meshed" is closed to other hosts`},
		{"10.1.0.2", "", api.TCP, 25001, `claim "meshed" is closed to other hosts`},
		{"8.8.8.8", "", api.TCP, 25000, `dropped: it leads to port "debug"`},
		{"10.1.0.2", "", api.TCP, 25000, `not filtered`},
		{"8.8.8.8", "", api.TCP, 7031, `range "new" is held back`},
		{"8.8.8.8", "", api.TCP, 7030, `dropped: range "new" does not allow`},
	} {
		p := Packet{Source: ip(c.source), Protocol: c.protocol, Port: c.port}
		if c.destination != "" {
			p.Destination = ip(c.destination)
		}
		v := r.Verdict(p)
		if text := v.String(); !strings.Contains(text, c.want) || v.Allowed == strings.HasPrefix(text, "dropped") || v.Forward.IsValid() != strings.Contains(c.want, "forwarded") {
			t.Errorf("%+v: allowed %v, %s; want %s", p, v.Allowed, text, c.want)
		}
	}
}

func TestUnforwardedSaysWhy(t *testing.T) {
	for _, c := range []struct {
		target string
		port   api.Port
		want   string
	}{
		{"10.244.0.3", api.Port{HostPort: 7000}, "<nil>"},
		{"fd44::3", api.Port{HostPort: 7000, HostAddress: ip("fd01::1")}, "<nil>"},
		{"fd44::3", api.Port{HostPort: 7000}, "cannot translate between 10.1.0.1 and fd44::3"},
		{"10.244.0.3", api.Port{HostPort: 7000, HostAddress: ip("fd01::1")}, "cannot translate"},
		{"10.244.0.3", api.Port{HostPort: 7040}, "lies in no range of this node"},
		{"10.244.0.3", api.Port{HostPort: 7020}, "guarded only in 10.2.0.0/24"},
	} {
		if err := testRules().Unforwarded(api.Claim{TargetAddress: ip(c.target), Ports: []api.Port{c.port}}); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%+v to %s: got %v, want %s", c.port, c.target, err, c.want)
		}
	}
}

func TestAPortStaysOpenUntilItsLastHolderGoes(t *testing.T) {
	observed := func(name string) api.Claim {
		return api.Claim{Name: name, ManagedBy: "agones", Ports: []api.Port{{HostPort: 7000}}}
	}
	r := testRules(observed("a"), observed("b"))
	if change := r.Update([]api.Claim{observed("a")}, nil); len(change.Remove) != 0 {
		t.Errorf("the first release removed %v", change.Remove)
	}
	if change := r.Update([]api.Claim{observed("b")}, nil); len(change.Remove) != 2 || len(r.Entries()) != 0 {
		t.Errorf("the last release removed %v and left %v", change.Remove, r.Entries())
	}
}

func anyClaim(t *rapid.T) api.Claim {
	address := rapid.SampledFrom([]netip.Addr{{}, {}, ip("10.2.0.1"), ip("fd44::3")})
	c := api.Claim{Name: rapid.SampledFrom([]string{"a", "b", "c", "d"}).Draw(t, "name"), TargetAddress: address.Draw(t, "target")}
	if rapid.Bool().Draw(t, "meshed") {
		c.Mesh = &api.Mesh{Port: "p0"}
	}
	for i := range rapid.IntRange(1, 3).Draw(t, "ports") {
		c.Ports = append(c.Ports, api.Port{
			Name:        fmt.Sprint("p", i),
			HostPort:    rapid.SampledFrom([]api.HostPort{0, 7000, 7001, 7009, 7020, 7039}).Draw(t, "host"),
			TargetPort:  rapid.SampledFrom([]api.TargetPort{0, 80}).Draw(t, "target port"),
			TwinPort:    rapid.SampledFrom([]api.HostPort{0, 25000}).Draw(t, "twin"),
			Protocol:    rapid.SampledFrom([]api.Protocol{api.TCP, api.UDP, api.TCPUDP}).Draw(t, "protocol"),
			Count:       rapid.IntRange(0, 3).Draw(t, "count"),
			HostAddress: address.Draw(t, "address"),
		})
	}
	return c
}

// The model is as strict as the kernel, which refuses to delete what it does
// not have and to give a key a second value.
func TestIncrementsEndWhereAFreshStartDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		apply := func(model map[Key]Entry, change Change) {
			for _, e := range change.Remove {
				if model[e.Key] != e {
					t.Fatalf("removes %+v, but there is %+v", e, model[e.Key])
				}
				delete(model, e.Key)
			}
			for _, e := range change.Add {
				if _, taken := model[e.Key]; taken {
					t.Fatalf("adds %+v twice", e)
				}
				model[e.Key] = e
			}
		}
		r, last, claims := testRules(), testRules(), map[string]api.Claim{}
		updated, diffed := map[Key]Entry{}, map[Key]Entry{}
		for range rapid.IntRange(1, 20).Draw(t, "steps") {
			removed, put := rapid.SliceOfN(rapid.Custom(anyClaim), 0, 1).Draw(t, "removed"), rapid.SliceOfN(rapid.Custom(anyClaim), 0, 2).Draw(t, "put")
			for _, c := range removed {
				delete(claims, c.Name)
			}
			for _, c := range put {
				claims[c.Name] = c
			}
			fresh, want := testRules(slices.Collect(maps.Values(claims))...), map[Key]Entry{}
			apply(want, Change{Add: fresh.Entries()})
			apply(updated, r.Update(removed, put))
			apply(diffed, last.Diff(fresh))
			if last = fresh; !maps.Equal(updated, want) || !maps.Equal(diffed, want) {
				t.Fatalf("updates give %v and diffs %v, want %v", updated, diffed, want)
			}
		}
	})
}

func TestSourcesAgreeWithALinearSearch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		address := rapid.Map(rapid.Byte(), func(b byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, b}) })
		networks := rapid.SliceOf(rapid.Custom(func(t *rapid.T) netip.Prefix {
			return netip.PrefixFrom(address.Draw(t, "address"), rapid.IntRange(25, 32).Draw(t, "bits")).Masked()
		})).Draw(t, "networks")
		source := address.Draw(t, "source")
		want := slices.ContainsFunc(networks, func(p netip.Prefix) bool { return p.Contains(source) })
		if got := CallersOf(Callers{Networks: networks}.List()).Find(nil, api.Caller{Address: source}).Found(); got != want {
			t.Fatalf("admits = %v, want %v", got, want)
		}
	})
}

// The kernel is left alone, or keeps its chains, where the ranges compare as the same.
func TestEveryChangeOfARangeReachesTheKernel(t *testing.T) {
	office := api.Range{Name: "tools", Ports: api.Spans{{First: 7000, Last: 7009}}, Allow: []api.Source{"10.1.0.0/24"}}
	rulesOf := func(r api.Range, heldBack api.Spans) *Rules {
		return NewRules(api.Node{}, []api.Range{r}, heldBack)
	}
	changed := func(change func(*api.Range)) *Rules {
		r := office
		change(&r)
		return rulesOf(r, nil)
	}
	was := rulesOf(office, nil)
	for name, next := range map[string]*Rules{
		"name":             changed(func(r *api.Range) { r.Name = "other" }),
		"numbers":          changed(func(r *api.Range) { r.Ports = api.Spans{{First: 7000, Last: 7010}} }),
		"sources":          changed(func(r *api.Range) { r.Allow = []api.Source{"10.2.0.0/24"} }),
		"open":             changed(func(r *api.Range) { r.Open = api.OpenAlways }),
		"network":          changed(func(r *api.Range) { r.Network = netip.MustParsePrefix("10.2.0.0/24") }),
		"guardTarget":      changed(func(r *api.Range) { r.GuardTarget = new(true) }),
		"held back":        rulesOf(office, office.Ports),
		"partly held back": rulesOf(office, api.Spans{{First: 7005, Last: 7009}}),
	} {
		if was.SameRanges(next) || next.SameRanges(was) {
			t.Errorf("%s: the change is not seen", name)
		}
	}
	if !was.SameRanges(changed(func(r *api.Range) { r.Cooldown = new(api.Duration) })) {
		t.Error("a cooldown is taken to bear on the rules")
	}
}

func expectReason(t *testing.T, r *Rules, p Packet, want Reason) {
	t.Helper()
	if v := r.Verdict(p); v.Reason != want {
		t.Errorf("%+v: %s; want %s", p, v, want)
	}
}

func TestHoldingBackSomeNumbersLeavesTheRestOfTheRangeClosed(t *testing.T) {
	r := NewRules(api.Node{}, []api.Range{{Name: "new", Ports: api.Spans{{First: 7000, Last: 7009}}}}, api.Spans{{First: 7005, Last: 7009}})
	expectReason(t, r, Packet{Source: ip("192.0.2.9"), Protocol: api.TCP, Port: 7004}, ReasonSource)
	expectReason(t, r, Packet{Source: ip("192.0.2.9"), Protocol: api.TCP, Port: 7005}, ReasonHeldBack)
}

func TestTheGuardedTargetOfAShutPortAdmitsNoSource(t *testing.T) {
	r := NewRules(api.Node{Address: ip("10.1.0.1")}, []api.Range{{Name: "game", Ports: api.Spans{{First: 7000, Last: 7009}}, Allow: []api.Source{"any"}, GuardTarget: new(true)}}, nil)
	r.Update(nil, []api.Claim{{Name: "meshed", TargetAddress: ip("10.244.0.3"), Mesh: &api.Mesh{Port: "http"}, Ports: []api.Port{
		{Name: "http", HostPort: 7000, TargetPort: 80},
		{Name: "proxy", HostPort: 7001, TargetPort: 81, Sidecar: true},
	}}})
	expectReason(t, r, Packet{Source: ip("192.0.2.9"), Destination: ip("10.244.0.3"), Protocol: api.TCP, Port: 80}, ReasonShut)
	expectReason(t, r, Packet{Source: ip("192.0.2.9"), Destination: ip("10.244.0.3"), Protocol: api.TCP, Port: 81}, ReasonTarget)
}

func TestATwinIsGuardedInBothProtocols(t *testing.T) {
	r := testRules(api.Claim{Name: "job", Ports: []api.Port{{HostPort: 7010, Protocol: api.TCP, TwinPort: 25000}}})
	for _, protocol := range []api.Protocol{api.TCP, api.UDP} {
		expectReason(t, r, Packet{Source: ip("192.0.2.9"), Protocol: protocol, Port: 25000}, ReasonTwin)
	}
}

func TestAPortThatIsBoundToLoopbackOpensNothing(t *testing.T) {
	if entries := testRules(api.Claim{Name: "a", Ports: []api.Port{{HostPort: 7000, HostAddress: ip("127.0.0.1")}}}).Entries(); len(entries) > 0 {
		t.Errorf("the entries are %+v", entries)
	}
}

func TestABlockAcrossTwoRangesHasItsTwinInTheFirst(t *testing.T) {
	r := testRules(api.Claim{Name: "job", Ports: []api.Port{{HostPort: 7019, Count: 2, TwinPort: 25000}}})
	if v := r.Verdict(Packet{Source: ip("192.0.2.9"), Protocol: api.TCP, Port: 25000}); v.Allowed || v.Range != "tools" {
		t.Errorf("the twin is %s", v)
	}
}

func TestAShutPortDoesNotSendFromItsHostPort(t *testing.T) {
	for _, exposed := range []bool{false, true} {
		r := testRules(api.Claim{Name: "meshed", TargetAddress: ip("10.244.0.3"), Mesh: &api.Mesh{Port: "p"}, Ports: []api.Port{
			{Name: "p", HostPort: 7000, Protocol: api.UDP, Expose: exposed},
		}})
		if sends := slices.ContainsFunc(r.Entries(), func(e Entry) bool { return e.Kind == KindSender }); sends != exposed {
			t.Errorf("with expose %t, the entries are %+v", exposed, r.Entries())
		}
	}
}

func TestOnlySidecarsAreOpenToSidecarCallers(t *testing.T) {
	const lan, dmz, outside = "10.1.0.2", "10.9.0.2", "8.8.8.8"
	claim := api.Claim{Name: "job", ManagedBy: api.ManagedByNomad, Ports: []api.Port{
		{Name: "proxy", HostPort: 20001, Sidecar: true},
		{Name: "http", HostPort: 20002},
		{Name: "private", HostPort: 20003, Sidecar: true, Allow: []api.Source{lan}},
	}}
	for _, c := range []struct {
		permit []api.Source
		// want has who reaches the sidecar, the plain port, the sidecar with its own sources, and a number without a claim.
		want string
	}{
		{[]api.Source{"10.1.0.0/24", "sidecar-callers"}, "[[10.1.0.2 10.9.0.2] [10.1.0.2] [10.1.0.2] [10.1.0.2]]"},
		{[]api.Source{"any", "sidecar-callers"}, "[[10.1.0.2 10.9.0.2] [10.1.0.2] [10.1.0.2] [10.1.0.2]]"},
		{[]api.Source{"sidecar-callers"}, "[[10.1.0.2 10.9.0.2] [10.1.0.2] [10.1.0.2] [10.1.0.2]]"},
		{[]api.Source{"any"}, "[[10.1.0.2] [10.1.0.2] [10.1.0.2] [10.1.0.2]]"},
	} {
		r := NewRules(api.Node{Address: ip("10.1.0.1")}, []api.Range{
			{Name: "nomad", Ports: api.Spans{{First: 20000, Last: 32000}}, Open: api.OpenAlways, Allow: []api.Source{"10.1.0.0/24"}, Permit: c.permit},
		}, nil)
		r.Sources = api.SourcesByName([]api.NamedSource{{Name: "sidecar-callers", Networks: api.NewNetworkSet(netip.MustParsePrefix("10.9.0.0/24"))}})
		r.Update(nil, []api.Claim{claim})
		var got [][]string
		for port := api.HostPort(20001); port <= 20004; port++ {
			got = append(got, slices.DeleteFunc([]string{lan, dmz, outside}, func(from string) bool {
				return !r.Verdict(Packet{Source: ip(from), Protocol: api.TCP, Port: port}).Allowed
			}))
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("with permit %v: got %v, want %s", c.permit, got, c.want)
		}
	}
}
