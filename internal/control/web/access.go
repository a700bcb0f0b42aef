package web

import (
	"net/netip"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
	"github.com/berth/berth/internal/ports"
)

// Access says where the ports of a claim are dialled, and who is meant to reach them.
type Access struct {
	// Ports are in the order of the claim's.
	Ports []PortAccess `json:"ports"`
}

// PortAccess is one port's part of an [Access].
type PortAccess struct {
	Name string `json:"name"`
	// Dial is absent for a port that other hosts have no address for.
	Dial netip.AddrPort `json:"dial,omitzero"`
	// PublicDial is set if it differs from Dial.
	PublicDial netip.AddrPort `json:"publicDial,omitzero"`
	// Shut is set for a port behind a sidecar, which admits no other host.
	Shut bool `json:"shut,omitzero"`
	// Ranges are those of the node that hold any of the port's numbers.
	Ranges []api.Range `json:"ranges"`
}

// AccessTo describes a claim on its node.
func AccessTo(c api.Claim, n api.Node, ranges []api.Range) Access {
	// A claim that proxies are not told of still has its addresses.
	c.Ready, n.Status = nil, api.NodeStatus{}
	instance := discovery.Instance{Claim: c, Host: n}
	var access Access
	for _, p := range c.Ports {
		port := PortAccess{Name: p.Name, Shut: c.Shut(p), Ranges: []api.Range{}}
		if private, ok := instance.Dial(p, discovery.Private); ok {
			port.Dial = private
		}
		if public, ok := instance.Dial(p, discovery.Public); ok && public != port.Dial {
			port.PublicDial = public
		}
		for _, r := range ranges {
			if r.AppliesTo(n.Labels) && (ports.Has(r, p) || r.IsOther() && r.Name == p.Range) {
				port.Ranges = append(port.Ranges, r)
			}
		}
		access.Ports = append(access.Ports, port)
	}
	return access
}
