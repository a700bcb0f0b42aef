package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor/foreign"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/sockets"
)

// The most that is tried, since each caller is tried at each port.
const (
	mostPorts   = 32
	mostCallers = 256
	mostGrants  = 8
)

// dropSearch looks for what Berth lets in and another firewall drops.
type dropSearch struct {
	others    others
	zoning    foreign.Zoning
	own       []netip.Addr
	listeners []sockets.Listener
	// hiddenNAT is set if Docker may translate with rules that cannot be read.
	hiddenNAT bool

	findings []Finding
	skipped  []error
}

func (s *dropSearch) skip(format string, args ...any) {
	s.skipped = append(s.skipped, fmt.Errorf(format, args...))
}

func (h Host) otherFirewalls() (_ []Finding, err error) {
	s := &dropSearch{own: h.ownAddresses(), hiddenNAT: legacyHas("nat")}
	if s.zoning, err = foreign.ReadZoning(); err != nil {
		return nil, err
	}
	if s.others, err = findOthers(); err != nil {
		return nil, err
	}
	if s.listeners, err = sockets.Listeners(); err != nil {
		return nil, err
	}
	grants := h.Grants[:min(len(h.Grants), mostGrants)]
	if len(grants) < len(h.Grants) {
		s.skip("%d of the node's %d grants", len(h.Grants)-len(grants), len(h.Grants))
	}
	for _, r := range h.Ranges {
		s.tryRange(h, r)
		for _, g := range grants {
			s.tryGrant(h, r, g)
		}
	}
	if legacyHas("filter") {
		s.skip("iptables-legacy has a filter table, which Berth cannot read; see iptables-legacy -S")
	}
	return s.findings, errors.Join(s.skipped...)
}

// legacyHas reports whether iptables-legacy has a table, in either IP family.
func legacyHas(table string) bool {
	return slices.ContainsFunc([]string{"/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"}, func(file string) bool {
		names, _ := os.ReadFile(file) // absent without iptables-legacy
		return strings.Contains(string(names), table)
	})
}

func (h Host) guardOf(r api.Range) firewall.Guard {
	return firewall.NewRules(h.Node, []api.Range{r}, nil).Guards()[0]
}

func (s *dropSearch) tryRange(h Host, r api.Range) {
	var held []heldPort
	for _, c := range h.Claims {
		for _, p := range h.heldIn(r, c, c.Ports) {
			if len(p.Allow) == 0 {
				held = append(held, p)
			} else {
				s.tryPorts(fmt.Sprintf("port %q of claim %q", p.Name, c.Name), h.guardOf(r), p.Allow, []heldPort{p})
			}
		}
	}
	if r.IsOther() {
		s.tryPorts(fmt.Sprintf("range %q", r.Name), h.guardOf(r), r.Allow, held)
		return
	}
	if !slices.ContainsFunc(held, func(p heldPort) bool { return !p.foreign() }) {
		if r.ManagedBy.Foreign() && r.ManagedBy != api.ManagedByDocker {
			s.skip("range %q, whose ports %s may translate", r.Name, r.ManagedBy)
			return
		}
		held = append(held, standIns(r)...)
	}
	s.try(fmt.Sprintf("range %q", r.Name), h.guardOf(r), held)
}

func (s *dropSearch) tryGrant(h Host, r api.Range, g api.Grant) {
	if i := slices.IndexFunc(h.Claims, g.Covers); i >= 0 {
		s.tryPorts(fmt.Sprintf("grant %q", g.Name), h.guardOf(r), g.From, h.heldIn(r, h.Claims[i], g.Ports(h.Claims[i])))
	}
}

// tryPorts is try for only some ports of a range, with their own sources.
func (s *dropSearch) tryPorts(subject string, g firewall.Guard, sources []api.Source, held []heldPort) {
	if len(held) == 0 {
		return
	}
	if names := api.Names(sources); len(names) > 0 {
		s.skip("callers from %s, which %s allows", strings.Join(names, ", "), subject)
	}
	var spans []api.Span
	for _, p := range held {
		spans = append(spans, p.Span())
	}
	g.Ports, g.Sources = api.MergeSpans(spans...), api.Networks(sources)
	s.try(subject, g, held)
}

// try takes callers of the guard's sources to the ports. The subject is what allows them.
func (s *dropSearch) try(subject string, g firewall.Guard, held []heldPort) {
	if slices.ContainsFunc(held, heldPort.foreign) {
		s.skip("the observed claims of %s, whose ports their own system may translate", subject)
		held = slices.DeleteFunc(held, heldPort.foreign)
	}
	if len(held) > mostPorts {
		s.skip("%d of the %d claimed ports of %s", len(held)-mostPorts, len(held), subject)
		held = held[:mostPorts]
	}
	all := callers(g, s.zoning, s.own)
	step := 1 + (len(all)-1)/mostCallers // they are sorted, so the first few would be of one family
	if step > 1 {
		s.skip("all but one in %d of the sources of %s", step, subject)
	}
	var probes []probe
	for i := 0; i < len(all); i += step {
		probes = append(probes, probesFrom(all[i], held, g, s.own)...)
	}
	probes, err := s.withoutTranslated(subject, probes)
	var drops []drop
	if err == nil {
		drops, err = dropsOf(probes)
	}
	if err != nil {
		s.skip("%s: %w", subject, err)
	} else if len(drops) > 0 {
		s.findings = append(s.findings, s.others.blocked(subject, g, drops))
	}
}

// withoutTranslated keeps a probe of a container's port only if it ends at a
// listener of the host: Docker's proxy, or a container on the host's network. It follows
// one that Podman translates, which unlike Docker does not let its flows past other firewalls.
func (s *dropSearch) withoutTranslated(subject string, probes []probe) (kept []probe, _ error) {
	to, err := foreign.Translated(flowsOf(probes))
	if err != nil {
		return nil, err
	}
	translated := false
	for i, p := range probes {
		switch {
		case !p.port.ofDocker():
			kept = append(kept, p)
		case to[i].Container.IsValid():
			p.Destination, p.Forwarded = netip.AddrPortFrom(to[i].Container, uint16(p.port.Target())), true
			kept = append(kept, p)
		case to[i].Elsewhere || s.hiddenNAT && p.Source.Is4():
			translated = true
		case slices.ContainsFunc(s.listeners, p.heardBy):
			kept = append(kept, p)
		}
	}
	if translated {
		s.skip("the flows of %s that a container engine translates, which go round the input chain", subject)
	}
	return kept, nil
}

// drop is a probe that another firewall drops.
type drop struct {
	probe
	foreign.Culprit
}

// dropsOf returns a drop for each caller that is kept out. A caller's probes lie side by side.
func dropsOf(probes []probe) (drops []drop, err error) {
	rest, err := foreign.DroppedBy(flowsOf(probes))
	if err != nil {
		return nil, err
	}
	for len(probes) > 0 {
		n := 1
		for n < len(probes) && probes[n].Source == probes[0].Source {
			n++
		}
		// Opening a range for one protocol only is no mistake until a claim needs the other.
		i := slices.IndexFunc(rest[:n], func(c foreign.Culprit) bool { return c.Chain != "" })
		if i >= 0 && (probes[i].port.claimed() || !slices.Contains(rest[:n], foreign.Culprit{})) {
			drops = append(drops, drop{probes[i], rest[i]})
		}
		probes, rest = probes[n:], rest[n:]
	}
	return drops, nil
}
