package export

import (
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// opening is one rule of a host's firewall. An address that is not valid stands for any.
type opening struct {
	from, to netip.Prefix
	ports    api.Span
	protocol api.Protocol
}

// openings returns the rules that let a range's sources reach its ports.
func openings(g Range) (all []opening) {
	var sources []netip.Prefix
	for _, p := range g.Sources {
		if !g.Network.IsValid() || g.Network.Addr().Is4() == p.Addr().Is4() {
			sources = append(sources, p)
		}
	}
	if len(sources) == 2 && sources[0].Bits() == 0 && sources[1].Bits() == 0 {
		sources = []netip.Prefix{{}}
	}
	for _, from := range sources {
		for _, span := range g.Ports {
			for _, protocol := range g.protocols() {
				all = append(all, opening{from, g.Network, span, protocol})
			}
		}
	}
	return all
}

// UFWCommands returns the commands that let a range's sources through ufw.
func UFWCommands(g firewall.Guard) []string { return ufwCommands(Range{Guard: g}) }

func ufwCommands(g Range) (commands []string) {
	for _, o := range openings(g) {
		commands = append(commands, "ufw allow "+o.ufw(g.Name))
	}
	for _, link := range g.Interfaces {
		for _, span := range g.Ports {
			for _, protocol := range g.protocols() {
				commands = append(commands, fmt.Sprintf("ufw allow in on %s %s", link, opening{to: g.Network, ports: span, protocol: protocol}.ufw(g.Name)))
			}
		}
	}
	return commands
}

// UFWForwardCommands returns those that let them through to wherever the ports are forwarded. Ufw's own
// rules see only a packet's target, which other ports may lead to as well. These go by the port that was called.
func UFWForwardCommands(g firewall.Guard) (commands []string) {
	for _, o := range openings(Range{Guard: g}) {
		rule := fmt.Sprintf("-p %s -m conntrack --ctstate DNAT --ctorigdstport %s -j ACCEPT", o.protocol, strings.Replace(o.ports.String(), "-", ":", 1))
		if o.from.IsValid() {
			rule = "-s " + o.from.String() + " " + rule
		}
		for _, six := range []string{"", "6"} {
			if !o.from.IsValid() || o.from.Addr().Is4() == (six == "") {
				commands = append(commands, fmt.Sprintf("sed -i '/^:ufw%[1]s-before-forward /a -A ufw%[1]s-before-forward %[2]s' /etc/ufw/before%[1]s.rules", six, rule))
			}
		}
	}
	return append(commands, "ufw reload")
}

func (o opening) ufw(name string) string {
	address := func(p netip.Prefix) string {
		if !p.IsValid() {
			return "any"
		}
		return p.String()
	}
	return fmt.Sprintf("proto %s from %s to %s port %s comment 'berth %s'", o.protocol, address(o.from), address(o.to), strings.Replace(o.ports.String(), "-", ":", 1), name)
}

// FirewalldCommands returns the commands that let a range's sources through
// a zone of firewalld's, or with "" its default one. They take effect with [FirewalldReload].
func FirewalldCommands(g firewall.Guard, zone string) (commands []string) {
	program := "firewall-cmd --permanent"
	if zone != "" {
		program += " --zone=" + zone
	}
	for _, o := range openings(Range{Guard: g}) {
		if !o.from.IsValid() {
			commands = append(commands, fmt.Sprintf("%s --add-port=%s/%s", program, o.ports, o.protocol))
			continue
		}
		rule := fmt.Sprintf("family=ipv6 source address=%s", o.from)
		if o.from.Addr().Is4() {
			rule = fmt.Sprintf("family=ipv4 source address=%s", o.from)
		}
		if o.to.IsValid() {
			rule += fmt.Sprintf(" destination address=%s", o.to)
		}
		commands = append(commands, fmt.Sprintf("%s --add-rich-rule='rule %s port port=%s protocol=%s accept'", program, rule, o.ports, o.protocol))
	}
	return commands
}

// FirewalldReload puts firewalld's permanent rules in force.
const FirewalldReload = "firewall-cmd --reload"

// UFW writes a shell script of ufw's commands.
func UFW(w io.Writer, guards []Range) (warnings []string, err error) {
	return nil, writeScript(w, guards, ufwCommands, "")
}

// Firewalld writes a shell script of firewalld's commands for these zones, or
// without any for the default one. Their names must have passed [CheckZone].
func Firewalld(w io.Writer, guards []Range, zones []string) (warnings []string, err error) {
	if len(zones) == 0 {
		zones = []string{""}
		warnings = []string{"this opens only firewalld's default zone; if firewall-cmd --get-active-zones has the callers' interface or source in another, give --zone"}
	}
	inEachZone := func(g Range) (commands []string) {
		for _, zone := range zones {
			commands = append(commands, FirewalldCommands(g.Guard, zone)...)
		}
		return commands
	}
	return warnings, writeScript(w, guards, inEachZone, "\n"+FirewalldReload+"\n")
}

// CheckZone refuses a name that no zone of firewalld's can have. The others are safe in a shell.
func CheckZone(name string) error {
	if !regexp.MustCompile(`^[\w/+-]+$`).MatchString(name) {
		return fmt.Errorf("%q is not the name of a zone; firewall-cmd --get-active-zones lists them", name)
	}
	return nil
}

func writeScript(w io.Writer, guards []Range, commands func(Range) []string, end string) error {
	var script strings.Builder
	script.WriteString("#!/bin/sh\n# " + header + "\n# It adds rules, and removes none.\nset -e\n")
	for _, g := range guards {
		if lines := commands(g); len(lines) > 0 {
			fmt.Fprintf(&script, "\n# %s\n%s\n", g.Name, strings.Join(lines, "\n"))
		}
	}
	_, err := io.WriteString(w, script.String()+end)
	return err
}
