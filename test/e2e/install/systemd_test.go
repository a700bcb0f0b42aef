//go:build e2e && linux

package install_test

import (
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

// upOn starts berth up with a file, under the given launcher if there is one.
func upOn(t *testing.T, h *lab.Host, file string, launcher ...string) (berth string, up *lab.Process) {
	berth, dir := lab.Build(t, "./cmd/berth"), t.TempDir()
	must(t, os.WriteFile(dir+"/berth.yaml", []byte(file), 0o644))
	args := append(launcher, berth, "up", "-f", dir+"/berth.yaml", "--data", dir+"/data", "--firewall", "--address", "10.1.0.1")
	up = h.Start(args[0], args[1:]...)
	up.Await("Berth is up")
	return berth, up
}

func TestAWorkloadRunsAsItsUserWithNoneOfBerthsRights(t *testing.T) {
	h, groups := newSite(t).node, filepath.Join(t.TempDir(), "group")
	must(t, os.WriteFile(groups, []byte(read(t, "/etc/group")+"players:x:4321:nobody\n"), 0o644))
	h.Env = append(h.Env, "XDG_STATE_HOME=/root/state")
	_, up := upOn(t, h, ranges+`workloads:
  - {name: plain, command: [sleep, "1000"], ports: ["p,range=game"]}
  - {name: meant, user: root, command: [sleep, "1000"], ports: ["p,range=game"]}
  - name: game
    user: nobody
    dir: /
    command: [sh, -c, 'grep ^Cap /proc/self/status; berth=$(test -w $BERTH_RUN_DIR/up.sock && echo reloads); echo $(id -un) $(id -Gn) $USER $HOME $XDG_STATE_HOME $berth.; sleep 1000']
    ports: ["p,range=game"]
`, lab.Peer(t, "unshare"), "--mount", "--propagation", "private", "sh", "-c", `mount --bind "$0" /etc/group && exec "$@"`, groups,
		lab.Peer(t, "setpriv"), "--inh-caps=+net_admin", "--ambient-caps=+net_admin", "--groups=0,6")
	up.Await(`game-1 +\| nobody nogroup players nobody /nonexistent \.`)
	for _, set := range []string{"Inh", "Prm", "Eff", "Amb"} {
		if got := up.Await(`Cap` + set + `:\s+(\w+)`)[1]; strings.Trim(got, "0") != "" {
			t.Errorf("the workload has the capabilities %s in Cap%s", got, set)
		}
	}
	if warned := regexp.MustCompile(`workload \w+ runs as root`).FindAllString(up.Output(), -1); len(warned) != 1 || !strings.Contains(warned[0], "plain") {
		t.Errorf("want a warning for plain alone, got %q", warned)
	}
}

func TestRunPassesOnSocketActivation(t *testing.T) {
	s := newSite(t)
	berth, _ := upOn(t, s.node, ranges)
	curl := lab.Peer(t, "curl")
	// The proxy serves only on descriptors that are marked as its own.
	activated := s.node.Start(lab.Peer(t, "systemd-socket-activate"), "--listen", "7150", "--setenv", "BERTH_RUN_DIR",
		berth, "run", "--port", "p,host=7150", "--", "/lib/systemd/systemd-socket-proxyd", "127.0.0.1:4780")
	activated.Await("Listening on")
	s.node.Run(curl, "--fail", "--max-time", "20", "http://127.0.0.1:7150/healthz")
	must(t, reach(s.office, "10.1.0.1:7150"))
	if activated.Stop(); strings.Contains(activated.Output(), "WARN") {
		t.Errorf("it warns of its own socket:\n%s", activated.Output())
	}
}

// daemon listens on $PORT, leaves its session, and prints its process id.
const daemon = `
import os, signal, socket
held = socket.create_server(("", int(os.environ["PORT"])))
r, w = os.pipe()
if pid := os.fork():
    os.read(r, 1)
    print(pid)
else:
    os.setsid(); os.close(1); os.close(2); os.write(w, b"x"); signal.pause()`

func TestRunReportsADaemonThatOutlivesIt(t *testing.T) {
	h := newSite(t).node
	berth, _ := upOn(t, h, ranges)
	run := h.Start(berth, "run", "--port", "p,host=7060", "--", lab.Peer(t, "python3"), "-c", daemon)
	run.Await(`something still listens on its ports.*p=7060/tcp`)
}

func TestRenewalKeepsTheKeysOwnerAndMode(t *testing.T) {
	h, berth, dir := lab.NewHost(t, "server"), lab.Build(t, "./cmd/berth"), t.TempDir()
	nobody, err := user.Lookup("nobody")
	must(t, err)
	uid, err := strconv.Atoi(nobody.Uid)
	must(t, err)
	key := dir + "/server-key.pem"
	h.Run(berth, "tls", "init", "--dir", dir)
	must(t, os.Chown(key, uid, 4321))
	must(t, os.Chmod(key, 0o640))
	old := read(t, key)
	h.Run(berth, "tls", "init", "--dir", dir)
	info, err := os.Stat(key)
	must(t, err)
	if owner := info.Sys().(*syscall.Stat_t); int(owner.Uid) != uid || owner.Gid != 4321 || info.Mode() != 0o640 || read(t, key) == old {
		t.Errorf("the key is %d:%d with mode %s; renewed: %t", owner.Uid, owner.Gid, info.Mode(), read(t, key) != old)
	}
}
