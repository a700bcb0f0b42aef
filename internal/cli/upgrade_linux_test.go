package cli_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/proc"
	"github.com/berth/berth/internal/node/up"
	"github.com/berth/berth/internal/testkit/lab"
)

// installedUp is a berth up that runs from a file which the test can replace.
type installedUp struct {
	upHost
	*lab.Process
	program, server string
	api             *client.Client
}

// idler says its process id, and ends with status 7 on SIGUSR1.
const idler = `{name: w, ports: [p], command: [sh, -c, "trap 'exit 7' USR1; trap 'echo told to stop; exit' TERM; echo pid $$; while :; do sleep 0.05; done"]}`

func startInstalled(t *testing.T, workloads string) *installedUp {
	u := &installedUp{upHost: newUpHost(t), server: lab.FreeAddress(t).String()}
	u.program = filepath.Join(u.dir, "berth")
	u.install(u.release(), 0o755)
	u.workloads(workloads)
	cmd := exec.Command(u.program, "up", "--firewall=false", "-f", "berth.yaml", "--data", "state", "--address", "127.0.0.1", "--listen", u.server, "--xds-listen", "off", "--dns-listen", "off")
	cmd.Dir, cmd.Env = u.dir, []string{"PATH=" + os.Getenv("PATH"), "BERTH_RUN_DIR=" + u.dir}
	u.Process = lab.Start(t, cmd)
	u.Await("Berth is up")
	var err error
	u.api, err = client.New(client.Config{Servers: []string{u.server}})
	u.must(err)
	return u
}

func (u *installedUp) release() []byte {
	program, err := os.ReadFile("/proc/self/exe")
	u.must(err)
	return program
}

// install replaces the file as a package manager does.
func (u *installedUp) install(program []byte, mode os.FileMode) {
	u.write("berth.new", string(program), mode)
	u.must(os.Rename(u.program+".new", u.program))
}

func (u *installedUp) upgrade() {
	u.t.Helper()
	u.expect(u.start("reload", "--upgrade"), 0, `upgraded berth up from \S+ to \S+ \(`+u.program)
}

// run returns the process of the idler's nth run.
func (u *installedUp) run(n int) api.Process {
	u.t.Helper()
	pid, err := strconv.Atoi(u.Await(fmt.Sprintf(`(?s)(?:.*?w-1 +\| pid (\d+)\n){%d}`, n))[1])
	u.must(err)
	p, err := proc.Identify(pid)
	u.must(err)
	return p
}

func (u *installedUp) stillRuns(p api.Process) {
	u.t.Helper()
	if proc.Gone(p) {
		u.t.Fatal("the workload has ended")
	}
}

func (u *installedUp) awaitGone(p api.Process) {
	u.t.Helper()
	lab.Eventually(u.t, "the workload to end", func() error {
		if !proc.Gone(p) {
			return errors.New("it runs")
		}
		return nil
	})
}

func (u *installedUp) claim(name string) api.Claim {
	u.t.Helper()
	c, err := u.api.Claim(u.t.Context(), name)
	u.must(err)
	return c
}

func (u *installedUp) descriptors(pid int) []os.DirEntry {
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	u.must(err)
	return open
}

func TestAnUpgradedUpSupervisesTheSameWorkloads(t *testing.T) {
	u := startInstalled(t, idler)
	first, before := u.run(1), u.claim("w-1")
	usual := len(u.descriptors(first.PID))
	u.install(u.release(), 0o755)
	u.expect(u.start("doctor", "--server", u.server), 0, `no longer the program at .*program_replaced`)
	u.expect(u.start("reload", "--upgrade", "--dry-run"), 0, "would upgrade berth up from")
	u.expect(u.start("doctor", "--server", u.server), 0, `program_replaced`)
	u.upgrade()
	if doctor := u.start("doctor", "--server", u.server); doctor.Wait() != 0 || strings.Contains(doctor.Output(), "program_replaced") {
		t.Errorf("after the upgrade, doctor says:\n%s", doctor.Output())
	}
	u.stillRuns(first)
	u.expect(u.start("reload"), 0, "Nothing differs")

	u.must(syscall.Kill(first.PID, syscall.SIGUSR1))
	u.Await(`the program ended.*status=7`)
	second := u.run(2)
	again := u.start("reload", "--upgrade", "-o", "json")
	u.expect(again, 0, "")
	var done up.Reloaded
	u.must(json.Unmarshal([]byte(again.Output()), &done))
	if done.Upgrade == nil || done.Upgrade.From == "" || done.Upgrade.To == "" || done.Upgrade.Program != u.program {
		t.Errorf("the report is %s", again.Output())
	}
	u.stillRuns(second)
	if after := u.claim("w-1"); after.UID != before.UID || !after.IsReady() {
		t.Errorf("the claim was %+v, and is %+v", before, after)
	}

	u.workloads(idler + `, {name: x, ports: [p], command: [sh, -c, "echo started $$ [$BERTH_HANDOVER]; exec sleep 1000"]}`)
	u.expect(u.start("reload"), 0, "^(warning: .*\n)*start x-1\n$")
	pid, _ := strconv.Atoi(u.Await(`x-1 \| started (\d+) \[\]`)[1])
	lab.Eventually(t, "a new workload to have no more descriptors than the first had", func() error {
		if open := u.descriptors(pid); len(open) > usual {
			return fmt.Errorf("it has %v", open)
		}
		return nil
	})
	u.Signal(syscall.SIGINT)
	u.expect(u.Process, 0, `w-1 \| told to stop`)
	if _, err := os.Stat(filepath.Join(u.dir, "up.sock")); err == nil {
		t.Error("the socket is left behind")
	}
}

func TestAKilledUpLeavesNoWorkloadAfterAnUpgrade(t *testing.T) {
	u := startInstalled(t, idler)
	workload := u.run(1)
	u.upgrade()
	u.stillRuns(workload)
	u.Kill()
	u.awaitGone(workload)
}

func TestASignalToStopIsNotLostInAnUpgrade(t *testing.T) {
	u := startInstalled(t, idler)
	workload := u.run(1)
	reload := u.start("reload", "--upgrade")
	u.Await("msg=upgrading")
	u.Stop()
	reload.Wait()
	u.awaitGone(workload)
}

func TestAnUpgradeLosesNoLineAndNoStatus(t *testing.T) {
	// Each line is written in two parts, so that most upgrades fall within one.
	u := startInstalled(t, `{name: count, ports: [p], command: [sh, -c, "i=0; while printf 'line '; do sleep 0.002; echo $((i+=1)); done"]},
		{name: brief, count: 3, ports: [p], command: [sh, -c, "sleep 0.3; exit 9"]}`)
	for range 4 {
		u.upgrade()
	}
	u.Stop()
	lines := regexp.MustCompile(`(?m)^count-1 \| (.*)$`).FindAllStringSubmatch(u.Output(), -1)
	if len(lines) < 20 {
		t.Fatalf("there are only %d lines", len(lines))
	}
	for i, line := range lines[:len(lines)-1] { // the stop may cut the last one short
		if want := fmt.Sprint("line ", i+1); line[1] != want {
			t.Fatalf("got %q, want %q", line[1], want)
		}
	}
	ends := regexp.MustCompile(`the program ended.* status=(\S+)`).FindAllStringSubmatch(u.Output(), -1)
	if len(ends) == 0 || slices.ContainsFunc(ends, func(end []string) bool { return end[1] != "9" }) {
		t.Errorf("the programs ended with %q", ends)
	}
}

func TestAnUpgradeKeepsReadinessAndStartsSidecars(t *testing.T) {
	u := startInstalled(t, "")
	u.write("berth.yaml", `ranges: [{name: default, ports: 18440-18449}]
workloads:
- {name: w, ports: [a, b], command: [sleep, "1000"], sidecar: {range: default}, checks: [{type: tcp, port: a, interval: 50ms}, {type: tcp, port: b, interval: 50ms}]}`, 0o644)
	u.expect(u.start("reload"), 0, "start w-1")
	var listeners []net.Listener
	ports := u.claim("w-1").Ports
	for _, p := range ports[:2] {
		l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", p.HostPort))
		u.must(err)
		defer func() { _ = l.Close() }()
		listeners = append(listeners, l)
	}
	isReady := func(want bool) {
		t.Helper()
		lab.Eventually(t, "the claim's readiness", func() error {
			if u.claim("w-1").IsReady() != want {
				return fmt.Errorf("it is not %t", want)
			}
			return nil
		})
	}
	isReady(true)
	u.upgrade()
	sidecar, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", ports[2].HostPort))
	u.must(err)
	u.must(sidecar.Close())
	if !u.claim("w-1").IsReady() || strings.Count(u.Output(), "msg=ready") != 1 {
		t.Error("the claim had to become ready again")
	}
	u.must(listeners[1].Close())
	isReady(false)
}

func TestTheOldProgramGoesOnIfTheNewOneCannotStart(t *testing.T) {
	u := startInstalled(t, idler)
	workload, release := u.run(1), u.release()
	refused := func(why string) {
		t.Helper()
		u.expect(u.start("reload", "--upgrade"), 1, u.program+" cannot take over: .*"+why+".*\nberth .* goes on")
		u.stillRuns(workload)
	}
	for why, script := range map[string]string{
		"does not answer as Berth does": "echo hello",
		"too old":                       `for last; do :; done; echo "berth: unknown flag: $last" >&2; exit 2`,
		"in another way":                `echo '{"version": "v9", "handoverFormat": 99}'`,
		// This one passes the trial, and is gone when it is to run.
		"no such file": `echo '{"version": "v9", "handoverFormat": 1}'; rm "$0"`,
	} {
		u.install([]byte("#!/bin/sh\n"+script), 0o755)
		refused(why)
	}
	u.install(release[:100], 0o755)
	refused("exec format error")
	u.install(release[:len(release)/4], 0o755)
	refused("")
	u.install(release, 0o644)
	refused("permission denied")
	u.must(os.Chmod(u.program, 0o755))
	u.write("berth.yaml", "rangez: []", 0o644)
	refused(`berth.yaml:1: unknown key`)
	u.workloads(idler)

	t.Setenv("BERTH_RUN_DIR", u.dir)
	for flag, why := range map[string]string{"--nonsense": "unknown flag: --nonsense", "--data=berth.yaml/state": "making the data directory"} {
		done, err := up.Reload(t.Context(), up.ReloadOptions{AddArgs: []string{flag}})
		if u.must(err); !strings.Contains(done.Error, why) || done.Upgrade != nil {
			t.Errorf("with %s, got %+v", flag, done)
		}
	}
	u.stillRuns(workload)
	if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", u.PID())); string(name) != "berth\n" {
		t.Errorf("the process is now called %q", name)
	}
	u.must(syscall.Kill(workload.PID, syscall.SIGUSR1))
	workload = u.run(2)
	done, err := up.Reload(t.Context(), up.ReloadOptions{AddArgs: []string{"--label", "added=a b&c"}})
	u.must(err)
	nodes, err := u.api.Nodes(t.Context())
	if u.must(err); done.Error != "" || nodes[0].Labels["added"] != "a b&c" {
		t.Errorf("got %+v, and the node %+v", done, nodes[0])
	}
	u.stillRuns(workload)
}

func TestAnUpgradeLeavesAnEditedFileToTheNextReload(t *testing.T) {
	u := startInstalled(t, idler)
	workload := u.run(1)
	u.write("berth.yaml", "ranges: [{name: default, ports: 18450-18459}]", 0o644)
	u.expect(u.start("reload", "--upgrade"), 0, "(?s)differ.*run berth reload.*upgraded")
	u.stillRuns(workload)
	u.expect(u.start("reload"), 0, "(?s)stop w-1.*range default: ")
}

func TestAnUpgradeSaysIfNoUpCanMakeIt(t *testing.T) {
	h := newUpHost(t)
	t.Setenv("BERTH_RUN_DIR", h.dir)
	if _, err := up.Reload(t.Context(), up.ReloadOptions{Upgrade: true}); !errors.Is(err, up.ErrNotRunning) {
		t.Errorf("with no berth up, got %v", err)
	}
	socket, err := net.Listen("unix", filepath.Join(h.dir, "up.sock"))
	h.must(err)
	defer func() { _ = socket.Close() }()
	routes := http.NewServeMux()
	routes.HandleFunc("POST /reload", func(http.ResponseWriter, *http.Request) { t.Error("the old program would reload its file") })
	go func() { _ = http.Serve(socket, routes) }()
	h.expect(h.start("reload", "--upgrade"), 1, "too old.*systemctl restart berth")
}
