package foreign

import (
	"bytes"
	"encoding/binary"
	"net"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
)

// sample is a flow's first packet, in the form in which rules read it.
type sample struct {
	flow               Flow
	network, transport []byte
	meta               map[expr.MetaKey][]byte
}

func newSample(flow Flow, attached attachments) sample {
	const sourcePort, syn = 50000, 0x02
	protocol, family := byte(unix.IPPROTO_TCP), byte(unix.NFPROTO_IPV6)
	if flow.Protocol == api.UDP {
		protocol = unix.IPPROTO_UDP
	}
	s := sample{flow: flow, network: []byte{0: 0x60, 6: protocol, 7: 64}, transport: []byte{13: syn, 19: 0}}
	if flow.Source.Is4() {
		s.network, family = []byte{0: 0x45, 8: 64, 9: protocol, 11: 0}, unix.NFPROTO_IPV4
	}
	s.network = slices.Concat(s.network, flow.Source.AsSlice(), flow.Destination.Addr().AsSlice())
	binary.BigEndian.PutUint16(s.transport, sourcePort)
	binary.BigEndian.PutUint16(s.transport[2:], flow.Destination.Port())

	s.meta = map[expr.MetaKey][]byte{expr.MetaKeyL4PROTO: {protocol}, expr.MetaKeyNFPROTO: {family}}
	s.meta[expr.MetaKeyIIFNAME], s.meta[expr.MetaKeyIIF] = nameAndIndex(attached.arrival(flow))
	if flow.Forwarded {
		s.meta[expr.MetaKeyOIFNAME], s.meta[expr.MetaKeyOIF] = nameAndIndex(attached.facing(flow.Destination.Addr()))
	}
	return s
}

func nameAndIndex(link net.Interface) (name, index []byte) {
	name = make([]byte, unix.IFNAMSIZ)
	copy(name, link.Name)
	return name, binary.NativeEndian.AppendUint32(nil, uint32(link.Index))
}

type setReader func(name string) (*nftables.Set, []nftables.SetElement)

// run returns a rule's verdict on the packet, or "continue".
func (s sample) run(rule []expr.Any, sets setReader) expr.Verdict {
	var value []byte // what the rule has loaded; nil if that is not known
	for _, e := range rule {
		if translates(e) {
			return expr.Verdict{Kind: expr.VerdictAccept}
		}
		holds := true
		switch e := e.(type) {
		case *expr.Verdict:
			return *e
		case *expr.Reject:
			return expr.Verdict{Kind: expr.VerdictDrop}
		case *expr.Target:
			if e.Name == "REJECT" {
				return expr.Verdict{Kind: expr.VerdictDrop}
			}
		case *expr.Counter, *expr.Log, *expr.Objref, *expr.Immediate:
		case *expr.Meta, *expr.Payload, *expr.Ct, *expr.Fib:
			value = s.load(e)
		case *expr.Bitwise:
			value = masked(value, e)
		case *expr.Cmp:
			holds = len(value) >= len(e.Data) && compares(bytes.Compare(value[:len(e.Data)], e.Data), e.Op)
		case *expr.Range:
			holds = value != nil && (bytes.Compare(value, e.FromData) >= 0 && bytes.Compare(value, e.ToData) <= 0) == (e.Op == expr.CmpOpEq)
		case *expr.Lookup:
			set, elements := sets(e.SetName)
			holds = value != nil && set != nil && !set.IsMap && !set.Concatenation && member(value, elements, set.Interval) != e.Invert
		case *expr.Match:
			holds = s.matches(e)
		default:
			holds = false
		}
		if !holds {
			break
		}
	}
	return expr.Verdict{Kind: expr.VerdictContinue}
}

// translates reports whether an expression gives the packet a new destination.
func translates(e expr.Any) bool {
	switch e := e.(type) {
	case *expr.NAT:
		return e.Type == expr.NATTypeDestNAT
	case *expr.Target:
		return e.Name == "DNAT"
	}
	return false
}

func (s sample) load(e expr.Any) []byte {
	const statusDNAT = 1 << 5
	switch e := e.(type) {
	case *expr.Meta:
		return s.meta[e.Key]
	case *expr.Payload:
		header := map[expr.PayloadBase][]byte{expr.PayloadBaseNetworkHeader: s.network, expr.PayloadBaseTransportHeader: s.transport}[e.Base]
		if int(e.Offset+e.Len) <= len(header) {
			return header[e.Offset : e.Offset+e.Len]
		}
	case *expr.Fib:
		if e.ResultADDRTYPE && e.FlagDADDR && !s.flow.Forwarded {
			return binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)
		}
	case *expr.Ct:
		if e.Key == expr.CtKeySTATE {
			return binary.NativeEndian.AppendUint32(nil, expr.CtStateBitNEW)
		} else if e.Key == expr.CtKeySTATUS && s.flow.Forwarded {
			return binary.NativeEndian.AppendUint32(nil, statusDNAT)
		}
	}
	return nil
}

func masked(value []byte, e *expr.Bitwise) []byte {
	if len(value) < len(e.Mask) || len(e.Xor) != len(e.Mask) {
		return nil
	}
	out := make([]byte, len(e.Mask))
	for i := range out {
		out[i] = value[i]&e.Mask[i] ^ e.Xor[i]
	}
	return out
}

func compares(order int, op expr.CmpOp) bool {
	return map[expr.CmpOp]bool{
		expr.CmpOpEq: order == 0, expr.CmpOpNeq: order != 0, expr.CmpOpLt: order < 0, expr.CmpOpLte: order <= 0, expr.CmpOpGt: order > 0, expr.CmpOpGte: order >= 0,
	}[op]
}

// member looks a value up in a set. An interval is an element that starts it
// and one that lies just past its end.
func member(value []byte, elements []nftables.SetElement, intervals bool) bool {
	var nearest *nftables.SetElement
	for i, e := range elements {
		if order := bytes.Compare(e.Key, value); order == 0 && !e.IntervalEnd {
			return true
		} else if intervals && order <= 0 && (nearest == nil || bytes.Compare(e.Key, nearest.Key) > 0 || bytes.Equal(e.Key, nearest.Key) && !e.IntervalEnd) {
			nearest = &elements[i]
		}
	}
	return nearest != nil && !nearest.IntervalEnd
}

// matches works out the extensions of iptables that rules on ports use.
func (s sample) matches(m *expr.Match) bool {
	const stateNew, stateDNAT = 1 << 3, 1 << 7
	port := s.flow.Destination.Port()
	onPorts := func(from, to [2]uint16, inverted bool) bool {
		return from == [2]uint16{0, api.MaxPort} && !inverted && to[0] <= port && port <= to[1]
	}
	switch info := m.Info.(type) {
	case *xt.Tcp:
		return onPorts(info.SrcPorts, info.DstPorts, info.InvFlags != 0) && s.transport[13]&info.FlagsMask == info.FlagsCmp
	case *xt.Udp:
		return onPorts(info.SrcPorts, info.DstPorts, info.InvFlags != 0)
	case *xt.ConntrackMtinfo3:
		inState := info.StateMask&stateNew != 0 || info.StateMask&stateDNAT != 0 && s.flow.Forwarded
		atPort := info.OrigDstPort <= s.flow.HostPort && s.flow.HostPort <= info.OrigDstPortHigh
		switch xt.ConntrackFlags(info.MatchFlags) &^ xt.ConntrackStateAlias {
		case xt.ConntrackState:
			return inState != (info.InvertFlags != 0)
		case xt.ConntrackState | xt.ConntrackOrigDstPort:
			return inState && atPort && info.InvertFlags == 0
		}
	case *xt.AddrTypeV1:
		return info.Source == 0 && info.Flags == 0 && info.Dest&uint16(xt.AddrTypeLocal) != 0 && !s.flow.Forwarded
	case *xt.Unknown:
		if m.Name == "multiport" {
			return multiportHas(*info, port)
		}
	}
	return m.Name == "comment"
}

// multiportHas reads struct xt_multiport_v1: a direction, a count, 15 ports,
// 15 flags that say a port starts a span, and whether the match is inverted.
func multiportHas(info []byte, port uint16) bool {
	const slots, ports, flags, invert, bySource = 15, 2, 32, 47, 0
	if len(info) <= invert || info[0] == bySource {
		return false
	}
	at := func(i int) uint16 { return binary.NativeEndian.Uint16(info[ports+2*i:]) }
	found := false
	for i := 0; i < min(int(info[1]), slots); i++ {
		first := at(i)
		if info[flags+i] != 0 {
			i++
		}
		found = found || first <= port && port <= at(i)
	}
	return found != (info[invert] != 0)
}
