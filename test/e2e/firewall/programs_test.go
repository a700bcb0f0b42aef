//go:build e2e && linux

package firewall_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// deployment is a site whose node runs the real programs.
type deployment struct {
	*site
	berth, dir string
	api        *client.Client
	// serverFlags are added to those that launchServer gives.
	serverFlags []string
}

const adminToken = "an-admin-token-that-only-tests-use"

func newDeployment(t testing.TB) *deployment {
	d := &deployment{site: newSite(t), berth: lab.Build(t, "./cmd/berth"), dir: t.TempDir()}
	var err error
	d.api, err = client.New(client.Config{Token: adminToken, Transport: d.node.Transport()})
	must(t, err)
	return d
}

func (d *deployment) file(name, text string) string {
	path := filepath.Join(d.dir, name)
	must(d.t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func (d *deployment) launchServer() *lab.Process {
	return d.node.Start(d.berth, append([]string{"server", "--data", filepath.Join(d.dir, "server"), "--token-file", d.file("token", adminToken)}, d.serverFlags...)...)
}

func (d *deployment) startServer(ranges ...api.Range) *lab.Process {
	d.t.Helper()
	d.node.Env = append(d.node.Env, "BERTH_TOKEN="+adminToken)
	server := d.launchServer()
	lab.Eventually(d.t, "the server", func() error {
		_, err := d.api.Ranges(d.t.Context())
		return err
	})
	d.putRanges(ranges...)
	return server
}

func (d *deployment) putRanges(ranges ...api.Range) {
	d.t.Helper()
	for _, r := range ranges {
		_, err := d.api.PutRange(d.t.Context(), r)
		must(d.t, err)
	}
}

func (d *deployment) startAgent(args ...string) *lab.Process {
	return d.node.Start(d.berth, append([]string{"agent", "--node", "n1", "--address", node4, "--data", filepath.Join(d.dir, "agent")}, args...)...)
}

// start starts a server and an agent, and waits for both.
func (d *deployment) start(ranges []api.Range, args ...string) (server, agent *lab.Process) {
	d.t.Helper()
	server = d.startServer(ranges...)
	agent = d.startAgent(args...)
	agent.Await("agent ready")
	return server, agent
}

func (d *deployment) put(c api.Claim) api.Claim {
	d.t.Helper()
	c, err := d.api.PutClaim(d.t.Context(), c)
	must(d.t, err)
	return c
}

func (d *deployment) release(name string) {
	d.t.Helper()
	must(d.t, d.api.Release(d.t.Context(), name, ""))
}

// portmap publishes a container's ports with the real CNI plugin.
func (d *deployment) portmap(container *lab.Host, address string, ports ...api.Port) {
	d.t.Helper()
	var mappings []string
	for _, p := range ports {
		mappings = append(mappings, fmt.Sprintf(`{"hostPort":%d,"containerPort":%d,"protocol":%q}`, p.HostPort, p.Target(), p.Protocol.Each()[0]))
	}
	cmd := d.node.Command(lab.Peer(d.t, "cni/portmap"))
	cmd.Env = append(cmd.Env, "CNI_COMMAND=ADD", fmt.Sprint("CNI_CONTAINERID=c", ports[0].HostPort), "CNI_NETNS="+container.Path(), "CNI_IFNAME=eth0", "CNI_PATH=/nowhere",
		"PATH="+filepath.Dir(lab.Peer(d.t, "iptables"))+":"+os.Getenv("PATH"))
	cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion":"1.0.0","name":"pods","type":"portmap","runtimeConfig":{"portMappings":[%s]},
		"prevResult":{"cniVersion":"1.0.0","interfaces":[{"name":"eth0","sandbox":%q}],"ips":[{"address":"%s/24","interface":0}]}}`,
		strings.Join(mappings, ","), container.Path(), address))
	_, err := d.node.OutputCmd(cmd)
	must(d.t, err)
}

const ownRanges = `ranges:
  - {name: game, ports: 7000-7099, allow: [any]}
  - {name: tools, ports: 7100-7199, allow: [10.1.0.0/24]}
`

func TestAGameServerWithPortsForTheOffice(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"own input", "shared cases", "own input behind portmap", "shared cases behind portmap"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t)
			config := d.file("berth.yaml", ownRanges)
			args := strings.Fields("run --port game,range=game,protocol=udp --port status,range=tools --port metrics,range=tools --port admin,range=tools")
			if strings.HasPrefix(name, "shared") {
				config, args = lab.Shared(t, "cases/berth.yaml"), []string{"run", "--from", lab.Shared(t, "cases/gameserver.yaml")}
			}
			d.up(config)
			args = append(args, "--")
			var container *lab.Host
			if strings.HasSuffix(name, "portmap") {
				container = d.container(2)
				args = append(args, lab.Peer(t, "nsenter"), "--net="+container.Path())
			}
			run := d.node.Start(d.berth, append(args, lab.Build(t, "./examples/arena"))...)
			run.Await("listening")
			claims, err := d.api.Claims(t.Context(), api.ClaimFilter{})
			if err != nil || len(claims) != 1 || len(claims[0].Ports) != 4 {
				t.Fatalf("claims: %+v, %v", claims, err)
			}
			ports := claims[0].Ports
			listener := d.node
			if container != nil {
				listener = container
				d.portmap(container, "10.244.0.2", ports...)
			}
			var inner, outer []string
			for _, p := range ports {
				inner = append(inner, fmt.Sprintf("%s %s:%d", p.Protocol, node4, p.HostPort))
				outer = append(outer, fmt.Sprintf("%s %s:%d", p.Protocol, nodeOuter4, p.HostPort))
			}
			d.answers(d.office, "guess", inner[0])
			d.answers(d.office, "HTTP/1.1", inner[1:]...)
			d.answers(d.outside, "guess", outer[0])
			d.closed(d.outside, slices.Concat(inner[1:], outer[1:])...)

			run.Stop()
			// With nobody listening, silence would prove nothing.
			for _, p := range ports {
				serve(listener, int(p.HostPort))
			}
			d.closes(d.office, inner...)
			d.closed(d.outside, outer...)
		})
	}
}

// up starts "berth up" with the firewall, and waits for its agent.
func (d *deployment) up(config string) {
	d.t.Helper()
	var err error
	d.api, err = client.New(client.Config{Transport: d.node.Transport()})
	must(d.t, err)
	d.node.Start(d.berth, "up", "-f", config, "--firewall", "--data", filepath.Join(d.dir, "up"), "--node", "n1", "--address", node4)
	d.awaitNode("the firewall", func(s api.NodeStatus) bool { return s.Firewall })
}

func (d *deployment) awaitNode(what string, holds func(api.NodeStatus) bool) {
	d.t.Helper()
	lab.Eventually(d.t, what, func() error {
		n, err := d.api.Node(d.t.Context(), "n1")
		if err == nil && !holds(n.Status) {
			return fmt.Errorf("the node's status is %+v", n.Status)
		}
		return err
	})
}

func TestNATIsNoWayRoundTheRules(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	container := d.container(2)
	serve(container, 123)
	d.portmap(container, "10.244.0.2", api.Port{HostPort: 456, TargetPort: 123}, api.Port{HostPort: 7100, TargetPort: 123})
	d.answers(d.outside, "container2", "tcp 10.1.0.1:456", "tcp 10.1.0.1:7100")

	d.start(append(standardRanges(), newRange("low", 100, 499, "any")))
	serve(d.node, 123)
	d.put(claim("allowed", "", api.Port{HostPort: 123}))
	observed := claim("pod", "10.244.0.2", api.Port{HostPort: 7100, TargetPort: 123})
	observed.ManagedBy = "agones"
	d.put(observed)
	d.answers(d.office, "container2", "tcp 10.1.0.1:7100")
	d.answers(d.outside, "node", "tcp 10.1.0.1:123")
	d.closed(d.outside, "tcp 10.1.0.1:7100", "tcp 10.1.0.1:456")
}

func TestAUDPClientFollowsThePortThroughTheAgent(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.start([]api.Range{newRange("default", 7000, 7000, "any")})
	old := serveUDP(d.container(2), ":80")
	serve(d.container(3), 80)
	d.put(claim("first", "10.244.0.2", api.Port{Protocol: api.UDP, TargetPort: 80}))
	player := d.connect(d.outside, "udp 10.1.0.1:7000")
	d.release("first")
	_, _ = exchange(player)
	d.put(claim("second", "10.244.0.3", api.Port{Protocol: api.UDP, TargetPort: 80}))
	d.carries(player, "container3")
	received := old.Load()
	if d.carries(player, "container3"); old.Load() != received {
		t.Error("the old owner still receives")
	}
}

func TestRulesOutliveTheAgentAndTheServers(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	server, agent := d.start(standardRanges())
	serve(d.container(2), 80)
	serve(d.node, 7100, 7101)
	d.put(claim("direct", "", api.Port{HostPort: 7100}))
	d.put(claim("forwarded", "10.244.0.2", api.Port{HostPort: 7000, TargetPort: 80}))
	flow := d.connect(d.outside, "tcp 10.1.0.1:7000")
	inForce := func() {
		t.Helper()
		d.answers(d.office, "node", "tcp 10.1.0.1:7100")
		d.answers(d.outside, "container2", "tcp 10.1.0.1:7000")
		d.closed(d.outside, "tcp 10.1.0.1:7100", "tcp 10.1.0.1:7101")
	}
	state := filepath.Join(d.dir, "agent", "agent-state.jsonl")
	lab.Eventually(t, "the state to be saved", func() error {
		if text, _ := os.ReadFile(state); !strings.Contains(string(text), `"forwarded"`) {
			return errors.New("it lacks the last claim")
		}
		return nil
	})

	server.Kill()
	agent.Await("the rules stay as they are")
	inForce()
	agent.Kill()
	inForce()

	agent = d.startAgent()
	agent.Await("applied the saved state")
	inForce()
	d.carries(flow, "container2")
	if status := agent.Stop(); status != 0 {
		t.Errorf("the agent exited with %d", status)
	}

	// As after a reboot: no table, and still no server.
	d.node.Run(d.berth, "firewall", "remove")
	d.answers(d.outside, "node", "tcp 10.1.0.1:7101")
	agent = d.startAgent()
	agent.Await("applied the saved state")
	inForce()
	agent.Stop()

	// Without its data directory the agent goes on from its run directory, and does not take
	// the listener on 7101 as a reason to open a range that was closed.
	must(t, os.Remove(state))
	d.startAgent().Await("cannot follow the servers")
	inForce()
	d.startServer()
	d.release("direct")
	d.closes(d.office, "tcp 10.1.0.1:7100", "tcp 10.1.0.1:7101")
}

func TestAnAlteredTableIsRepaired(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.start(standardRanges())
	serve(d.node, 7000, 7001)
	d.put(claim("a", "", api.Port{HostPort: 7000}))
	for _, change := range []string{
		"flush ruleset",
		"flush table inet berth",
		"add element inet berth open4 { tcp . 7001 }",
		"flush set inet berth open4",
		"insert rule inet berth guard accept",
		"add table inet berth { flags dormant; }",
	} {
		d.answers(d.outside, "node", "tcp 10.1.0.1:7000")
		d.node.Run(lab.Peer(t, "nft"), change)
		d.closes(d.outside, "tcp 10.1.0.1:7001")
	}
	d.answers(d.outside, "node", "tcp 10.1.0.1:7000")
}

func TestAnAgentWithoutAStateGuardsTheRangesOfAFlushedTable(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	ops := newRange("ops", 7200, 7200, "10.1.0.0/24")
	ops.Open = api.OpenAlways
	server, agent := d.start(append(standardRanges(), ops))
	d.says("claim a --port p,host=7100 --wait", "")
	d.says("allow a --from 198.51.100.2 --for 1h --wait", "")
	serve(d.node, 7000, 7100, 7200)
	agent.Stop()
	server.Stop()
	must(t, os.RemoveAll(filepath.Join(d.dir, "agent")))
	d.node.Env = append(d.node.Env, "BERTH_RUN_DIR="+t.TempDir())
	d.startAgent().Await("cannot follow the servers")
	d.answers(d.outside, "node", "tcp 10.1.0.1:7100")

	for range 2 {
		d.loseTable()
		d.closes(d.outside, "tcp 10.1.0.1:7000", "tcp 10.1.0.1:7100", "tcp 10.1.0.1:7200")
		d.answers(d.office, "node", "tcp 10.1.0.1:7200")
	}
	d.startServer()
	d.answers(d.outside, "node", "tcp 10.1.0.1:7100")
	d.closed(d.outside, "tcp 10.1.0.1:7000", "tcp 10.1.0.1:7200")
}

func TestShowAndRemove(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	tool := lab.Peer(t, "nft")
	d.node.Run(tool, "add table inet other")
	_, agent := d.start(standardRanges())
	serve(d.container(2), 80)
	d.put(claim("direct", "", api.Port{HostPort: 7100, Count: 3}))
	d.put(claim("forwarded", "10.244.0.2", api.Port{HostPort: 7000, TargetPort: 80, Protocol: api.UDP}))
	// A packet that came before the rule would count as a drop.
	lab.Eventually(t, "the rule", func() error {
		if shown := d.node.Run(d.berth, "firewall", "show"); !strings.Contains(shown, "forward to") {
			return errors.New(shown)
		}
		return nil
	})
	d.answers(d.outside, "container2", "udp 10.1.0.1:7000")
	d.closed(d.outside, "udp 10.1.0.1:7150")

	for _, second := range [][]string{{"firewall", "remove"}, {"firewall", "remove", "--dry-run"}, {"agent", "--node", "n2", "--data", t.TempDir()}} {
		if _, err := d.node.Output(d.berth, second...); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("(process %d); stop it first", agent.PID())) {
			t.Errorf("berth %v beside an agent: %v", second, err)
		}
	}
	agent.Stop()
	want := `RANGE  PORTS      AT   UNCLAIMED  DROPS  SOURCES
game   7000-7099  any  closed     0      anyone
tools  7100-7199  any  closed     1      10.1.0.0/24, fd01::/64

PORTS      PROTOCOL  AT          RANGE  RULE
80         udp       10.244.0.2  game   guardTarget
7000       udp       any IPv4    game   open
7000       udp       any IPv4    game   forward to 10.244.0.2:80
7100-7102  tcp       any         tools  open
`
	if got := d.node.Run(d.berth, "firewall", "show"); got != want {
		t.Errorf("show printed\n%s\nwant\n%s", got, want)
	}
	var listing struct{ Ports []struct{ To netip.AddrPort } }
	if err := json.Unmarshal([]byte(d.node.Run(d.berth, "firewall", "show", "-o", "json")), &listing); err != nil || len(listing.Ports) != 4 || listing.Ports[2].To.Port() != 80 {
		t.Errorf("show -o json gave %+v, %v", listing, err)
	}
	d.node.Run(tool, "flush table inet berth")
	if _, err := d.node.Output(d.berth, "firewall", "show"); err == nil || !strings.Contains(err.Error(), "has been altered") {
		t.Errorf("show on a flushed table: %v", err)
	}
	for _, want := range []string{"Removed", "no rules"} {
		if got := d.node.Run(d.berth, "firewall", "remove"); !strings.Contains(got, want) {
			t.Errorf("remove printed %q, want %q", got, want)
		}
	}
	if got := d.node.Run(tool, "list tables"); got != "table inet other\n" {
		t.Errorf("the tables left are %q", got)
	}
}

func TestANewRangeDoesNotLockAStrangerOut(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	mail := serveTCP(d.node, 25)
	serveUDP(d.node, ":7000")
	game := standardRanges()[0]
	game.ManagedBy, game.Open = api.ManagedByAgones, api.OpenClaimed
	_, agent := d.start([]api.Range{newRange("low", 25, 26, "10.1.0.0/24"), game})
	agent.Await("NOT closing .* range=low listener=.25/tcp")
	d.awaitNode("the report", func(s api.NodeStatus) bool { return slices.Equal(s.HeldBack, []string{"low"}) })

	if got := d.put(claim("a", "", api.Port{Range: "low"})).Ports[0].HostPort; got != 26 {
		t.Fatalf("the claim got port %d", got)
	}
	serve(d.node, 26)
	d.closes(d.outside, "tcp 10.1.0.1:26", "udp 198.51.100.1:7000")
	d.answers(d.office, "node", "tcp 10.1.0.1:26")
	d.answers(d.outside, "node", "tcp 10.1.0.1:25")

	// UDP 26 has a stranger too, until a claim holds it.
	d.put(claim("b", "", api.Port{HostPort: 26, Protocol: api.UDP}))
	must(t, mail.Close())
	d.awaitNode("the range to be guarded", func(s api.NodeStatus) bool { return len(s.HeldBack) == 0 })
	serveTCP(d.node, 25)
	agent.Stop()
	d.node.Run(d.berth, "firewall", "remove")
	d.startAgent().Await("agent ready")
	d.closed(d.office, "tcp 10.1.0.1:25")
}

func TestGuardStrangersClosesANewRangeAtOnce(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	serveTCP(d.node, 7000)
	d.answers(d.office, "node", "tcp 10.1.0.1:7000")
	d.start(standardRanges(), "--guard-strangers")
	d.closed(d.office, "tcp 10.1.0.1:7000")
}

func TestWarningsGiveTheSysctlToSet(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	d.node.Sysctl("net.ipv4.ip_local_port_range", "32768 60999")
	d.node.Sysctl("net.ipv4.ip_local_reserved_ports", "50000")
	d.node.Sysctl("net.ipv4.ip_forward", "0")
	_, agent := d.start([]api.Range{newRange("default", 32000, 33000)})
	agent.Await(`sysctl -w net.ipv4.ip_local_reserved_ports=32768-33000,50000"`)
	d.put(claim("a", "10.244.0.2", api.Port{}))
	agent.Await(`sysctl -w net.ipv4.ip_forward=1`)
	d.put(claim("b", "fd44::2", api.Port{}))
	agent.Await(`claim=b .*cannot translate between`)
}

func TestTheClaimOfAKilledRunIsFreed(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	_, agent := d.start(standardRanges())
	// The node is the local agent's.
	run := d.node.Start(d.berth, "run", "--name", "arena", "--port", "game,range=game,protocol=udp", "--", "sh", "-c", `echo "pid $$"; exec "$0"`, lab.Build(t, "./examples/arena"))
	match := run.Await(`pid (\d+)(?s:.*)game on udp :(\d+)`)
	target := "udp " + net.JoinHostPort(nodeOuter4, match[2])
	d.answers(d.outside, "guess", target)

	run.Kill()
	_, _ = d.node.Output("sh", "-c", "kill -9 "+match[1]) // it may have died with its parent
	agent.Await("freed the claim .* claim=arena")
	serveUDP(d.node, ":"+match[2])
	d.closes(d.outside, target)
}
