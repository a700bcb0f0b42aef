package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/wait"
)

// startMonitor listens for other programs' changes to the table. The library's
// monitor will not do: it does not say which table an element belongs to.
func (k *Kernel) startMonitor() (stop func(), err error) {
	socket, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, Explain(err)
	}
	if err := errors.Join(ignoreSender(socket, k.writer.socket), growBuffers(socket, 16<<20), socket.JoinGroup(unix.NFNLGRP_NFTABLES)); err != nil {
		_ = socket.Close()
		return nil, fmt.Errorf("watching nftables: %w", err)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		for {
			messages, err := socket.Receive()
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				return // closed
			}
			// After an overflow nobody knows what was missed.
			if err != nil || slices.ContainsFunc(messages, concernsTable) {
				wait.Wake(k.altered)
			}
		}
	}()
	return func() {
		_ = socket.Close()
		<-done
	}, nil
}

// ignoreSender has the kernel drop the notices of what one socket changed.
func ignoreSender(monitor, sender *netlink.Conn) error {
	return control(sender, func(fd int) error {
		name, err := unix.Getsockname(fd)
		if err != nil {
			return err
		}
		const senderOffset = 12 // of nlmsg_pid, which the filter reads as big-endian
		filter, err := bpf.Assemble([]bpf.Instruction{
			bpf.LoadAbsolute{Off: senderOffset, Size: 4},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: binary.BigEndian.Uint32(native(name.(*unix.SockaddrNetlink).Pid)), SkipFalse: 1},
			bpf.RetConstant{Val: 0},
			bpf.RetConstant{Val: 1<<32 - 1},
		})
		if err != nil {
			return err
		}
		return monitor.SetBPF(filter)
	})
}

// concernsTable relies on the table's name being attribute 1 of every object.
// It passes over the ports that an operator opens by hand, and what Docker's unit writes.
func concernsTable(m netlink.Message) bool {
	kind := m.Header.Type & 0xff
	if len(m.Data) < 4 || m.Data[0] != unix.NFPROTO_INET || kind == unix.NFT_MSG_NEWGEN {
		return false
	}
	var table, set string
	attributes, err := netlink.NewAttributeDecoder(m.Data[4:])
	for err == nil && attributes.Next() {
		if attributes.Type() == unix.NFTA_TABLE_NAME {
			table = attributes.String()
		} else if attributes.Type() == unix.NFTA_SET_ELEM_LIST_SET && (kind == unix.NFT_MSG_NEWSETELEM || kind == unix.NFT_MSG_DELSETELEM) {
			set = attributes.String()
		}
	}
	return table == firewall.TableName && set != setOpened && set != setDockerCgroup && set != setDockerOwn
}
