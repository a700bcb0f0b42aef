package server

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"testing"
)

func TestEachWayFindsTheOwnerOfAnOpenSocketOnly(t *testing.T) {
	ways := map[string]func(from, to netip.AddrPort) (int, bool){"the first that works": socketOwner, "/proc": ownerInProc}
	if lsof, err := exec.LookPath("lsof"); err == nil {
		ways["lsof"] = func(from, to netip.AddrPort) (int, bool) { return ownerByLsof(lsof, from, to) }
	}
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		t.Run(address, func(t *testing.T) {
			listener, err := net.Listen("tcp", address)
			if err != nil {
				t.Skip(err)
			}
			defer func() { _ = listener.Close() }()
			conn, err := net.Dial("tcp", listener.Addr().String())
			if err != nil {
				t.Fatal(err)
			}
			from, to := netip.MustParseAddrPort(conn.LocalAddr().String()), netip.MustParseAddrPort(listener.Addr().String())
			for name, owner := range ways {
				if uid, known := owner(from, to); !known || uid != os.Geteuid() {
					t.Errorf("%s: got uid %d, known %t", name, uid, known)
				}
				if uid, known := owner(to, netip.AddrPortFrom(to.Addr(), 1)); known {
					t.Errorf("%s: a listener passed for a connection of uid %d", name, uid)
				}
			}
			// A caller can send its request and close before the server looks.
			_ = conn.Close()
			for name, owner := range ways {
				if uid, known := owner(from, to); known {
					t.Errorf("%s: a closed socket passed for one of uid %d", name, uid)
				}
			}
		})
	}
}
