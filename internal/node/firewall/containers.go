package firewall

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// containerManager marks the stand-in claims of [ContainerTarget]. No real manager has such a name.
const containerManager api.Manager = "(container)"

// ContainerTarget returns a claim that opens nothing, and tells the rules that
// ports lead to a container's address. No real claim can have its name.
func ContainerTarget(address netip.Addr, ports []api.Port) api.Claim {
	return api.Claim{Name: "container " + address.String(), ManagedBy: containerManager, TargetAddress: address, Ports: ports}
}

// CloseInherited returns claims in which a port is closed if the container that publishes it
// asks for other sources than the claim has. While the servers are away, a claim outlasts
// its container, and the next one at that number must not get its label.
func CloseInherited(claims []api.Claim, targets map[string]api.Claim) []api.Claim {
	claims = slices.Clone(claims)
	for i, c := range claims {
		if !c.DockerPublishes() {
			continue
		}
		claims[i].Ports = slices.Clone(c.Ports)
		for j, p := range c.Ports {
			if isInherited(p, targets) {
				claims[i].Ports[j].Allow = []api.Source{api.NoSource}
			}
		}
	}
	return claims
}

// isInherited spares a port that any container asks for as it is, since two may have one number in two IP families.
func isInherited(p api.Port, targets map[string]api.Claim) (inherited bool) {
	for _, target := range targets {
		for _, now := range target.Ports {
			if !ports.Collide(p, now) {
				continue
			}
			if !slices.Equal(p.Allow, now.Allow) {
				inherited = true
			} else if (api.Spans{now.Span()}).Covers(p.Span()) {
				return false
			}
		}
	}
	return inherited
}
