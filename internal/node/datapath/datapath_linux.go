package datapath

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	bpflink "github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Inspect looks at the interfaces on which other hosts reach this one.
func Inspect() Finding {
	var h host
	links, err := netlink.LinkList()
	addresses, addressErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
	h.unread = cmp.Or(err, addressErr)
	reachable := map[int]bool{}
	for _, a := range addresses {
		reachable[a.LinkIndex] = reachable[a.LinkIndex] || a.IP.IsGlobalUnicast()
	}
	for _, l := range links {
		attrs := l.Attrs()
		// A bond's or a bridge's own ports carry its packets. A container's veth does not.
		carries := reachable[attrs.Index] || reachable[attrs.MasterIndex] && l.Type() != "veth"
		switch {
		case strings.HasPrefix(attrs.Name, "cilium_"):
			h.hasCilium = true
		case attrs.Name == "bpfin.cali":
			h.hasCalico = true
		case carries:
			h.inspect(l)
		}
	}
	return h.finding()
}

func (h *host) inspect(l netlink.Link) {
	attrs := l.Attrs()
	add := func(hook, name string) { h.programs = append(h.programs, program{attrs.Name, hook, name}) }
	if attrs.Xdp != nil && attrs.Xdp.Attached {
		add("XDP", programName(ebpf.ProgramID(attrs.Xdp.ProgId)))
	}

	filters, err := netlink.FilterList(l, netlink.HANDLE_MIN_INGRESS)
	if err != nil {
		h.unread = fmt.Errorf("listing the tc filters of %s: %w", attrs.Name, err)
	}
	for _, filter := range filters {
		if bpf, ok := filter.(*netlink.BpfFilter); ok {
			add("tc", bpf.Name)
		}
	}

	tcx, err := bpflink.QueryPrograms(bpflink.QueryOptions{Target: attrs.Index, Attach: ebpf.AttachTCXIngress})
	if err != nil {
		err = cmp.Or(refusal(), err)
	}
	// A kernel before 6.6 has no tcx, and an interface may have gone meanwhile.
	absent := slices.ContainsFunc([]error{ebpf.ErrNotSupported, unix.EINVAL, unix.ENOSYS, unix.ENODEV}, func(target error) bool { return errors.Is(err, target) })
	if err != nil && !absent {
		h.unread = fmt.Errorf("listing the tcx programs of %s: %w", attrs.Name, err)
	}
	if err == nil {
		for _, p := range tcx.Programs {
			add("tcx", programName(p.ID))
		}
	}
}

// refusal returns an error if this process may not ask about programs at all.
// The library reports that as it does a kernel that is too old to have any.
func refusal() error {
	_, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_QUERY, 0, 0) // an empty question, which a kernel that hears it finds invalid
	// Some seccomp profiles pretend that the kernel lacks the call. Only one that has it has this setting.
	_, noBPF := os.Stat("/proc/sys/kernel/unprivileged_bpf_disabled")
	if errno == unix.EPERM || errno == unix.EACCES || errno == unix.ENOSYS && noBPF == nil {
		return fmt.Errorf("bpf() is refused (%s); give the agent CAP_BPF, and a seccomp profile that allows the call", errno.Error())
	}
	return nil
}

func programName(id ebpf.ProgramID) string {
	p, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return ""
	}
	defer func() { _ = p.Close() }()
	info, err := p.Info()
	if err != nil {
		return ""
	}
	return info.Name
}
