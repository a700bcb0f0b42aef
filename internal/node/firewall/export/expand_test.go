package export

import (
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

func TestExpandNeverWidens(t *testing.T) {
	one := func(text string) api.NetworkSet { return api.NewNetworkSet(netip.MustParsePrefix(text)) }
	var long []netip.Prefix
	for i := range 5001 {
		long = append(long, netip.PrefixFrom(netip.AddrFrom4([4]byte{11, byte(i >> 8), byte(i), 0}), 24))
	}
	sources := api.NamedSources{
		"office": {Networks: one("10.1.0.0/24")}, "home": {DNS: "home.example.net", Networks: one("192.0.2.7/32")},
		"cdn": {URL: "https://cdn.example/ips"}, "vpn": {Interface: "wg0"}, "country": {Networks: api.NewNetworkSet(long...)},
	}
	list := func(text string) (all []api.Source) {
		for word := range strings.FieldsSeq(text) {
			all = append(all, api.Source(word))
		}
		return all
	}
	for _, c := range []struct{ format, allow, deny, exempt, want, says string }{
		{"aws", "office", "", "", "[10.1.0.0/24] []", ""},
		{"aws", "home", "", "", "[192.0.2.7/32] []", "as it is now"},
		{"aws", "office cdn", "", "", "[10.1.0.0/24] []", "are not known"},
		{"aws", "vpn", "", "", "[] []", "the interface wg0"},
		{"nft", "vpn", "", "", "[] [wg0]", ""},
		{"nft", "vpn", "office", "", "[] []", "round its deny"},
		{"gcp", "office", "10.1.0.64/26", "", "[10.1.0.0/26 10.1.0.128/25] []", ""},
		{"gcp", "office", "10.0.0.0/8", "10.1.0.7 10.2.0.1", "[10.1.0.7/32] []", ""},
		{"nft", "any", "cdn", "", "", "would let it in"},
		{"nft", "any", "vpn", "", "", "would let it in"},
		{"gcp", "country", "", "", "", "5001 networks"},
	} {
		ranges, _ := Guards([]api.Range{{Name: "r", Ports: api.Spans{{First: 1, Last: 1}}, Allow: list(c.allow), Deny: list(c.deny), Exempt: list(c.exempt)}}, nil, false)
		ranges, warnings, err := Expand(ranges, sources, CapacityOf(c.format))
		got, said := "", fmt.Sprint(err)
		if err == nil {
			got, said = fmt.Sprint(ranges[0].Sources, ranges[0].Interfaces), strings.Join(warnings, "\n")
		}
		if got != c.want || (said == "") != (c.says == "") || !strings.Contains(said, c.says) {
			t.Errorf("%+v: got %s with %q", c, got, said)
		}
	}
}

func TestEveryFormatKeepsToARangesProtocol(t *testing.T) {
	ranges, _ := Guards([]api.Range{
		{Name: "game", Ports: api.Spans{{First: 1, Last: 1}}, Protocol: api.UDP, Allow: []api.Source{"any"}}, {Name: "rest", Ports: api.OtherPorts()},
	}, nil, false)
	ranges, warnings, err := Expand(ranges, nil, Capacity{})
	if err != nil || len(ranges) != 1 || len(warnings) != 1 {
		t.Fatalf("ports: other must be left out aloud; got %v, %q, %v", ranges, warnings, err)
	}
	firewalld := func(w io.Writer, ranges []Range) ([]string, error) { return Firewalld(w, ranges, nil) }
	for _, write := range []func(io.Writer, []Range) ([]string, error){AWS, GCP, NFT, UFW, firewalld} {
		var file strings.Builder
		if _, err := write(&file, ranges); err != nil || strings.Contains(file.String(), "tcp") || !strings.Contains(file.String(), "udp") {
			t.Errorf("got %v, and\n%s", err, &file)
		}
	}
}
