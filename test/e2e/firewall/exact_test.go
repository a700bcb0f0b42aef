//go:build e2e && linux

package firewall_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// These tests run the real programs, and check that all of Berth's own traffic is judged.

func TestACallerOfAnyOfTheHostsAddressesFollowsThePort(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.container(2), 80)
	serve(d.container(3), 80)
	d.start(standardRanges())
	d.ip(d.node, "route add local 192.0.2.20/32 dev lo")
	d.ip(d.node, "address add 192.0.2.30/32 dev lo")
	d.says("claim old --port p,host=7000,target=80,protocol=udp --target-address 10.244.0.2 --wait", "")
	routed, floating := d.connect(d.outside, "udp 192.0.2.20:7000"), d.connect(d.outside, "udp 192.0.2.30:7000")

	d.ip(d.node, "address del 192.0.2.30/32 dev lo")
	d.says("release old --wait", "")
	d.says("claim new --port p,host=7000,target=80,protocol=udp --target-address 10.244.0.3 --wait", "")
	d.carries(routed, "container3")
	d.ip(d.node, "address add 192.0.2.30/32 dev lo")
	d.carries(floating, "container3")
}

func TestABanHoldsWhereTheProgramSendsFirst(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	container := d.container(2)
	d.start(standardRanges())
	d.says("claim a --port p,host=7000,protocol=udp", "")
	d.says("claim b --port p,host=7001,target=80,protocol=udp --target-address 10.244.0.2", "")
	d.says("ban 198.51.100.2 --wait", "")
	d.says("ban fd02::2 --range game --wait", "")
	// Once this flow is gone, the bans' sweep is over, and cuts none of those below.
	serve(d.node, 7100)
	d.says("claim c --port p,host=7100 --wait", "")
	d.connect(d.office, "tcp 10.1.0.1:7100")
	d.says("release c --wait", "")
	d.untracked(7100)
	pairs := []pair{
		udpPair(t, d.node, "198.51.100.1:7000", "198.51.100.1:7000", d.outside, "198.51.100.2:5000"),
		udpPair(t, d.node, "[fd02::1]:7000", "[fd02::1]:7000", d.outside, "[fd02::2]:5000"),
		udpPair(t, container, "10.244.0.2:80", "198.51.100.1:7001", d.outside, "198.51.100.2:5001"),
	}
	for _, p := range pairs {
		if err := deliver(p.workload, p.peer); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("sending to the banned %s gave %v, and must succeed without arriving", p.peer.LocalAddr(), err)
		}
		p.isCut(t)
	}
	// A number that nobody serves on is the caller's by chance.
	udpPair(t, d.node, "198.51.100.1:7002", "198.51.100.1:7002", d.outside, "198.51.100.2:5002").talk(t)

	d.says("bans remove 198.51.100.2 --wait", "")
	pairs[0].talk(t)
	pairs[2].talk(t)
}

func TestAPeerHearsNothingAfterItsGrantWithTheServersAway(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	server, _ := d.start(standardRanges())
	d.says("claim feed --port p,host=7100,count=2,protocol=udp", "")
	d.says("allow feed --from 198.51.100.2 --for 5s --wait", "")
	caller := udpPair(t, d.node, "198.51.100.1:7100", "198.51.100.1:7100", d.outside, "198.51.100.2:5000")
	listener := udpPair(t, d.node, "198.51.100.1:7101", "198.51.100.1:7101", d.outside, "198.51.100.2:5001")
	lab.Eventually(t, "the peer's packet", func() error { return deliver(caller.peer, caller.workload) })
	feeds(t, caller, true)
	feeds(t, listener, true)
	server.Kill()
	feeds(t, caller, false)
	feeds(t, listener, false)
}

func TestAForwardThatAnotherTableStopsIsNotEnforced(t *testing.T) {
	t.Parallel()
	for name, rules := range map[string]string{
		"notrack": "add chain ip other c { type filter hook prerouting priority -300; }; add rule ip other c udp dport 7100 notrack",
		"a drop behind a verdict map": `add chain ip other c { type filter hook forward priority 0; }; add chain ip other unpublished
			add rule ip other unpublished drop; add rule ip other c oifname vmap { "br2" : jump unpublished }`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t)
			serve(d.container(2), 80)
			d.start(standardRanges())
			d.nft("add table ip other; " + rules)
			d.says("claim a --port p,host=7100,target=80,protocol=udp --target-address 10.244.0.2 --wait", "")
			serve(d.node, 7100)
			d.closed(d.office, "udp 10.1.0.1:7100")
			d.awaitStatus("a", api.Pending, "not forwarded")
			d.awaitDoctor("let in at 7100/udp, but not forwarded")

			d.nft("delete table ip other")
			d.answers(d.office, "container2", "udp 10.1.0.1:7100")
			d.awaitStatus("a", api.Enforced, "")
		})
	}
}

func TestALimitThatIsFullSaysSo(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	game := newRange("game", 7000, 7099, "any")
	game.PerSource.Flows = 4
	d.start([]api.Range{game})
	d.says("claim a --port p,host=7000,protocol=udp --wait", "")
	serveUDP(d.node, ":7000")
	d.ip(d.outside, "route add local 100.64.0.0/10 dev lo")
	d.ip(d.node, "route add 100.64.0.0/10 via 198.51.100.2")
	forge(t, d.outside, 70000, 7000)
	d.awaitDoctor("range game has more callers than perSource can count")
	d.says("claims", "without a limit")
	d.says("claims", "enforced")
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://127.0.0.1:4780/metrics", nil)
	must(t, err)
	request.Header.Set("Authorization", "Bearer "+adminToken)
	// Counters reach the metrics when the servers share their heartbeats, after the status.
	lab.Eventually(t, "the metric", func() error {
		response, err := d.node.Transport().RoundTrip(request)
		must(t, err)
		defer func() { _ = response.Body.Close() }()
		if text, _ := io.ReadAll(response.Body); !regexp.MustCompile(`berth_firewall_unlimited_total\{range="game"\} [1-9]`).Match(text) {
			return fmt.Errorf("the metrics are:\n%s", text)
		}
		return nil
	})
}

func TestAStepOfTheClockClosesNoPodsPort(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.container(2), 80)
	results := filepath.Join(d.dir, "results")
	_, agent := d.start(standardRanges(), "--cni-results", results) // which the first Pod makes
	must(t, os.Mkdir(results, 0o700))
	var host unix.Sysinfo_t
	must(t, unix.Sysinfo(&host))
	started := time.Now().Add(time.Duration(3-host.Uptime) * time.Second)
	must(t, os.Chtimes(d.file("results/pod", `{"cniArgs": [["K8S_POD_UID", "u1"]], "result": {"ips": [{"address": "10.244.0.2/24"}]}}`), started, started))
	d.says("claim a --port p,host=7100,target=80 --target-address 10.244.0.2 --wait --label "+api.ObjectUIDLabel+"=u1", "")
	agent.Stop()

	// A time namespace moves the time of the boot as a step of the clock does.
	d.node.Start(lab.Peer(t, "unshare"), "--fork", "--kill-child", "--time", "--boottime", "-10", d.berth, "agent", "--node", "n1", "--data", filepath.Join(d.dir, "agent"), "--cni-results", results).Await("agent ready")
	d.answers(d.office, "container2", "tcp 10.1.0.1:7100")
}

func TestAForwardsTargetIsGuardedByDefaultButAPodsIsNot(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.container(2), 80, 81)
	neighbour := d.container(3)
	if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
		d.node.Sysctl("net.bridge.bridge-nf-call-iptables", "1")
	}
	d.start(standardRanges())
	d.says("claim pod --port p,host=7101,target=81 --target-address 10.244.0.2 --label "+api.ClusterLabel+"=c1", "")
	d.says("claim a --port p,host=7100,target=80 --target-address 10.244.0.2 --wait", "")
	d.closed(d.outside, "tcp 10.244.0.2:80")
	d.answers(d.outside, "container2", "tcp 10.244.0.2:81")
	d.answers(d.office, "container2", "tcp 10.244.0.2:80")
	beside := d.connect(neighbour, "tcp 10.244.0.2:80")

	visitor := d.connect(d.office, "tcp 10.244.0.2:80")
	d.says("apply --wait -f "+d.file("berth.yaml", "ranges: [{name: tools, ports: 7100-7199, allow: []}]"), "")
	silent(t, visitor)
	d.carries(beside, "container2")
	d.says("apply --wait -f "+d.file("berth.yaml", "ranges: [{name: tools, ports: 7100-7199, allow: [], guardTarget: false}]"), "")
	d.answers(d.outside, "container2", "tcp 10.244.0.2:80")
}
