//go:build e2e && linux

// Package machine_test runs Berth on a whole machine: the Debian guest of
// scripts/build-guest, with its own kernel and systemd, under QEMU's emulation.
package machine_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/internal/testkit/lab"
)

var hold = flag.Bool("hold", false, "keep each test's guest running at its end, until Ctrl-C")

// The guest's addresses, as scripts/build-guest sets them.
const (
	guest4   = "192.0.2.10"
	guest6   = "fd00:2::10"
	guestMAC = "52:54:00:00:00:10"
)

// patience is [lab.Patience] for an emulated machine.
const patience = 10 * time.Minute

// guest is a running machine behind a router, which has no route out.
type guest struct {
	router, office, outside, servers *lab.Host

	qemu *lab.Process
	ssh  *ssh.Client
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sh runs a script on this machine, in the repository's root.
func sh(t *testing.T, script string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command("bash", "-euc", script)
	cmd.Dir, cmd.Stderr = lab.Root(t), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", script, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// boot starts a fresh guest, which has a directory's files in /mnt.
func boot(t *testing.T, files string) *guest {
	if runtime.GOARCH != "amd64" {
		t.Skip("the guest is built for amd64, on amd64")
	}
	g := &guest{router: lab.NewHost(t, "router")}
	g.wire(t)
	qemu, ip, mke2fs := lab.Peer(t, "qemu-system-x86_64"), lab.Peer(t, "ip"), lab.Peer(t, "mke2fs")
	image, disk := sh(t, "scripts/build-guest"), filepath.Join(t.TempDir(), "files")
	g.router.Run(mke2fs, "-q", "-t", "ext4", "-O", "^has_journal", "-d", files, disk, "1G")
	// With fixed neighbours, a probe reaches the guest in its first moment on the network.
	g.router.Run("sh", "-ec", `$0 tuntap add tap0 mode tap; $0 link set tap0 up
		$0 address add 192.0.2.1/24 dev tap0; $0 address add fd00:2::1/64 dev tap0 nodad
		for address in $2 $3; do $0 neighbour add $address lladdr $1 dev tap0 nud permanent; done`, ip, guestMAC, guest4, guest6)
	g.qemu = g.router.Start(qemu, "-accel", "tcg", "-smp", "2", "-m", "2048", "-nodefaults", "-display", "none", "-serial", "stdio",
		"-kernel", image+"/vmlinuz", "-initrd", image+"/initrd",
		// Under emulation, the check of the timer fails now and then, and those of the ciphers take long.
		"-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off no_timer_check cryptomgr.notests",
		"-drive", "if=virtio,format=raw,snapshot=on,file="+image+"/disk", "-drive", "if=virtio,format=raw,readonly=on,file="+disk,
		"-netdev", "tap,id=lan,ifname=tap0,script=no,downscript=no", "-device", "virtio-net-pci,netdev=lan,romfile=,mac="+guestMAC)
	t.Cleanup(func() { g.end(t) })
	g.logIn(t, "")
	return g
}

func (g *guest) wire(t *testing.T) {
	g.router.Forward()
	neighbour := func(name, v4, v6 string, n int) *lab.Host {
		h, network := lab.NewHost(t, name), lab.NewNetwork(t)
		network.Join(g.router, v4+"1/24", v6+"1/64")
		network.Join(h, fmt.Sprint(v4, n, "/24"), fmt.Sprint(v6, n, "/64"))
		h.Route("0.0.0.0/0", v4+"1")
		h.Route("::/0", v6+"1")
		return h
	}
	g.office = neighbour("office", "10.1.0.", "fd01::", 2)
	g.outside = neighbour("outside", "198.51.100.", "fd02::", 2)
	g.servers = neighbour("servers", "10.0.0.", "fd03::", 21)
}

func (g *guest) end(t *testing.T) {
	if t.Failed() && g.ssh != nil {
		out, _ := g.try("systemctl --no-pager list-jobs; journalctl --no-pager --no-hostname -o short-monotonic -b -n 150 _TRANSPORT=journal _TRANSPORT=stdout _TRANSPORT=syslog")
		t.Logf("the guest's jobs and journal:\n%s", out)
	}
	if *hold {
		fmt.Printf("The guest runs until Ctrl-C. To log in:\n  nsenter --net=%s ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null root@%s\n"+
			"The office is at --net=%s, and the outside at --net=%s.\n", g.router.Path(), guest4, g.office.Path(), g.outside.Path())
		interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt)
		defer stop()
		<-interrupted.Done()
	}
	g.logOut()
}

// logIn waits until a boot other than the last one takes commands.
func (g *guest) logIn(t *testing.T, lastBoot string) {
	t.Helper()
	g.eventually(t, "the guest to boot", func() error {
		g.logOut()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		conn, err := g.router.Dial(ctx, "tcp", guest4+":22")
		if err != nil {
			return err
		}
		// A machine that goes down may say nothing, but its next boot answers a keep-alive with a reset.
		must(t, conn.(*net.TCPConn).SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: 3 * time.Second, Count: 100}))
		c, channels, requests, err := ssh.NewClientConn(conn, guest4, &ssh.ClientConfig{User: "root", HostKeyCallback: ssh.InsecureIgnoreHostKey()})
		if err != nil {
			return err
		}
		g.ssh = ssh.NewClient(c, channels, requests)
		if id, err := g.try(readBootID); err != nil || id == lastBoot {
			return errors.Join(err, errors.New("it is yet to go down"))
		}
		return nil
	})
	g.run(t, "mountpoint -q /mnt || mount -o ro /dev/vdb /mnt")
}

const readBootID = "cat /proc/sys/kernel/random/boot_id"

func (g *guest) logOut() {
	if g.ssh != nil {
		_ = g.ssh.Close() // the guest may have closed it
		g.ssh = nil
	}
}

// reboot returns once the next boot takes commands. Its services may still be starting.
func (g *guest) reboot(t *testing.T) {
	t.Helper()
	last := g.run(t, readBootID)
	_, _ = g.try("systemctl reboot") // the answer may be cut off
	g.logIn(t, last)
}

// try runs a script in the guest as root, and returns all that it printed.
func (g *guest) try(script string) (string, error) { return g.tryFor(patience, script) }

func (g *guest) tryFor(limit time.Duration, script string) (string, error) {
	session, err := g.ssh.NewSession()
	if err != nil {
		return "", err
	}
	defer func() { _ = session.Close() }() // closed already, unless it failed
	defer time.AfterFunc(limit, func() { _ = session.Close() }).Stop()
	out, err := session.CombinedOutput("set -e; " + script)
	if err != nil {
		err = fmt.Errorf("in the guest, %s: %w\n%s", script, err, out)
	}
	return strings.TrimSpace(string(out)), err
}

func (g *guest) run(t *testing.T, script string) string {
	t.Helper()
	out, err := g.try(script)
	must(t, err)
	return out
}

func (g *guest) write(t *testing.T, path, text string) {
	t.Helper()
	g.run(t, fmt.Sprintf("mkdir -p %s; cat >%s <<'END'\n%s\nEND", filepath.Dir(path), path, strings.TrimSpace(text)))
}

// prints checks a script's output, whatever its exit status.
func (g *guest) prints(t *testing.T, script, pattern string) {
	t.Helper()
	if err := g.printing(script, pattern); err != nil {
		t.Error(err)
	}
}

// await repeats a script until its output matches.
func (g *guest) await(t *testing.T, script, pattern string) {
	t.Helper()
	g.eventually(t, "an answer", func() error { return g.printing(script, pattern) })
}

func (g *guest) printing(script, pattern string) error {
	out, err := g.try(script)
	if _, ran := errors.AsType[*ssh.ExitError](err); err != nil && !ran {
		return err
	}
	if !regexp.MustCompile(pattern).MatchString(out) {
		return fmt.Errorf("%s printed nothing like %s:\n%s", script, pattern, out)
	}
	return nil
}

// eventually is [lab.Eventually] at a pace that leaves the guest time for its work.
func (g *guest) eventually(t *testing.T, what string, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(patience); ; {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited %s for %s: %v", patience, what, err)
		}
		select {
		case <-g.qemu.Done():
			t.Fatalf("the guest ended during the wait for %s: %v", what, err)
		case <-time.After(time.Second):
		}
	}
}

// step runs a subtest on which the later ones build.
func step(t *testing.T, name string, f func(*testing.T)) {
	if !t.Run(name, f) {
		t.FailNow()
	}
}
