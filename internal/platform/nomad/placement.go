package nomad

import (
	"cmp"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
)

// rules are those of one group.
type rules struct {
	group Group
	scope Scope
}

// Place implements [model.Rules] with what a rewrite would do.
func (r rules) Place(ranges ports.Ranges) model.Placement {
	plan := planGroup(r.group, r.scope, ranges)
	var pl model.Placement
	pl.Findings = append(plan.Refusals, plan.Warnings...)
	for _, p := range plan.ports {
		if !p.isSpare() && p.origin != fromMeta {
			p.place(&pl, p.declared(r.group.onHost()), ranges)
		}
	}
	return pl
}

func (p *PortPlan) place(pl *model.Placement, port model.Port, ranges ports.Ranges) {
	if p.Err != nil {
		pl.Refuse(port, p.explain(p.Err))
		return
	}
	if p.Range.Name == "" {
		p.placeUnmoved(pl, port, ranges)
		return
	}
	// A range's own address is no other than the one that its name stands for.
	port.HostNetwork = p.Want.network()
	if port.HostNetwork == HostNetworkOf(p.Range) {
		port.HostNetwork = ""
	}
	if p.Method == ByForwarding {
		port.Protocol = cmp.Or(p.Protocol(), port.Protocol)
		pl.AddGranted(port, p.Range)
		return
	}
	if p.Range.Protocol != "" && port.Protocol == api.TCPUDP {
		pl.Notef(model.PartlyGuarded, port.Source, "port %q: range %q is for %s only, and Nomad's port has both protocols; if it uses no other, say protocol=%[3]s in %s%[1]s", p.Have.Label, p.Range.Name, p.Range.Protocol, MetaPrefix)
	}
	pl.Add(port, p.Range).Reserved = p.Method == ByReservation
}

// placeUnmoved adds a port that stays as Nomad has it.
func (p *PortPlan) placeUnmoved(pl *model.Placement, port model.Port, ranges ports.Ranges) {
	port.Range = ""
	switch in := DynamicRanges(ranges); {
	case port.Policy != api.PolicyDynamic:
	case len(in) == 1 && in[0].Ports.Covers(EnclosingSpan(ranges)):
		pl.Add(port, in[0])
		return
	case len(in) > 1 && len(in.Outside(api.Spans{EnclosingSpan(ranges)})) == 0:
		pl.Add(port, api.Range{}).Audience = "as the range of its number: " + strings.Join(in.Names(), " or ")
		return
	default:
		pl.Add(port, api.Range{}).Audience = "anyone (left to Nomad)"
		if warning := p.whyLeftToNomad(); warning != "" {
			pl.Notef(model.Unguarded, port.Source, "port %q: %s", p.Have.Label, warning)
		}
		return
	}
	r, _ := ranges.At(port.Port) // a zero range has no network
	if r.Network.IsValid() && p.Have.HostNetwork != HostNetworkOf(r) {
		pl.Add(port, api.Range{})
		pl.Notef(model.Unguarded, port.Source, "port %q: range %q is guarded only in %s, where this port is not, so it is open to anyone; put it on host_network %q",
			p.Have.Label, r.Name, r.Network, HostNetworkOf(r))
		return
	}
	pl.AddObserved(port, ranges)
}

// whyLeftToNomad is empty where the job's author can do nothing about it.
func (p *PortPlan) whyLeftToNomad() string {
	switch {
	case p.Warning != "":
		return p.Warning
	case p.origin == fromTask:
		return "it is left to Nomad, unguarded, since it is in a task's resources; move it to the group's network"
	case p.origin == fromServer || p.addedByServer():
		return ""
	}
	return `it is left to Nomad, unguarded, since there is no range "default"; add one, or name a range in ` + MetaPrefix + p.Have.Label
}
