package sockets

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/api"
)

// process is a directory of /proc.
type process struct {
	dir, name string
	role      Role
}

func processes() (all []process) {
	dirs, _ := filepath.Glob("/proc/[0-9]*") // the pattern is well formed
	for _, dir := range dirs {
		if name, err := os.ReadFile(dir + "/comm"); err == nil {
			p := process{dir: dir, name: strings.TrimSpace(string(name))}
			p.role = p.roleByName()
			all = append(all, p)
		}
	}
	return all
}

func (p process) roleByName() Role {
	switch p.name {
	case "sshd", "sshd-session", "dropbear", "tinysshd":
		return RoleSSH
	case "kubelet", "kube-apiserver", "kubelite", "k3s", "k3s-server", "k3s-agent", "rke2", "mesos-agent", "mesos-slave", "mesos-master":
		return RoleScheduler
	case "nomad", "consul": // which are also a job's proxy
		if args, _ := os.ReadFile(p.dir + "/cmdline"); strings.Contains(string(args), "\x00agent\x00") {
			return RoleScheduler
		}
	case "berth", "berth-kube":
		return RoleBerth
	}
	return RoleOrdinary
}

// sockets returns the inodes of the process's sockets. For another user's, or one with
// more capabilities, that takes CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH.
func (p process) sockets() (inodes []uint32, err error) {
	descriptors, err := os.ReadDir(p.dir + "/fd")
	for _, descriptor := range descriptors {
		target, err := os.Readlink(p.dir + "/fd/" + descriptor.Name())
		if errors.Is(err, os.ErrPermission) {
			return nil, err
		}
		var inode uint32
		if _, err := fmt.Sscanf(target, "socket:[%d]", &inode); err == nil {
			inodes = append(inodes, inode)
		}
	}
	return inodes, err
}

func (p process) uid() uint32 {
	if info, err := os.Stat(p.dir); err == nil {
		return info.Sys().(*syscall.Stat_t).Uid
	}
	return 0
}

func (p process) isChildOfInit() bool {
	status, _ := os.ReadFile(p.dir + "/status") // one that has ended is nobody's child
	return strings.Contains(string(status), "\nPPid:\t1\n")
}

// tunnels returns the UDP ports of the kernel's tunnels, and whether there is one that does not tell its port.
func tunnels() (ports []api.HostPort, untold bool) {
	links, _ := netlink.LinkList() // what cannot be listed is not known for a tunnel
	for _, link := range links {
		switch link := link.(type) {
		case *netlink.Vxlan:
			ports = append(ports, api.HostPort(link.Port))
		case *netlink.Geneve:
			ports = append(ports, api.HostPort(link.Dport))
		case *netlink.Wireguard:
			untold = true
		}
	}
	return ports, untold
}

// search looks for the programs of some listeners.
type search struct {
	wanted map[uint32]Listener // by inode
	found  map[Socket]Program
	// hidden has the users of the machinery whose sockets cannot be read, and partial is set if any process's cannot.
	hidden  map[uint32]bool
	partial bool
}

func (s *search) among(p process) {
	inodes, err := p.sockets()
	if errors.Is(err, os.ErrPermission) {
		s.partial = true
		s.hidden[p.uid()] = s.hidden[p.uid()] || p.role != RoleOrdinary
	}
	for _, inode := range inodes {
		if l, ok := s.wanted[inode]; ok {
			s.found[l.Socket] = Program{p.role, p.name, p.role != RoleOrdinary && l.Socket.UID == 0 && p.isChildOfInit()}
			delete(s.wanted, inode)
		}
	}
}

// Programs says what has each listener. To tell an ordinary program from one that
// cannot be seen takes a look at every process, so it does that only where exact asks.
func Programs(listeners []Listener, exact func(Listener) bool) map[Socket]Program {
	s := search{wanted: map[uint32]Listener{}, found: map[Socket]Program{}, hidden: map[uint32]bool{}}
	ports, untold := tunnels()
	mayBeTunnel := func(l Listener) bool { return l.Protocol == api.UDP && l.Socket.UID == 0 }
	for _, l := range listeners {
		if s.found[l.Socket] = (Program{}); mayBeTunnel(l) && slices.Contains(ports, l.Port) {
			s.found[l.Socket] = Program{RoleTunnel, "a tunnel of the kernel's", true}
		} else {
			s.wanted[l.Socket.Inode] = l
		}
	}
	all := processes()
	for _, p := range all {
		if p.role != RoleOrdinary {
			s.among(p)
		}
	}
	maps.DeleteFunc(s.wanted, func(_ uint32, l Listener) bool { return !exact(l) && (!untold || !mayBeTunnel(l)) })
	for _, p := range all {
		if p.role == RoleOrdinary && len(s.wanted) > 0 {
			s.among(p)
		}
	}
	if len(s.wanted) == 0 {
		return s.found
	}
	// The kernel's threads are visible only where all the host's processes are.
	seesAll := slices.ContainsFunc(all, func(p process) bool { return p.name == "kthreadd" })
	remaining, _ := Listeners()
	for _, l := range s.wanted {
		switch {
		case !slices.Contains(remaining, l): // its program has just ended
		case mayBeTunnel(l) && untold && seesAll && !s.partial:
			s.found[l.Socket] = Program{RoleTunnel, "a tunnel of the kernel's", true}
		case mayBeTunnel(l) || !seesAll || s.hidden[l.Socket.UID]:
			s.found[l.Socket] = Program{Role: RoleUnknown}
		}
	}
	return s.found
}
