package export

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/ports"
)

// Policy is all that decides the rules of a cloud's firewall that is kept in step.
type Policy struct {
	Ranges  []api.Range
	Sources api.NamedSources
	// Grants are those in force, with each of their claims behind that firewall.
	Grants []firewall.HeldGrant
	// Nodes has those of the grants' claims, by name.
	Nodes map[string]api.Node
	// Labels and All choose among the ranges, as in [Guards].
	Labels api.Labels
	All    bool
}

// Wanted is what a [Policy] asks of a cloud.
type Wanted struct {
	// Rules has those of the ranges first.
	Rules []CloudRule
	// Ranges are those that the firewall is for.
	Ranges []Range
	// Refused says of a range or a grant why the cloud must gain no rule for it. What it has may stay.
	Refused  map[api.CloudSubject]string
	Warnings []string
}

// For returns the rules of a cloud. Where an export fails as a whole, this refuses only the range or grant concerned.
func (p Policy) For(cloud api.Cloud) Wanted {
	w := Wanted{Refused: map[api.CloudSubject]string{}}
	add := func(ranges []Range, unfit error) {
		// What cannot fit stays whole, since a long list would make a million rules.
		rules := wholeRules(ranges)
		if err := CheckFit(cloud, rules); err != nil {
			unfit = err
		} else {
			rules = CloudRules(cloud, ranges)
		}
		if w.Rules = append(w.Rules, rules...); unfit != nil {
			w.Refused[ranges[0].subject()] = unfit.Error()
		}
	}
	guards, _ := Guards(p.Ranges, nil, true) // it fails only if there are none
	for _, r := range guards {
		own, _ := ports.Ranges(p.Ranges).Named(r.Name)
		if !p.All && len(p.Labels) > 0 && !own.AppliesTo(p.Labels) {
			continue
		}
		x := expansion{name: r.Name, sources: p.Sources, follows: true}
		if own.IsOther() {
			x.warn("is left out, since only an agent knows what containers publish")
		} else {
			expanded, err := p.expand(&x, cloud, r)
			w.Ranges = append(w.Ranges, expanded)
			add([]Range{expanded}, err)
		}
		w.Warnings = append(w.Warnings, x.warnings...)
	}
	claimsOf := map[string][]firewall.HeldGrant{}
	for _, g := range p.Grants {
		claimsOf[g.Name] = append(claimsOf[g.Name], g)
	}
	for _, name := range slices.Sorted(maps.Keys(claimsOf)) {
		if parts, err := p.granted(cloud, claimsOf[name], guards); len(parts) > 0 {
			add(parts, err)
		}
	}
	return w
}

// expand returns a range with its networks. With an error, those may be too many to let in, but are not too few.
func (p Policy) expand(x *expansion, cloud api.Cloud, r Range) (Range, error) {
	own, _ := ports.Ranges(p.Ranges).Named(r.Name)
	expanded, err := x.expand(r, Capacity{})
	switch {
	case err != nil:
		r.Deny.Names = nil
		expanded, _ = x.expand(r, Capacity{}) // only a name in deny makes it fail
		return expanded, err
	case !p.All && !own.AppliesTo(p.Labels):
		return expanded, fmt.Errorf("range %q is only on nodes with %s; say which nodes the rules are for with --label KEY=VALUE, or take every range with --all", r.Name, own.Nodes.Text())
	case cloud == api.AWS && r.Network.IsValid():
		return expanded, fmt.Errorf("range %q is guarded only in %s, and a security group would open its ports at every address; take its network out, or keep its rules yourself", r.Name, r.Network)
	}
	return expanded, nil
}

// granted returns what one grant opens of its claims, as a small range for each
// range and protocol. A range's deny beats a grant, as it does in the kernel.
func (p Policy) granted(cloud api.Cloud, held []firewall.HeldGrant, guards []Range) (parts []Range, unfit error) {
	g := held[0].Grant
	var opened []api.Port
	for _, h := range held {
		opened = append(opened, g.Ports(h.Holder)...)
	}
	for _, r := range guards {
		for _, protocol := range r.protocols() {
			part := Range{Guard: r.Guard, Grant: g.Name, Until: g.Expires}
			part.Protocol, part.Ports = protocol, numbersIn(r.Range(), protocol, opened)
			part.Sources, part.SourceNames = firewall.CallersOf(g.From).Networks, nil
			if len(part.Ports) == 0 || !g.HoldsIn(r.Name) {
				continue
			}
			if cloud != api.AWS { // whose rules have no destination
				part.At = p.addressesOf(held, part.Range())
			}
			part, err := p.expand(&expansion{name: r.Name, sources: p.Sources, follows: true}, cloud, part)
			if err == nil && len(part.Sources) > 0 && len(wholeRules([]Range{part})) == 0 {
				err = errors.New("its node has no address in its sources' IP family, as far as Berth knows; give the agent --second-address")
			}
			if parts = append(parts, part); err != nil {
				unfit = err
			}
		}
	}
	return parts, unfit
}

// addressesOf returns the addresses at which a grant's claims have ports in a range. A node's
// public address is among them, since the cloud may judge a packet before it translates that.
func (p Policy) addressesOf(held []firewall.HeldGrant, r api.Range) []netip.Prefix {
	var all []netip.Prefix
	for _, h := range held {
		node := p.Nodes[h.Holder.Node]
		for _, port := range h.Ports(h.Holder) {
			addresses := []netip.Addr{node.Address, node.SecondAddress, node.PublicAddress}
			if port.HostAddress.IsValid() && port.HostAddress != node.Address {
				addresses = []netip.Addr{port.HostAddress}
			}
			for _, a := range addresses {
				if a.IsValid() && len(numbersIn(r, r.Protocols(), []api.Port{port})) > 0 {
					all = append(all, netip.PrefixFrom(a, a.BitLen()))
				}
			}
		}
	}
	return firewall.Disjoint(all)
}

// numbersIn returns the numbers that ports have in a range and a protocol, where other hosts reach them.
func numbersIn(r api.Range, protocol api.Protocol, all []api.Port) api.Spans {
	var spans []api.Span
	for _, p := range all {
		switch {
		case p.HostAddress.IsLoopback() || !p.Protocol.Overlaps(protocol):
		case r.IsOther() && p.Range == r.Name:
			spans = append(spans, p.Span())
		case ports.Has(r, p):
			spans = append(spans, r.Ports.Intersect(api.Spans{p.Span()})...)
		}
	}
	return api.MergeSpans(spans...)
}
