//go:build e2e

package nft

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/dockerd"
	"github.com/berth/berth/internal/testkit/lab"
)

const asProxy = "BERTH_TEST_AS_PROXY"

// A stand-in for Docker's proxy begins to listen over and over, so that a SYN is often under way as it does.
func TestACallThatMeetsDockersProxyAsItStartsDoesNotGetIn(t *testing.T) {
	for os.Getenv(asProxy) != "" {
		fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_STREAM, 0)
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Bind(fd, &unix.SockaddrInet6{Port: 9000}), unix.Listen(fd, 8))
		for start := time.Now(); err == nil && time.Since(start) < 50*time.Microsecond; {
			_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if errors.Is(err, unix.EINTR) {
				err = nil
			}
		}
		if err := errors.Join(err, unix.Close(fd)); err != nil {
			t.Fatal(err)
		}
	}
	lan, node, outsider := lab.NewNetwork(t), lab.NewHost(t, "node"), lab.NewHost(t, "outsider")
	lan.Join(node, "10.0.0.1/8", "fd00::1/64")
	lan.Join(outsider, "10.2.0.5/8", "fd00::5/64")
	cgroup, id := newServiceCgroup(t)
	proxy := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	proxy.Env, proxy.SysProcAttr = []string{asProxy + "=1"}, &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(cgroup.Fd())}
	other, err := api.Range{Name: "rest", Ports: api.OtherPorts(), ManagedBy: api.ManagedByDocker}.Normalize()
	err = errors.Join(err, node.Do(func() error {
		_, err := Restore(slices.Values([]*firewall.Rules{firewall.NewRules(api.Node{Name: "node"}, []api.Range{other}, nil)}))
		_, followed := FollowDocker(func() (dockerd.Service, error) { return dockerd.Service{Cgroup: id}, nil })
		return errors.Join(err, followed, proxy.Start())
	}))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = proxy.Wait() }) // the test's context has killed it
	node.Listen("tcp", ":22")

	call := func(address string, patience time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		conn, err := outsider.Dial(ctx, "tcp", address)
		if err == nil {
			err = conn.Close()
		}
		return err
	}
	for _, host := range []string{"10.0.0.1", "[fd00::1]"} {
		if own, closed := call(host+":22", lab.Patience), call(host+":23", lab.Patience); own != nil || !errors.Is(closed, unix.ECONNREFUSED) {
			t.Errorf("at %s, the host's own program gives %v, and a port with none %v", host, own, closed)
		}
		for dropped, start := 0, time.Now(); dropped < 1000; {
			switch err := call(host+":9000", time.Millisecond); {
			case err == nil || errors.Is(err, unix.ECONNRESET):
				t.Fatalf("after %d dropped calls, one got in at %s", dropped, host)
			case !errors.Is(err, unix.ECONNREFUSED):
				dropped++
			case time.Since(start) > lab.Patience:
				t.Fatal("the proxy does not listen")
			}
		}
	}
}

// newServiceCgroup makes a cgroup that is as far from the root as Docker's, and returns it with its id.
func newServiceCgroup(t *testing.T) (*os.File, uint64) {
	root := "/sys/fs/cgroup/unified"
	if _, err := os.Stat(root); err != nil {
		root = filepath.Dir(root)
	}
	slice, err := os.MkdirTemp(root, "berth-test")
	if err != nil {
		t.Fatal(err)
	}
	service := filepath.Join(slice, "service")
	t.Cleanup(func() { _, _ = os.Remove(service), os.Remove(slice) })
	var info unix.Stat_t
	made := errors.Join(os.Mkdir(service, 0o755), unix.Stat(service, &info))
	dir, err := os.Open(service)
	if err := errors.Join(made, err); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = dir.Close() })
	return dir, info.Ino
}
