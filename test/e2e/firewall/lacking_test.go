//go:build e2e && linux

package firewall_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// These tests run only in the guest, whose kernel has its features as modules.

func TestAKernelWithoutRoutingLookups(t *testing.T) {
	lab.RemoveModule(t, "nft_fib_inet")
	d := newDeployment(t)
	serve(d.container(2), 80, 7150)
	_, agent := d.start(standardRanges())
	agent.Await("lacks routing lookups")
	d.says("claim a --port p,host=7100,protocol=tcpudp", "")
	d.says("claim b --port p,host=7101,target=80 --target-address 10.244.0.2 --wait", "")
	serve(d.node, 7100, 7102)
	d.answers(d.office, "node", "tcp 10.1.0.1:7100", "udp [fd01::1]:7100")
	d.answers(d.office, "container2", "tcp 10.1.0.1:7101")
	d.answers(d.node, "container2", "tcp 10.1.0.1:7101", "tcp 127.0.0.1:7101")
	d.answers(d.outside, "container2", "tcp 10.244.0.2:7150")
	d.closed(d.outside, "tcp 10.1.0.1:7100", "udp [fd02::1]:7100", "tcp 10.1.0.1:7101", "tcp 10.244.0.2:80")
	d.closed(d.office, "tcp 10.1.0.1:7102")

	d.ip(d.node, "address add 192.0.2.10/32 dev lo")
	d.answers(d.office, "container2", "tcp 192.0.2.10:7101")
	d.closed(d.outside, "tcp 192.0.2.10:7101")

	agent.Stop()
	d.ip(d.node, "address add 192.0.2.11/32 dev lo")
	d.answers(d.office, "node", "tcp 192.0.2.11:7100")
	d.closed(d.outside, "tcp 192.0.2.11:7100")
	d.loseTable()
	d.says("firewall restore --data "+d.dir, "Loaded")
	d.answers(d.office, "node", "tcp 10.1.0.1:7100")
	d.closed(d.outside, "tcp 10.1.0.1:7100")
}

func TestAKernelWithoutLimitsOnFlowsLosesOnlyThose(t *testing.T) {
	lab.RemoveModule(t, "nft_connlimit")
	d := newDeployment(t)
	ranges := standardRanges()
	d.start(ranges)
	ranges[1].PerSource = api.PerSource{Flows: 1, PacketsPerSecond: 1000}
	d.putRanges(ranges[1])
	d.says("claim a --port p,host=7100 --wait", "")
	serve(d.node, 7100)
	d.connect(d.office, "tcp 10.1.0.1:7100")
	d.connect(d.office, "tcp 10.1.0.1:7100")
	d.closed(d.outside, "tcp 10.1.0.1:7100")
	d.awaitStatus("a", api.Enforced, "nft_connlimit), so perSource.flows is not in force")
	d.awaitDoctor("kernel_lacks_feature")
	d.nft("list set inet berth rate4_1000.tools")
}

func TestAKernelThatCannotMatchSocketsStillHasOtherPorts(t *testing.T) {
	lab.RemoveModule(t, "nft_socket")
	s := newSite(t)
	k := s.firewall(append(standardRanges(), api.Range{Name: "rest", Ports: api.OtherPorts()}), api.Claim{Name: "box", ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 9000}}})
	serve(s.node, 9000, 9001)
	s.answers(s.outside, "node", "tcp 10.1.0.1:9001")
	s.closed(s.outside, "tcp 10.1.0.1:9000")
	if health, err := k.Health(); err != nil || !strings.Contains(health.DockerGap, "nft_socket") {
		t.Errorf("the gap is %q, %v", health.DockerGap, err)
	}
}
