// Package loopback says which hosts may be spoken to without TLS.
package loopback

import (
	"net/netip"
	"strings"
)

// Is reports whether a host name or address can only mean this host.
func Is(host string) bool {
	addr, _ := netip.ParseAddr(host)
	return addr.IsLoopback() || strings.EqualFold(host, "localhost")
}
