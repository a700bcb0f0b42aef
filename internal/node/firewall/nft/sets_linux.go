package nft

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// Some sets that hold no entries. The last two end in a family.
const (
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
	// rangeName is the key of the guard that judges these ports, where that is not their range's
	// usual one. A verdict map will not do: while a table is replaced, the old one's maps
	// are empty and its rules still run. Each new element would also be checked for loops.
	rangeName string
}

func kindNames() []string {
	return []string{
		firewall.KindOpen: "open", firewall.KindShut: "shut", firewall.KindTwin: "twins", firewall.KindForward: "forward", firewall.KindForwarded: "forwarded",
		firewall.KindLoopback: "from_loopback", firewall.KindTarget: "targets", firewall.KindObservedTarget: "observed", firewall.KindGuardedTarget: "guarded",
		firewall.KindSender: "senders", firewall.KindLocalOnly: "local_only", firewall.KindOwn: "own_sources", firewall.KindOther: "published",
	}
}

// name is such as "open4", "forward6_at_x32" for tiles of 32 numbers at one address, or "guarded4.tools".
func (s entrySet) name() string {
	return kindNames()[s.kind] + string(s.family) + s.place() + nameEnding(s.width, s.rangeName)
}

func (s entrySet) place() string {
	if s.at {
		return "_at"
	}
	return ""
}

func nameEnding(width firewall.Width, rangeName string) (ending string) {
	if width > 0 {
		ending = "_x" + strconv.Itoa(width.Size())
	}
	if rangeName != "" {
		ending += "." + rangeName
	}
	return ending
}

func parseWidth(size string) firewall.Width {
	for _, w := range firewall.Widths() {
		if size == strconv.Itoa(w.Size()) {
			return w
		}
	}
	return 0
}

var entrySetName = regexp.MustCompile(`^([a-z_]+?)([46])?(_at)?(?:_x(\d+))?(?:\.(.+))?$`)

func parseEntrySet(name string) (entrySet, bool) {
	m := entrySetName.FindStringSubmatch(name)
	if m == nil || !slices.Contains(kindNames(), m[1]) {
		return entrySet{}, false
	}
	return entrySet{firewall.Kind(slices.Index(kindNames(), m[1])), family(m[2]), m[3] != "", parseWidth(m[4]), m[5]}, true
}

func (s entrySet) keyedByAddress() bool { return s.at || s.kind.AtTarget() }

// key returns the fields by which a packet is looked up: those of its source
// for a sender, and else those of its destination.
func (s entrySet) key() []field {
	if s.kind == firewall.KindSender {
		return s.keyAt(source)
	}
	return s.keyAt(destination)
}

func (s entrySet) keyAt(e end) []field {
	return inKeyOrder(s, s.family.address(e), l4proto(), e.port().tile(s.width))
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
func (s entrySet) holds() step {
	if s.family == "" {
		return in(s.name(), s.key()...)
	}
	return rule(s.family.only(), in(s.name(), s.key()...))
}

// value is what a map has for each key.
type value uint8

const (
	valueNone value = iota
	valueEndpoint
	valueAddress
	valuePort
)

func (s entrySet) value() value {
	hasAddress := s.kind == firewall.KindForward || s.kind == firewall.KindSender && s.at
	switch {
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
		valueEndpoint: join(address, port), valueAddress: address, valuePort: port,
	}[s.value()]
	return set
}

// learnt declares a set that the rules fill, and whose elements expire.
func learnt(name string, key nftables.SetDatatype, timeout time.Duration) nftables.Set {
	return nftables.Set{Name: name, KeyType: key, Dynamic: true, HasTimeout: true, Timeout: timeout, Size: flows.MaxCuts}
}

func networkSet(name string, f family) nftables.Set {
	return nftables.Set{Name: name, KeyType: f.datatype(), Interval: true}
}
