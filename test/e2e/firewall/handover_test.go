//go:build e2e && linux

package firewall_test

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// echoWorkload answers each datagram, and says its process id and port at its start.
func echoWorkload(d *deployment, name string) string {
	script := d.file("echo.py", `import os, socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(("", int(os.environ["PORT"])))
print("pid", os.getpid(), "port", os.environ["PORT"])
while True:
    s.sendto(b"node", s.recvfrom(100)[1])
`)
	return `{name: ` + name + `, command: [` + lab.Peer(d.t, "python3") + `, -u, ` + script + `], ports: ["p,range=tools,protocol=udp"]}`
}

// staysGuarded checks until the test ends that the office, and only the office, reaches a UDP port.
func (d *deployment) staysGuarded(port int) {
	target := fmt.Sprint("udp 10.1.0.1:", port)
	u := &upgrade{deployment: d}
	flow := d.connect(d.office, target)
	u.throughout(func(context.Context) error { return losesNothing(flow) })
	u.throughout(func(context.Context) error { return knocks(d.outside, fmt.Sprint("udp 198.51.100.1:", port)) })
	u.throughout(func(ctx context.Context) error {
		network, address, _ := strings.Cut(target, " ")
		newcomer, err := d.office.Dial(context.WithoutCancel(ctx), network, address)
		if err != nil {
			return err
		}
		defer func() { _ = newcomer.Close() }()
		return losesNothing(newcomer)
	})
}

func TestAnUpgradeInPlaceCutsNobodyAndOpensNothing(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	notify, err := net.ListenPacket("unixgram", filepath.Join(d.dir, "n"))
	must(t, err)
	defer func() { _ = notify.Close() }()
	cmd := d.node.Command(d.berth, "up", "--data", d.dir, "-f", d.file("berth.yaml", officeOnly+"workloads: ["+echoWorkload(d, "w")+"]"))
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+notify.LocalAddr().String())
	up := d.node.StartCmd(cmd)
	up.Await(`w-1 \| pid`)
	d.staysGuarded(7100)
	for range 3 {
		must(t, prints(d.node, "upgraded berth up", d.berth, "reload", "--upgrade", "--wait"))
		must(t, prints(d.node, `w-1 .*enforced`, d.berth, "claims"))
	}
	if starts := strings.Count(up.Output(), "| pid"); starts != 1 {
		t.Errorf("the workload was started %d times", starts)
	}
	must(t, notify.SetDeadline(time.Now().Add(lab.Patience)))
	for message, i := make([]byte, 100), 0; i < 4; i++ {
		if n, _, err := notify.ReadFrom(message); err != nil || string(message[:n]) != "READY=1" {
			t.Fatalf("systemd would get %q, %v", message[:n], err)
		}
	}
}

func TestNoUpgradeInPlaceIsMadeFromTheRelease(t *testing.T) {
	t.Parallel()
	source, found := lab.ReleasedSource(t)
	if !found {
		t.Skip("the release cannot be built")
	}
	d := newDeployment(t)
	d.node.Start(lab.BuildFrom(t, source, "./cmd/berth"), "up", "--data", d.dir, "-f", d.file("berth.yaml", officeOnly+"workloads: ["+echoWorkload(d, "w")+"]")).Await(`w-1 \| pid`)
	d.file("berth.yaml", officeOnly)
	if _, err := d.node.Output(d.berth, "reload", "--upgrade"); err == nil || !strings.Contains(err.Error(), "systemctl restart berth") {
		t.Errorf("got %v", err)
	}
	d.answers(d.office, "node", "udp 10.1.0.1:7100")
}
