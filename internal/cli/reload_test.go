package cli_test

import (
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

// upHost is a directory that every user may enter, for a berth up and its reloads.
type upHost struct {
	t   *testing.T
	dir string
}

func newUpHost(t *testing.T) upHost {
	dir, err := os.MkdirTemp("", "up") // only its owner may enter the test's own
	h := upHost{t, dir}
	h.must(err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	h.must(os.Chmod(dir, 0o755))
	return h
}

func (h upHost) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h upHost) write(name, text string, mode os.FileMode) {
	path := filepath.Join(h.dir, name)
	h.must(os.WriteFile(path, []byte(text), mode))
	h.must(os.Chmod(path, mode)) // whatever the umask
}

func (h upHost) workloads(list string) {
	h.write("berth.yaml", "ranges: [{name: default, ports: 18440-18449}]\nworkloads: ["+list+"]", 0o644)
}

func (h upHost) start(args ...string) *lab.Process {
	cmd := berthCommand(h.t, "", args...)
	cmd.Dir, cmd.Env = h.dir, append(cmd.Env, "BERTH_RUN_DIR="+h.dir)
	return lab.Start(h.t, cmd)
}

func (h upHost) up() *lab.Process {
	return h.start("up", "--firewall=false", "-f", "berth.yaml", "--data", "state", "--address", "127.0.0.1", "--listen", "127.0.0.1:0", "--xds-listen", "off", "--dns-listen", "off")
}

func (h upHost) expect(p *lab.Process, status int, pattern string) {
	h.t.Helper()
	if got := p.Wait(); got != status || !regexp.MustCompile(pattern).MatchString(p.Output()) {
		h.t.Fatalf("got status %d, want %d and %q:\n%s", got, status, pattern, p.Output())
	}
}

func TestAProgramThatItsUserCannotRunChangesNothing(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can run a program as another user")
	}
	h := newUpHost(t)
	const script = "#!/bin/sh\necho runs\nexec sleep 1000\n"
	h.must(os.Mkdir(filepath.Join(h.dir, "private"), 0o700))
	h.write("private/program", script, 0o755)
	h.write("program", script, 0o755)
	h.write("not-executable", script, 0o744)
	h.write("not-readable", script, 0o711)
	h.write("interpreted", "#!"+h.dir+"/private/program\n", 0o755)
	refused := map[string]string{
		"command: [./not-executable]":       "may not execute ./not-executable",
		"command: [private/program]":        "may not execute private/program",
		"command: [./not-readable]":         "may not read ./not-readable",
		"command: [./interpreted]":          "may not execute /.*/private/program",
		"command: [sleep, 9], dir: private": "may not enter private",
	}
	for keys, why := range refused {
		h.workloads("{name: w, user: nobody, ports: [p], " + keys + "}")
		h.expect(h.start("doctor", "-f", "berth.yaml"), 1, why)
		h.expect(h.up(), 1, `berth.yaml:2: workload "w": user nobody `+why)
	}
	if _, err := os.Stat(filepath.Join(h.dir, "state")); err == nil {
		t.Error("a start that was refused has left state")
	}

	const good = "{name: w, user: nobody, ports: [p], command: [./program]}"
	h.workloads(good)
	h.up().Await(`w-1 \| runs`)
	for keys, why := range refused {
		h.workloads("{name: w, user: nobody, ports: [p], " + keys + "}")
		h.expect(h.start("reload", "--dry-run"), 1, why)
		h.expect(h.start("reload"), 1, why+".*\nNothing was changed")
	}
	h.workloads(good)
	h.expect(h.start("reload"), 0, "Nothing differs")
}

func TestAReloadGivesUpOnAFrozenUpAndIsNotMadeLater(t *testing.T) {
	h := newUpHost(t)
	h.workloads("")
	up := h.up()
	up.Await("Berth is up")
	up.Signal(syscall.SIGSTOP)
	_, err := syscall.Wait4(up.PID(), nil, syscall.WUNTRACED, nil)
	h.must(err)
	h.workloads("{name: w, ports: [p], command: [sleep, 1000]}")
	h.expect(h.start("reload", "--timeout", "200ms"), 1, "no answer within 200ms.*nothing was changed")
	up.Signal(syscall.SIGCONT)
	h.expect(h.start("reload", "--dry-run"), 0, "start w-1")
	h.expect(h.start("reload", "--timeout", "0"), 0, "start w-1")
	h.expect(h.start("reload", "--timeout", "-1s"), 2, "--timeout")
}
