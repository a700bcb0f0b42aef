package firewall

import (
	"iter"
	"net/netip"

	"github.com/berth/berth/api"
)

// Kind says what an [Entry] does.
type Kind uint8

// The kinds of entry. The first nine are keyed by a host port, and the rest by
// a target's address and port.
const (
	KindOpen           Kind = iota // the port is claimed
	KindShut                       // the port is closed to other hosts, whatever else says
	KindTwin                       // the port is limited to the sources of Range
	KindForward                    // the port is translated to To
	KindForwarded                  // the port has such a translation
	KindLoopback                   // the port is also translated for callers on 127.0.0.1
	KindLocalOnly                  // the port is published on loopback, where no other host may call it
	KindOwn                        // the port has the sources of Range, which is a [Guard.Key]
	KindOther                      // a container publishes the port, and it goes to the range of other ports; without that, it is closed
	KindTarget                     // Berth translates some host port to this one
	KindObservedTarget             // another system does
	KindGuardedTarget              // the port is limited to the sources of Range
	KindSender                     // what the port sends first leaves from To
)

// AtTarget reports whether the kind is keyed by a target's address and port.
func (k Kind) AtTarget() bool { return k >= KindTarget }

// Key is the place of an entry.
type Key struct {
	Kind     Kind
	Protocol api.Protocol // TCP or UDP
	// Address is one address, the unspecified one for all of its family, or
	// the zero Addr for the kinds that hold at every address.
	Address netip.Addr
	// Port is the first number of the entry's tile, and Width the tile's.
	Port  uint16
	Width Width
}

// Span returns the numbers of the key's tile.
func (k Key) Span() api.Span {
	return api.Span{First: api.HostPort(k.Port), Last: api.HostPort(int(k.Port) + k.Width.Size() - 1)}
}

// Entry is what claims contribute to the rules: one element of a kernel set.
type Entry struct {
	Key
	// To is what the first number is translated to. A tile of several numbers
	// is translated to the same numbers at another address.
	To    netip.AddrPort
	Range string
}

// Change leads from one set of entries to another. Remove comes first.
type Change struct{ Remove, Add []Entry }

// Empty reports whether nothing changes.
func (c *Change) Empty() bool { return len(c.Remove)+len(c.Add) == 0 }

func (c *Change) note(was, now Entry) {
	if was == now {
		return
	}
	if was != (Entry{}) {
		c.Remove = append(c.Remove, was)
	}
	if now != (Entry{}) {
		c.Add = append(c.Add, now)
	}
}

// Width is how many low bits of a port number vary within a tile, which is an
// aligned run of numbers, as a CIDR is of addresses. A block of any size is
// covered by under 200 tiles, and a packet's is found by masking its port.
// Tiles go in hash sets, where a change costs the same however full they are.
// In the kernel's interval sets it does not.
type Width uint8

// Widths returns the widths in use, narrowest first.
func Widths() [3]Width { return [...]Width{0, 5, 10} }

// Size returns how many numbers a tile has.
func (w Width) Size() int { return 1 << w }

// TileOf returns the first number of the tile that holds a port.
func (w Width) TileOf(port uint16) uint16 { return port >> w << w }

// tiles covers a span with the fewest tiles, and yields the first number and width of each.
func tiles(span api.Span) iter.Seq2[uint16, Width] {
	return func(yield func(uint16, Width) bool) {
		for next := int(span.First); next <= int(span.Last); {
			var widest Width
			for _, w := range Widths() {
				if next%w.Size() == 0 && next+w.Size()-1 <= int(span.Last) {
					widest = w
				}
			}
			if !yield(uint16(next), widest) {
				return
			}
			next += widest.Size()
		}
	}
}

// numbers yields each number of a span as a tile of its own.
func numbers(span api.Span) iter.Seq2[uint16, Width] {
	return func(yield func(uint16, Width) bool) {
		for next := span.First; next <= span.Last; next++ {
			if !yield(uint16(next), 0) {
				return
			}
		}
	}
}
