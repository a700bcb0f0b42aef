package sockets

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
)

// Listeners lists the listeners of the caller's network namespace. It needs no privilege.
func Listeners() ([]Listener, error) {
	var all []Listener
	for _, table := range []table{
		{"tcp", api.TCP, unix.AF_INET, unix.IPPROTO_TCP, unix.BPF_TCP_LISTEN},
		{"tcp6", api.TCP, unix.AF_INET6, unix.IPPROTO_TCP, unix.BPF_TCP_LISTEN},
		{"udp", api.UDP, unix.AF_INET, unix.IPPROTO_UDP, unix.BPF_TCP_CLOSE},
		{"udp6", api.UDP, unix.AF_INET6, unix.IPPROTO_UDP, unix.BPF_TCP_CLOSE},
	} {
		found, err := table.ask()
		if err != nil {
			found, err = table.read()
		}
		if err != nil {
			return nil, fmt.Errorf("listing the host's sockets: %w", err)
		}
		all = append(all, found...)
	}
	return all, nil
}

// table is one of the kernel's lists of sockets, and the state that a listener has in it.
type table struct {
	file                  string
	protocol              api.Protocol
	family, number, state uint8
}

// ask uses sock_diag(7), which passes over connections inside the kernel. A
// busy host has far too many of those to read them all every few seconds.
func (t table) ask() ([]Listener, error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	request := make([]byte, 56) // struct inet_diag_req_v2
	request[0], request[1] = t.family, t.number
	binary.NativeEndian.PutUint32(request[4:], 1<<t.state)
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump},
		Data:   request,
	})
	if err != nil {
		return nil, err
	}
	var found []Listener
	for _, reply := range replies {
		msg := reply.Data // struct inet_diag_msg
		if len(msg) < 72 {
			return nil, errors.New("sock_diag sent a short reply")
		}
		address := netip.AddrFrom16([16]byte(msg[8:24])).Unmap()
		if t.family == unix.AF_INET {
			address = netip.AddrFrom4([4]byte(msg[8:12]))
		}
		socket := Socket{Inode: binary.NativeEndian.Uint32(msg[68:]), UID: binary.NativeEndian.Uint32(msg[64:])}
		found = append(found, Listener{t.protocol, address, api.HostPort(binary.BigEndian.Uint16(msg[4:])), socket, cgroupOf(msg[72:])})
	}
	return found, nil
}

// cgroupOf reads the attributes of a reply.
func cgroupOf(attributes []byte) uint64 {
	const cgroupID = 21 // INET_DIAG_CGROUP_ID
	decoder, err := netlink.NewAttributeDecoder(attributes)
	for err == nil && decoder.Next() {
		if decoder.Type() == cgroupID {
			return decoder.Uint64()
		}
	}
	return 0
}

// read uses /proc, for kernels without sock_diag.
func (t table) read() ([]Listener, error) {
	text, err := os.ReadFile("/proc/thread-self/net/" + t.file)
	if errors.Is(err, os.ErrNotExist) && t.family == unix.AF_INET6 {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var found []Listener
	state := fmt.Sprintf("%02X", t.state)
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if len(fields) < 10 || fields[3] != state {
			continue
		}
		var words []byte
		l := Listener{Protocol: t.protocol}
		if _, err := fmt.Sscanf(fields[1]+" "+fields[7]+" "+fields[9], "%X:%X %d %d", &words, &l.Port, &l.Socket.UID, &l.Socket.Inode); err != nil {
			return nil, fmt.Errorf("/proc/net/%s: %q: %w", t.file, fields[1], err)
		}
		for i := 0; i+4 <= len(words); i += 4 {
			binary.NativeEndian.PutUint32(words[i:], binary.BigEndian.Uint32(words[i:]))
		}
		address, _ := netip.AddrFromSlice(words)
		l.Address = address.Unmap()
		found = append(found, l)
	}
	return found, nil
}

// EphemeralPorts reads the kernel's settings.
func EphemeralPorts() (Ephemeral, error) {
	bounds, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	if err != nil {
		return Ephemeral{}, err
	}
	var e Ephemeral
	if _, err := fmt.Sscan(string(bounds), &e.Bounds.First, &e.Bounds.Last); err != nil {
		return Ephemeral{}, fmt.Errorf("ip_local_port_range: %w", err)
	}
	reserved, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_reserved_ports")
	if err != nil {
		return Ephemeral{}, err
	}
	if e.Reserved, err = api.ParseSpans(string(reserved)); err != nil {
		return Ephemeral{}, fmt.Errorf("ip_local_reserved_ports: %w", err)
	}
	return e, nil
}

// Remedy returns the command that keeps outbound connections off the ports.
func (e Ephemeral) Remedy(ports api.Spans) string {
	return fmt.Sprintf("sysctl -w net.ipv4.ip_local_reserved_ports=%s", api.MergeSpans(append(e.Exposed(ports), e.Reserved...)...))
}
