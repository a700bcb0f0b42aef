//go:build e2e && linux

// Package docker_test runs Berth beside Debian's Docker, Podman, ufw and firewalld.
package docker_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// site is a confined host at 10.1.0.1 and 198.51.100.1, with a neighbour on
// each side. None has a route out.
type site struct {
	t                     testing.TB
	host, office, outside *lab.Host
	// dir is where commands run. It is on their PATH, and has berth.
	dir      string
	confined *lab.Process
}

func newSite(t testing.TB) *site {
	lab.Peer(t, "docker-init")
	s := &site{t: t, host: lab.NewHost(t, "host"), office: lab.NewHost(t, "office"), outside: lab.NewHost(t, "outside")}
	s.dir = filepath.Join(t.TempDir(), "shop")
	must(t, os.Mkdir(s.dir, 0o755))
	for neighbour, networks := range map[*lab.Host][2]string{s.office: {"10.1.0.", "fd01::"}, s.outside: {"198.51.100.", "2001:db8::"}} {
		segment := lab.NewNetwork(t)
		segment.Join(s.host, networks[0]+"1/24", networks[1]+"1/64")
		segment.Join(neighbour, networks[0]+"2/24", networks[1]+"2/64")
	}
	for _, pkg := range []string{"./cmd/berth", "./test/peers/echo", "./test/peers/nocgroup"} {
		must(t, os.Symlink(lab.Build(t, pkg), filepath.Join(s.dir, filepath.Base(pkg))))
	}
	// Debian's programs go first: the machine may have a docker or a python3 of its own.
	s.host.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin:" + s.dir, "HOME=/run/home", "XDG_STATE_HOME=/var/lib", "DOCKER_HOST=unix:///run/docker.sock", "DOCKER_CONTEXT="}
	s.confined = s.host.Start(filepath.Join(lab.Root(t), "test/e2e/docker/confine.sh"), "sleep", "infinity")
	s.confined.Await("confined")
	return s
}

func (s *site) command(script string) *exec.Cmd {
	namespaces := fmt.Sprintf("/proc/%d/ns/", s.confined.PID())
	return s.host.Command(lab.Peer(s.t, "nsenter"), "--mount="+namespaces+"mnt", "--pid="+namespaces+"pid_for_children",
		"--uts="+namespaces+"uts", "--ipc="+namespaces+"ipc", "bash", "-eu", "-o", "pipefail", "-c", `cd "$0"`+"\n"+script, s.dir)
}

func (s *site) try(script string) (string, error) { return s.host.OutputCmd(s.command(script)) }

// sh runs a script on the host, and returns what it printed.
func (s *site) sh(script string) string {
	s.t.Helper()
	out, err := s.try(script)
	must(s.t, err)
	return out
}

func (s *site) write(name, text string) {
	must(s.t, os.WriteFile(filepath.Join(s.dir, name), []byte(text), 0o644))
}

// daemon is a program that keeps running on the host.
type daemon struct {
	*lab.Process
	site *site
	pid  string // in the host's own namespace
}

func (s *site) start(line string) daemon {
	p := s.host.StartCmd(s.command(`echo "pid $$"; exec ` + line))
	return daemon{p, s, p.Await(`pid (\d+)\n`)[1]}
}

func (d daemon) end(signal string) {
	d.site.sh("kill -" + signal + " " + d.pid)
	d.Wait()
}

// await waits until what a script prints matches.
func (s *site) await(script, pattern string) {
	s.t.Helper()
	lab.Eventually(s.t, script+" to print "+pattern, func() error {
		out, err := s.try(script)
		if err == nil && !regexp.MustCompile(pattern).MatchString(out) {
			err = fmt.Errorf("it printed:\n%s", out)
		}
		return err
	})
}

func (s *site) startDocker(flags string) daemon {
	s.t.Helper()
	d := s.start("dockerd --storage-driver vfs --exec-opt native.cgroupdriver=cgroupfs --oom-score-adjust 0 --shutdown-timeout 1 " +
		"--add-runtime nocgroup=$PWD/nocgroup --default-runtime nocgroup " + flags)
	d.Await("API listen on")
	return d
}

// installCompose makes Compose 2 a plugin of the docker command. It is copied, since the host has no /opt.
func (s *site) installCompose() {
	s.t.Helper()
	s.host.Run(lab.Peer(s.t, "cp"), lab.Peer(s.t, "docker-compose"), filepath.Join(s.dir, "compose-plugin"))
	s.sh("mkdir -p ~/.docker/cli-plugins; ln -s $PWD/compose-plugin ~/.docker/cli-plugins/docker-compose; docker compose version --short | grep '^2'")
}

// image makes an image that echoes on a port.
func (s *site) image(name string, port int) {
	s.t.Helper()
	s.sh(fmt.Sprintf(`tar -ch echo | docker import --change 'ENTRYPOINT ["/echo"]' --change 'CMD ["%d"]' - %s`, port, name))
}

func (s *site) up(flags string) daemon {
	s.t.Helper()
	d := s.start("berth up -f berth.yaml --firewall --address 10.1.0.1 " + flags)
	d.Await("Berth is up")
	return d
}

// echoes sends a byte to an address such as "udp 10.1.0.1:7000", and expects it back.
func echoes(from *lab.Host, target string, patience time.Duration) error {
	network, address, _ := strings.Cut(target, " ")
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := from.Dial(ctx, network, address)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	err = conn.SetDeadline(time.Now().Add(patience))
	_, writeErr := conn.Write([]byte{1})
	_, readErr := conn.Read(make([]byte, 1))
	return errors.Join(err, writeErr, readErr)
}

const patience = 400 * time.Millisecond

func (s *site) reaches(from *lab.Host, targets ...string) {
	s.t.Helper()
	for _, target := range targets {
		lab.Eventually(s.t, from.Name+" to reach "+target, func() error { return echoes(from, target, patience) })
	}
}

func (s *site) isKeptFrom(from *lab.Host, targets ...string) {
	s.t.Helper()
	for _, target := range targets {
		if echoes(from, target, patience) == nil {
			s.t.Errorf("%s reaches %s", from.Name, target)
		}
	}
}
