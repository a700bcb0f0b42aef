// Package draft writes a first berth.yaml for what a host serves now. It is pure.
package draft

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/platform/docker"
)

// Host is what has been seen of a host.
type Host struct {
	// Docker is set if an engine is installed, and Containers are those that run.
	Docker     bool
	Containers []docker.Container
	Listeners  []sockets.Listener
	Programs   map[sockets.Socket]sockets.Program
	// Logins are the TCP ports on which somebody is logged in.
	Logins api.Spans
	// Ephemeral are the numbers that the kernel, and Docker, pick at random.
	Ephemeral api.Span
}

// File returns a commented berth.yaml. As it stands it keeps everything reachable
// that is now, and closes what containers publish later. No range has a port of SSH's.
func File(h Host) string {
	d := &draft{names: map[string]bool{"rest": true}, taken: map[api.Protocol]api.Spans{}}
	d.text.WriteString(`# What this host serves now. "allow: [any]" keeps a port as open as it is; narrow
# each one that is not public. "allow: []" leaves it to this host.
#
# sources:
#   office: [10.1.0.0/24]
#   home: {dns: home.example.net}
#   vpn: {interface: tailscale0}
ranges:
`)
	spared := h.spared()
	for _, l := range h.Listeners {
		if _, isSpared := spared[l]; isSpared {
			d.take(l.Protocol, span(l.Port))
		}
	}
	d.containers(h)
	d.programs(h, spared)
	if h.Docker {
		d.comment(`Whatever else a container publishes is closed. Its label berth.allow=SOURCE opens it.`)
		d.text.WriteString("  - {name: rest, ports: other, managedBy: docker, permit: [any]}\n")
	} else {
		d.comment("Docker's socket was not found. If this host has containers, start Docker and run berth init again.")
	}
	if !h.Docker && len(d.names) == 1 {
		d.comment("Nothing serves other hosts yet. A claim gets its ports from a range such as this one.")
		d.add("default", api.TCPUDP, api.Spans{{First: 7000, Last: 7099}}.Without(d.taken[api.TCP]).Without(d.taken[api.UDP]), "allow: []")
	}
	for i, line := range slices.Compact(slices.Sorted(maps.Values(spared))) {
		if i == 0 {
			d.text.WriteString("\n# These are in no range, so nothing changes for them:\n")
		}
		fmt.Fprintf(&d.text, "#   %s\n", line)
	}
	return d.text.String()
}

func span(port api.HostPort) api.Spans { return api.Spans{{First: port, Last: port}} }

// spared returns the listeners that no range may have, each with a line that says what it is.
func (h Host) spared() map[sockets.Listener]string {
	spared := map[sockets.Listener]string{}
	published := h.published()
	for _, l := range h.Listeners {
		program, known := h.Programs[l.Socket]
		var why string
		switch {
		case l.Address.IsLoopback() || h.isDockers(l):
			continue
		case program.Role == sockets.RoleSSH || l.Protocol == api.TCP && (l.Port == sockets.SSHPort || h.Logins.Contains(l.Port)):
			why = "SSH"
		case !known || program.Role == sockets.RoleUnknown:
			why = "its program cannot be seen; run berth init as root"
		case program.Role != sockets.RoleOrdinary:
			why = fmt.Sprintf("%q, which the host depends on", cmp.Or(program.Name, "kernel"))
		case published[l.Protocol].Contains(l.Port):
			why = fmt.Sprintf("%q, at another address than the container with this number", program.Name)
		case h.Ephemeral.Contains(l.Port) || l.Protocol == api.UDP && (l.Port == dhcpClient || l.Port == dhcp6Client):
			why = fmt.Sprintf("%q, probably as a client", program.Name)
		default:
			continue
		}
		spared[l] = fmt.Sprintf("%d/%s: %s", l.Port, l.Protocol, why)
	}
	return spared
}

const dhcpClient, dhcp6Client = 68, 546

// isDockers reports whether a listener is where Docker publishes a port.
func (h Host) isDockers(l sockets.Listener) bool {
	here := func(p docker.Port) bool {
		everywhere := l.Address.IsUnspecified() && (!p.HostIP.IsValid() || p.HostIP.IsUnspecified())
		return p.Published && api.Protocol(p.Protocol) == l.Protocol && p.Host.Contains(l.Port) && (everywhere || p.HostIP == l.Address)
	}
	return slices.ContainsFunc(h.Containers, func(c docker.Container) bool { return slices.ContainsFunc(c.Ports, here) })
}

func (h Host) published() map[api.Protocol]api.Spans {
	all := map[api.Protocol]api.Spans{}
	for _, c := range h.Containers {
		for protocol, numbers := range publishedBy(c) {
			all[protocol] = api.MergeSpans(append(all[protocol], numbers...)...)
		}
	}
	return all
}

// publishedBy returns the ports that Docker forwards to a container from other hosts.
func publishedBy(c docker.Container) map[api.Protocol]api.Spans {
	numbers := map[api.Protocol]api.Spans{}
	for _, p := range c.Ports {
		if protocol := api.Protocol(p.Protocol); p.Published && !p.HostIP.IsLoopback() && (protocol == api.TCP || protocol == api.UDP) {
			numbers[protocol] = api.MergeSpans(append(numbers[protocol], p.Host)...)
		}
	}
	return numbers
}

type draft struct {
	text  strings.Builder
	names map[string]bool
	// taken are the numbers that are in a range already, or must be in none.
	taken map[api.Protocol]api.Spans
}

func (d *draft) containers(h Host) {
	ofHost := maps.Clone(d.taken)
	for _, c := range slices.SortedFunc(slices.Values(h.Containers), func(a, b docker.Container) int { return cmp.Compare(a.Name, b.Name) }) {
		numbers := publishedBy(c)
		about := fmt.Sprintf("Container %q.", c.Name)
		if numbers[api.TCP].Overlaps(h.Ephemeral) || numbers[api.UDP].Overlaps(h.Ephemeral) {
			about += " If Docker picked its number, the next one is closed; use a label, or a fixed number."
		}
		d.service(c.Name, about, numbers, "managedBy: docker, allow: [any]")
		for _, p := range c.Ports {
			if protocol := api.Protocol(p.Protocol); p.Published && p.HostIP.IsValid() && !p.HostIP.IsLoopback() && ofHost[protocol].Overlaps(p.Host) {
				d.comment(about + " The host has this number at another address.")
				d.add(c.Name, protocol, api.Spans{p.Host}, fmt.Sprintf("protocol: %s, network: %q, managedBy: docker, allow: [any]", protocol, networkOf(p.HostIP)))
			}
		}
	}
}

// networkOf returns the addresses at which a port listens that is bound to this one.
func networkOf(address netip.Addr) netip.Prefix {
	if address.IsUnspecified() {
		return netip.PrefixFrom(address, 0)
	}
	return netip.PrefixFrom(address, address.BitLen())
}

func (d *draft) programs(h Host, spared map[sockets.Listener]string) {
	byName := map[string]map[api.Protocol]api.Spans{}
	for _, l := range h.Listeners {
		if _, isSpared := spared[l]; isSpared || l.Address.IsLoopback() {
			continue
		}
		name := h.Programs[l.Socket].Name
		if byName[name] == nil {
			byName[name] = map[api.Protocol]api.Spans{}
		}
		byName[name][l.Protocol] = api.MergeSpans(append(byName[name][l.Protocol], span(l.Port)...)...)
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		d.service(name, fmt.Sprintf("Program %q.", name), byName[name], "open: always, allow: [any]")
	}
}

// service adds a range for each protocol in which something has numbers that are still free.
func (d *draft) service(name, about string, numbers map[api.Protocol]api.Spans, settings string) {
	for _, protocol := range api.TCPUDP.Each() {
		if free := numbers[protocol].Without(d.taken[protocol]); len(free) > 0 {
			d.comment(about)
			d.add(name, protocol, free, fmt.Sprintf("protocol: %s, %s", protocol, settings))
		}
	}
}

func (d *draft) comment(text string) { fmt.Fprintf(&d.text, "  # %s\n", text) }

func (d *draft) take(protocol api.Protocol, numbers api.Spans) {
	d.taken[protocol] = api.MergeSpans(append(d.taken[protocol], numbers...)...)
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

func (d *draft) add(subject string, protocol api.Protocol, numbers api.Spans, settings string) {
	base := cmp.Or(strings.Trim(fmt.Sprintf("%.50s", notInName.ReplaceAllString(strings.ToLower(subject), "-")), "-"), "unnamed")
	name := base
	for n := 2; d.names[name]; n++ {
		name = fmt.Sprint(base, "-", n)
	}
	d.names[name] = true
	d.take(protocol, numbers)
	fmt.Fprintf(&d.text, "  - {name: %q, ports: %q, %s}\n", name, numbers, settings)
}
