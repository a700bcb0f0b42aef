package ports

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

func list(text string) (sources []api.Source) {
	for word := range strings.FieldsSeq(text) {
		sources = append(sources, api.Source(word))
	}
	return sources
}

func TestCheckAllow(t *testing.T) {
	office := api.NewNetworkSet(netip.MustParsePrefix("10.1.0.0/24"))
	sources := api.NamedSources{"office": {Networks: office}, "home": {DNS: "home.example.net", Networks: office}, "vpn": {Interface: "wg0"}}
	for _, c := range []struct{ allow, permit, want string }{
		{"10.1.0.7", "office", ""},
		{"office", "10.1.0.0/25 10.1.0.128/25", ""},
		{"office", "10.1.0.0/25", "too wide, with 10.1.0.0/24"},
		{"home vpn", "any", ""},
		{"home", "home", ""},
		{"home", "10.0.0.0/8", "permitted by name"},
		{"vpn", "office", "permitted by name"},
		{"10.1.0.7", "home", "too wide"},
		{"any", "0.0.0.0/0", "too wide"},
		{"nobody", "any", `no source "nobody"`},
		{"none", "", ""},
		{"none office", "any", "none beside"},
	} {
		err := CheckAllow(api.Port{HostPort: 1, Allow: list(c.allow)}, Ranges{{Name: "r", Permit: list(c.permit)}}, sources)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s within %s: got %v, want %q", c.allow, c.permit, err, c.want)
		}
	}
}

func TestLooserMissesNoLoosening(t *testing.T) {
	base := api.Range{
		Ports: api.Spans{{First: 10, Last: 19}}, Network: netip.MustParsePrefix("10.0.0.0/16"),
		Allow: list("home 10.1.0.0/16"), Deny: list("feed 10.1.9.0/24"), Exempt: list("home"), Permit: list("home 10.0.0.0/8"),
	}
	for name, edit := range map[string]func(*api.Range){
		"one protocol":       func(r *api.Range) { r.Protocol = api.UDP },
		"a smaller network":  func(r *api.Range) { r.Network = netip.MustParsePrefix("10.0.0.0/24") },
		"a further name":     func(r *api.Range) { r.Allow = list("home cdn 10.1.0.0/16") },
		"anyone":             func(r *api.Range) { r.Allow = list("any") },
		"a name less denied": func(r *api.Range) { r.Deny = list("10.1.9.0/24") },
		"less denied":        func(r *api.Range) { r.Deny = list("feed 10.1.9.0/25") },
		"more exempt":        func(r *api.Range) { r.Exempt = list("home 10.1.9.1") },
		"more permitted":     func(r *api.Range) { r.Permit = list("home vpn 10.0.0.0/8") },
	} {
		looser := base
		edit(&looser)
		if !Looser(looser, base) || Looser(base, looser) {
			t.Errorf("%s: it is looser: %t; the range that it came from is: %t", name, Looser(looser, base), Looser(base, looser))
		}
	}
	if other := (api.Range{Ports: api.OtherPorts()}); !Looser(api.Range{}, other) || Looser(other, other) {
		t.Error("only the loss of ports: other is a loosening")
	}
}

func TestSplittingARangeByProtocolOpensOnlyWhatChanges(t *testing.T) {
	both := api.Range{Name: "game", Ports: api.Spans{{First: 10, Last: 10}}, Allow: list("any")}
	udp, tcp := both, both
	udp.Protocol, tcp.Protocol, tcp.Name, tcp.Allow = api.UDP, api.TCP, "console", list("office")
	for want, next := range map[string]Ranges{
		"takes 10/tcp from range game|closes 10/tcp to anyone; still allowed: office": {udp, tcp},
		"opens 10/tcp to anyone: no longer filtered":                                  {udp},
	} {
		var got []string
		for _, e := range Effects(Ranges{both}.ChangesTo(next)) {
			got = append(got, e.Text)
		}
		if strings.Join(got, "|") != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
