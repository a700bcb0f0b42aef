package docker

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// published returns count ports in a row, as Docker lists them.
func published(address string, host api.HostPort, target api.TargetPort, protocol string, count int) (list []Port) {
	for i := range count {
		number := host + api.HostPort(i)
		list = append(list, Port{Target: target + api.TargetPort(i), Count: 1, Protocol: protocol, Published: true, Host: api.Span{First: number, Last: number}, HostIP: netip.MustParseAddr(address)})
	}
	return list
}

func TestAContainersHostPorts(t *testing.T) {
	ranges := ports.Ranges{{Name: "game", Ports: api.Spans{{First: 7000, Last: 7999}}}, {Name: "next", Ports: api.Spans{{First: 8000, Last: 8099}}}}
	exposed := []Port{{Target: 7001, Count: 1, Protocol: "tcp"}}
	for _, c := range []struct {
		name, mode    string
		ports         [][]Port
		want, problem string
	}{
		{"both families are one port", "", [][]Port{published("::", 7000, 80, "tcp", 1), published("0.0.0.0", 7000, 80, "tcp", 1)}, "tcp-80=7000", ""},
		{"unless Docker picked two numbers", "", [][]Port{published("::", 7000, 80, "udp", 1), published("0.0.0.0", 7001, 80, "udp", 1)}, "udp-80=7001 udp-80-2=7000IPv6", ""},
		{"a block ends where IPv4 does", "", [][]Port{published("::", 7000, 80, "tcp", 20), published("0.0.0.0", 7000, 80, "tcp", 10)}, "tcp-80=7000-7009 tcp-90=7010-7019IPv6", ""},
		{"neighbours keep their names", "", [][]Port{published("0.0.0.0", 7000, 80, "tcp", 2)}, "tcp-80=7000 tcp-81=7001", ""},
		{"a span is a block in each range", "", [][]Port{published("0.0.0.0", 7500, 7500, "udp", 550), published("::", 7500, 7500, "udp", 550)}, "udp-7500=7500-7999 udp-8000=8000-8049", ""},
		{"an exposed port has no host port", "", [][]Port{exposed}, "", ""},
		{"except on the host's network", "host", [][]Port{exposed}, "tcp-7001=7001", ""},
		{"no range", "", [][]Port{published("0.0.0.0", 5432, 5432, "tcp", 1)}, "tcp-5432=5432", "add the range {name: c, ports: '5432', allow: [SOURCES], managedBy: docker}"},
		{"loopback needs none", "", [][]Port{published("127.0.0.1", 5432, 5432, "tcp", 1)}, "tcp-5432=5432", ""},
		{"SCTP is left out aloud", "", [][]Port{published("0.0.0.0", 7000, 80, "sctp", 1)}, "", "SCTP"},
	} {
		container := Container{Name: "c", NetworkMode: c.mode}
		for _, list := range c.ports {
			container.Ports = append(container.Ports, list...)
		}
		claimed, found := container.HostPorts(ranges, nil, api.IPv4)
		problems := found.Others
		var got []string
		for _, p := range claimed {
			got = append(got, fmt.Sprintf("%s=%s%s", p.Name, p.Span(), p.Family))
		}
		if strings.Join(got, " ") != c.want || (c.problem == "") != (problems == nil) || !strings.Contains(strings.Join(problems, "\n"), c.problem) {
			t.Errorf("%s: got %q with %q", c.name, got, problems)
		}
	}
}

func TestAContainersService(t *testing.T) {
	for want, labels := range map[string]api.Labels{
		"c":       {composeProject: "shop", composeService: "db", composeOneOff: "True"},
		"db.shop": {composeProject: "shop", composeService: "db", composeOneOff: "False"},
		"orders":  {composeProject: "shop", composeService: "db", ServiceLabel: "orders"},
	} {
		if got := (Container{Name: "c", Labels: labels}).ServiceName(); got != want {
			t.Errorf("%v: got %q, want %q", labels, got, want)
		}
	}
}

func TestLabelsGivePortsTheirOwnSources(t *testing.T) {
	tools := api.Range{Name: "tools", Ports: api.Spans{{First: 7000, Last: 7999}}, Allow: []api.Source{"10.0.0.0/8"}}
	rest := api.Range{Name: "rest", Ports: api.OtherPorts(), Permit: []api.Source{"any"}}
	sources := api.NamedSources{"office": {Networks: api.NewNetworkSet(netip.MustParsePrefix("10.1.0.0/24"))}}
	two := append(published("0.0.0.0", 7000, 80, "tcp", 1), published("0.0.0.0", 7001, 5432, "tcp", 1)...)
	outside := published("0.0.0.0", 9000, 80, "tcp", 1)
	for _, c := range []struct {
		labels        api.Labels
		ports         []Port
		ranges        ports.Ranges
		want, problem string
	}{
		{api.Labels{"berth.allow": "Office, 10.2.0.1"}, two, nil, "7000[office 10.2.0.1] 7001[office 10.2.0.1]", ""},
		{api.Labels{"berth.allow.5432": "office"}, two, nil, "7000[] 7001[office]", ""},
		{api.Labels{"berth.allow": "office", "berth.allow.80": "none"}, two, nil, "7000[none] 7001[office]", ""},
		{api.Labels{"berth.allow.85": "office"}, published("0.0.0.0", 7000, 80, "udp", 20), nil, "7000-7004[] 7005[office] 7006-7019[]", ""},
		{api.Labels{"berth.allow.80": "10.1.0.5/8"}, two, nil, "7000[none] 7001[]", "host bits"},
		{api.Labels{"berth.allow.80": ""}, two, nil, "7000[none] 7001[]", "not an address"},
		{api.Labels{"berth.allow.80": "ofice"}, two, nil, "7000[none] 7001[]", `no source "ofice"`},
		{api.Labels{"berth.allow.80": "any"}, two, nil, "7000[none] 7001[]", "too wide"},
		{api.Labels{"berth.allow.7001": "office", "berth.allow.80": "office"}, two, nil, "7000[office] 7001[none]", "not the host's"},
		{api.Labels{"berth.allowed": "office"}, two, nil, "7000[none] 7001[none]", "names no published port"},
		{api.Labels{"berth.allow": "office"}, outside, nil, "9000[none]", "in no range"},
		{api.Labels{"berth.allow": "any"}, outside, ports.Ranges{rest}, "9000[any]", ""},
		{api.Labels{"berth.allow": "any"}, outside, ports.Ranges{rest, {Name: "vpn", Ports: api.Spans{{First: 9000, Last: 9000}}, Network: netip.MustParsePrefix("100.64.0.0/10"), Permit: rest.Permit}}, "9000[none]", "give it an address"},
	} {
		claimed, problems := Container{Name: "c", Labels: c.labels, Ports: c.ports}.HostPorts(append(c.ranges, tools), sources, api.IPv4)
		var got []string
		for _, p := range claimed {
			got = append(got, fmt.Sprint(p.Span(), p.Allow))
		}
		said := strings.Join(problems.Labels, "\n")
		if strings.ReplaceAll(strings.Join(got, " "), " [", "[") != c.want || (c.problem == "") != (said == "") || !strings.Contains(said, c.problem) {
			t.Errorf("%v: got %q with %q", c.labels, got, said)
		}
		if len(c.ranges) > 0 && len(problems.Others) > 0 {
			t.Errorf("%v: with ports: other, got the warnings %q", c.labels, problems.Others)
		}
	}
}
