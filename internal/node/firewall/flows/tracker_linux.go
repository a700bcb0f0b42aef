package flows

import (
	"encoding/binary"
	"errors"
	"iter"
	"net/netip"
	"syscall"

	"github.com/mdlayher/netlink"
	"github.com/ti-mo/conntrack"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
)

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_tcp.h.
const (
	ctMessageGet = 1

	ctTupleOriginal = 1
	ctTupleReply    = 2
	ctProtocolInfo  = 4
	ctZone          = 18
	ctLabels        = 22

	ctTupleAddresses  = 1
	ctTuplePorts      = 2
	ctSourceV4        = 1
	ctDestinationV4   = 2
	ctSourceV6        = 3
	ctDestinationV6   = 4
	ctProtocolNumber  = 1
	ctSourcePort      = 2
	ctDestinationPort = 3

	ctInfoTCP      = 1
	ctTCPState     = 1
	tcpEstablished = 3
)

// tracker reads and deletes the kernel's tracked flows. It reads them as they
// come, on a socket of its own: the library would first build them all, which
// for 100,000 takes 250 MB and keeps the garbage collector on every core.
type tracker struct {
	conn *conntrack.Conn
	dump *netlink.Conn
}

// trackerEntry is a tracked flow, with what else it takes to name it to the kernel.
type trackerEntry struct {
	trackedFlow
	zone uint16
}

func dialTracker() (*tracker, error) {
	conn, err := conntrack.Dial(nil)
	if err != nil {
		return nil, err
	}
	dump, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return &tracker{conn, dump}, nil
}

func (t *tracker) close() {
	_ = t.conn.Close()
	_ = t.dump.Close()
}

// each visits the flows of TCP and UDP, in both families.
func (t *tracker) each(visit func(trackerEntry)) error {
	request, err := t.dump.Send(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_CTNETLINK<<8 | ctMessageGet, Flags: netlink.Request | netlink.Dump},
		Data:   []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, 0},
	})
	if err != nil {
		return err
	}
	buffer := make([]byte, 64<<10) // the kernel sends at most 32 KiB at a time
	for {
		messages, err := t.receive(buffer)
		if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Seq != request.Header.Sequence || len(m.Data) < 4 {
				continue
			}
			if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
				return errorIn(m.Data)
			}
			if entry, ok := parseEntry(m.Data[4:]); ok {
				visit(entry)
			}
		}
	}
}

// receive returns messages that point into the buffer.
func (t *tracker) receive(buffer []byte) ([]syscall.NetlinkMessage, error) {
	raw, err := t.dump.SyscallConn()
	if err != nil {
		return nil, err
	}
	var size int
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		size, readErr = unix.Read(int(fd), buffer)
		return !errors.Is(readErr, unix.EAGAIN)
	})
	if err := errors.Join(err, readErr); err != nil {
		return nil, err
	}
	return syscall.ParseNetlinkMessage(buffer[:size])
}

// errorIn reads the number with which a dump ends.
func errorIn(data []byte) error {
	if number := int32(binary.NativeEndian.Uint32(data)); number < 0 {
		return unix.Errno(-number)
	}
	return nil
}

// attributesOf yields the type and value of each netlink attribute, without copying.
func attributesOf(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for rest := data; len(rest) >= unix.NLA_HDRLEN; {
			size := int(binary.NativeEndian.Uint16(rest))
			kind := binary.NativeEndian.Uint16(rest[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if size < unix.NLA_HDRLEN || size > len(rest) || !yield(kind, rest[unix.NLA_HDRLEN:size]) {
				return
			}
			padded := (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
			rest = rest[min(padded, len(rest)):]
		}
	}
}

// attribute returns the value of the first attribute of a type, or nil.
func attribute(data []byte, want uint16) []byte {
	for kind, value := range attributesOf(data) {
		if kind == want {
			return value
		}
	}
	return nil
}

// bigEndian reads a number of one or two bytes. A missing one is 0.
func bigEndian(value []byte) (n uint16) {
	for _, b := range value {
		n = n<<8 | uint16(b)
	}
	return n
}

func parseEntry(data []byte) (entry trackerEntry, ok bool) {
	entry.live = true
	for kind, value := range attributesOf(data) {
		switch kind {
		case ctTupleOriginal:
			entry.original = parseTuple(value)
			entry.protocol, ok = ProtocolOf(uint8(bigEndian(attribute(attribute(value, ctTuplePorts), ctProtocolNumber))))
		case ctTupleReply:
			entry.reply = parseTuple(value)
		case ctProtocolInfo:
			entry.live = bigEndian(attribute(attribute(value, ctInfoTCP), ctTCPState)) == tcpEstablished
		case ctZone:
			entry.zone = bigEndian(value)
		case ctLabels:
			entry.called, entry.served, entry.fromWorkload = LabelCalled.in(value), LabelServed.in(value), LabelWorkload.in(value)
		}
	}
	return entry, ok
}

func parseTuple(data []byte) tuple {
	var from, to netip.Addr
	for kind, value := range attributesOf(attribute(data, ctTupleAddresses)) {
		switch kind {
		case ctSourceV4, ctSourceV6:
			from, _ = netip.AddrFromSlice(value)
		case ctDestinationV4, ctDestinationV6:
			to, _ = netip.AddrFromSlice(value)
		}
	}
	ports := attribute(data, ctTuplePorts)
	return tuple{
		from: netip.AddrPortFrom(from, bigEndian(attribute(ports, ctSourcePort))),
		to:   netip.AddrPortFrom(to, bigEndian(attribute(ports, ctDestinationPort))),
	}
}

// delete succeeds also if the flow has gone by itself.
func (t *tracker) delete(e trackerEntry) error {
	name := func(way tuple) conntrack.Tuple {
		return conntrack.Tuple{
			IP:    conntrack.IPTuple{SourceAddress: way.from.Addr(), DestinationAddress: way.to.Addr()},
			Proto: conntrack.ProtoTuple{Protocol: ProtocolNumber(e.protocol), SourcePort: way.from.Port(), DestinationPort: way.to.Port()},
		}
	}
	err := t.conn.Delete(conntrack.Flow{TupleOrig: name(e.original), TupleReply: name(e.reply), Zone: e.zone})
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// ProtocolOf reads an IP protocol number, and reports whether it is TCP or UDP.
func ProtocolOf(number uint8) (api.Protocol, bool) {
	if number == unix.IPPROTO_UDP {
		return api.UDP, true
	}
	return api.TCP, number == unix.IPPROTO_TCP
}

// ProtocolNumber is the reverse of ProtocolOf.
func ProtocolNumber(p api.Protocol) uint8 {
	if p == api.UDP {
		return unix.IPPROTO_UDP
	}
	return unix.IPPROTO_TCP
}
