//go:build e2e && linux

package install_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

// commands returns the lines of a page's sh blocks, without their comments.
func commands(t *testing.T, page string) (lines []string) {
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(read(t, lab.Root(t), page), -1) {
		for line := range strings.Lines(strings.ReplaceAll(block[1], "\\\n", "")) {
			if line, _, _ = strings.Cut(line, " # "); strings.TrimSpace(line) != "" {
				lines = append(lines, strings.TrimSpace(line))
			}
		}
	}
	return lines
}

// outcome is what a command of the manual must lead to.
type outcome struct {
	prefix string
	// prints must appear in the output of the command, or if there is one, of check.
	prints, check string
	// stays is set for a command that keeps running.
	stays bool
}

func outcomes() []outcome {
	return []outcome{
		{prefix: "go run ./cmd/berth up", stays: true, prints: `(?s)Berth is up.*arena-1 +game +\S+:7000 +udp +game +anyone`},
		{prefix: `env "PATH=$PATH" berth up`, stays: true, prints: `(?s)arena-1 +game +\S+:7000 +udp +game +anyone.*The firewall is on`},
		{prefix: "go install ./cmd/berth", check: "berth version", prints: "^berth "},
		{prefix: "berth services arena", prints: `:7001 +arena-2`},
		{prefix: "berth claims", prints: `arena-1 .*7000/udp`},
		{prefix: "berth explain", prints: `does not allow this source`},
		{prefix: "berth plan", prints: `duel +game +udp +dynamic +1 of 7000-7099`},
		{prefix: "curl http://127.0.0.1:7100/", prints: `.`},
		{prefix: "berth run --port game", stays: true, check: "berth claims --service go", prints: `7002/udp`},
		{prefix: "berth run --service web", stays: true, check: "berth services web", prints: `http .*7200`},
		{prefix: "berth run --from", stays: true, check: "berth claims --service duel", prints: `status +71\d\d/tcp`},
	}
}

// TestTheManualsCommands runs each command in order, from the repository's root.
func TestTheManualsCommands(t *testing.T) {
	for _, page := range []string{"README.md", "docs/plain-host.md"} {
		t.Run(filepath.Base(page), func(t *testing.T) {
			h, home := newSite(t).node, t.TempDir()
			h.Route("0.0.0.0/0", "10.1.0.2")
			h.Env = append(h.Env, "XDG_STATE_HOME="+t.TempDir(), "GOBIN="+home, "PATH="+home+":"+os.Getenv("PATH"))
			lines := commands(t, page)
			if len(lines) < 2 {
				t.Fatalf("found only %q", lines)
			}
			var up *lab.Process
			for _, line := range lines {
				line = strings.TrimPrefix(line, "sudo ") // the test is root
				if !strings.Contains(line, "berth up") {
					follow(t, h, line)
					continue
				}
				if up != nil {
					must(t, syscall.Kill(-up.PID(), syscall.SIGINT)) // as Ctrl-C does, since go run passes nothing on
					up.Wait()
				}
				up = follow(t, h, line)
			}
		})
	}
}

// follow runs a command, and returns its process if it awaited the output of one that stays.
func follow(t *testing.T, h *lab.Host, line string) *lab.Process {
	if strings.HasPrefix(line, "go test") || strings.HasPrefix(line, "make e2e") {
		// This test is itself part of these, so it is enough that CI runs them.
		if !strings.Contains(read(t, lab.Root(t), ".ci/run"), line+"\n") {
			t.Errorf("CI does not run %q", line)
		}
		return nil
	}
	shell := func(line string) []string { return []string{"-c", fmt.Sprintf("cd %q && exec %s", lab.Root(t), line)} }
	for _, o := range outcomes() {
		if !strings.HasPrefix(line, o.prefix) {
			continue
		}
		switch {
		case o.stays && o.check == "":
			cmd := h.Command("bash", shell(line)...)
			cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			p := h.StartCmd(cmd)
			p.Await(o.prints)
			return p
		case o.stays:
			h.Start("bash", shell(line)...)
		case o.check != "":
			h.Run("bash", shell(line)...)
		default:
			o.check = line
		}
		lab.Eventually(t, line, func() error {
			if out, err := h.Output("bash", shell(o.check)...); err != nil || !regexp.MustCompile(o.prints).MatchString(out) {
				return fmt.Errorf("%s printed %q, not %s: %w", o.check, out, o.prints, err)
			}
			return nil
		})
		return nil
	}
	t.Errorf("add to this test what %q must lead to", line)
	return nil
}
