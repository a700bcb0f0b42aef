package nft

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// step is a match or a statement: the pieces that rules are made of.
type step []expr.Any

// first is the first of the kernel's four-byte registers.
const first = unix.NFT_REG32_00

// field is a part of a packet, or a fact about it, that can go in a register.
type field struct {
	size uint32
	load func(register uint32) expr.Any
	mask []byte // if set, the bits that count in a key
}

func meta(key expr.MetaKey, size uint32) field {
	return field{size: size, load: func(r uint32) expr.Any { return &expr.Meta{Key: key, Register: r} }}
}

func tracked(key expr.CtKey, size uint32) field {
	return field{size: size, load: func(r uint32) expr.Any { return &expr.Ct{Key: key, Register: r} }}
}

func header(base expr.PayloadBase, offset, size uint32) field {
	return field{size: size, load: func(r uint32) expr.Any { return &expr.Payload{Base: base, Offset: offset, Len: size, DestRegister: r} }}
}

func l4proto() field  { return meta(expr.MetaKeyL4PROTO, 1) }
func sport() field    { return header(expr.PayloadBaseTransportHeader, 0, 2) }
func dport() field    { return header(expr.PayloadBaseTransportHeader, 2, 2) }
func tcpFlags() field { return header(expr.PayloadBaseTransportHeader, 13, 1) }
func iif() field      { return meta(expr.MetaKeyIIF, 4) }
func oif() field      { return meta(expr.MetaKeyOIF, 4) }

func packetType() field { return meta(expr.MetaKeyPKTTYPE, 1) }
func status() field     { return tracked(expr.CtKeySTATUS, 4) }

// end is one of a packet's two.
type end bool

const (
	source      end = true
	destination end = false
)

func (e end) port() field {
	if e == source {
		return sport()
	}
	return dport()
}

func (f family) address(e end) field {
	if e == source {
		return f.saddr()
	}
	return f.daddr()
}

// perFamily returns a rule for each family, which holds only in that one.
func perFamily(build func(family) step) (rules []step) {
	for _, f := range families() {
		rules = append(rules, rule(f.only(), build(f)))
	}
	return rules
}

const (
	loopbackIndex   = 1      // in every network namespace
	directionReply  = 1      // IP_CT_DIR_REPLY
	statusConfirmed = 1 << 3 // IPS_CONFIRMED
	statusSNAT      = 1 << 4 // IPS_SRC_NAT
	statusDNAT      = 1 << 5 // IPS_DST_NAT
	metaSDIF        = 33     // NFT_META_SDIF
	flagSYN         = 0x02
	flagACK         = 0x10
)

func isProtocol(p api.Protocol) step { return l4proto().is(flows.ProtocolNumber(p)) }
func isTCP() step                    { return isProtocol(api.TCP) }
func isUDP() step                    { return isProtocol(api.UDP) }
func isOriginal() step               { return tracked(expr.CtKeyDIRECTION, 1).is(0) }
func isReply() step                  { return tracked(expr.CtKeyDIRECTION, 1).is(directionReply) }
func isNew() step                    { return tracked(expr.CtKeySTATE, 4).has(expr.CtStateBitNEW) }
func isUntracked() step              { return tracked(expr.CtKeySTATE, 4).has(expr.CtStateBitUNTRACKED) }

func isSYN() step {
	return rule(isTCP(), tcpFlags().masked([]byte{flagSYN | flagACK}, expr.CmpOpEq, []byte{flagSYN}))
}

// continuesConnection leaves out a SYN, which could begin anew where an old connection is still tracked.
func continuesConnection() step {
	return rule(tracked(expr.CtKeySTATE, 4).has(expr.CtStateBitESTABLISHED), isTCP(), tcpFlags().masked([]byte{flagSYN}, expr.CmpOpEq, []byte{0}))
}

// isFirstPacket is not isNew, which lasts for as long as a UDP flow is unanswered.
func isFirstPacket() step { return status().masked(native(statusConfirmed), expr.CmpOpEq, native(0)) }

// tile is a port with the bits cleared that vary within a tile.
func (f field) tile(w firewall.Width) field {
	if w > 0 {
		f.mask = binary.BigEndian.AppendUint16(nil, w.TileOf(0xffff))
	}
	return f
}

// addressType is the routing table's view of the source or the destination.
func addressType(e end) field {
	return field{size: 4, load: func(r uint32) expr.Any {
		return &expr.Fib{Register: r, ResultADDRTYPE: true, FlagSADDR: e == source, FlagDADDR: e == destination}
	}}
}

// socketCgroup is the cgroup, so far from the root, of the host's socket that would get the packet.
// Without such a socket, or such a cgroup, the rule ends.
func socketCgroup(level uint32) field {
	return field{size: 8, load: func(r uint32) expr.Any { return &expr.Socket{Key: expr.SocketKeyCgroupv2, Level: level, Register: r} }}
}

// hasSocket matches a packet that any socket would get. Each has this flag, which is 0 or 1.
func hasSocket() step {
	return step{&expr.Socket{Key: expr.SocketKeyTransparent, Register: first}, &expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: []byte{2}}}
}

// vrfSlave is the interface by which a packet came into a VRF, or 0.
func vrfSlave() field { return meta(metaSDIF, 4) }

// family is IPv4 or IPv6. Its value ends the names of its sets.
type family string

const (
	ip4 family = "4"
	ip6 family = "6"
)

func families() []family { return []family{ip4, ip6} }

func familyOf(a netip.Addr) family {
	if a.Is4() {
		return ip4
	}
	return ip6
}

func pick[T any](f family, v4, v6 T) T {
	if f == ip4 {
		return v4
	}
	return v6
}

func (f family) size() uint32  { return pick[uint32](f, 4, 16) }
func (f family) number() uint8 { return pick[uint8](f, unix.NFPROTO_IPV4, unix.NFPROTO_IPV6) }
func (f family) only() step    { return meta(expr.MetaKeyNFPROTO, 1).is(f.number()) }

func (f family) datatype() nftables.SetDatatype {
	return pick(f, nftables.TypeIPAddr, nftables.TypeIP6Addr)
}

func (f family) saddr() field {
	return header(expr.PayloadBaseNetworkHeader, pick[uint32](f, 12, 8), f.size())
}

func (f family) daddr() field {
	return header(expr.PayloadBaseNetworkHeader, pick[uint32](f, 16, 24), f.size())
}

func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func (f field) is(value ...byte) step {
	return step{f.load(first), &expr.Cmp{Op: expr.CmpOpEq, Register: first, Data: value}}
}

func (f field) isNot(value ...byte) step {
	return step{f.load(first), &expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: value}}
}

func (f field) isNoneOf(values ...uint32) step {
	s := step{f.load(first)}
	for _, value := range values {
		s = append(s, &expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: native(value)})
	}
	return s
}

func (f field) masked(mask []byte, op expr.CmpOp, value []byte) step {
	return step{
		f.load(first),
		&expr.Bitwise{SourceRegister: first, DestRegister: first, Len: f.size, Mask: mask, Xor: make([]byte, f.size)},
		&expr.Cmp{Op: op, Register: first, Data: value},
	}
}

func (f field) has(bit uint32) step { return f.masked(native(bit), expr.CmpOpNeq, native(0)) }

// within needs no mask for a single address.
func (f field) within(p netip.Prefix) step {
	if p.IsSingleIP() {
		return f.is(p.Addr().AsSlice()...)
	}
	return f.masked(net.CIDRMask(p.Bits(), p.Addr().BitLen()), expr.CmpOpEq, p.Addr().AsSlice())
}

// span compares a port with a span: for being in it with CmpOpEq, and outside it with CmpOpNeq.
func (f field) span(op expr.CmpOp, s api.Span) step {
	from, to := binary.BigEndian.AppendUint16(nil, uint16(s.First)), binary.BigEndian.AppendUint16(nil, uint16(s.Last))
	return step{f.load(first), &expr.Range{Op: op, Register: first, FromData: from, ToData: to}}
}

// keyed loads the fields side by side, and then runs an expression on them.
func keyed(fields []field, then expr.Any) step {
	var s step
	register := uint32(first)
	for _, f := range fields {
		s = append(s, f.load(register))
		if f.mask != nil {
			s = append(s, &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: f.size, Mask: f.mask, Xor: make([]byte, f.size)})
		}
		register += (f.size + 3) / 4
	}
	return append(s, then)
}

func in(set string, key ...field) step {
	return keyed(key, &expr.Lookup{SourceRegister: first, SetName: set})
}

func notIn(set string, key ...field) step {
	return keyed(key, &expr.Lookup{SourceRegister: first, SetName: set, Invert: true})
}

// remember adds the key to a set, or renews its timeout.
func remember(set string, key ...field) step {
	return keyed(key, &expr.Dynset{SrcRegKey: first, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE})
}

// forget removes the key from a set.
func forget(set string, key ...field) step {
	const operationDelete = 2 // NFT_DYNSET_OP_DELETE
	return keyed(key, &expr.Dynset{SrcRegKey: first, SetName: set, Operation: operationDelete})
}

// fetch loads what a map has for the key. Without that, the rule ends.
func fetch(values string, key ...field) step {
	return keyed(key, &expr.Lookup{SourceRegister: first, SetName: values, IsDestRegSet: true, DestRegister: first})
}

// translate changes a source or a destination to what was fetched: an address
// and a port, or for a tile of several numbers an address only.
func (f family) translate(side expr.NATType, w firewall.Width) step {
	nat := &expr.NAT{Type: side, Family: uint32(f.number()), RegAddrMin: first}
	if w == 0 {
		nat.RegProtoMin = first + f.size()/4
	}
	return step{nat}
}

func labelled(l flows.Label) step {
	return tracked(expr.CtKeyLABELS, flows.LabelBytes).masked(l.Bytes(), expr.CmpOpNeq, make([]byte, flows.LabelBytes))
}

func unlabelled(l flows.Label) step {
	return tracked(expr.CtKeyLABELS, flows.LabelBytes).masked(l.Bytes(), expr.CmpOpEq, make([]byte, flows.LabelBytes))
}

func setLabel(l flows.Label) step {
	return step{&expr.Immediate{Register: first, Data: l.Bytes()}, &expr.Ct{Key: expr.CtKeyLABELS, Register: first, SourceRegister: true}}
}

// overwrite puts the first register in a header's field, unseen by connection tracking.
func overwrite(f field) *expr.Payload {
	write := f.load(0).(*expr.Payload)
	write.OperationType, write.SourceRegister = expr.PayloadWrite, first
	return write
}

// overwriteAddress also mends the checksums.
func (f family) overwriteAddress(address field) *expr.Payload {
	const checksumOffset = 10
	write := overwrite(address)
	write.CsumFlags = unix.NFT_PAYLOAD_L4CSUM_PSEUDOHDR
	if f == ip4 {
		write.CsumType, write.CsumOffset = expr.CsumTypeInet, checksumOffset
	}
	return write
}

// rewrite overwrites an IPv4 address.
func rewrite(address field, to netip.Addr) step {
	return step{&expr.Immediate{Register: first, Data: to.AsSlice()}, ip4.overwriteAddress(address)}
}

// sendBack makes a packet's source its destination.
func (f family) sendBack() step { return step{f.saddr().load(first), f.overwriteAddress(f.daddr())} }

// setPort leaves the checksum wrong, so it is only for a packet that is to be dropped.
func setPort(port field, to uint16) step {
	return step{&expr.Immediate{Register: first, Data: portBytes(to)[:2]}, overwrite(port)}
}

func accept() step           { return step{&expr.Verdict{Kind: expr.VerdictAccept}} }
func drop() step             { return step{&expr.Verdict{Kind: expr.VerdictDrop}} }
func goTo(chain string) step { return step{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }
func leave() step            { return step{&expr.Verdict{Kind: expr.VerdictReturn}} }
func jump(chain string) step { return step{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }
func masquerade() step       { return step{&expr.Masq{}} }
func reset() step            { return step{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}} }
func tally(counter string) step {
	return step{&expr.Objref{Type: unix.NFT_OBJECT_COUNTER, Name: counter}}
}

func rule(steps ...step) step { return slices.Concat(steps...) }
