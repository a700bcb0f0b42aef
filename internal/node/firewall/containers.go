package firewall

import (
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// containerManager marks the stand-in claims of [ContainerTargets]. No real manager has such a name.
const containerManager api.Manager = "(container)"

// The labels of those claims.
const (
	engineLabel = "engine"
	// routedLabel marks one whose host ports only say which ranges guard the target. On the host they may be another program's.
	routedLabel = "routed"
)

// ContainerTargets returns claims that open nothing, and tell the rules that ports lead to the address
// of an engine's container. Routed ones are at no host port. No real claim can have their names.
func ContainerTargets(engine string, address netip.Addr, published, routed []api.Port) (claims []api.Claim) {
	add := func(name string, ports []api.Port, labels api.Labels) {
		if len(ports) > 0 {
			claims = append(claims, api.Claim{Name: name + address.String(), ManagedBy: containerManager, TargetAddress: address, Ports: ports, Labels: labels})
		}
	}
	add("container ", published, api.Labels{engineLabel: engine})
	add("routed container ", routed, api.Labels{engineLabel: engine, routedLabel: "true"})
	return claims
}

// EngineOf returns the engine of one of [ContainerTargets].
func EngineOf(target api.Claim) string { return target.Labels[engineLabel] }

func isRoutedTarget(c api.Claim) bool {
	return c.ManagedBy == containerManager && c.Labels[routedLabel] != ""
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
			if !ports.Collide(p, now) || isRoutedTarget(target) {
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
