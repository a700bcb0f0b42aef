package sockets

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/berth/berth/api"
)

func TestParseNetstat(t *testing.T) {
	got := parseNetstat(`Active Internet connections (including servers)
Proto Recv-Q Send-Q  Local Address   Foreign Address  (state)
tcp4       0      0  10.0.0.5.50000  10.0.0.6.443     ESTABLISHED
tcp4       0      0  127.0.0.1.7000  *.*              LISTEN
tcp4       0      0  *.7003          *.*              CLOSED
tcp46      0      0  *.7001          *.*              LISTEN
udp6       0      0  fe80::1%lo0.123 *.*
udp4       0      0  *.*             *.*
`)
	want := []Listener{
		{api.TCP, netip.MustParseAddr("127.0.0.1"), 7000, Socket{}, 0},
		{api.TCP, netip.IPv6Unspecified(), 7001, Socket{}, 0},
		{api.UDP, netip.MustParseAddr("fe80::1"), 123, Socket{}, 0},
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if ports := Ports(got); ports.TCP.String() != "7000-7001" || ports.UDP.String() != "123" {
		t.Errorf("ports = %v", ports)
	}
}
