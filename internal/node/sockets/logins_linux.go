package sockets

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
)

// Logins lists the SSH servers among the given ports: whatever listens on port
// 22, and the listeners of programs that are named as SSH servers are. It takes
// root to see the sockets of another user's programs.
func Logins(among api.Spans) ([]Login, error) {
	var all []*netlink.Socket
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		found, err := netlink.SocketDiagTCP(family)
		if err != nil && family == unix.AF_INET {
			return nil, fmt.Errorf("listing the host's connections: %w", err)
		}
		all = append(all, found...)
	}
	all = slices.DeleteFunc(all, func(s *netlink.Socket) bool { return !among.Contains(api.HostPort(s.ID.SourcePort)) })

	// Under socket activation the server has only its sessions' sockets, not the listener.
	owned := socketsOfSSHServers()
	var logins []Login
	for _, s := range all {
		port := api.HostPort(s.ID.SourcePort)
		known := slices.ContainsFunc(logins, func(l Login) bool { return l.Port == port })
		if !known && (port == SSHPort || owned[s.INode]) {
			logins = append(logins, Login{Port: port, Peers: peersOf(port, all)})
		}
	}
	return logins, nil
}

func peersOf(port api.HostPort, all []*netlink.Socket) (peers []netip.Addr) {
	for _, s := range all {
		peer, _ := netip.AddrFromSlice(s.ID.Destination)
		peer = peer.Unmap()
		if api.HostPort(s.ID.SourcePort) == port && s.State == unix.BPF_TCP_ESTABLISHED && !peer.IsLoopback() {
			peers = append(peers, peer)
		}
	}
	return peers
}

// socketsOfSSHServers returns inode numbers. It passes over what it cannot read.
func socketsOfSSHServers() map[uint32]bool {
	inodes := map[uint32]bool{}
	for _, p := range processes() {
		if p.role == RoleSSH {
			own, _ := p.sockets()
			for _, inode := range own {
				inodes[inode] = true
			}
		}
	}
	return inodes
}
