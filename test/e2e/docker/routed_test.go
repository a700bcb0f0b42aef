//go:build e2e && linux

package docker_test

import (
	"net/netip"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/berth/berth/internal/testkit/dockertest"
	"github.com/berth/berth/internal/testkit/lab"
)

// Debian's Docker has no routed networks. The stand-in answers as Docker 29's
// source does: its list lacks a port that has no host port.
func TestAPortOfARoutedNetworkIsGuardedAtTheContainersAddress(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges+"  - {name: rest, ports: other, managedBy: docker}\n")
	box, bridge := lab.NewHost(t, "box"), lab.NewNetwork(t)
	bridge.Join(s.host, "fd21::1/64")
	bridge.Join(box, "fd21::2/64", "fd21::3/64")
	s.host.Sysctl("net.ipv6.conf.all.forwarding", "1")
	box.Route("::/0", "fd21::1")
	s.office.Route("fd21::/64", "fd01::1")
	s.outside.Route("fd21::/64", "2001:db8::1")
	for _, port := range []string{"80", "81", "82"} {
		box.Start(lab.Build(t, "./test/peers/echo"), port)
	}
	s.start("./echo 9000")

	onNetwork := func(c container.Summary, address string) container.Summary {
		c.NetworkSettings = &container.NetworkSettingsSummary{Networks: map[string]*network.EndpointSettings{
			"routed": {GlobalIPv6Address: netip.MustParseAddr(address), IPv6Gateway: netip.MustParseAddr("fd21::1")},
		}}
		return c
	}
	// The first has a host port for IPv4, and the second has none.
	mixed, routed := dockertest.Container("mixed", 7150), dockertest.Container("routed", 0)
	mixed.Ports, routed.Ports = mixed.Ports[:1], nil
	engine := dockertest.Start(t)
	engine.Set(onNetwork(mixed, "fd21::2"), onNetwork(routed, "fd21::3"))
	engine.Bind("mixed", network.PortMap{network.MustParsePort("80"): {{HostPort: "7150"}}})
	engine.Bind("routed", network.PortMap{network.MustParsePort("80"): {{HostPort: "7151"}}, network.MustParsePort("81"): {{HostPort: "7000"}}, network.MustParsePort("82"): {{HostPort: "9000"}}})
	private := []string{"tcp [fd21::2]:80", "tcp [fd21::3]:80", "tcp [fd21::3]:82"}
	s.reaches(s.outside, private...)

	s.up("--docker=" + engine.Socket)
	for _, target := range private {
		s.isShutOut(s.outside, target)
	}
	s.reaches(s.office, private[:2]...)
	s.reaches(s.outside, "tcp [fd21::3]:81")
	t.Log("the host's own program keeps the number that the container asked for")
	s.reaches(s.outside, "tcp [2001:db8::1]:9000")
}
