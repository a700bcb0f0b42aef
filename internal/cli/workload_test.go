package cli_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/proc"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// These tests need signals and process ids, which scripts do not have.

func berthCommand(t *testing.T, server string, args ...string) *exec.Cmd {
	cmd := exec.Command("berth", args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "BERTH_SERVER=" + server, "BERTH_RUN_DIR=" + t.TempDir()}
	return cmd
}

func hostServer(t *testing.T) *servertest.Server {
	s := servertest.StartWith(t, servertest.Options{Node: "n1"})
	s.AddNode(t, "n1", "127.0.0.1")
	s.AddRange(t, "default", "18240-18279", api.AnySource)
	return s
}

func runScript(t *testing.T, s *servertest.Server, script string, flags ...string) *exec.Cmd {
	return berthCommand(t, s.URL, append(append([]string{"run", "--name", "web", "--port", "http"}, flags...), "--", "sh", "-c", script)...)
}

func identify(t *testing.T, pid string) api.Process {
	n, _ := strconv.Atoi(pid)
	p, err := proc.Identify(n)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func awaitGone(t *testing.T, p api.Process) {
	t.Helper()
	lab.Eventually(t, "the process ends", func() error {
		if !proc.Gone(p) {
			return errors.New("it lives")
		}
		return nil
	})
}

const waitForSignals = "while :; do sleep 0.05; done"

func TestRunPassesSignalsOnAndWithdrawsFirst(t *testing.T) {
	s := hostServer(t)
	p := lab.Start(t, runScript(t, s, `trap 'berth services web' HUP; trap 'berth services web; exit 3' TERM; echo started; `+waitForSignals))
	p.Await("started")
	p.Signal(syscall.SIGHUP)
	p.Await(`web +http +tcp +127.0.0.1:182`)
	if status := p.Stop(); status != 3 || !strings.Contains(p.Output(), "none ready") {
		t.Errorf("status %d, output:\n%s", status, p.Output())
	}
	if _, err := s.Client.Claim(t.Context(), "web"); api.CodeOf(err) != api.CodeNotFound {
		t.Errorf("the claim was not released: %v", err)
	}
}

func TestRunLeavesNothingOnItsPorts(t *testing.T) {
	s := hostServer(t)
	killed := lab.Start(t, runScript(t, s, `sleep 1000 & sleep 0.2; echo "port $PORT pid $!"; wait`))
	first := killed.Await(`port (\d+) pid (\d+)`)
	grandchild := identify(t, first[2])
	killed.Kill()
	awaitGone(t, grandchild)

	// No agent runs here, so the next run must take the name over itself.
	next := lab.Start(t, runScript(t, s, `trap 'exit 0' USR1; (trap '' TERM; exec sleep 1000) & echo "port $PORT pid $!"; wait`, "--stop-timeout", "50ms"))
	second := next.Await(`port (\d+) pid (\d+)`)
	if second[1] != first[1] {
		t.Errorf("the name had port %s, and now has %s", first[1], second[1])
	}
	grandchild = identify(t, second[2])
	next.Signal(syscall.SIGUSR1)
	if status := next.Wait(); status != 0 {
		t.Errorf("status %d", status)
	}
	awaitGone(t, grandchild)
}

func TestUpRestartsWorkloadsAndSurvivesItsOwnCrash(t *testing.T) {
	dir := t.TempDir()
	up := func(count int) (*lab.Process, *client.Client) {
		file := filepath.Join(dir, "berth.yaml")
		text := fmt.Sprintf(`
ranges: [{name: default, ports: 18280-18299, allow: [10.1.0.0/24]}]
workloads:
  - name: w
    count: %d
    env: {AT: "${BERTH_ADDR_P}"}
    command: [sh, -c, 'trap "echo bye; exit" TERM; echo "at $AT pid $$ in $(ls *.yaml)"; %s']
    ports: [{name: p}]`, count, waitForSignals)
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		p := lab.Start(t, berthCommand(t, "", "up", "--firewall=false", "-f", file, "--data", filepath.Join(dir, "state"), "--address", "127.0.0.1",
			"--listen", "127.0.0.1:0", "--xds-listen", "127.0.0.1:0", "--dns-listen", "127.0.0.1:0"))
		berth, err := client.New(client.Config{Servers: []string{p.Await(`the API are at (\S+)`)[1]}})
		if err != nil {
			t.Fatal(err)
		}
		return p, berth
	}
	p, _ := up(3)
	p.Await("The firewall is OFF, so ALLOWED is not enforced")
	address := p.Await(`w-2 +p +(\S+) +tcp +default +10.1.0.0/24`)[1]
	started := `w-2 \| at ` + address + ` pid (\d+) in berth.yaml`
	if err := syscall.Kill(identify(t, p.Await(started)[1]).PID, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	restarted := identify(t, p.Await(`(?s)restarting it.*` + started)[1])
	p.Kill()
	awaitGone(t, restarted)

	p, berth := up(2)
	p.Await(started)
	if claims, err := berth.Claims(t.Context(), api.ClaimFilter{}); err != nil || len(claims) != 2 {
		t.Errorf("want the claims of two copies, got %v, %v", claims, err)
	}
	p.Signal(os.Interrupt)
	if status := p.Wait(); status != 0 || !strings.Contains(p.Output(), "w-2 | bye") {
		t.Errorf("status %d, output:\n%s", status, p.Output())
	}
}

func TestRunSkipsAStrangersPort(t *testing.T) {
	s := hostServer(t)
	stranger, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = stranger.Close() }()
	s.AddRange(t, "mixed", fmt.Sprintf("%d,65001", stranger.Addr().(*net.TCPAddr).Port), api.AnySource)
	// The second would get the stranger's number, rather than one that is cooling.
	for range 2 {
		out, err := berthCommand(t, s.URL, "run", "--port", "p,range=mixed", "echo", "${BERTH_PORT_P}").Output()
		if err != nil || string(out) != "65001\n" {
			t.Fatalf("got %q, %v", out, err)
		}
	}
}
