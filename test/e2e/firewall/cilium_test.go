//go:build e2e && linux

package firewall_test

import (
	"testing"

	"github.com/cilium/ebpf"
	bpflink "github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
)

// attachCilium puts a program with a name of Cilium's on the node's first interface.
func (d *deployment) attachCilium() {
	must(d.t, d.node.Do(func() error {
		eth, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		tcx, err := bpflink.AttachTCX(bpflink.TCXOptions{Interface: eth.Attrs().Index, Attach: ebpf.AttachTCXIngress, Program: standIn(d.t.(*testing.T), "cil_from_netdev", ebpf.SchedCLS, -1)})
		if err == nil {
			d.t.Cleanup(func() { _ = tcx.Close() })
		}
		return err
	}))
}
