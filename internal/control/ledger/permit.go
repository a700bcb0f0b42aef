package ledger

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

func trusted(caller api.Token) bool {
	return caller.Role == api.RoleAdmin || caller.Role == api.RoleAdapter
}

func forbid(caller api.Token, format string, args ...any) *api.Error {
	return api.Errorf(api.CodeForbidden, "token %q %s", caller.Name, fmt.Sprintf(format, args...))
}

// permit checks what a caller may ask for, as far as the request shows it.
func permit(caller api.Token, c api.Claim) error {
	switch {
	case trusted(caller):
		return nil
	case !caller.Has(api.RoleWorkload):
		return forbid(caller, "has role %s, which makes no claims", caller.Role)
	case caller.ManagedBy == "" && c.Observed() && (caller.Role != api.RoleHost || c.ManagedBy != api.ManagedByDocker):
		return forbid(caller, "may not make observed claims; that takes an adapter or admin token").At("managedBy")
	case caller.ManagedBy != "" && c.ManagedBy != caller.ManagedBy:
		return forbid(caller, "makes only claims with managedBy %s", caller.ManagedBy).At("managedBy")
	case !caller.AllowsNode(c.Node):
		return forbid(caller, "is limited to the nodes %v", caller.Nodes).At("node")
	// Names are shared by all nodes, and a container whose name is taken stays closed.
	case c.Observed() && !strings.HasSuffix(c.Name, "."+c.Node):
		return forbid(caller, "makes only claims whose names end in .%s", c.Node).At("name")
	case c.Service != "" && !caller.AllowsService(c.Service):
		return forbid(caller, "is limited to the services %v", caller.Services).At("service")
	case slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.TwinPort != 0 }):
		return forbid(caller, "may not set twinPort; that takes an adapter or admin token").At("ports")
	}
	return nil
}

// permitOnNode checks the ranges and addresses of a claim whose ports have
// their ranges resolved.
func (s *State) permitOnNode(caller api.Token, n *node, c api.Claim) error {
	for i, p := range c.Ports {
		if p.Policy == api.PolicyNone {
			continue
		}
		if c.Forwarded() && p.Range == "" {
			return portError(i, p, api.CodeInvalid, "host port %s is in no range on node %s, so Berth cannot guard it and will not forward it; use a number in a range, or leave targetAddress out", p.Span(), n.Name)
		}
		if !caller.AllowsRange(p.Range) {
			return portError(i, p, api.CodeForbidden, "token %q is limited to the ranges %v", caller.Name, caller.Ranges)
		}
		// A proxy dials what is published, so this is as good as forwarding there.
		if a := p.HostAddress; a.IsValid() && !trusted(caller) && !n.isLocal(a, c) && !n.forwardsTo(a) && !s.atRangeAddress(p) {
			return portError(i, p, api.CodeForbidden, "hostAddress %s is neither an address of node %s nor in its forwardTo networks", a, n.Name)
		}
	}
	for _, a := range c.Targets() {
		if !trusted(caller) && (!n.forwardsTo(a) || n.hasAddress(a)) {
			return forbid(caller, "may forward only into the forwardTo networks of node %s, %v, and not to the node itself; %s is not allowed", n.Name, n.ForwardTo, a).At("targetAddress")
		}
	}
	return nil
}

// permitTargets keeps a workload token's claim from leading to another owner's
// workload, which would publish that workload's ports to this range's sources.
// The node's version key makes the check hold against other servers.
func (s *State) permitTargets(caller api.Token, n *node, p *part, c api.Claim) error {
	if trusted(caller) {
		return nil
	}
	for a := range leadsTo(c) {
		field := "ports"
		if slices.Contains(c.Targets(), a) {
			field = "targetAddress"
		}
		switch {
		case n.isLocal(a, c): // all owners share these
		case field == "ports" && slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.HostAddress == a && s.atRangeAddress(p) }):
		case !caller.AllowsTarget(a):
			return forbid(caller, "is limited to forwarding into %v; %s is not in there", caller.ForwardTo, a).At(field)
		case n.targets.usedByAnother(a, caller.Name) || p.targets.usedByAnother(a, caller.Name):
			return forbid(caller, "may not use %s on node %s, since another token's claim leads there; give the workload an address of its own, or have that claim released", a, n.Name).At(field)
		}
	}
	return nil
}

func (n *node) hasAddress(a netip.Addr) bool {
	return a == n.Address || a == n.SecondAddress || a == n.PublicAddress
}

// isLocal reports whether a claim's address is the node's own. Docker often puts a port on loopback.
func (n *node) isLocal(a netip.Addr, c api.Claim) bool {
	return n.hasAddress(a) || c.Observed() && a.IsLoopback()
}

func (n *node) forwardsTo(a netip.Addr) bool {
	return slices.ContainsFunc(n.ForwardTo, func(p netip.Prefix) bool { return p.Contains(a) })
}

func portError(index int, p api.Port, code api.Code, format string, args ...any) *api.Error {
	return api.Errorf(code, "port %q: %s", p.Name, fmt.Sprintf(format, args...)).At(fmt.Sprintf("ports[%d]", index))
}
