//go:build e2e && linux

package firewall_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

const officeOnly = "ranges: [{name: tools, ports: 7100-7199, allow: [10.1.0.0/24]}]\n"

func TestUpEnforcesUnasked(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	file := d.file("berth.yaml", officeOnly+`workloads: [{name: w, command: [sleep, "600"], ports: ["p,range=tools"]}]`)
	d.node.Start(d.berth, "up", "-f", file, "--data", d.dir).Await("The firewall is on")
	serve(d.node, 7100)
	d.connect(d.office, "tcp 10.1.0.1:7100")
	d.closed(d.outside, "tcp 198.51.100.1:7100")
}

func TestUpStartsNothingWhereItCannotEnforce(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	data := filepath.Join(d.dir, "state")
	up := d.node.Start(lab.Peer(t, "setpriv"), "--bounding-set=-net_admin", d.berth, "up", "-f", d.file("berth.yaml", officeOnly), "--data", data)
	if status := up.Wait(); status != 1 || !regexp.MustCompile(`(?s)CAP_NET_ADMIN.*sudo.*--firewall=false`).MatchString(up.Output()) {
		t.Errorf("status %d, output:\n%s", status, up.Output())
	}
	if _, err := os.Stat(data); err == nil {
		t.Error("it has made its data directory")
	}
}

func TestAReloadStopsNothingThatCouldNotStartAgain(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	file := func(says string) string {
		return d.file("berth.yaml", officeOnly+`workloads: [{name: w, command: [sh, -c, "echo `+says+`; exec sleep 600"], ports: ["p,range=tools"]}]`)
	}
	up := d.node.Start(d.berth, "up", "-f", file("first"), "--data", d.dir)
	up.Await(`w-1 \| first`)
	d.node.Run(lab.Peer(t, "ip"), "link", "add", "cilium_host", "type", "veth", "peer", "name", "cilium_net")
	d.attachCilium(t)
	lab.Eventually(t, "the claim to be unguarded", func() error { return prints(d.node, "unguarded", d.berth, "claims") })

	file("second")
	if _, err := d.node.Output(d.berth, "reload"); err == nil || !regexp.MustCompile(`(?s)range tools are not enforced.*Nothing was changed`).MatchString(err.Error()) {
		t.Errorf("the reload gave %v", err)
	}
	if _, err := d.node.Output(d.berth, "run", "--port", "p,range=tools", "true"); err == nil || !strings.Contains(err.Error(), "--unguarded") {
		t.Errorf("berth run gave %v", err)
	}
	d.node.Run(d.berth, "run", "--unguarded", "--port", "p,range=tools", "true")
	must(t, prints(d.node, "w-1", d.berth, "claims"))
}

func TestAnotherProgramInTheRangeKeepsNoWorkloadFromStarting(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serve(d.node, 7150)
	file := d.file("berth.yaml", officeOnly+`workloads: [{name: w, command: [sh, -c, "echo runs; exec sleep 600"], ports: ["p,range=tools"]}]`)
	d.node.Start(d.berth, "up", "-f", file, "--data", d.dir).Await(`w-1 \| runs`)
	serve(d.node, 7100)
	d.closed(d.outside, "tcp 198.51.100.1:7100")
}

// prints returns an error unless a program's output matches.
func prints(h *lab.Host, pattern, program string, args ...string) error {
	out, err := h.Output(program, args...)
	if err == nil && !regexp.MustCompile(pattern).MatchString(out) {
		err = fmt.Errorf("%q does not match %s", out, pattern)
	}
	return err
}

// lease gives a host an address and a default route, as DHCP would.
func lease(t *testing.T, h *lab.Host, address string) {
	ip := lab.Peer(t, "ip")
	h.Run(ip, "address", "flush", "dev", "eth0")
	h.Run(ip, "address", "add", address+"/24", "dev", "eth0")
	h.Run(ip, "route", "add", "default", "via", "198.51.100.254")
}

func hostWithoutAddress(t *testing.T) *lab.Host {
	h := lab.NewHost(t, "late")
	lab.NewNetwork(t).Join(h)
	return h
}

func TestUpFollowsAnAddressThatComesLate(t *testing.T) {
	t.Parallel()
	d, h := newDeployment(t), hostWithoutAddress(t)
	up := h.Start(d.berth, "up", "--data", d.dir, "-f", d.file("berth.yaml", officeOnly+`workloads:
- {name: told, command: [sh, -c, "echo at ${BERTH_ADDR_P}; exec sleep 600"], ports: ["p,range=tools"]}
- {name: web, command: [`+lab.Peer(t, "python3")+`, -um, http.server, "${BERTH_PORT_P}"], ports: ["p,range=tools"], checks: [{type: tcp, interval: 100ms}]}`))
	up.Await(`(?s)told-1 \| at 127.0.0.1:7100`)
	up.Await("Serving HTTP")
	published := func(address string) {
		t.Helper()
		up.Await(`told-1 \| at ` + address + ":7100")
		lab.Eventually(t, "the endpoint", func() error { return prints(h, address+":7101", d.berth, "services", "web") })
	}
	lease(t, h, "198.51.100.7")
	published("198.51.100.7")
	lease(t, h, "198.51.100.8")
	published("198.51.100.8")
	if starts := strings.Count(up.Output(), "Serving HTTP"); starts != 2 {
		t.Errorf("a program that does not use the address was started %d times, and not only again for its first real one", starts)
	}
}

func TestAnAgentFollowsOnlyAnAddressThatItChose(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.node = hostWithoutAddress(t)
	d.node.Start(d.berth, "server", "--data", filepath.Join(d.dir, "server"))
	start := func(node string) *lab.Process {
		agent := d.node.Start(d.berth, "agent", "--node", node, "--firewall=false", "--relay-listen", "off", "--data", filepath.Join(d.dir, node))
		agent.Await("agent ready")
		return agent
	}
	at := func(pattern string) {
		t.Helper()
		lab.Eventually(t, pattern, func() error { return prints(d.node, pattern, d.berth, "nodes") })
	}
	chooser := start("chooser")
	at(`chooser +127.0.0.1`)
	lease(t, d.node, "198.51.100.7")
	at(`chooser +198.51.100.7`)

	chooser.Stop()
	d.node.Run(d.berth, "nodes", "add", "given", "--address", "198.51.100.7")
	start("given").Stop()
	lease(t, d.node, "198.51.100.8")
	start("chooser")
	start("given")
	at(`chooser +198.51.100.8`)
	at(`given +198.51.100.7`)
}
