// Package explain works out what becomes of a packet at a node, with the code
// that makes the node's rules.
package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/ports"
)

// Facts is all that decides a node's rules.
type Facts struct {
	Node    api.Node
	Ranges  []api.Range
	Claims  []api.Claim
	Grants  []api.Grant
	Bans    []api.Ban
	Sources api.NamedSources
	// Clouds are the firewalls that the node is behind.
	Clouds []Cloud
	// Enforcement says whether the node enforces the named ranges, or with none, all.
	Enforcement func(ranges ...string) api.Enforcement
}

// FindNode finds a node by one of its addresses, or by its host's name as the
// host spells it, which an agent registers in lower case.
func FindNode(nodes []api.Node, text string) (api.Node, error) {
	address, _ := netip.ParseAddr(text) // zero for a name
	var found api.Node
	var names []string
	for _, n := range nodes {
		if n.Name == strings.ToLower(text) || n.Has(address) {
			found, names = n, append(names, n.Name)
		}
	}
	switch len(names) {
	case 0:
		return found, api.Errorf(api.CodeNotFound, "no node has the name or address %.253s; list them with: berth nodes", text).At("node")
	case 1:
		return found, nil
	}
	return api.Node{}, api.Errorf(api.CodeInvalid, "nodes %.500s share the address %s; name one of them", strings.Join(names, ", "), address).At("node")
}

// Rules returns the rules that the node should have.
func (f Facts) Rules() *firewall.Rules {
	status := f.Node.Status
	rules := firewall.NewRules(f.Node, f.Ranges, status.HeldBackPorts)
	rules.Sources = f.Sources
	rules.Update(nil, f.Claims)
	access := firewall.Access{Bans: f.Bans}
	for _, g := range f.Grants {
		access.Grants = append(access.Grants, firewall.Hold(g, slices.Values(f.Claims))...)
	}
	rules.UpdateAccess(access)
	return rules
}

// For leaves out the grants and bans that do not bear on a source.
func (f Facts) For(source netip.Addr) Facts {
	f.Grants = slices.DeleteFunc(slices.Clone(f.Grants), func(g api.Grant) bool { return !api.Among(g.From, source) })
	f.Bans = slices.DeleteFunc(slices.Clone(f.Bans), func(b api.Ban) bool { return b.Source == "" && !api.Among(b.From, source) })
	return f
}

// AllowCommand returns the command that opens a port of a claim to a source.
func AllowCommand(claim, port string, source netip.Addr) string {
	return fmt.Sprintf("berth allow %s:%s --from %s --for 1h", claim, port, source)
}

// addAccess says who made the grant or ban that decided, or how to get a grant.
func (f Facts) addAccess(e *api.Explanation, v firewall.Verdict) {
	terms := func(owner, reason string, expires time.Time) string {
		return strings.TrimSuffix(fmt.Sprintf(". Token %s made it, until %s: %s", owner, api.Until(expires), reason), ": ")
	}
	if i := slices.IndexFunc(f.Grants, func(g api.Grant) bool { return g.Name == v.Grant }); i >= 0 && v.Allowed {
		e.Grant = &f.Grants[i]
		e.Why += terms(e.Grant.Owner, e.Grant.Reason, e.Grant.Expires)
	}
	if i := slices.IndexFunc(f.Bans, func(b api.Ban) bool { return b.Name == v.Ban }); i >= 0 {
		e.Ban = new(f.Bans[i])
		e.Ban.From = []api.Source{api.Source(v.Source.String())} // it may have thousands
		e.Why += terms(e.Ban.Owner, e.Ban.Reason, e.Ban.Expires)
	}
	if v.Claim != "" && (v.Reason == firewall.ReasonSource || v.Reason == firewall.ReasonGuardedTarget) {
		e.Fix = AllowCommand(v.Claim, v.Port, e.From)
	}
}

// Packet returns the packet that a question is about.
func (f Facts) Packet(q api.Question) firewall.Packet {
	return firewall.Packet{Source: q.From, Interface: q.Interface, Destination: q.To, Protocol: q.Protocol, Port: q.Port, Local: q.From == f.Node.Address || q.From == q.To}
}

// Explain answers a question about the node.
func (f Facts) Explain(q api.Question) api.Explanation {
	status, rules, p := f.Node.Status, f.Rules(), f.Packet(q)
	v := rules.Verdict(p)
	e := api.Explanation{
		Node: f.Node.Name, Port: q.Port, Protocol: q.Protocol, From: q.From, Allowed: v.Allowed, Why: v.String(), Holders: []api.Holder{}, Caveats: []string{},
		Verdict: api.Verdict{Allowed: v.Allowed, Reason: string(v.Reason), Range: v.Range, Claim: v.Claim, Port: v.Port, Source: v.Source, SourceName: v.Match.Name, Forward: v.Forward},
	}
	if e.Outcome = api.OutcomeDropped; v.Allowed {
		e.Outcome = api.OutcomeGetsIn
	}
	f.addAccess(&e, v)
	atTarget := rules.PassesThrough(p)
	for _, r := range f.Ranges {
		if r.Name == v.Range || v.Range == "" && !atTarget && r.AppliesTo(f.Node.Labels) && r.Ports.Contains(q.Port) && r.Holds(q.Protocol, netip.Addr{}) {
			e.Range = &r
		}
	}
	family, answers := api.FamilyOf(q.From), false
	for _, c := range f.Claims {
		for _, port := range c.Ports {
			if holdsDestination(c, port, p, atTarget) {
				e.Holders = append(e.Holders, api.Holder{Claim: c.Name, Port: port.Name, Service: c.Service, Owner: c.Owner})
				answers = answers || port.Family == "" || port.Family == family
				if port.HostAddress.IsValid() && v.Reason == firewall.ReasonUnclaimed {
					e.Why = fmt.Sprintf("dropped: port %q of claim %q has this number only at %s, and range %q closes it at this address", port.Name, c.Name, port.HostAddress, v.Range)
				}
				if problem := c.Labels[api.ContainerProblemLabel]; problem != "" && ports.Closed(port) {
					e.Caveats = append(e.Caveats, fmt.Sprintf("the container of claim %q has a berth.allow label that cannot be honoured: %s", c.Name, problem))
				}
			}
		}
	}
	if (v.Allowed || v.Reason == firewall.ReasonUnclaimed) && len(e.Holders) > 0 && !answers {
		e.Outcome = api.OutcomeNoAnswer
		e.Why = fmt.Sprintf("nothing answers over %s: port %q of claim %q is only in the other IP family. By the rules alone: %s", family, e.Holders[0].Port, e.Holders[0].Claim, e.Why)
	}
	guard, guarded := ports.RangesOn(f.Node, f.Ranges).For(p.Protocol, p.Destination).Holding(q.Port)
	switch {
	case guarded && !atTarget:
		e.Status = f.Enforcement(guard.Name)
	case e.Range != nil:
		e.Status = f.Enforcement(e.Range.Name)
	case v.Range != "":
		e.Status = f.Enforcement(v.Range)
	case v.Allowed:
		e.Status = api.Enforcement{Firewall: api.Unguarded, Reason: fmt.Sprintf("no range of node %s guards %d", f.Node.Name, q.Port), Cause: api.CauseNoRange, Settled: true}
		return e
	default:
		e.Status = f.Enforcement()
	}
	if e.Status.Reason != "" {
		e.Caveats = append(e.Caveats, e.Status.Reason)
	}
	if own := []netip.Addr{f.Node.Address, f.Node.SecondAddress, f.Node.PublicAddress}; q.To.IsValid() && !atTarget && !slices.Contains(own, q.To) {
		e.Caveats = append(e.Caveats, fmt.Sprintf("this takes %s for an address of the node's own; a packet that the node routes on, as to a container's address, is not filtered", q.To))
	}
	if !q.To.IsValid() && v.Reason == firewall.ReasonUnclaimed && answers {
		e.Caveats = append(e.Caveats, "this is for the node's registered address; for another, give --to")
	}
	if e.Range != nil && q.Interface == "" && !p.Local {
		for _, name := range e.Range.SourceNames() {
			if link := f.Sources[name].Interface; link != "" {
				e.Caveats = append(e.Caveats, fmt.Sprintf("this is for a packet that does not arrive on %s (source %q); for one that does, give --interface %[1]s", link, name))
			}
		}
	}
	if e.Allowed && e.Range != nil && e.Range.PerSource != (api.PerSource{}) && !p.Local && !atTarget {
		e.Caveats = append(e.Caveats, "each source is limited to "+e.Range.PerSource.String())
	}
	if e.Allowed && e.Range != nil && !p.Local && f.Node.Status.KeptBans != "" {
		e.Outcome, e.Why = api.OutcomeUnknown, "not known, since the node keeps bans that the servers have lost. Unless one has this source: "+e.Why
	}
	if e.Status.Cause == api.CauseKept {
		e.Outcome, e.Why = api.OutcomeUnknown, "not known, since the node keeps its own definition of the range. By the servers' definition: "+e.Why
	}
	if v.Forward.IsValid() && e.Status.Firewall == api.Enforced && f.notices(api.CauseForwardStopped, p) {
		e.Status.Firewall, e.Status.Cause = api.Pending, api.CauseForwardStopped
	}
	byHand := !atTarget && f.notices(api.CauseOpenedByHand, p)
	if !v.Allowed && (!status.Agent || status.Bypass != "" || byHand) || status.Agent && !status.Firewall {
		e.Allowed, e.Why = true, fmt.Sprintf("not filtered: %s. If the rules were enforced: %s", e.Status.Reason, e.Why)
		if e.Outcome = api.OutcomeGetsIn; len(e.Holders) > 0 && !answers {
			e.Outcome = api.OutcomeNoAnswer
		}
	}
	for _, c := range f.Clouds {
		if e.Range != nil && !p.Local && !atTarget && q.Interface == "" {
			f.addCloud(&e, c, q)
		}
	}
	return e
}

// notices reports whether the node has a notice of a cause for a packet's port.
func (f Facts) notices(cause api.Cause, p firewall.Packet) bool {
	port := api.PortSet{TCP: api.Spans{{First: p.Port, Last: p.Port}}}
	if p.Protocol == api.UDP {
		port.TCP, port.UDP = nil, port.TCP
	}
	return slices.ContainsFunc(f.Node.Status.Notices, func(n api.Notice) bool { return n.Cause == cause && n.Ports.Overlaps(port) })
}

// holdsDestination reports whether the packet is for one of a port's host ports,
// or with atTarget, for one of its target ports.
func holdsDestination(c api.Claim, port api.Port, p firewall.Packet, atTarget bool) bool {
	if !port.Protocol.Overlaps(p.Protocol) {
		return false
	}
	if atTarget {
		offset := int(p.Port) - int(port.Target())
		return slices.Contains(c.Targets(), p.Destination.Unmap()) && offset >= 0 && offset < port.Size()
	}
	return port.Has(p.Port)
}
