//go:build e2e && linux

package firewall_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/up"
	"github.com/berth/berth/internal/testkit/lab"
)

// clusterHost is berth up on a host of a cluster. Its servers are in the same
// network namespace, so a test can stop them and keep the host.
type clusterHost struct {
	*deployment
	*lab.Process
	name, runDir string
	flags        []string
}

func (d *deployment) newClusterHost(name string, flags ...string) *clusterHost {
	runDir, err := os.MkdirTemp("", "host") // the test's own may be too long for a socket's path
	must(d.t, err)
	d.t.Cleanup(func() { _ = os.RemoveAll(runDir) })
	return &clusterHost{deployment: d, name: name, runDir: runDir,
		flags: append([]string{"up", "--node", name, "--address", node4, "--data", filepath.Join(d.dir, name), "-f", filepath.Join(d.dir, name+".yaml")}, flags...)}
}

// newFirstHost has the server that d.api calls.
func (d *deployment) newFirstHost(flags ...string) *clusterHost {
	d.node.Env = append(d.node.Env, "BERTH_TOKEN="+adminToken)
	return d.newClusterHost("n1", append(flags, "--token-file", d.file("token", adminToken))...)
}

func (d *deployment) startCluster() *lab.Process {
	d.serverFlags = []string{"--cluster", "--cluster-address", "127.0.0.1"}
	return d.startServer(newRange("tools", 7100, 7199, "10.1.0.0/24"))
}

func (d *deployment) join(args ...string) (flag string) {
	return "--join=" + regexp.MustCompile(`berth_invite_\S+`).FindString(d.node.Run(d.berth, append([]string{"invite"}, args...)...))
}

// joinedHost runs the workloads a and b, on 7100 and 7101, which only the office may reach.
func joinedHost(t *testing.T) (h *clusterHost, server *lab.Process) {
	d := newDeployment(t)
	server = d.startCluster()
	h = d.newClusterHost("n1", d.join())
	h.write(h.workloads("a", "b"))
	h.launch()
	h.run("a", 1, 7100)
	h.run("b", 1, 7101)
	return h, server
}

func (h *clusterHost) write(text string) { h.file(h.name+".yaml", text) }

func (h *clusterHost) workloads(names ...string) string {
	for i, name := range names {
		names[i] = echoWorkload(h.deployment, name)
	}
	return "workloads: [" + strings.Join(names, ", ") + "]\n"
}

func (h *clusterHost) launch() {
	cmd := h.node.Command(h.berth, h.flags...)
	cmd.Env = append(cmd.Env, "BERTH_RUN_DIR="+h.runDir)
	h.Process = h.node.StartCmd(cmd)
}

// reboot loses what a reboot does: the processes, the kernel's rules and the run directory.
func (h *clusterHost) reboot() {
	h.Kill()
	h.nft("delete table inet berth")
	must(h.t, os.RemoveAll(h.runDir))
}

// run waits for a workload's nth start in this process, and returns its process id.
func (h *clusterHost) run(workload string, n, port int) int {
	h.t.Helper()
	match := h.Await(fmt.Sprintf(`(?s)(?:.*?%s-1\S* +\| pid (\d+) port (\d+)\n){%d}`, workload, n))
	if match[2] != strconv.Itoa(port) {
		h.t.Fatalf("%s has port %s, not %d", workload, match[2], port)
	}
	pid, _ := strconv.Atoi(match[1])
	return pid
}

func (h *clusterHost) hasStarted(want int) {
	h.t.Helper()
	if got := strings.Count(h.Output(), "| pid"); got != want {
		h.t.Fatalf("programs were started %d times, not %d", got, want)
	}
}

func (h *clusterHost) reload(pattern string, args ...string) {
	h.t.Helper()
	cmd := h.node.Command(h.berth, append([]string{"reload"}, args...)...)
	cmd.Env = append(cmd.Env, "BERTH_RUN_DIR="+h.runDir)
	out, err := h.node.OutputCmd(cmd)
	if said := fmt.Sprint(out, "error: ", err); !regexp.MustCompile("(?s)" + pattern).MatchString(said) {
		h.t.Fatalf("the reload gave %q, want %s", said, pattern)
	}
}

// holds waits until the cluster has exactly these claims, all ready and of the running process.
func (h *clusterHost) holds(names ...string) (claims []api.Claim) {
	h.t.Helper()
	lab.Eventually(h.t, fmt.Sprint("the claims ", names), func() (err error) {
		claims, err = h.api.Claims(h.t.Context(), api.ClaimFilter{Node: h.name, ManagedBy: api.ManagedByBerth})
		claims = slices.DeleteFunc(claims, func(c api.Claim) bool { return c.Process == nil })
		if err == nil && !slices.EqualFunc(claims, names, func(c api.Claim, name string) bool { return c.Name == name && c.IsReady() && c.Process.PID == h.PID() }) {
			err = fmt.Errorf("there are %+v", claims)
		}
		return err
	})
	return claims
}

func (h *clusterHost) within(limit time.Duration, what string, do func()) {
	h.t.Helper()
	began := time.Now()
	if do(); time.Since(began) > limit {
		h.t.Errorf("%s took %s", what, time.Since(began))
	}
}

func TestAHostRunsItsWorkloadsAfterARebootWithoutTheServers(t *testing.T) {
	t.Parallel()
	h, server := joinedHost(t)
	before := h.holds("a-1.n1", "b-1.n1")
	server.Kill()
	h.reboot()
	h.launch()
	h.Await("Berth is up")
	must(t, syscall.Kill(h.run("b", 1, 7101), syscall.SIGKILL))
	h.run("a", 1, 7100)
	h.run("b", 2, 7101)
	h.staysGuarded(7100)
	h.reload("upgraded", "--upgrade")

	h.launchServer()
	h.holds("a-1.n1", "b-1.n1")
	time.Sleep(3 * time.Second) // in which an agent frees the claims of a process that is gone
	for i, c := range h.holds("a-1.n1", "b-1.n1") {
		if c.UID != before[i].UID {
			t.Errorf("%s was made anew", c.Name)
		}
	}
	h.hasStarted(3)
}

func TestAHostThatHasCrashedKeepsItsClaims(t *testing.T) {
	t.Parallel()
	h, _ := joinedHost(t)
	before := h.holds("a-1.n1", "b-1.n1")
	h.Kill()
	h.write(h.workloads("b"))
	h.launch()
	h.run("b", 1, 7101)
	if h.holds("b-1.n1")[0].UID != before[1].UID {
		t.Error("the claim was made anew")
	}
}

func TestAHostStartsNothingOnNumbersThatItHasReleased(t *testing.T) {
	t.Parallel()
	h, server := joinedHost(t)
	h.Stop()
	h.holds()
	server.Kill()
	h.launch()
	h.Await(`(?s)Berth is up.*cannot restart the program.*cannot restart the program`)
	h.hasStarted(0)
	h.launchServer()
	h.holds("a-1.n1", "b-1.n1")
	h.run("a", 1, 7100)
}

func TestAHostStartsNothingThatItsKernelDoesNotGuard(t *testing.T) {
	t.Parallel()
	h, server := joinedHost(t)
	server.Kill()
	h.node.Run(h.berth, "firewall", "open", "7100")
	must(t, syscall.Kill(h.run("a", 1, 7100), syscall.SIGKILL))
	h.Await("not enforced: an operator has opened 7100")
	h.hasStarted(2)
	h.node.Run(h.berth, "firewall", "open", "--for", "0")
	h.run("a", 2, 7100)
	h.closed(h.outside, "udp 198.51.100.1:7100")
}

func TestOnlyTheWorkloadWhoseNumberIsTakenMoves(t *testing.T) {
	t.Parallel()
	h, server := joinedHost(t)
	h.holds("a-1.n1", "b-1.n1")
	h.reboot()
	h.release("a-1.n1")
	h.release("b-1.n1")
	h.put(claim("squatter", "", api.Port{HostPort: 7100, Protocol: api.UDP}))
	server.Stop()
	h.launch()
	h.run("a", 1, 7100)
	h.run("b", 1, 7101)
	h.launchServer()
	h.run("a", 2, 7102)
	h.holds("a-1.n1", "b-1.n1")
	h.answers(h.office, "node", "udp 10.1.0.1:7101", "udp 10.1.0.1:7102")
	h.hasStarted(3)
}

func TestServersThatHangStallNoHost(t *testing.T) {
	t.Parallel()
	h, server := joinedHost(t)
	server.Signal(syscall.SIGSTOP)
	const limit = 12 * time.Second // less than one call's own patience
	h.within(limit, "a restart", func() {
		must(t, syscall.Kill(h.run("a", 1, 7100), syscall.SIGKILL))
		h.run("a", 2, 7100)
	})
	h.write(h.workloads("a", "b", "c"))
	h.within(limit, "a refusal", func() { h.reload("c-1.n1 needs a new claim.*Nothing was changed") })
	h.write(strings.Replace(h.workloads("a"), "{name: a,", "{name: a, env: {A: b},", 1))
	h.within(limit, "a reload", func() { h.reload("stop b-1.n1\nrestart a-1.n1: env changed\nerror: <nil>") })
	h.run("a", 3, 7100)
	server.Signal(syscall.SIGCONT)
	h.holds("a-1.n1")

	server.Kill()
	h.within(limit, "the stop", func() { h.Stop() })
	h.launch()
	h.run("a", 1, 7100)
	h.answers(h.office, "node", "udp 10.1.0.1:7100")
}

func TestRangesBelongToTheCluster(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	policy := func(ports string) string {
		return `sources: {office: [10.1.0.0/24], vpn: {interface: wg0}, list: {file: ` + d.file("list", "10.9.0.0/16\n") + `}}
services: [{name: a, allowFrom: [y, x]}]
ranges: [{name: tools, ports: ` + ports + `, allow: [office, vpn, list]}]
`
	}
	hasPorts := func(want string) {
		t.Helper()
		r, err := d.api.Range(t.Context(), "tools")
		if must(t, err); r.Ports.String() != want {
			t.Fatalf("the range has %s, not %s", r.Ports, want)
		}
	}
	// They share a network namespace, so they have no firewall, and their workloads bind nothing.
	const games = `workloads: [{name: a, command: [sh, -c, "echo pid $$ port $PORT; exec sleep 600"], ports: ["p,range=tools,allow=office"]}]`
	first := d.newFirstHost("--firewall=false", "--cluster")
	first.write(policy("7100-7199") + games)
	first.launch()
	first.holds("a-1")

	second, third := d.newClusterHost("n2", "--firewall=false", d.join()), d.newClusterHost("n3", "--firewall=false", d.join())
	second.write(policy("7100-7150") + games)
	second.launch()
	if second.Wait() != 1 || !regexp.MustCompile(`differs from the cluster in range tools\. .*take them out.*berth apply`).MatchString(second.Output()) {
		t.Fatalf("a file with other ranges gave:\n%s", second.Output())
	}
	second.write(policy("7100-7199") + games)
	second.launch()
	third.write(games)
	third.launch()
	if a, b := second.holds("a-1.n2")[0], third.holds("a-1.n3")[0]; a.Service != "a" || b.Service != "a" {
		t.Errorf("the services are %q and %q", a.Service, b.Service)
	}
	third.write(strings.Replace(games, "name: a,", "name: a, count: 2,", 1))
	third.reload("start a-2.n3\nerror: <nil>")
	third.write(strings.Replace(games, "range=tools", "range=other", 1))
	third.reload(`n3.yaml:1: .*"other".*Nothing was changed`)
	third.write(policy("7100-7150") + games)
	third.reload("differs from the cluster in range tools.*Nothing was changed")
	third.write("trustedProxies: [10.1.0.5]\n" + games)
	third.reload("trustedProxies, which belong to the cluster.*Nothing was changed")

	// An admin's change outlasts the hosts' reloads and restarts.
	d.node.Run(d.berth, "apply", "-f", d.file("admin.yaml", strings.Replace(policy("7100-7299"), "[y, x]", "[y]", 1)))
	for _, h := range []*clusterHost{first, second} {
		h.reload("Nothing differs.*error: <nil>")
		h.Await("the cluster has changed range tools, service a since")
		h.Stop()
		h.launch()
		h.Await("the cluster has changed range tools, service a since")
		h.run("a", 1, 7100)
		hasPorts("7100-7299")
	}
	first.write(policy("7100-7399") + games)
	first.reload("range tools: .*error: <nil>")
	hasPorts("7100-7399")
	const signIn = "trustedProxies: [10.1.0.5]\nsignIn: {issuer: 'https://id.example', url: 'https://berth.example', clientID: b, groups: [{name: g, role: reader}]}\n"
	for _, step := range [][2]string{{signIn, "created"}, {"", "removed"}} {
		first.write(step[0] + policy("7100-7399") + games)
		first.reload("signIn: " + step[1] + ".*trustedProxies: " + step[1] + ".*error: <nil>")
		if info, err := d.api.Apply(t.Context(), api.Apply{RemoveSignIn: true, DryRun: true}); err != nil || (len(info.Settings) == 0) != (step[0] == "") {
			t.Errorf("once signIn is %s, removing it would change %v, %v", step[1], info.Settings, err)
		}
	}
	first.write(games)
	first.reload("Nothing differs.*error: <nil>")
	hasPorts("7100-7399")
	third.holds("a-1.n3", "a-2.n3")
	third.hasStarted(2)
}

func TestAWorkloadDoesNotWaitForASidecarThatWaitsForTheServers(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	server := d.startCluster()
	h := d.newClusterHost("n1", d.join())
	h.write(strings.Replace(h.workloads("a"), `protocol=udp"]`, `protocol=udp", "q,range=tools"], sidecar: {range: tools}`, 1))
	h.launch()
	h.run("a", 1, 7100)
	server.Kill()
	h.reboot()
	h.launch()
	h.run("a", 1, 7100)
	h.launchServer()
	ports := h.holds("a-1.n1")[0].Ports
	port := ports[slices.IndexFunc(ports, func(p api.Port) bool { return p.Sidecar })]
	lab.Eventually(t, "the sidecar to listen", func() error {
		conn, err := h.office.Dial(t.Context(), "tcp", fmt.Sprint("10.1.0.1:", port.HostPort))
		if err == nil {
			_ = conn.Close()
		}
		return err
	})
	h.hasStarted(1)
}

func TestASingleHostBecomesTheFirstOfACluster(t *testing.T) {
	d := newDeployment(t)
	h := d.newFirstHost()
	h.write(officeOnly + h.workloads("a"))
	h.launch()
	h.run("a", 1, 7100)
	before := h.holds("a-1")[0]
	t.Setenv("BERTH_RUN_DIR", h.runDir)
	doctorFinds := func(want string) {
		t.Helper()
		lab.Eventually(t, "doctor to find "+want, func() error {
			findings, skipped := up.Examine(t.Context(), "n1")
			var codes []string
			for _, f := range findings {
				codes = append(codes, f.Code)
			}
			if got := strings.Join(append(codes, skipped...), " "); got != want {
				return fmt.Errorf("it finds %q", got)
			}
			return nil
		})
	}

	d.node.Run("env", "BERTH_RUN_DIR="+h.runDir, h.berth, "up", "--cluster")
	h.reload("Nothing differs")
	h.hasStarted(1)
	doctorFinds("")
	d.putRanges(newRange("tools", 7100, 7299, "10.1.0.0/24"))
	doctorFinds("file_outdated")

	// A change that it finds while there is no quorum waits for one.
	second := []string{"server", "--data", filepath.Join(d.dir, "second"), "--cluster-address", node4 + ":4792",
		"--listen", "127.0.0.1:4790", "--xds-listen", "off", "--dns-listen", "off", d.join("--as", "server")}
	server := d.node.Start(d.berth, second...)
	server.Await("msg=ready")
	server.Kill()
	h.reboot()
	h.write(strings.Replace(officeOnly, "10.1.0.0/24", "any", 1) + h.workloads("a"))
	h.launch()
	h.run("a", 1, 7100)
	doctorFinds("file_not_applied")
	h.closed(h.outside, "udp 198.51.100.1:7100")
	d.node.Start(d.berth, second...)
	doctorFinds("")
	h.answers(h.outside, "node", "udp 198.51.100.1:7100")
	if h.holds("a-1")[0].UID != before.UID {
		t.Error("the claim was made anew")
	}
	h.hasStarted(1)
}
