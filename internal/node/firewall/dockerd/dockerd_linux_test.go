package dockerd

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/sockets"
)

func (f *Finder) write(t *testing.T, path, text string) {
	t.Helper()
	path = filepath.Join(f.root, path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(strings.ReplaceAll(text, " ", "\x00")), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestDockersOwnPortsAreItsListenersButForTheProxies(t *testing.T) {
	for _, mount := range []string{"sys/fs/cgroup/", "sys/fs/cgroup/unified/"} {
		f := &Finder{root: t.TempDir()}
		f.write(t, mount+cgroupPath+"/cgroup.procs", "7\n8\n9\n10\n")
		f.write(t, "proc/7/cmdline", "dockerd -H tcp://[::]:2390 ")
		f.write(t, "proc/8/cmdline", "docker-proxy -proto tcp -host-ip :: -host-port 9000 -container-port 80 ")
		f.write(t, "proc/9/cmdline", "own-proxy -proto udp -host-ip :: -host-port 2390 -container-port 80 ")
		_, id := f.cgroup()
		all := netip.IPv6Unspecified()
		listeners := []sockets.Listener{
			{Protocol: api.TCP, Address: all, Port: 2390, Cgroup: id},
			{Protocol: api.UDP, Address: all, Port: 2390, Cgroup: id},
			{Protocol: api.TCP, Address: all, Port: 9000, Cgroup: id},
			{Protocol: api.TCP, Address: netip.IPv6Loopback(), Port: 9323, Cgroup: id},
			{Protocol: api.TCP, Address: all, Port: 22, Cgroup: id + 1},
		}
		expect := func(want api.PortSet) {
			t.Helper()
			got, err := f.look(func() ([]sockets.Listener, error) { return slices.Clone(listeners), nil })
			if err != nil || got.Cgroup == 0 || got.Own.String() != want.String() {
				t.Errorf("in %s: got %+v, %v; want %s", mount, got, err, want)
			}
		}
		want := api.PortSet{TCP: api.Spans{{First: 2390, Last: 2390}}}
		expect(want)
		listeners = append(listeners, sockets.Listener{Protocol: api.UDP, Address: all, Port: 4790}) // of an unknown cgroup
		expect(want)
		want.UDP = api.Spans{{First: 4790, Last: 4790}}
		expect(want)

		// From Docker 28, dockerd makes a published port's socket, and then starts the proxy with it.
		listeners = append(listeners, sockets.Listener{Protocol: api.TCP, Address: all, Port: 9001, Cgroup: id})
		expect(want)
		f.write(t, "proc/10/cmdline", "docker-proxy -proto tcp -host-ip :: -host-port 9001 -container-port 80 -use-listen-fd ")
		expect(want)
		expect(want)
	}
}

func TestTheGapNamesWhatIsMissing(t *testing.T) {
	f := &Finder{root: t.TempDir()}
	f.write(t, "sys/fs/cgroup/systemd/"+cgroupPath+"/cgroup.procs", "7\n")
	if s, err := f.Look(); err != nil || s.Cgroup != 0 || !strings.Contains(f.Gap(), "cgroup v2") {
		t.Errorf("under cgroup v1: %+v, %v, %q", s, err, f.Gap())
	}
	f.write(t, "sys/fs/cgroup/"+cgroupPath+"/cgroup.procs", "7\n")
	if !strings.Contains(f.Gap(), "berth-docker.conf") {
		t.Errorf("without the drop-in: %q", f.Gap())
	}
	f.write(t, "etc/systemd/system/docker.service.d/berth-docker.conf", "")
	if f.Gap() != "" {
		t.Errorf("with the drop-in: %q", f.Gap())
	}
}
