package doctor

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/internal/doctor/foreign"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/export"
)

// others are the firewalls on this host that keep their rules in the shared tables of iptables.
type others struct{ ufw, docker bool }

// findOthers tells them by chains that they have only while they are on.
func findOthers() (others, error) {
	chains, err := foreign.ChainNames()
	return others{ufw: slices.Contains(chains, "ufw-user-input"), docker: slices.Contains(chains, "DOCKER-USER")}, err
}

// blocked names the firewall that makes the first of the drops, and says how to let in what the subject allows.
func (o others) blocked(subject string, g firewall.Guard, drops []drop) Finding {
	p, culprit := drops[0].probe, drops[0].Chain
	name, commands := o.remedy(g, drops)
	f := Finding{Warning, "other_firewall", "", fmt.Sprintf("let %s through there, and Berth narrows it further", g.Ports)}
	if p.port.claimed() {
		f.Severity = Error
	}
	if p.Forwarded {
		f.Fix = "let translated flows through that chain; for example: ct status dnat accept"
	}
	if name != "" {
		culprit = fmt.Sprintf("%s (%s)", name, culprit)
		f.Fix = "run this as root; Berth still narrows it to the ports that are claimed:\n    " + strings.Join(commands, "\n    ")
	}
	f.Message = fmt.Sprintf("%s appears to drop %d/%s from %s, which %s allows", culprit, p.port.HostPort, p.Protocol, p.Source, subject)
	return f
}

// remedy returns no name for a firewall that it does not know.
func (o others) remedy(g firewall.Guard, drops []drop) (name string, commands []string) {
	p, culprit := drops[0].probe, drops[0].Chain
	inIPTables := strings.HasSuffix(culprit, " ip filter") || strings.HasSuffix(culprit, " ip6 filter")
	target := p.Destination.Addr()
	switch {
	case drops[0].Zone != "":
		return "firewalld", firewalldCommands(g, drops)
	case !inIPTables:
	case o.ufw:
		// A range may have both kinds of port, and Podman translates IPv4 but listens for IPv6.
		if commands = export.UFWCommands(g); slices.ContainsFunc(drops, func(d drop) bool { return d.Forwarded }) {
			commands = append(commands, export.UFWForwardCommands(g)...)
		}
		return "ufw", commands
	case o.docker && p.Forwarded:
		return "Docker's forward policy", []string{iptablesFor(target) + " -I DOCKER-USER -m conntrack --ctstate DNAT -j ACCEPT"}
	}
	return "", nil
}

func iptablesFor(a netip.Addr) string {
	if a.Is4() {
		return "iptables"
	}
	return "ip6tables"
}

// firewalldCommands opens each zone that drops a caller, to the sources that are dropped there.
func firewalldCommands(g firewall.Guard, drops []drop) (commands []string) {
	dropped := map[string][]netip.Addr{}
	for _, d := range drops {
		if export.CheckZone(d.Zone) == nil {
			dropped[d.Zone] = append(dropped[d.Zone], d.Source)
		}
	}
	for _, zone := range slices.Sorted(maps.Keys(dropped)) {
		part := g
		part.Sources = slices.DeleteFunc(slices.Clone(g.Sources), func(source netip.Prefix) bool { return !slices.ContainsFunc(dropped[zone], source.Contains) })
		commands = append(commands, export.FirewalldCommands(part, zone)...)
	}
	return append(commands, export.FirewalldReload)
}
