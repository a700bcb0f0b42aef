//go:build e2e && linux

package machine_test

import (
	"fmt"
	"strings"
	"testing"
)

// followPodman gives the guest's agent the manual's two sockets of Podman, and runs a container behind each.
func (g *guest) followPodman(t *testing.T, rootfulPort, rootlessPort int) {
	t.Helper()
	manual := section(t, "docker.md", "Podman", 2)
	// The guest has no udev, which would let users open that device.
	g.run(t, `modprobe tun; chmod 666 /dev/net/tun
		useradd --uid 1000 --create-home gamer; echo 'gamer ALL=NOPASSWD: ALL' >/etc/sudoers.d/gamer
		systemctl unmask systemd-logind; systemctl start systemd-logind`)
	for i, as := range []string{"", "sudo -u gamer env -C / XDG_RUNTIME_DIR=/run/user/1000 "} {
		steps, flag, _ := strings.Cut(manual[i].text, "sudo berth up -f berth.yaml ")
		g.write(t, "/etc/podman-steps", steps)
		g.await(t, as+"sh -e /etc/podman-steps && echo done", `done$`) // a user's systemd takes a while to start
		g.run(t, "sed -i 's|^OPTIONS=|&"+strings.TrimSpace(flag)+" |' /etc/berth/agent.env")
		g.run(t, fmt.Sprintf(`tar -C image -c . | %[1]spodman import - busybox
			%[1]spodman run -d --name web --stop-timeout 0 -p %[2]d:80 busybox busybox httpd -f`, as, []int{rootfulPort, rootlessPort}[i]))
	}
	// Docker's forward policy would drop Podman's flows.
	g.run(t, "iptables -P FORWARD ACCEPT; systemctl restart berth-agent")
}
