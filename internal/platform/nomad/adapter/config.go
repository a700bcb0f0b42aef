package adapter

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/ports"
)

// fewDynamicPorts is the least that is thought enough for a client.
const fewDynamicPorts = 1000

// ClientConfig is the part of a Nomad client's configuration that follows from the ranges.
type ClientConfig struct {
	// Dynamic is the client's min_dynamic_port and max_dynamic_port.
	Dynamic  api.Span
	Warnings []string
	// addressed are the ranges with an address of their own.
	addressed []api.Range
	// others are the ranges whose numbers Nomad does not pick.
	others []api.Range
	// guards are those that guard the dynamic ports on the main address.
	guards ports.Ranges
	// missingRange is the range that would guard the dynamic ports, as berth.yaml has it, if none does.
	missingRange string
}

// NewClientConfig fails if no bounds hold all of Nomad's ranges and none of the others.
func NewClientConfig(ranges []api.Range) (ClientConfig, error) {
	var c ClientConfig
	var plain []api.Range
	enclosing, free := nomad.EnclosingSpan(ranges), api.Spans{{First: 1, Last: api.MaxPort}}
	for _, r := range ranges {
		switch {
		case r.ManagedBy != api.ManagedByNomad:
			c.others = append(c.others, r)
			free = free.Without(r.Ports)
			if r.Ports.Overlaps(enclosing) {
				return c, fmt.Errorf("a Nomad client has one span of dynamic ports, which must hold all ranges with managedBy: nomad (%s), but range %q (%s) lies in between; move it, or move them together", enclosing, r.Name, r.Ports)
			}
		case r.Network.IsValid():
			if i := slices.IndexFunc(c.addressed, func(o api.Range) bool { return o.Network.Overlaps(r.Network) }); i >= 0 {
				return c, fmt.Errorf("ranges %q and %q share network %s, where each would reserve the other's ports; give each a network of its own", c.addressed[i].Name, r.Name, r.Network)
			}
			c.addressed = append(c.addressed, r)
		default:
			plain = append(plain, r)
		}
	}
	c.Dynamic, c.guards = enclosing, plain
	if len(plain) == 0 {
		c.Dynamic = longestFreeRun(free, enclosing)
	}
	if c.Dynamic.First == 0 {
		return c, fmt.Errorf("the ranges leave no number above 1023 for Nomad's dynamic ports; narrow one")
	}
	if open := c.guards.Outside(api.Spans{enclosing}); len(plain) > 0 && len(open) > 0 {
		c.warnf("Nomad picks from all of %s, and on the nodes' main address %s are in no range, so such a port is open to anyone", enclosing, open)
	}
	if len(plain) == 0 && c.Dynamic.Size() < fewDynamicPorts {
		c.warnf("the ranges leave Nomad only %d dynamic ports in a row", c.Dynamic.Size())
	}
	if len(plain) == 0 {
		c.suggestFailClosed()
	}
	return c, nil
}

// suggestFailClosed says how to keep Nomad's own dynamic ports from being open to anyone.
func (c *ClientConfig) suggestFailClosed() {
	if len(c.addressed) > 0 {
		c.warnf("Nomad's dynamic ports (%s) are not guarded on the nodes' main address, so a job that goes round Berth is open to anyone there; close them in the host's or the cloud's firewall", c.Dynamic)
		return
	}
	c.missingRange = fmt.Sprintf("{name: nomad, ports: %s, allow: [10.0.0.0/8], managedBy: nomad}", c.Dynamic)
	c.warnf("Nomad's dynamic ports are in no range, so a job that goes round Berth, or comes while sync is down, is open to anyone; to fail closed, add this range, with your nodes' network in allow: %s", c.missingRange)
}

// longestFreeRun returns a long run of free numbers that holds the span enclosing, unless that
// is zero. It keeps to Nomad's usual ones if it can, and next to those below the
// kernel's ephemeral ports.
func longestFreeRun(free api.Spans, enclosing api.Span) (best api.Span) {
	if enclosing.First != 0 {
		free = slices.DeleteFunc(slices.Clone(free), func(s api.Span) bool { return !s.Overlaps(enclosing) })
	}
	for _, window := range []api.Span{{First: 20000, Last: 32000}, {First: 1024, Last: 32767}, {First: 1024, Last: api.MaxPort}} {
		for _, s := range free.Intersect(api.Spans{window}) {
			if s.Size() > best.Size() || best.First == 0 {
				best = s
			}
		}
		if best.Size() >= fewDynamicPorts {
			break
		}
	}
	if enclosing.First != 0 {
		best = api.Span{First: min(cmp.Or(best.First, enclosing.First), enclosing.First), Last: max(best.Last, enclosing.Last)}
	}
	return best
}

func (c *ClientConfig) warnf(format string, args ...any) {
	c.Warnings = append(c.Warnings, fmt.Sprintf(format, args...))
}

// String returns the configuration in HCL.
func (c *ClientConfig) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "# Made by `berth nomad config`. Restart the client when this changes.\nclient {\n  min_dynamic_port = %d\n  max_dynamic_port = %d\n", c.Dynamic.First, c.Dynamic.Last)
	for _, r := range c.addressed {
		rest := api.Spans{{First: 1, Last: api.MaxPort}}.Without(r.Ports)
		fmt.Fprintf(&text, "\n  # Range %s: %s\n  host_network %q {\n    cidr           = %q\n    reserved_ports = %q\n  }\n", r.Name, r.Ports, nomad.HostNetworkOf(r), r.Network, rest)
	}
	text.WriteString("}\n")
	if c.missingRange != "" {
		fmt.Fprintf(&text, "\n# These ports are open to anyone. To fail closed, add this range to berth.yaml,\n# with your nodes' network in allow:\n#   - %s\n", c.missingRange)
	}
	return text.String()
}

// Check adds warnings about what the configuration would do to the cluster as it is now.
func (c *ClientConfig) Check(ctx context.Context, cluster *Cluster) error {
	allocations, err := cluster.allocations(ctx, true)
	if err != nil {
		return err
	}
	for _, a := range allocations {
		c.checkAllocation(a)
	}
	nodes, err := cluster.nodes(ctx)
	for _, n := range nodes {
		for _, network := range n.NodeResources.Networks {
			if r, ok := c.rangeAt(network.IP); ok {
				c.warnf("node %s has %s on its network_interface, so all its dynamic ports would come from range %q; put that address on another interface", n.Name, network.IP, r.Name)
			}
		}
	}
	return err
}

func (c *ClientConfig) checkAllocation(a allocationStub) {
	for _, p := range a.AllocatedResources.Shared.Ports {
		if r, ok := c.rangeAt(p.HostIP); ok && !r.Ports.Contains(api.HostPort(p.Value)) {
			c.warnf("allocation %.8s (%s) would be stranded: it has %d at %s, outside range %q (%s), and Nomad would place nothing on node %s while it runs; drain that node first",
				a.ID, a.Name, p.Value, p.HostIP, r.Name, r.Ports, a.NodeName)
		}
	}
	for _, n := range a.AllocatedResources.Shared.Networks {
		for _, p := range n.DynamicPorts {
			if i := slices.IndexFunc(c.others, func(r api.Range) bool { return r.Ports.Contains(api.HostPort(p.Value)) }); i >= 0 {
				c.warnf("allocation %.8s (%s) has dynamic port %d in range %q, so the firewall limits it to %s; restart the client with this configuration, then: nomad alloc stop %.8s",
					a.ID, a.Name, p.Value, c.others[i].Name, c.others[i].Audience(), a.ID)
			} else if _, guarded := c.guards.Holding(api.HostPort(p.Value)); !guarded && len(c.guards) > 0 && !c.Dynamic.Contains(api.HostPort(p.Value)) {
				c.warnf("allocation %.8s (%s) has dynamic port %d in no range, so it is open to anyone; widen range %q, or restart the client with this configuration, then: nomad alloc stop %.8s",
					a.ID, a.Name, p.Value, c.guards[0].Name, a.ID)
			}
		}
	}
}

func (c *ClientConfig) rangeAt(ip string) (api.Range, bool) {
	address, _ := netip.ParseAddr(ip) // no network holds the zero Addr
	for _, r := range c.addressed {
		if r.Network.Contains(address) {
			return r, true
		}
	}
	return api.Range{}, false
}
