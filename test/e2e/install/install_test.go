//go:build e2e && linux

// Package install_test installs Berth as users do, and follows the manual.
package install_test

import (
	"context"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(data)
}

// sh runs a command line in a directory, and returns what it printed.
func sh(t *testing.T, dir, line string) string {
	t.Helper()
	cmd := exec.Command("bash", "-euc", line)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", line, err, out)
	}
	return string(out)
}

const ranges = `ranges:
  - {name: game, ports: 7000-7099, allow: [any]}
  - {name: tools, ports: 7100-7199, allow: [10.1.0.0/24]}
`

// site is a node at 10.1.0.1 and 198.51.100.1, with a neighbour on each side.
type site struct{ node, office, outside *lab.Host }

func newSite(t *testing.T) site {
	s := site{lab.NewHost(t, "node"), lab.NewHost(t, "office"), lab.NewHost(t, "outside")}
	for neighbour, network := range map[*lab.Host]string{s.office: "10.1.0.", s.outside: "198.51.100."} {
		segment := lab.NewNetwork(t)
		segment.Join(s.node, network+"1/24")
		segment.Join(neighbour, network+"2/24")
	}
	return s
}

func reach(from *lab.Host, address string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 500*time.Millisecond)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return conn.Close()
}

// mainJob runs a workload with a public and a private port, outside the
// checkout, on a node whose server and agent are up.
func (s site) mainJob(t *testing.T, berth string, flags ...string) {
	t.Helper()
	args := append([]string{"run", "--port", "game,range=game", "--port", "status,range=tools"}, flags...)
	cmd := s.node.Command(berth, append(args, "--", lab.Peer(t, "python3"), "-c", `
import os, signal, socket
held = [socket.create_server(("", int(os.environ["BERTH_PORT_" + name]))) for name in ("GAME", "STATUS")]
signal.pause()`)...)
	cmd.Dir = t.TempDir()
	s.node.StartCmd(cmd)
	lab.Eventually(t, "the office reaches the private port", func() error { return reach(s.office, "10.1.0.1:7100") })
	lab.Eventually(t, "the outside reaches the public port", func() error { return reach(s.outside, "198.51.100.1:7000") })
	if reach(s.outside, "198.51.100.1:7100") == nil {
		t.Error("the outside reaches the private port")
	}
}

// startUnit runs a unit's command as far as is possible without systemd: with
// its options and capabilities, and with its paths moved below root.
func startUnit(t *testing.T, h *lab.Host, root, name string) *lab.Process {
	unit := read(t, root, "lib/systemd/system", name)
	setting := func(text, key string) (string, bool) {
		match := regexp.MustCompile(`(?m)^` + key + `=(.*)$`).FindStringSubmatch(text)
		if match == nil {
			return "", false
		}
		return match[1], true
	}
	command, _ := setting(unit, "ExecStart")
	if file, ok := setting(unit, "EnvironmentFile"); ok {
		options, _ := setting(read(t, root, file), "OPTIONS")
		command = strings.ReplaceAll(command, "$OPTIONS", options)
	}
	args := strings.Fields(strings.ReplaceAll(" "+command, " /", " "+root+"/"))
	if name == "berth-agent.service" {
		args = append(args, "--data", root+"/var/lib/berth/agent", "--node", "n1", "--address", "10.1.0.1")
	}
	if capabilities, ok := setting(unit, "CapabilityBoundingSet"); ok {
		args = append([]string{lab.Peer(t, "setpriv"), "--no-new-privs", "--bounding-set=-all" + strings.ToLower(strings.NewReplacer("CAP_", ",+", " ", "").Replace(capabilities))}, args...)
	}
	return h.Start(args[0], args[1:]...)
}

func TestTheDebianPackage(t *testing.T) {
	dist, root := t.TempDir(), t.TempDir()
	// One platform, and no -trimpath, so that the build cache serves.
	sh(t, lab.Root(t), fmt.Sprintf("VERSION=v1.2.3 PLATFORMS=linux/%s GO_BUILD_FLAGS= DIST=%s make dist", runtime.GOARCH, dist))
	sh(t, dist, "sha256sum --check SHA256SUMS; tar xf berth_*.tar.gz; berth_*/berth version | grep v1.2.3")
	sh(t, root, "mkdir -p var/lib/dpkg/{info,updates}; touch var/lib/dpkg/status; dpkg --root=$PWD --log=dpkg.log --force-script-chrootless --install "+dist+"/*.deb")
	sh(t, root, "usr/bin/berth-cloud --version | grep v1.2.3; ls etc/berth/cloud.env lib/systemd/system/berth-cloud.service")
	berth := filepath.Join(root, "usr/bin/berth")
	program, err := elf.Open(berth)
	must(t, err)
	if libraries, err := program.ImportedLibraries(); err != nil || len(libraries) > 0 {
		t.Errorf("the program needs %v: %v", libraries, err)
	}
	must(t, program.Close())
	sh(t, root, "bash -n usr/share/bash-completion/completions/berth")
	sh(t, dist, "cd berth_*/; ls docs/plain-host.md man/berth-up.1 completions/berth.{bash,zsh,fish} systemd/berth-{claim@.service,firewall.service,nftables.conf}")
	sh(t, root, "ls usr/share/doc/berth/docs/plain-host.md; man -M usr/share/man berth-run | grep -F 'BERTH_PORT_<NAME>'")
	if complaints := sh(t, root, `mkdir -p units/web.service.d; for u in lib/systemd/system/*.service; do sed "s|=/usr/bin|=$PWD/usr/bin|" $u > units/${u##*/}; done
		printf '[Service]\nExecStart=/bin/true\n' >units/web.service; cp usr/share/doc/berth/berth-claim.conf units/web.service.d; `+
		lab.Peer(t, "systemd-analyze")+" verify --recursive-errors=no units/*.service"); complaints != "" {
		t.Errorf("systemd says of the units:\n%s", complaints)
	}
	must(t, os.WriteFile(root+"/etc/berth/berth.yaml", []byte(ranges), 0o644))

	t.Run("berth.service", func(t *testing.T) {
		s := newSite(t)
		startUnit(t, s.node, root, "berth.service").Await("Berth is up")
		s.mainJob(t, berth, "--token-file", root+"/var/lib/berth/admin.token")
		reload := regexp.MustCompile(`ExecReload=(.*)`).FindStringSubmatch(read(t, root, "lib/systemd/system/berth.service"))[1]
		if out := s.node.Run("sh", "-c", root+reload); !strings.Contains(out, "Nothing differs") {
			t.Errorf("%s printed %q", reload, out)
		}
	})
	t.Run("berth-server.service and berth-agent.service", func(t *testing.T) {
		s, admin := newSite(t), "--token-file="+root+"/var/lib/berth-server/admin.token"
		startUnit(t, s.node, root, "berth-server.service").Await("msg=ready")
		s.node.Run(berth, "apply", "-f", root+"/etc/berth/berth.yaml", admin)
		must(t, os.WriteFile(root+"/etc/berth/agent.token", []byte(s.node.Run(berth, "token", "create", "n1", "--role", "node", "--node", "n1", admin)), 0o600))
		startUnit(t, s.node, root, "berth-agent.service").Await("agent ready")
		s.mainJob(t, berth, admin)
	})
}

func TestGoInstallFromAClone(t *testing.T) {
	s, dir := newSite(t), t.TempDir()
	sh(t, dir, "git clone --quiet file://"+lab.Root(t)+" clone; cd clone; GOBIN=$OLDPWD go install ./cmd/berth; cd ..; rm -rf clone")
	must(t, os.WriteFile(dir+"/berth.yaml", []byte(ranges), 0o644))
	s.node.Start(dir+"/berth", "up", "-f", dir+"/berth.yaml", "--data", dir+"/data", "--firewall").Await("Berth is up")
	s.mainJob(t, dir+"/berth")
}

func TestTheAlertsFireOnMetricsThatExist(t *testing.T) {
	dir, promtool := filepath.Join(lab.Root(t), "deploy/prometheus"), lab.Peer(t, "promtool")
	sh(t, dir, promtool+" check rules alerts.yaml; "+promtool+" test rules alerts_test.yaml")

	h := lab.NewHost(t, "node")
	berth, certs := lab.Build(t, "./cmd/berth"), t.TempDir()
	h.Run(berth, "tls", "init", "--dir", certs)
	file := filepath.Join(t.TempDir(), "berth.yaml")
	sh(t, dir, "echo '{sources: {vpn: {interface: wg0}}, ranges: [{name: admin, ports: 7100, allow: [vpn]}]}' >"+file)
	h.Start(berth, "up", "-f", file, "--data", t.TempDir(), "--tls-cert", certs+"/server.pem", "--tls-key", certs+"/server-key.pem").Await("Berth is up")
	names := regexp.MustCompile(`\bberth_\w+`).FindAllString(read(t, dir, "alerts.yaml"), -1)
	var metrics string
	lab.Eventually(t, "every metric of the alerts is served", func() error {
		metrics = h.Run(lab.Peer(t, "curl"), "-s", "--cacert", certs+"/ca.pem", "https://127.0.0.1:4780/metrics")
		for _, name := range names {
			if !regexp.MustCompile(`(?m)^` + name + `\b`).MatchString(metrics) {
				return fmt.Errorf("no %s", name)
			}
		}
		return nil
	})
	lint := exec.Command(promtool, "check", "metrics")
	lint.Stdin = strings.NewReader(metrics)
	if out, err := lint.CombinedOutput(); err != nil {
		t.Errorf("promtool check metrics: %v\n%s", err, out)
	}
}
