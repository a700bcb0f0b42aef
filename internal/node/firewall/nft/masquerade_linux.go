package nft

import (
	"encoding/binary"
	"slices"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
)

// masqueradeChain has the rules that masquerade with a port from a map. The
// library leaves out the flag without which the kernel ignores that port, so
// these rules are encoded here, and follow the table in a transaction of their own.
const masqueradeChain = "from_host_port"

// fillMasqueradeChain adds the rules that a migration has left out, if there are any.
func (l *link) fillMasqueradeChain(d difference) error {
	written := d.written()
	i := slices.IndexFunc(written, func(c chain) bool { return c.masquerades })
	if i < 0 || len(written[i].rules) == 0 {
		return nil
	}
	var rules []netlink.Message
	for _, r := range written[i].rules {
		data, err := encodeMasqueradeRule(r)
		if err != nil {
			return err
		}
		rules = append(rules, netlink.Message{Data: data, Header: netlink.Header{
			Type:  unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWRULE,
			Flags: netlink.Request | netlink.Acknowledge | netlink.Create | netlink.Append,
		}})
	}
	return l.exchange(len(rules), func() error {
		if _, err := l.socket.SendMessages(slices.Concat(batchMark(unix.NFNL_MSG_BATCH_BEGIN), rules, batchMark(unix.NFNL_MSG_BATCH_END))); err != nil {
			return err
		}
		for range rules {
			if _, err := l.socket.Receive(); err != nil {
				return err
			}
		}
		return nil
	})
}

func batchMark(kind netlink.HeaderType) []netlink.Message {
	return []netlink.Message{{
		Header: netlink.Header{Type: kind, Flags: netlink.Request},
		Data:   []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES},
	}}
}

// encodeMasqueradeRule appends the masquerade to steps that fetch a port.
func encodeMasqueradeRule(steps step) ([]byte, error) {
	attributes := netlink.NewAttributeEncoder()
	attributes.ByteOrder = binary.BigEndian
	attributes.String(unix.NFTA_RULE_TABLE, firewall.TableName)
	attributes.String(unix.NFTA_RULE_CHAIN, masqueradeChain)
	attributes.Nested(unix.NFTA_RULE_EXPRESSIONS, func(list *netlink.AttributeEncoder) error {
		for _, e := range steps {
			list.Do(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, func() ([]byte, error) { return expr.Marshal(unix.NFPROTO_INET, e) })
		}
		list.Nested(unix.NFTA_LIST_ELEM, encodeMasquerade)
		return nil
	})
	data, err := attributes.Encode()
	return append([]byte{unix.NFPROTO_INET, unix.NFNETLINK_V0, 0, 0}, data...), err
}

func encodeMasquerade(expression *netlink.AttributeEncoder) error {
	expression.String(unix.NFTA_EXPR_NAME, "masq")
	expression.Nested(unix.NFTA_EXPR_DATA, func(data *netlink.AttributeEncoder) error {
		data.Uint32(unix.NFTA_MASQ_FLAGS, unix.NF_NAT_RANGE_PROTO_SPECIFIED)
		data.Uint32(unix.NFTA_MASQ_REG_PROTO_MIN, first)
		return nil
	})
	return nil
}
