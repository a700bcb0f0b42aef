//go:build e2e && linux

package nomad_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/internal/testkit/lab"
)

// pageBlocks returns the code blocks of one language in a section of the manual's page.
func pageBlocks(t *testing.T, section, language string) (blocks []string) {
	page, err := os.ReadFile(filepath.Join(lab.Root(t), "docs/nomad.md"))
	must(t, err)
	_, text, _ := strings.Cut(string(page), "\n## "+section+"\n")
	text, _, _ = strings.Cut(text, "\n## ")
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(text, -1) {
		blocks = append(blocks, strings.ReplaceAll(match[1], "\\\n", ""))
	}
	return blocks
}

func recipeBlocks(t *testing.T, language string) []string {
	return pageBlocks(t, "Set it up", language)
}

// recipe is the manual's cluster. Its client has one address, and a router leads to the DMZ and to a stranger.
type recipe struct {
	*cluster
	dmz *lab.Host
	// callers call the jobs that ran before Berth came.
	*callers
	// agent and serve run the manual's lines of the same names.
	agent, serve         *lab.Process
	agentLine, serveLine string
}

// ownFiles runs a command in the directory $0, on a client with its own name and /var/lib.
const ownFiles = `hostname n1 && mount --bind "$0/lib" /var/lib && `

// follow runs a block of the manual on a host, line by line. It returns the last
// line's output, or the program that this line leaves running, once that is ready.
func (c *recipe) follow(t *testing.T, on *lab.Host, block string) (out string, running *lab.Process) {
	t.Helper()
	shell, enter := []string{"bash", "-c"}, `cd "$0" && `
	if on != c.servers {
		shell, enter = []string{lab.Peer(t, "unshare"), "--mount", "--uts", "--propagation", "private", "bash", "-c"}, ownFiles+enter
	}
	for line := range strings.Lines(block) {
		line = strings.TrimSpace(line)
		if setting, ok := strings.CutPrefix(line, "export "); ok {
			on.Env = append(on.Env, strings.ReplaceAll(setting, "$PWD", c.dir))
		} else if command, ok := strings.CutSuffix(line, " &"); ok {
			running = on.Start(shell[0], append(shell[1:], enter+"exec env "+command, c.dir)...)
			running.Await("msg=ready|agent ready|in step with Nomad")
		} else {
			var err error
			if out, err = on.Output(shell[0], append(shell[1:], enter+line, c.dir)...); err != nil {
				t.Fatalf("%v\n%s", err, out)
			}
		}
	}
	return out, running
}

// startWithoutBerth starts what the manual takes for granted: Nomad with TLS, and ACLs there and in Consul.
func startWithoutBerth(t *testing.T) *recipe {
	c := &recipe{cluster: startSecured(t, "global")}
	router, n := lab.NewHost(t, "router"), lab.NewHost(t, "n1")
	c.nodes, c.allowed, c.dmz, c.stranger = []*lab.Host{n}, lab.NewHost(t, "allowed"), lab.NewHost(t, "dmz"), lab.NewHost(t, "stranger")
	router.Forward()
	c.lan.Join(router, "10.1.0.254/24")
	c.lan.Join(c.allowed, "10.1.0.50/24")
	c.lan.Join(n, "10.1.0.1/24")
	n.Route("0.0.0.0/0", "10.1.0.254")
	for h, network := range map[*lab.Host]string{c.dmz: "10.2.0.", c.stranger: "10.3.0."} {
		segment := lab.NewNetwork(t)
		segment.Join(router, network+"254/24")
		segment.Join(h, network+"200/24")
		h.Route("10.1.0.0/24", network+"254")
	}

	app, err := os.Executable()
	must(t, err)
	results := filepath.Join(c.dir, "lib/cni/results")
	c.run(t, "sh", "-ec", `cp testdata/count-dash.nomad.hcl "$0"; cd "$0"; mkdir -p bin "$1"; ln -s "$2" bin/berth
		nomad tls cert create -client; mv global-client-nomad.pem n1.pem; mv global-client-nomad-key.pem n1-key.pem`, c.dir, results, c.berth)
	c.consulToken = "00000000-0000-0000-0000-000000000001"
	both := []string{"PATH=" + filepath.Join(c.dir, "bin") + ":" + strings.TrimSpace(c.run(t, "printenv", "PATH")), "CONSUL_HTTP_TOKEN=" + c.consulToken}
	c.servers.Env = slices.Concat(c.servers.Env, both, []string{"NOMAD_VAR_app=" + app, "NOMAD_VAR_consul=" + c.consul})
	n.Env = slices.Concat(n.Env, both, []string{"CNI_RESULTS=" + results})
	c.api = c.securedAPI(t, "https://10.1.0.9:4646")

	n.Forward()
	c.startConsul(t, n, 1)
	// Chance must not give a number that the test pins to another port.
	c.startClient(t, n, 1, "127.0.0.1:8502", "client { min_dynamic_port = 22000 }"+c.securedConfig("global", "n1"))
	c.awaitClients(t)
	return c
}

// plainJob writes a job with a dynamic port in each network mode, and more ports in bridge mode.
func (c *cluster) plainJob(t *testing.T, name, more string) string {
	text := ""
	for mode, ports := range map[string][2]string{"bridge": {`port "http" { to = 8080 }` + "\n" + more, "8080"}, "host": {`port "http" {}`, "${NOMAD_PORT_http}"}} {
		text += fmt.Sprintf(`
  group %[1]q {
    network {
      mode = %[1]q
      %[2]s
    }
    task "t" {
      driver = "raw_exec"
      config {
        command = var.app
        args    = ["serve", %[3]q]
      }
    }
  }`, mode, ports[0], ports[1])
	}
	return c.write(t, name+".nomad.hcl", fmt.Sprintf("variable \"app\" {}\njob %q {%s\n}", name, text))
}

// plainPorts waits until the ports of such a job answer on their node, and returns their addresses.
func (c *cluster) plainPorts(t *testing.T, name string) (addresses []string) {
	lab.Eventually(t, "the ports of "+name, func() error {
		all, _, err := c.api.Allocations().List(&nomadapi.QueryOptions{Filter: fmt.Sprintf("JobID == %q", name), Params: map[string]string{"resources": "true"}})
		addresses = nil
		for _, a := range all {
			for _, p := range a.AllocatedResources.Shared.Ports {
				address := net.JoinHostPort(p.HostIP, fmt.Sprint(p.Value))
				addresses, err = append(addresses, address), errors.Join(err, connects(c.nodes[0], address))
			}
		}
		if err != nil || len(all) != 2 {
			return fmt.Errorf("they are %v: %w", addresses, errors.Join(err, c.events()))
		}
		return nil
	})
	return addresses
}

// startJobs starts those that run before Berth does, and returns the addresses of their sidecars and other ports.
func (c *recipe) startJobs(t *testing.T) (sidecars, plain []string) {
	byHand := strings.Replace(pageBlocks(t, "Pin a sidecar without Berth", "hcl")[0], "sidecar_service", sidecarTask("21112")+"\nsidecar_service", 1)
	for _, file := range []string{
		c.write(t, "web.nomad.hcl", jobWith("web", byHand)),
		c.meshedJob(t, "many", "", 3),
		c.plainJob(t, "plain", "port \"low\" {\n static = 20000\n to = 8080\n}"), // the first number of Nomad's stock span
		filepath.Join(c.dir, "count-dash.nomad.hcl"),
	} {
		c.run(t, c.nomad, "job", "run", "-detach", file)
	}
	if sidecars = c.sidecars(t, "web", 1); sidecars[0] != "10.1.0.1:21112" {
		t.Fatalf("the manual's HCL gives %s", sidecars)
	}
	c.healthy(t, "dashboard-sidecar-proxy", 22000, 32000, 3)
	return append(sidecars, c.sidecars(t, "many", 3)...), c.plainPorts(t, "plain")
}

// isSidecar checks that the cluster and the DMZ come to reach an address, and the stranger does not.
func (c *recipe) isSidecar(t *testing.T, address string) {
	t.Helper()
	lab.Eventually(t, "the DMZ to reach "+address, func() error { return errors.Join(connects(c.dmz, address), connects(c.allowed, address)) })
	must(t, dropped(c.stranger, address))
}

// isPrivate checks that only the cluster reaches some addresses, and does so at once.
func (c *recipe) isPrivate(t *testing.T, addresses ...string) {
	t.Helper()
	for _, address := range addresses {
		conn, err := dialAtOnce(c.allowed, address)
		must(t, err)
		must(t, errors.Join(conn.Close(), dropped(c.dmz, address), dropped(c.stranger, address)))
	}
}

func TestTheManualsRecipe(t *testing.T) {
	c := startWithoutBerth(t)
	sidecars, plain := c.startJobs(t)
	c.callers = newCallers(t)
	c.allow(t, c.allowed, slices.Concat(sidecars, plain)...)
	c.allow(t, c.dmz, sidecars...)
	for _, address := range slices.Concat(sidecars, plain) {
		lab.Eventually(t, "anybody to reach "+address, func() error { return errors.Join(connects(c.dmz, address), connects(c.stranger, address)) })
	}
	c.check(t)

	steps := recipeBlocks(t, "sh")
	if len(steps) != 6 {
		t.Fatalf("the page has %d blocks of commands; follow them all here", len(steps))
	}
	c.write(t, "berth.yaml", recipeBlocks(t, "yaml")[0])
	c.write(t, "berth-nomad.hcl", recipeBlocks(t, "hcl")[0])
	c.write(t, "berth-consul.hcl", recipeBlocks(t, "hcl")[1])
	_, c.berthServer = c.follow(t, c.servers, steps[0])
	invite, _ := c.follow(t, c.servers, steps[1])
	c.agentLine, c.serveLine = strings.Replace(steps[2], "LINE", strings.TrimSpace(invite), 1), steps[3][strings.Index(steps[3], "NOMAD_TOKEN="):]
	_, c.agent = c.follow(t, c.nodes[0], c.agentLine)
	_, c.serve = c.follow(t, c.servers, steps[3])
	findings, _ := c.follow(t, c.servers, steps[4])
	must(t, contains(findings, "has 9002, which no range of node n1 guards"))
	c.refuse(c.dmz, plain...)
	c.refuse(c.stranger, append(slices.Concat(sidecars, plain), "10.1.0.1:21111")...)
	must(t, contains(c.run(t, c.berth, "explain", "n1:21112", "--from", "10.2.0.200"), "sidecar-callers"))
	c.follow(t, c.servers, steps[5])

	c.isSidecar(t, c.healthy(t, "dashboard-sidecar-proxy", 21111, 21111, 3).address())
	c.isSidecar(t, c.healthy(t, "counting-sidecar-proxy", 22000, 32000, 3).address())
	if c.check(t); strings.Contains(c.serve.Output(), "Consul does not answer") {
		t.Errorf("the manual's token for Consul does not do:\n%s", c.serve.Output())
	}

	for _, s := range []step{
		{"an unchanged job plans no change, and keeps its source", c.proxyKeepsTheJob},
		{"streams and exec pass through", c.proxyPassesThrough},
		{"the range is renamed and split", c.split},
		{"what is planned or refused reserves nothing", c.proxyRefuses},
		{"a revert is checked and rewritten like any job", c.proxyReverts},
		{"the ranges become the manual's again", c.merge},
		{"a deploy with the agent down", c.agentDown},
		{"a deploy with sync down", c.syncDown},
		{"a deploy with the server down, and with everything", c.serverDown},
	} {
		if !t.Run(s.name, s.run) {
			return
		}
		c.check(t)
	}
}

// split also has Berth allocate the pinned numbers, so that they are reserved.
// Their range lets the DMZ in by its allow, which the manual's does not.
func (c *recipe) split(t *testing.T) {
	const sources = "allow: [10.1.0.0/24, 172.26.64.0/20], permit: [sidecar-callers]"
	c.run(t, c.berth, "apply", "--prune", "--wait", "-f", c.write(t, "split.yaml", fmt.Sprintf(`
sources: {sidecar-callers: [10.2.0.0/24]}
ranges:
  - {name: low, ports: 20000-20999, managedBy: nomad, %[1]s}
  - {name: pinned, ports: 21000-21255, allow: [10.1.0.0/24, 172.26.64.0/20, 10.2.0.0/24]}
  - {name: apps, ports: 21256-32000, managedBy: nomad, open: claimed, %[1]s}`, sources)))
	c.awaitReserved(t, "21111", "21112")
}

func (c *recipe) merge(t *testing.T) {
	c.run(t, c.berth, "apply", "--prune", "--wait", "-f", filepath.Join(c.dir, "berth.yaml"))
	if ranges := c.run(t, c.berth, "ranges"); strings.Count(ranges, "\n") != 2 {
		t.Errorf("the ranges are\n%s", ranges)
	}
}
