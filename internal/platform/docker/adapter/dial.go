package adapter

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"

	"github.com/berth/berth/internal/systemd"
)

var errStopped = errors.New("docker.service is stopped, and Berth does not start it; to start it: systemctl start docker")

// dial connects to Docker, unless that would start it. While Docker is stopped,
// systemd keeps listening on its socket, and starts it for whoever connects.
func dial(ctx context.Context, path string) (net.Conn, error) {
	units := systemd.Units(ctx, "docker.service", "docker.socket")
	isPath := func(listen string) bool { return sameFile(listen, path) }
	if socket := units["docker.socket"]; socket.Wanted() && slices.ContainsFunc(socket.Listen, isPath) && !units["docker.service"].Wanted() {
		return nil, errStopped
	}
	return new(net.Dialer).DialContext(ctx, "unix", path)
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}
