package sockets

import (
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
)

func TestListenersFindsRealSockets(t *testing.T) {
	tcp, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = tcp.Close() }()
	udp, err := net.ListenPacket("udp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = udp.Close() }()
	caller, err := net.Dial("udp4", udp.LocalAddr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = caller.Close() }()
	sockets := map[string]Socket{}
	for address, conn := range map[net.Addr]any{tcp.Addr(): tcp, udp.LocalAddr(): udp, caller.LocalAddr(): caller} {
		var stat unix.Stat_t
		raw, _ := conn.(syscall.Conn).SyscallConn()
		_ = raw.Control(func(fd uintptr) { _ = unix.Fstat(int(fd), &stat) })
		sockets[address.String()] = Socket{uint32(stat.Ino), stat.Uid}
	}
	as := func(a net.Addr) Listener {
		at := netip.MustParseAddrPort(a.String())
		return Listener{api.Protocol(a.Network()), at.Addr(), api.HostPort(at.Port()), sockets[a.String()], 0}
	}

	all, err := Listeners()
	for i := range all {
		all[i].Cgroup = 0 // it depends on the host
	}
	if err != nil || !slices.Contains(all, as(tcp.Addr())) || !slices.Contains(all, as(udp.LocalAddr())) || slices.Contains(all, as(caller.LocalAddr())) {
		t.Errorf("want %v and %v but not %v; got %v, %v", tcp.Addr(), udp.LocalAddr(), caller.LocalAddr(), all, err)
	}
	all, err = table{"tcp", api.TCP, unix.AF_INET, unix.IPPROTO_TCP, unix.BPF_TCP_LISTEN}.read()
	if err != nil || !slices.Contains(all, as(tcp.Addr())) {
		t.Errorf("/proc: want %v; got %v, %v", tcp.Addr(), all, err)
	}
}

func TestRemedyKeepsWhatIsReserved(t *testing.T) {
	e := Ephemeral{Bounds: api.Span{First: 32768, Last: 60999}, Reserved: api.Spans{{First: 50000, Last: 50000}}}
	got := e.Remedy(api.Spans{{First: 32000, Last: 33000}})
	if want := "sysctl -w net.ipv4.ip_local_reserved_ports=32768-33000,50000"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if e, err := EphemeralPorts(); err != nil || e.Bounds.First < 1 {
		t.Errorf("EphemeralPorts = %v, %v", e, err)
	}
}
