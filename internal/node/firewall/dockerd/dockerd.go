// Package dockerd finds out what tells Docker's sockets from the host's own. Docker listens on
// each port that it publishes, from the cgroup of docker.service, in which no container runs.
package dockerd

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/sockets"
)

const (
	cgroupPath = "system.slice/docker.service"
	// Level is how far that cgroup is from the root.
	Level = 2
)

// Service is docker.service at one moment. It is zero while that has no cgroup.
type Service struct {
	// Cgroup is the id of its cgroup, which changes at each start.
	Cgroup uint64
	// Own are the ports on which it listens for itself, such as its API's. Without the
	// userland proxy they include the published ones, since dockerd then holds those.
	Own api.PortSet
}

// Without returns the service with some ports no longer among its own.
func (s Service) Without(published api.PortSet) Service {
	s.Own = without(s.Own, published)
	return s
}

func without(all, some api.PortSet) api.PortSet {
	return api.PortSet{TCP: all.TCP.Without(some.TCP), UDP: all.UDP.Without(some.UDP)}
}

// Finder looks at the service. Its zero value is for this host, and it is safe for concurrent use.
type Finder struct {
	// root is where the host's files are, if not at /.
	root string

	mu sync.Mutex
	// last is the result of the last look, and nil before the first.
	last *look
}

type look struct {
	listeners []sockets.Listener
	// unproxied are their ports that have no proxy. Doubted are those of them that are new.
	unproxied, doubted api.PortSet
}

// Look describes the service as it is now. After the first look, a port counts as its own only
// from the second that finds it, since dockerd may make a socket before it starts that socket's proxy.
func (f *Finder) Look() (Service, error) { return f.look(sockets.Listeners) }

func (f *Finder) look(list func() ([]sockets.Listener, error)) (Service, error) {
	dir, id := f.cgroup()
	if id == 0 {
		return Service{}, nil
	}
	listeners, err := list()
	if err != nil {
		return Service{}, err
	}
	// A socket whose cgroup the kernel does not tell may be dockerd's.
	listeners = slices.DeleteFunc(listeners, func(l sockets.Listener) bool { return l.Address.IsLoopback() || l.Cgroup != id && l.Cgroup != 0 })
	f.mu.Lock()
	defer f.mu.Unlock()
	// Each published number has a proxy, so those are read only when there is need.
	if f.last == nil || !slices.Equal(listeners, f.last.listeners) || len(f.last.doubted.TCP)+len(f.last.doubted.UDP) > 0 {
		proxied, err := f.proxied(dir)
		if err != nil {
			return Service{}, err
		}
		next := &look{listeners: listeners, unproxied: without(sockets.Ports(listeners), proxied)}
		if f.last != nil {
			next.doubted = without(next.unproxied, f.last.unproxied)
		}
		f.last = next
	}
	return Service{id, without(f.last.unproxied, f.last.doubted)}, nil
}

// cgroup finds the service in the unified hierarchy, whether or not the host has older ones beside it.
func (f *Finder) cgroup() (dir string, id uint64) {
	for _, mount := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		dir = filepath.Join(f.root, mount, cgroupPath)
		if info, err := os.Stat(dir); err == nil {
			return dir, inode(info)
		}
	}
	return "", 0
}

// proxied returns the host ports of the userland proxies in a cgroup. They
// are told by their arguments, since Docker can be given any program for one.
func (f *Finder) proxied(cgroup string) (api.PortSet, error) {
	pids, err := os.ReadFile(filepath.Join(cgroup, "cgroup.procs"))
	if err != nil {
		return api.PortSet{}, fmt.Errorf("listing Docker's processes: %w", err)
	}
	var proxies []sockets.Listener
	for pid := range strings.FieldsSeq(string(pids)) {
		line, _ := os.ReadFile(filepath.Join(f.root, "/proc", pid, "cmdline")) // it may have ended
		argument := func(name string) string {
			_, rest, _ := strings.Cut(string(line), "\x00"+name+"\x00")
			value, _, _ := strings.Cut(rest, "\x00")
			return value
		}
		l := sockets.Listener{Protocol: api.Protocol(argument("-proto"))}
		if _, err := fmt.Sscan(argument("-host-port"), &l.Port); err == nil {
			proxies = append(proxies, l)
		}
	}
	return sockets.Ports(proxies), nil
}

// Gap says why the rules cannot follow a Docker that runs, or is empty.
func (f *Finder) Gap() string {
	if _, id := f.cgroup(); id == 0 {
		return "Docker does not run as " + cgroupPath + " under cgroup v2"
	}
	for _, units := range []string{"/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"} {
		// The pattern is well formed.
		if found, _ := filepath.Glob(filepath.Join(f.root, units, "systemd/system/docker.service.d/berth*.conf")); len(found) > 0 {
			return ""
		}
	}
	return "docker.service lacks the drop-in berth-docker.conf, which tells the rules of its restarts"
}
