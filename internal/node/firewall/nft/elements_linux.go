package nft

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// In a concatenation every field is padded to four bytes.

func portBytes(port uint16) []byte { return []byte{byte(port >> 8), byte(port), 0, 0} }

func protocolBytes(p api.Protocol) []byte { return []byte{flows.ProtocolNumber(p), 0, 0, 0} }

// setOf returns the set that holds an entry.
func setOf(e firewall.Entry) entrySet {
	s := entrySet{kind: e.Kind, width: e.Width}
	if e.Address.IsValid() {
		s.family = familyOf(e.Address)
	}
	switch e.Kind {
	case firewall.KindGuardedTarget, firewall.KindTwin:
		s.rangeName = e.Range
	case firewall.KindOwn:
		s.rangeName, s.at = e.Range, !e.Address.IsUnspecified()
	case firewall.KindOpen, firewall.KindForward, firewall.KindForwarded, firewall.KindOther:
		s.at = !e.Address.IsUnspecified()
	case firewall.KindSender:
		s.at = !e.To.Addr().IsUnspecified()
	}
	return s
}

// elementOf returns an entry as its set holds it.
func elementOf(e firewall.Entry) nftables.SetElement {
	s := setOf(e)
	el := nftables.SetElement{Key: slices.Concat(inKeyOrder(s, e.Address.AsSlice(), protocolBytes(e.Protocol), portBytes(e.Port))...)}
	switch s.value() {
	case valueEndpoint:
		el.Val = append(e.To.Addr().AsSlice(), portBytes(e.To.Port())...)
	case valueAddress:
		el.Val = e.To.Addr().AsSlice()
	case valuePort:
		el.Val = portBytes(e.To.Port())[:2]
	}
	return el
}

// endpointOf reads an address that is followed by a padded port.
func endpointOf(data []byte) netip.AddrPort {
	if len(data) < 8 {
		return netip.AddrPort{}
	}
	address, _ := netip.AddrFromSlice(data[:len(data)-4])
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(data[len(data)-4:]))
}

// slotOf reads a key: an optional address, a protocol and a port.
func slotOf(key []byte) (netip.Addr, api.Protocol, uint16) {
	if len(key) < 8 {
		return netip.Addr{}, "", 0
	}
	address, _ := netip.AddrFromSlice(key[:len(key)-8])
	protocol, _ := flows.ProtocolOf(key[len(key)-8])
	return address, protocol, binary.BigEndian.Uint16(key[len(key)-4:])
}

// An interval is an element for its first value and one for the value after
// its last. An interval that runs to the very end has no second element.

func networkElements(f family, networks []netip.Prefix) []nftables.SetElement {
	var els []nftables.SetElement
	for _, p := range networks {
		if familyOf(p.Addr()) != f {
			continue
		}
		els = append(els, nftables.SetElement{Key: p.Addr().AsSlice()})
		if after := addressAfter(p); after.IsValid() {
			els = append(els, nftables.SetElement{Key: after.AsSlice(), IntervalEnd: true})
		}
	}
	return els
}

// addressAfter returns the first address past a network, or the zero Addr.
func addressAfter(p netip.Prefix) netip.Addr {
	bytes := p.Addr().AsSlice()
	for bit := p.Bits(); bit < p.Addr().BitLen(); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(bytes)
	return last.Next()
}

// interval is a first element, and the key after its last value or nil.
type interval struct {
	nftables.SetElement
	after []byte
}

func intervalsOf(els []nftables.SetElement) []interval {
	slices.SortFunc(els, func(a, b nftables.SetElement) int {
		if order := slices.Compare(a.Key, b.Key); order != 0 || a.IntervalEnd == b.IntervalEnd {
			return order
		} else if a.IntervalEnd {
			return -1
		}
		return 1
	})
	var intervals []interval
	for _, el := range els {
		if !el.IntervalEnd {
			intervals = append(intervals, interval{SetElement: el})
		} else if len(intervals) > 0 {
			intervals[len(intervals)-1].after = el.Key
		}
	}
	return intervals
}

// networks covers an interval of addresses with the fewest networks.
func (i interval) networks() []netip.Prefix {
	var all []netip.Prefix
	from, _ := netip.AddrFromSlice(i.Key)
	end, _ := netip.AddrFromSlice(i.after)
	for bits := 0; from.IsValid() && from != end && bits <= from.BitLen(); bits++ {
		if p := netip.PrefixFrom(from, bits); p == p.Masked() && !p.Contains(end) {
			all = append(all, p)
			from, bits = addressAfter(p), -1
		}
	}
	return all
}
