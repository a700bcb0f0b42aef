//go:build e2e && linux

package firewall_test

import (
	"net"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

func TestAGuardedTargetNeedsTheSameSourcesAtItsOwnAddress(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	container := s.container(2)
	serve(container, 80, 81, 82, 83, 7150)
	serve(s.outside, 443)
	ranges := standardRanges()
	ranges[1].GuardTarget = new(true)
	meshed := claim("meshed", "10.244.0.2", api.Port{Name: "http", HostPort: 7105, TargetPort: 83})
	meshed.Mesh = &api.Mesh{Port: "http"}
	claims := []api.Claim{
		claim("v4", "10.244.0.2", api.Port{HostPort: 7100, TargetPort: 80, Protocol: api.TCPUDP}, api.Port{HostPort: 7000, TargetPort: 81}, api.Port{HostPort: 7110, Count: 90}),
		claim("v6", "fd44::2", api.Port{HostPort: 7101, TargetPort: 80, Protocol: api.TCPUDP}), meshed,
	}
	k := s.firewall(ranges, claims...)

	guarded := []string{"tcp 10.244.0.2:80", "udp 10.244.0.2:80", "tcp 10.244.0.2:7150", "tcp [fd44::2]:80", "udp [fd44::2]:80"}
	s.answers(s.office, "container2", guarded...)
	s.answers(s.node, "container2", append(guarded, "tcp 10.244.0.2:83")...)
	s.answers(s.office, "container2", "tcp 10.1.0.1:7100", "udp [fd01::1]:7101")
	s.answers(s.outside, "container2", "tcp 10.244.0.2:81", "tcp 10.244.0.2:82")
	s.closed(s.outside, guarded...)
	s.closed(s.office, "tcp 10.244.0.2:83")
	s.answers(container, "outside", "tcp 198.51.100.2:443", "udp [fd02::2]:443")

	model := rules(ranges, nil, claims...)
	for _, target := range guarded {
		protocol, address, _ := strings.Cut(target, " ")
		to := netip.MustParseAddrPort(address)
		sources := map[string]bool{"fd01::2": true, "fd02::2": false}
		if to.Addr().Is4() {
			sources = map[string]bool{"10.1.0.2": true, "198.51.100.2": false}
		}
		for source, want := range sources {
			v := model.Verdict(firewall.Packet{Source: ip(source), Destination: to.Addr(), Protocol: api.Protocol(protocol), Port: api.HostPort(to.Port())})
			if v.Allowed != want {
				t.Errorf("from %s to %s: %s", source, target, v)
			}
		}
	}

	flows := []net.Conn{s.connect(s.office, guarded[0]), s.connect(s.office, guarded[4])}
	ranges[1].Allow = nil
	must(t, k.Install(rules(ranges, nil, claims...)))
	for _, conn := range flows {
		if got, err := exchange(conn); err == nil {
			t.Errorf("%s still answers %q", conn.RemoteAddr(), got)
		}
	}
	ranges[1].GuardTarget = new(false)
	must(t, k.Install(rules(ranges, nil, claims...)))
	s.answers(s.outside, "container2", guarded...)
}

func TestGuardTargetFromTheFileToTheKernelAndBack(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.container(2), 80)
	d.start(nil)
	d.node.Run(d.berth, "apply", "-f", d.file("berth.yaml", "ranges: [{name: tools, ports: 7100-7199, allow: [10.1.0.0/24], guardTarget: true}]"))
	d.put(claim("a", "10.244.0.2", api.Port{HostPort: 7100, TargetPort: 80}))
	d.answers(d.office, "container2", "tcp 10.1.0.1:7100", "tcp 10.244.0.2:80")
	d.closed(d.outside, "tcp 10.244.0.2:80")
	for command, want := range map[string]string{
		"firewall show": `80 +tcp +10.244.0.2 +tools +guardTarget`,
		"explain n1:80 --to 10.244.0.2 --from 198.51.100.2": `(?s)Range: +tools.*claim a.*dropped: it is the target of`,
		"explain n1:80 --to 10.244.0.2 --from 10.1.0.2":     `allowed: it is the target of`,
	} {
		if got := d.node.Run(d.berth, strings.Fields(command)...); !regexp.MustCompile(want).MatchString(got) {
			t.Errorf("berth %s says:\n%s", command, got)
		}
	}
}
