package server

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// socketOwner returns the user of this host's TCP socket that is connected from
// one address to another. It needs no privilege.
//
// The kernel gives uid 0 for a socket that its program has closed, so one
// without an inode has no known owner.
func socketOwner(from, to netip.AddrPort) (uid int, known bool) {
	if uid, known, err := ownerByDiag(from, to); err == nil {
		return uid, known
	}
	return ownerInProc(from, to)
}

// ownerByDiag asks sock_diag(7) for the one socket.
func ownerByDiag(from, to netip.AddrPort) (uid int, known bool, err error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return 0, false, err
	}
	defer func() { _ = conn.Close() }()
	request := make([]byte, 56) // struct inet_diag_req_v2
	request[0], request[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if from.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request[8:], from.Port())
	binary.BigEndian.PutUint16(request[10:], to.Port())
	copy(request[12:], from.Addr().AsSlice())
	copy(request[28:], to.Addr().AsSlice())
	binary.NativeEndian.PutUint64(request[48:], ^uint64(0)) // INET_DIAG_NOCOOKIE
	replies, err := conn.Execute(netlink.Message{Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request}, Data: request})
	if err != nil || len(replies) != 1 || len(replies[0].Data) < 72 {
		return 0, false, err
	}
	reply := replies[0].Data // struct inet_diag_msg
	// Where no connection fits, the kernel answers with a listener on that port.
	state, inode := reply[1], binary.NativeEndian.Uint32(reply[68:])
	return int(binary.NativeEndian.Uint32(reply[64:])), state != unix.BPF_TCP_LISTEN && inode != 0, nil
}

// ownerInProc reads the list of all sockets, for kernels without sock_diag.
func ownerInProc(from, to netip.AddrPort) (uid int, known bool) {
	if from.Addr().Is4() {
		if uid, known := ownerInTable("/proc/self/net/tcp", from, to); known {
			return uid, true
		}
	}
	// An IPv6 socket may have an IPv4 connection.
	in6 := func(a netip.AddrPort) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr().As16()), a.Port())
	}
	return ownerInTable("/proc/self/net/tcp6", in6(from), in6(to))
}

func ownerInTable(path string, from, to netip.AddrPort) (uid int, known bool) {
	file, err := os.Open(path)
	if err != nil {
		return 0, false
	}
	defer func() { _ = file.Close() }()
	local, remote := procAddress(from), procAddress(to)
	for lines := bufio.NewScanner(file); lines.Scan(); {
		if fields := strings.Fields(lines.Text()); len(fields) > 9 && fields[1] == local && fields[2] == remote {
			uid, err := strconv.Atoi(fields[7])
			return uid, err == nil && fields[9] != "0"
		}
	}
	return 0, false
}

// procAddress writes an address as /proc does: in words of the host's byte order.
func procAddress(a netip.AddrPort) string {
	var text []byte
	for words := a.Addr().AsSlice(); len(words) > 0; words = words[4:] {
		text = fmt.Appendf(text, "%08X", binary.NativeEndian.Uint32(words))
	}
	return fmt.Sprintf("%s:%04X", text, a.Port())
}
