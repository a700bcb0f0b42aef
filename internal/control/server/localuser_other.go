//go:build !linux

package server

import "net/netip"

func socketOwner(from, to netip.AddrPort) (uid int, known bool) {
	return ownerByLsof("/usr/sbin/lsof", from, to)
}
