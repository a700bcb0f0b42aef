package nft

import (
	"encoding/binary"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

//nolint:gochecknoglobals // the testing package parses flags before any test runs
var record = flag.Bool("record", false, "write the pictures in testdata anew")

func expectPicture(t *testing.T, name, got string) {
	t.Helper()
	path := filepath.Join("testdata", name+".txt")
	if *record {
		if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want, err := os.ReadFile(path)
	if diff := cmp.Diff(string(want), got); err != nil || diff != "" {
		t.Errorf("the table differs from %s (%v); if that is meant, run the test with -record:\n%s", path, err, diff)
	}
}

func span(first, last api.HostPort) api.Spans { return api.Spans{{First: first, Last: last}} }

func arenaRanges() []api.Range {
	return []api.Range{
		{Name: "game", Ports: span(7000, 7099), Allow: []api.Source{"any"}},
		{Name: "tools", Ports: span(7100, 7199), Allow: []api.Source{"10.1.0.0/24", "fd01::/64"}},
	}
}

func planOf(ranges []api.Range, heldBack api.Spans, access firewall.Access, claims ...api.Claim) *plan {
	rules := firewall.NewRules(api.Node{Address: netip.MustParseAddr("10.1.0.1")}, ranges, heldBack)
	rules.Now = func() time.Time { return time.Unix(0, 0) }
	rules.Update(nil, claims)
	rules.UpdateAccess(access)
	p := &plan{ephemeral: api.Span{First: 32768, Last: 60999}, early: true}
	p.take(rules)
	return p
}

func arena() api.Claim {
	return api.Claim{Name: "arena", Ports: []api.Port{{HostPort: 7000, Protocol: api.UDP}, {HostPort: 7100}}}
}

func box() api.Claim {
	return api.Claim{Name: "box", TargetAddress: netip.MustParseAddr("10.244.0.2"), Ports: []api.Port{{HostPort: 7101, TargetPort: 80, Protocol: api.UDP}}}
}

// draw sends a whole table to a picture.
func draw(t *testing.T, to *picture, p *plan) string {
	tx, d := &transaction{conn: to}, layout{}.diff(p.build())
	tx.replaceTable(d, p.rules)
	tx.addNetworks(diffLists(nil, p.rules.Sources))
	tx.addAccess(p, p.withNewClasses(nil, nil))
	for _, c := range d.written() {
		for _, r := range when(c.masquerades, c.rules...) {
			to.chains[c.name] = append(to.chains[c.name], ruleText(r)+", masquerade to that port")
		}
	}
	if tx.err != nil {
		t.Fatal(tx.err)
	}
	return to.take()
}

func TestTheTableOfAPublicAndAPrivateRange(t *testing.T) {
	expectPicture(t, "arena", draw(t, newPicture(), planOf(arenaRanges(), nil, firewall.Access{}, arena())))
}

func TestTheTableWithNamedAndOwnSources(t *testing.T) {
	p := planOf([]api.Range{
		{Name: "game", Ports: span(27015, 27015), Protocol: api.UDP, Allow: []api.Source{"any"}, Deny: []api.Source{"feed"}, Exempt: []api.Source{"vpn"}},
		{Name: "console", Ports: span(27015, 27015), Protocol: api.TCP, Allow: []api.Source{"vpn"}, Permit: []api.Source{"10.0.0.0/8"}},
		{Name: "rest", Ports: api.OtherPorts(), Permit: []api.Source{"any"}},
	}, nil, firewall.Access{Bans: []api.Ban{{Name: "listed", Range: "rest", Source: "feed"}}},
		api.Claim{Name: "server", ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 27015, Allow: []api.Source{"10.1.0.7"}}, {HostPort: 8080}}})
	p.rules.Sources = api.NamedSources{"vpn": {Interface: "wg0"}, "feed": {Networks: api.NewNetworkSet(netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/32"))}}
	expectPicture(t, "sources", draw(t, newPicture(), p))
}

func TestTheTableWithEveryFeature(t *testing.T) {
	many := api.Range{Name: "many", Ports: span(40000, 40999), Open: api.OpenAlways}
	for i := range 9 {
		many.Allow = append(many.Allow, api.Source(fmt.Sprintf("10.%d.0.0/16", 2*i)))
	}
	ranges := append(arenaRanges(), many, api.Range{Name: "own", Ports: span(50000, 50009), Network: netip.MustParsePrefix("10.2.0.0/24")})
	ranges[0].PerSource = api.PerSource{Flows: 16, PacketsPerSecond: 1000}
	meshed := api.Claim{Name: "meshed", Mesh: &api.Mesh{Port: "http"}, Ports: []api.Port{{Name: "http", HostPort: 7102}, {HostPort: 7136, Count: 32, TwinPort: 25000}}}
	container := firewall.ContainerTargets("", netip.MustParseAddr("172.17.0.2"), []api.Port{{HostPort: 6500, TargetPort: 80, HostAddress: netip.MustParseAddr("127.0.0.1")}}, nil)[0]
	hour := time.Unix(3600, 0)
	p := planOf(ranges, span(7199, 7199), firewall.Access{
		Grants: []firewall.HeldGrant{{Grant: api.Grant{Name: "home", Claim: "box", From: []api.Source{"203.0.113.9"}, Expires: hour}, Holder: box()}},
		Bans: []api.Ban{
			{Name: "short", From: []api.Source{"198.51.100.0/24"}, Expires: hour}, {Name: "lasting", From: []api.Source{"198.51.100.0/24"}},
			{Name: "cheats", Range: "game", From: []api.Source{"2001:db8::/48"}}, {Name: "elsewhere", Range: "other", From: []api.Source{"192.0.2.1"}},
		},
	}, arena(), box(), meshed, container)
	p.host.Services = []netip.Prefix{netip.MustParsePrefix("10.96.0.50/32")}
	expectPicture(t, "everything", draw(t, newPicture(), p))
}

// change returns what leads from one table to another.
func change(t *testing.T, last, next *plan) string {
	to := newPicture()
	draw(t, to, last)
	tx := &transaction{conn: to}
	tx.migrate(last.build().diff(next.build()))
	return to.take()
}

func TestOtherSourcesChangeOnlyTheirOwnRange(t *testing.T) {
	narrowed := arenaRanges()
	narrowed[1].Allow = []api.Source{"10.1.0.2"}
	expectPicture(t, "narrowing", change(t, planOf(arenaRanges(), nil, firewall.Access{}, arena()), planOf(narrowed, nil, firewall.Access{}, arena())))
}

func TestAKernelWithoutOptionalFeaturesLosesOnlyThose(t *testing.T) {
	ranges := arenaRanges()
	ranges[0].PerSource = api.PerSource{Flows: 16, PacketsPerSecond: 1000}
	whole, lacking := planOf(ranges, nil, firewall.Access{}, arena(), box()), planOf(ranges, nil, firewall.Access{}, arena(), box())
	lacking.host.Own = []netip.Prefix{netip.MustParsePrefix("10.1.0.1/32"), netip.MustParsePrefix("127.0.0.0/8")}
	lacking.lacks = map[feature]bool{featureFib: true, featureFlows: true}
	expectPicture(t, "lacking", change(t, whole, lacking))
	if losses := lacking.losses(); len(losses) != 1 || !slices.Equal(losses[0].Ports, ranges[0].Ports) || !strings.Contains(losses[0].Text, "perSource.flows") {
		t.Errorf("the losses are %+v", losses)
	}

	lacking.lacks = map[feature]bool{featureNAT: true}
	if table := draw(t, newPicture(), lacking); strings.Contains(table, "nat hook") || !strings.Contains(table, "@forwarded4, goto shut_tools") {
		t.Errorf("without NAT the table is:\n%s", table)
	}
}

// The kernel takes no path of more than 16 chains.
func TestThousandsOfSpansMakeAShallowTreeThatHasEachOnce(t *testing.T) {
	var routes []route
	for port := api.HostPort(1); port < api.MaxPort; port += 2 {
		routes = append(routes, route{api.Span{First: port, Last: port}, fmt.Sprint(port)})
	}
	b := &builder{}
	chains := map[string][]step{"": b.byPort("ports", destination, routes, nil)}
	for _, c := range b.chains {
		chains[c.name] = c.rules
	}
	for _, r := range routes {
		at := ""
		for depth := 0; chains[at] != nil; depth++ {
			i := slices.IndexFunc(chains[at], func(s step) bool { return api.HostPort(binary.BigEndian.Uint16(s[1].(*expr.Range).ToData)) >= r.First })
			if at = chains[at][i][2].(*expr.Verdict).Chain; depth >= 5 {
				t.Fatalf("%s is more than five chains deep", r.Span)
			}
		}
		if at != r.chain {
			t.Fatalf("%s leads to %s", r.Span, at)
		}
	}
}
