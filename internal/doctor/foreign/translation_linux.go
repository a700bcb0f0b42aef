package foreign

import (
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
)

// Translations says which flows to this host another table sends elsewhere, as
// Docker does with published ports. It reads the rules as [DroppedBy] does.
func Translations(flows []Flow) ([]Translation, error) {
	all := make([]Translation, len(flows))
	err := walkAll(flows, func(i int, chain *nftables.Chain, w *walker) {
		if chain.Type == nftables.ChainTypeNAT && !all[i].Translated && w.walk(chain.Table, chain.Name, 0) == expr.VerdictAccept {
			for _, e := range w.last {
				if t := translationBy(e); t.Translated {
					all[i] = t
				}
			}
		}
	})
	return all, err
}

// translationBy reads one expression of a rule.
func translationBy(e expr.Any) Translation {
	to := func(ip net.IP, port uint16) Translation {
		address, _ := netip.AddrFromSlice(ip)
		return Translation{true, netip.AddrPortFrom(address.Unmap(), port)}
	}
	switch e := e.(type) {
	case *expr.NAT:
		return Translation{Translated: e.Type == expr.NATTypeDestNAT}
	case *expr.Target:
		if e.Name != "DNAT" {
			break
		}
		switch info := e.Info.(type) {
		case *xt.NatRange2:
			return to(info.MinIP, info.MinPort)
		case *xt.NatRange:
			return to(info.MinIP, info.MinPort)
		}
		return Translation{Translated: true}
	}
	return Translation{}
}
