package datapath

import (
	"errors"
	"strings"
	"testing"
)

func TestFinding(t *testing.T) {
	named := func(names ...string) (all []program) {
		for _, name := range names {
			all = append(all, program{"eth0", "tcx", name})
		}
		return all
	}
	refused := errors.New("bpf() is refused")
	for name, c := range map[string]struct {
		host          host
		bypass, doubt string
	}{
		"nothing is attached":                {},
		"Cilium leaves the interfaces alone": {host: host{hasCilium: true}},
		"Cilium by name, behind another":     {host: host{programs: named("mine", "cil_from_netdev")}, bypass: "cil_from_netdev"},
		"Cilium by its interface":            {host: host{programs: named(""), hasCilium: true}, bypass: "name unknown"},
		"Cilium, and no way to look":         {host: host{hasCilium: true, unread: refused}, bypass: "bpf() is refused"},
		"no way to look":                     {host: host{unread: refused}, doubt: "bpf() is refused"},
		"Calico by name":                     {host: host{programs: named("cali_tc_preambl")}, doubt: "Calico"},
		"Calico by its interface":            {host: host{programs: named(""), hasCalico: true}, doubt: "Calico"},
		"Calico hides no other program":      {host: host{programs: named("calico_tc", "mine")}, doubt: "mine"},
		"Calico hides no failure to look":    {host: host{programs: named("calico_tc"), unread: refused}, doubt: "bpf() is refused"},
	} {
		says := func(text, want string) bool { return strings.Contains(text, want) && (text == "") == (want == "") }
		if got := c.host.finding(); !says(got.Bypass, c.bypass) || !says(got.Doubt, c.doubt) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
