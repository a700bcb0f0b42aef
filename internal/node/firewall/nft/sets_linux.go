package nft

import (
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// The sets and maps that hold no entries. The last two end in a family.
const (
	setRanges   = "ranges"
	setStamp    = "stamp"
	setSameLink = "same_link"
	setCut      = "cut"
	setSelf     = "self"
)

// entrySet is the set or map for one sort of entry.
type entrySet struct {
	kind   firewall.Kind
	family family // empty for a kind that holds at every address
	at     bool   // the entries hold at one address of the host
	width  firewall.Width
}

// entrySets returns them all.
func entrySets() []entrySet {
	sets := []entrySet{{kind: firewall.KindTwin}}
	for _, w := range firewall.Widths() {
		sets = append(sets, entrySet{kind: firewall.KindShut, width: w}, entrySet{kind: firewall.KindLoopback, width: w})
		for _, f := range families() {
			for _, kind := range []firewall.Kind{firewall.KindOpen, firewall.KindForward, firewall.KindSender} {
				sets = append(sets, entrySet{kind, f, false, w}, entrySet{kind, f, true, w})
			}
			sets = append(sets, entrySet{firewall.KindTarget, f, false, w}, entrySet{firewall.KindGuardedTarget, f, false, w})
		}
	}
	return sets
}

// name is such as "open4", or "forward6_at_x32" for tiles of 32 numbers at one address.
func (s entrySet) name() string {
	name := [...]string{
		firewall.KindOpen: "open", firewall.KindShut: "shut", firewall.KindTwin: "twins", firewall.KindForward: "forward", firewall.KindLoopback: "from_loopback",
		firewall.KindTarget: "targets", firewall.KindGuardedTarget: "guarded_targets", firewall.KindSender: "senders",
	}[s.kind] + string(s.family)
	if s.at {
		name += "_at"
	}
	if s.width > 0 {
		name += "_x" + strconv.Itoa(s.width.Size())
	}
	return name
}

func (s entrySet) keyedByAddress() bool { return s.at || s.kind.AtTarget() }

// key returns the fields by which a packet is looked up: those of its source
// for a sender, and else those of its destination.
func (s entrySet) key() []field {
	address, port := s.family.daddr(), dport()
	if s.kind == firewall.KindSender {
		address, port = s.family.saddr(), sport()
	}
	return inKeyOrder(s, address, l4proto(), port.tile(s.width))
}

// inKeyOrder lines up the parts of a set's key. A masked port goes first, since
// nft could not read its own listing of a NAT rule that has one elsewhere.
func inKeyOrder[T any](s entrySet, address, protocol, port T) []T {
	parts := []T{protocol, port}
	if s.width > 0 {
		parts = []T{port, protocol}
	}
	switch {
	case !s.keyedByAddress():
		return parts
	case s.width > 0:
		return append(parts, address)
	}
	return append([]T{address}, parts...)
}

// parseKey reads the key of one of the set's elements.
func (s entrySet) parseKey(key []byte) (netip.Addr, api.Protocol, uint16) {
	if s.width > 0 && len(key) >= 8 {
		key = slices.Concat(key[8:], key[4:8], key[:4])
	}
	return slotOf(key)
}

// holds matches the packets that the set has.
func (s entrySet) holds() step { return in(s.name(), s.key()...) }

// value is what a map has for each key.
type value uint8

const (
	valueNone value = iota
	valueVerdict
	valueEndpoint
	valueAddress
	valuePort
)

func (s entrySet) value() value {
	hasAddress := s.kind == firewall.KindForward || s.kind == firewall.KindSender && s.at
	switch {
	case s.kind == firewall.KindTwin || s.kind == firewall.KindGuardedTarget:
		return valueVerdict
	case hasAddress && s.width == 0:
		return valueEndpoint
	case hasAddress:
		return valueAddress
	case s.kind == firewall.KindSender && s.width == 0:
		return valuePort
	}
	return valueNone
}

func (s entrySet) declaration() nftables.Set {
	protocol, port, address, join := nftables.TypeInetProto, nftables.TypeInetService, s.family.datatype(), nftables.MustConcatSetType
	set := nftables.Set{Name: s.name(), KeyType: join(inKeyOrder(s, address, protocol, port)...), IsMap: s.value() != valueNone}
	set.DataType = [...]nftables.SetDatatype{
		valueVerdict: nftables.TypeVerdict, valueEndpoint: join(address, port), valueAddress: address, valuePort: port,
	}[s.value()]
	return set
}

func (tx *transaction) declareSets() {
	protocol, port, join := nftables.TypeInetProto, nftables.TypeInetService, nftables.MustConcatSetType
	tx.set(nftables.Set{Name: setStamp, KeyType: join(nftables.TypeMark, nftables.TypeMark)})
	tx.set(nftables.Set{Name: setRanges, KeyType: port, Interval: true, IsMap: true, DataType: nftables.TypeVerdict})
	for _, s := range entrySets() {
		tx.set(s.declaration())
	}
	learnt := func(name string, key nftables.SetDatatype, timeout time.Duration) {
		tx.set(nftables.Set{Name: name, KeyType: key, Dynamic: true, HasTimeout: true, Timeout: timeout, Size: flows.MaxCuts})
	}
	learnt(setSameLink, join(nftables.TypeIFIndex, nftables.TypeIFIndex), time.Minute)
	for _, f := range families() {
		address := f.datatype()
		learnt(setSelf+string(f), join(address, address), time.Minute)
		learnt(setCut+string(f), join(address, protocol, port, address, port), flows.CutFor)
	}
}
