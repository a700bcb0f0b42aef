package foreign

import (
	"net"
	"net/netip"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
)

// isPodmans reports whether a chain is one in which Podman translates, with netavark or with CNI plugins.
func isPodmans(table *nftables.Table, chain string) bool {
	return table.Name == "netavark" || strings.HasPrefix(chain, "NETAVARK-DN-") || strings.HasPrefix(chain, "CNI-DN-")
}

// translatedTo returns the address to which a rule translates, or zero if it takes that from a map.
func translatedTo(rule []expr.Any) netip.Addr {
	var to net.IP
	registers := map[uint32][]byte{}
	for _, e := range rule {
		switch e := e.(type) {
		case *expr.Immediate:
			registers[e.Register] = e.Data
		case *expr.NAT:
			to = registers[e.RegAddrMin]
		case *expr.Target:
			switch info := e.Info.(type) {
			case *xt.NatRange:
				to = info.MinIP
			case *xt.NatRange2:
				to = info.MinIP
			}
		}
	}
	address, _ := netip.AddrFromSlice(to)
	return address.Unmap()
}
