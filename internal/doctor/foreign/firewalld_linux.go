package foreign

import (
	"math/bits"
	"net/netip"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall/nft"
)

const firewalldTable = "firewalld"

// zoneOf returns the zone of firewalld's whose incoming packets enter this chain, or "".
func zoneOf(table *nftables.Table, chain string) string {
	zone, ok := strings.CutPrefix(chain, "filter_IN_")
	if !ok || table.Name != firewalldTable || strings.HasPrefix(zone, "policy_") {
		return ""
	}
	return zone
}

// ReadZoning reads firewalld's table. Without one, the answer is empty.
func ReadZoning() (z Zoning, err error) {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return z, err
	}
	defer func() { _ = conn.CloseLasting() }()
	chains, err := conn.ListChains()
	if err != nil {
		return z, nft.Explain(err)
	}
	found := false
	for _, chain := range chains {
		if chain.Table.Name != firewalldTable || !strings.HasPrefix(chain.Name, "filter_INPUT") {
			continue
		}
		found = true
		rules, err := conn.GetRules(chain.Table, chain)
		if err != nil {
			return z, nft.Explain(err)
		}
		for _, rule := range rules {
			source, next := sourceBinding(rule.Exprs)
			switch zone := zoneOf(chain.Table, next); {
			case !source.IsValid() || zone == "":
			case zone == "drop" || zone == "block":
				z.ShutOut = append(z.ShutOut, source)
			default:
				z.Networks = append(z.Networks, source)
			}
		}
	}
	if found {
		for _, n := range readAttachments() {
			z.Networks = append(z.Networks, n.network.Masked())
		}
	}
	return z, nil
}

// sourceBinding reads a rule that sends the packets of one source network to a chain.
func sourceBinding(rule []expr.Any) (source netip.Prefix, chain string) {
	const ipv4Source, ipv6Source = 12, 8 // offsets in the header
	var address []byte
	length := 0
	for _, e := range rule {
		switch e := e.(type) {
		case *expr.Payload:
			if size := map[uint32]int{ipv4Source: 4, ipv6Source: 16}[e.Offset]; e.Base == expr.PayloadBaseNetworkHeader {
				address, length = make([]byte, size), 8*int(e.Len) // a prefix of whole bytes has no mask
			}
		case *expr.Bitwise:
			length = 0
			for _, b := range e.Mask {
				length += bits.OnesCount8(b)
			}
		case *expr.Cmp:
			copy(address, e.Data)
			if a, ok := netip.AddrFromSlice(address); ok && e.Op == expr.CmpOpEq {
				source = netip.PrefixFrom(a, length)
			}
			address = nil
		case *expr.Lookup:
			address = nil
		case *expr.Verdict:
			chain = e.Chain
		}
	}
	return source, chain
}
