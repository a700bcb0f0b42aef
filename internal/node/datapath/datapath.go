// Package datapath finds programs that see a host's packets ahead of
// netfilter, and so may take host ports past Berth's rules.
package datapath

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Finding is what can be said of a host's data path. Both are empty if
// nothing is attached.
type Finding struct {
	// Bypass describes a data path that is known to handle host ports itself.
	Bypass string
	// Doubt says what could not be ruled out.
	Doubt string
}

// program is something that is attached where packets come in.
type program struct {
	link, hook string
	// name is empty if the kernel does not tell it, which takes CAP_SYS_ADMIN.
	name string
}

// host is what was seen of a host's interfaces.
type host struct {
	programs []program
	// hasCilium and hasCalico are set if there is an interface of that eBPF data path's.
	hasCilium, hasCalico bool
	// unread is why some of it could not be seen.
	unread error
}

func (p program) String() string {
	return fmt.Sprintf("%s (%s on %s)", cmp.Or(p.name, "name unknown"), p.hook, p.link)
}

// belongs reports whether a program is a data path's: by its name, or without one, by that data path being there.
func (p program) belongs(there bool, prefixes ...string) bool {
	return p.name == "" && there || slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(p.name, prefix) })
}

func (h host) finding() Finding {
	const ciliumDoes = "With its kube-proxy replacement it takes host ports past the rules, and the agent cannot tell whether that is on; test it with berth verify"
	var unknown, unread, calico string
	for _, p := range h.programs {
		switch {
		case p.belongs(h.hasCilium, "cil_", "bpf_netdev", "bpf_host", "bpf_xdp"):
			return Finding{Bypass: fmt.Sprintf("Cilium's eBPF program %s gets packets ahead of netfilter. %s", p, ciliumDoes)}
		case p.belongs(h.hasCalico, "cali_", "calico_"):
			calico = fmt.Sprintf("Calico's eBPF program %s passes host ports on to the rules, but takes Services and node ports past them", p)
		default:
			unknown = cmp.Or(unknown, fmt.Sprintf("the program %s gets packets ahead of netfilter, and the agent cannot tell what it does with them", p))
		}
	}
	if h.unread != nil && h.hasCilium {
		return Finding{Bypass: fmt.Sprintf("Cilium runs, and the agent cannot look for its eBPF programs: %v. %s", h.unread, ciliumDoes)}
	} else if h.unread != nil {
		unread = fmt.Sprintf("the agent cannot tell whether an eBPF program gets packets ahead of netfilter: %v", h.unread)
	}
	return Finding{Doubt: cmp.Or(unknown, unread, calico)}
}
