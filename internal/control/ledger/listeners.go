package ledger

import (
	"slices"

	"github.com/berth/berth/api"
)

// checkListeners refuses a fixed number on which a program without a claim
// listens. The claim would open that program's port, or take its callers.
//
// An agent reports no listener on a claimed number, since it takes that for the
// holder's own. So a claim that has its numbers keeps them.
func (n *node) checkListeners(caller api.Token, c api.Claim) error {
	// A platform may have started its workload before its adapter claims the ports.
	if caller.Role == api.RoleAdmin || c.Observed() || trusted(caller) && !c.Forwarded() {
		return nil
	}
	last := n.lastRelease(caller, c.Name, false)
	for i, p := range c.Ports {
		// The listener may be the name's own program, which has outlived its claim.
		if p.Policy != api.PolicyFixed || last != nil && !c.Forwarded() && n.lastUsedBy(last, p) {
			continue
		}
		for _, protocol := range p.Protocol.Each() {
			if taken := n.unmanaged(protocol).Intersect(api.Spans{p.Span()}); len(taken) > 0 {
				return portError(i, p, api.CodePortTaken, "another program listens on %d/%s of node %s; stop it, choose another number, or have an admin make the claim", taken[0].First, protocol, n.Name)
			}
		}
	}
	return nil
}

// unmanaged returns the numbers, of TCP or UDP, on which programs without a claim listen.
func (n *node) unmanaged(protocol api.Protocol) api.Spans {
	if protocol == api.UDP {
		return n.Status.Strangers.UDP
	}
	return n.Status.Strangers.TCP
}

// unmanagedAmong returns those of the numbers on which such programs listen in the protocol.
func (n *node) unmanagedAmong(protocol api.Protocol, numbers api.Spans) api.Spans {
	var taken []api.Span
	for _, one := range protocol.Each() {
		taken = append(taken, n.unmanaged(one)...)
	}
	return numbers.Intersect(api.MergeSpans(taken...))
}

// checkFirstTarget is checkListeners for a stored claim that is to become next,
// which is forwarded. Agents see no listeners outside the ranges, so a number
// that was granted there has never been checked.
func (n *node) checkFirstTarget(caller api.Token, stored, next api.Claim) error {
	i := slices.IndexFunc(stored.Ports, func(p api.Port) bool { return p.Policy == api.PolicyFixed && p.Range == "" })
	if i >= 0 && caller.Role != api.RoleAdmin {
		p := stored.Ports[i]
		return portError(i, p, api.CodePortTaken, "%s was claimed before it was in a range, so another program may listen there; release the claim and make it anew, or have an admin add the targetAddress", p.Span())
	}
	return n.checkListeners(caller, next)
}
