package cli_test

import (
	"bufio"
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/testkit/lab"
)

func openTerminal(t *testing.T) (keyboard, terminal *os.File) {
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skipf("no pseudo-terminals here: %v", err)
	}
	t.Cleanup(func() { _ = keyboard.Close() })
	n, err := unix.IoctlGetInt(int(keyboard.Fd()), unix.TIOCGPTN)
	if err == nil {
		err = unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0)
	}
	if err == nil {
		terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", n), os.O_RDWR|unix.O_NOCTTY, 0)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = terminal.Close() })
	return keyboard, terminal
}

func TestRunInATerminal(t *testing.T) {
	keyboard, terminal := openTerminal(t)
	cmd := runScript(t, hostServer(t), `trap 'berth services web; exit 5' INT; read line; test -t 0 && echo "typed $line"; `+waitForSignals)
	cmd.Stdin, cmd.SysProcAttr = terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	p := lab.Start(t, cmd)
	fmt.Fprint(keyboard, "hello\n")
	p.Await("typed hello")
	fmt.Fprint(keyboard, "\x03") // Ctrl-C
	if status := p.Wait(); status != 5 || strings.Count(p.Output(), "none ready") != 1 {
		t.Errorf("status %d, output:\n%s", status, p.Output())
	}
}

func TestUpInATerminalShowsItsTableFirst(t *testing.T) {
	screen, terminal := openTerminal(t)
	h := newUpHost(t)
	// Starting a container from a workload is worth a warning.
	h.write("docker", "#!/bin/sh\necho running; exec sleep 1000", 0o755)
	h.workloads("{name: w, command: [./docker, run, x], ports: [p]}")
	cmd := berthCommand(t, "", "up", "--firewall=false", "-f", "berth.yaml", "--data", "state", "--listen", "127.0.0.1:0", "--xds-listen", "off", "--dns-listen", "off")
	cmd.Dir, cmd.Stdout, cmd.Stderr = h.dir, terminal, terminal
	up := lab.Start(t, cmd)
	_ = terminal.Close() // so that the screen ends if berth up does
	var shown string
	for lines := bufio.NewScanner(screen); !strings.Contains(shown, "| running") && lines.Scan(); {
		shown += lines.Text() + "\n"
	}
	up.Stop()
	if !regexp.MustCompile(`(?s)^Berth is up[^\n]* web page [^\n]*http://127.0.0.1:.*w-1 +p .*Ctrl-C.*level=WARN[^\n]*container`).MatchString(shown) || strings.Contains(shown, "level=INFO") {
		t.Errorf("the terminal shows:\n%s", shown)
	}
}
