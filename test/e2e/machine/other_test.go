//go:build e2e && linux

package machine_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// Ports in no range. The first is a container's, which no agent has seen.
const (
	strayPort     = 9000
	hostEchoPort  = 9001
	dockerAPIPort = 9002
)

// addOtherPorts adds a range with "ports: other" and a program of the host.
// From its next start, Docker serves its API on a port.
func (g *guest) addOtherPorts(t *testing.T) {
	t.Helper()
	g.write(t, "/etc/systemd/system/echo.service", fmt.Sprintf("[Service]\nExecStart=/usr/local/bin/echo-peer %d\n[Install]\nWantedBy=multi-user.target", hostEchoPort))
	g.write(t, "/etc/default/docker", fmt.Sprintf(`DOCKER_OPTS="--host tcp://[::]:%d --tls=false"`, dockerAPIPort))
	g.run(t, `cp /mnt/echo /usr/local/bin/echo-peer; systemctl enable --now echo
		sed -i '/^ranges:/a\  - {name: rest, ports: other, managedBy: docker}' /etc/berth/berth.yaml; systemctl reload berth`)
}

// startStray publishes a port from a bridge whose name does not say that it is Docker's.
func (g *guest) startStray(t *testing.T) {
	t.Helper()
	g.run(t, fmt.Sprintf(`docker network create --opt com.docker.network.bridge.name=lan7 lan
		docker run -d --network lan --restart always --stop-timeout 0 -v /usr/local/bin/echo-peer:/echo -p %[1]d:80 -p %[1]d:80/udp busybox /echo 80`, strayPort))
}

func echoUDP(from *lab.Host, address string) error {
	conn, err := from.Dial(context.Background(), "udp", address)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	err = conn.SetDeadline(time.Now().Add(time.Second))
	_, writeErr := conn.Write([]byte{1})
	_, readErr := conn.Read(make([]byte, 1))
	return errors.Join(err, writeErr, readErr)
}

// closesOnlyTheStray checks that the outside never connects to the stray container, from
// the start of during until that serves, but reaches the host's program and Docker's API.
func (g *guest) closesOnlyTheStray(t *testing.T, during func()) {
	t.Helper()
	answers := g.probed(func() {
		during()
		g.await(t, fmt.Sprintf("echo hello | busybox nc -w 1 ::1 %d", strayPort), `^hello$`)
		g.reaches(t, g.outside, hostEchoPort, dockerAPIPort)
	}, strayPort)
	// A call is refused while nothing has the port, which is then not Berth's to close.
	answers = slices.DeleteFunc(answers, func(a string) bool { return strings.HasSuffix(a, "refused") })
	for _, address := range addresses(hostEchoPort) {
		g.eventually(t, "an echo from "+address, func() error { return echoUDP(g.outside, address) })
	}
	for _, address := range addresses(strayPort) {
		if echoUDP(g.outside, address) == nil {
			answers = append(answers, address+"/udp open")
		}
	}
	if len(answers) > 0 {
		t.Errorf("the outside reached a container's port that is in no range: %q", answers)
	}
}
