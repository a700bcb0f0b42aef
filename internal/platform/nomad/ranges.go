package nomad

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
)

// Method is what Berth does to put a port in its range. Zero means nothing: the
// scheduler picks the number, or the job names it.
type Method int

// The methods.
const (
	// ByForwarding: Berth claims a number for each allocation and forwards it.
	ByForwarding Method = iota + 1
	// ByReservation: the job has one static number, which is kept on every node.
	ByReservation
)

// PlanGroup works out the range and the declaration of each port of a group.
func PlanGroup(j Job, g Group, ranges ports.Ranges) *GroupPlan {
	plan := planGroup(g, j.Scope(g), ranges)
	plan.Warnings = append(plan.Warnings, misplaced("the job", j.Meta)...)
	return plan
}

func planGroup(g Group, scope Scope, ranges ports.Ranges) *GroupPlan {
	plan := collect(g, scope, g.Isolated())
	if !g.Isolated() {
		plan.invalid = collect(g, scope, true).invalid // a sidecar's number is wrong in any mode
	}
	plan.Refusals = append(plan.Refusals, plan.invalid...)
	if plan.tooMany {
		plan.refusef(g.Source, "%v", model.ErrTooManyPorts)
	}
	for _, s := range g.Services {
		if s.Sidecar != nil && !g.Isolated() {
			plan.Warnings = append(plan.Warnings, model.PlatformRejects.At(s.Source,
				"the sidecar of service %q is left as it is: Nomad needs a network in bridge or CNI mode for it", scope.serviceName(s)))
		}
	}
	for _, task := range slices.Sorted(maps.Keys(g.TaskMeta)) {
		plan.Warnings = append(plan.Warnings, misplaced(fmt.Sprintf("task %q", task), g.TaskMeta[task])...)
	}
	for _, p := range plan.Ports() {
		p.Want = p.Have
		if p.Err == nil && !p.addedByServer() {
			p.Err = p.decide(ranges, g.Isolated())
		}
	}
	return plan
}

func misplaced(owner string, meta []Setting) (warnings []model.Finding) {
	for _, m := range meta {
		if strings.HasPrefix(m.Key, MetaPrefix) {
			warnings = append(warnings, model.MisplacedOption.At(m.Source, "%s is in the meta of %s, where it has no effect; move it to the group's", m.Key, owner))
		}
	}
	return warnings
}

// Ports returns those of the group's network and of its sidecars, which are
// the ones that a rewrite can change.
func (plan *GroupPlan) Ports() []*PortPlan {
	return slices.DeleteFunc(slices.Clone(plan.ports), func(p *PortPlan) bool { return p.origin != fromGroup })
}

// Errors returns all that keeps the group from getting what it asks for.
func (plan *GroupPlan) Errors() []error {
	var all []error
	for _, f := range plan.Refusals {
		all = append(all, errors.New(f.Message))
	}
	for _, p := range plan.Ports() {
		if p.Err != nil {
			all = append(all, p.explain(p.Err))
		}
	}
	return all
}

// explain names the port in an error. Those of package api do so already.
func (p *PortPlan) explain(err error) error {
	if api.CodeOf(err) != "" {
		return err
	}
	return fmt.Errorf("port %q: %w", p.Have.Label, err)
}

// decide works out the port's range and declaration.
func (p *PortPlan) decide(ranges ports.Ranges, isolated bool) error {
	number, err := p.fixedNumber()
	if err != nil {
		return err
	}
	if p.Options.Count > 1 {
		return errors.New("a Nomad port is one number, so it takes no count; declare a port for each")
	}
	if p.Options.Sticky {
		return errors.New("each allocation has a name of its own, so sticky would keep nothing; set host=NUMBER for a lasting number")
	}
	p.Want.Static, p.Want.To = int(number), cmp.Or(int(p.Options.TargetPort), p.Have.To)
	if p.Range, err = p.findRange(ranges, number); err != nil {
		return err
	}
	switch {
	case p.Range.Name == "" && len(p.Options.Allow) > 0 && number == 0 && len(DynamicRanges(ranges)) > 0:
		// Its number may fall into any of them, and must not fall between.
		whole := api.Range{Ports: api.Spans{EnclosingSpan(ranges)}, Protocol: api.TCPUDP}
		if gaps := DynamicRanges(ranges).On(nil).Unguarded(whole); len(gaps) > 0 {
			return model.NotPermitted.Errorf("Nomad may give it one of %s, which its ranges do not guard on every node, and Berth could not keep it to its own sources there; widen those ranges", gaps)
		}
	case p.Range.Name == "" && len(p.Options.Allow) > 0:
		return model.NotPermitted.Errorf("it is in no range, so Berth cannot keep it to its own sources; name a range in %s%s", MetaPrefix, p.Have.Label)
	case p.Range.Name == "":
		if number != 0 && p.NeedsRange() {
			p.Warning = fmt.Sprintf("%d is in no range, so Berth leaves it open to anyone", number)
		}
	case p.Range.ManagedBy == api.ManagedByNomad && p.Range.Network.IsValid():
		return p.moveToAddress()
	case p.Range.ManagedBy.Foreign():
		return p.checkForeign(ranges)
	case p.Range.Network.IsValid() && (number != 0 || p.Sidecar != nil):
		return p.giveUp(model.RangeForbidden.Errorf("Berth puts the ports of range %q at an address in %s, where Nomad would not put this one; leave its number to Berth, or use a range with managedBy: nomad", p.Range.Name, p.Range.Network))
	case number != 0 && p.NeedsRange(), p.Sidecar != nil:
		p.Method = ByReservation
	case number != 0:
	case isolated:
		p.Method = ByForwarding
	default:
		return p.giveUp(fmt.Errorf("in host mode there is no address to forward range %q to; use bridge mode, set host=NUMBER in %s%s, or use a range with an address of its own",
			p.Range.Name, MetaPrefix, p.Have.Label))
	}
	return nil
}

// NeedsRange reports whether the port asks for its range, which is then more than a default.
func (p *PortPlan) NeedsRange() bool {
	return p.Sidecar != nil || p.Options.Range != "" || p.Options.HostPort != 0 || len(p.Options.Allow) > 0
}

// Protocol returns the one that the port is claimed with, or "" for both. A forwarded port that gives none takes its range's.
func (p *PortPlan) Protocol() api.Protocol {
	if p.Method == ByForwarding {
		return cmp.Or(p.Options.Protocol, p.Range.Protocol)
	}
	return p.Options.Protocol
}

// giveUp refuses a port that needs its range, and leaves any other to Nomad.
func (p *PortPlan) giveUp(why error) error {
	if p.NeedsRange() {
		return why
	}
	p.Range, p.Warning = api.Range{}, "it is left to Nomad, unguarded: "+why.Error()
	return nil
}

func (p *PortPlan) findRange(ranges ports.Ranges, number api.HostPort) (api.Range, error) {
	asked := api.Port{Name: p.name, Range: p.Options.Range, HostPort: number, Sidecar: p.Sidecar != nil}
	if _, isRange := ranges.Named(p.Have.network()); isRange && asked.Range == "" {
		asked.Range = p.Have.network()
	}
	normal, err := asked.Normalize()
	if err != nil {
		return api.Range{}, err
	}
	if p.Sidecar == nil {
		normal.Protocol = cmp.Or(p.Options.Protocol, api.TCPUDP)
	}
	r, err := ports.RangeFor(ranges, normal)
	// A port with its own sources stays at Nomad's number, where a range named default could refuse them.
	nomads, unknown := DynamicRanges(ranges), ports.ReasonOf(err) == ports.UnknownRange
	stays := len(p.Options.Allow) > 0 && asked.Range == "" && number == 0 && (p.Sidecar == nil || unknown)
	switch {
	case stays && len(nomads) == 1:
		return nomads[0], nil
	case stays && len(nomads) > 1:
		return api.Range{}, nil
	case ports.ReasonOf(err) == ports.WrongProtocol && p.Sidecar == nil && p.Options.Protocol == "":
		return r, nil // a Nomad port has no protocol unless its options give one
	case !unknown:
		return r, err
	case asked.Range != "":
		return r, fmt.Errorf("%w; add it to berth.yaml and apply that, or name another in %s%s", err, MetaPrefix, p.Have.Label)
	case p.Sidecar == nil || len(nomads) > 0:
		return api.Range{}, nil // without a range of the default name, Nomad picks as it always has
	}
	return r, fmt.Errorf("%w, and none with managedBy: nomad; apply one of those for Nomad's ports, or that range if each sidecar is to have one fixed number", err)
}

// moveToAddress puts the port on the host network of its range.
func (p *PortPlan) moveToAddress() error {
	switch network := HostNetworkOf(p.Range); {
	case p.Have.HostNetwork == network:
	case p.Want.Static != 0 && !p.NeedsRange():
		p.Range = api.Range{} // a static port stays at the address that its author chose
	case p.Have.network() == "" || p.Options.Range != "":
		p.Want.HostNetwork = network
	default:
		return p.giveUp(fmt.Errorf("it is on host_network %q, but range %q is guarded only in %s; remove host_network, or name a range in %s%s",
			p.Have.network(), p.Range.Name, p.Range.Network, MetaPrefix, p.Have.Label))
	}
	return nil
}

// HostNetworkOf names the host network of a range with an address of its own.
func HostNetworkOf(r api.Range) string {
	if r.Name == api.DefaultRange {
		return "berth-default" // Nomad keeps the plain name for its main interface
	}
	return r.Name
}

// checkForeign accepts a range without an address of its own if Nomad's pick
// is sure to lie in it: that is, if it can be the client's dynamic ports.
func (p *PortPlan) checkForeign(ranges ports.Ranges) error {
	r := p.Range
	switch {
	case p.Want.Static != 0:
	case r.ManagedBy != api.ManagedByNomad:
		return p.giveUp(model.RangeForbidden.Errorf("%s picks the numbers of range %q; use another range", r.ManagedBy, r.Name))
	case !r.Ports.Covers(EnclosingSpan(ranges)):
		return p.giveUp(model.RangeForbidden.Errorf("Nomad picks from all of %s, not only from range %q (%s); give that range a network, or let Berth manage it", EnclosingSpan(ranges), r.Name, r.Ports))
	}
	return nil
}

// DynamicRanges returns those that guard the numbers which Nomad picks at a node's main address.
func DynamicRanges(ranges ports.Ranges) ports.Ranges {
	return slices.DeleteFunc(slices.Clone(ranges), func(r api.Range) bool { return r.ManagedBy != api.ManagedByNomad || r.Network.IsValid() })
}

// NeedsClaim reports whether some of the port's callers get in only once it is claimed.
func (p *PortPlan) NeedsClaim(ranges ports.Ranges) bool {
	in := ports.Ranges{p.Range}
	switch {
	case p.isSpare():
		return false
	case p.Method == ByForwarding, len(p.Options.Allow) > 0:
		return true
	case p.Range.Name != "":
	case p.Want.Static != 0:
		in = ranges.Around(api.Port{HostPort: api.HostPort(p.Want.Static), Protocol: api.TCPUDP})
	default:
		in = DynamicRanges(ranges)
	}
	// A static number may have been a sidecar's, whose callers would go on reaching it.
	bySidecars := p.Sidecar != nil || p.Want.Static != 0
	return slices.ContainsFunc(in, func(r api.Range) bool { return r.Open != api.OpenAlways || bySidecars && r.OpensSidecars() })
}

// EnclosingSpan returns the least span that holds every range of Nomad's, or zero.
func EnclosingSpan(ranges ports.Ranges) (span api.Span) {
	for _, r := range ranges {
		if r.ManagedBy == api.ManagedByNomad {
			for _, s := range r.Ports {
				span = api.Span{First: min(cmp.Or(span.First, s.First), s.First), Last: max(span.Last, s.Last)}
			}
		}
	}
	return span
}

// NeedsVariable reports whether the sidecar of a static port has yet to name it
// through a variable. The server adds a dynamic port for any label that it can
// read, and then refuses the static one as a duplicate.
func (p *PortPlan) NeedsVariable() bool {
	return p.Sidecar != nil && p.Want.Static != 0 && (p.Sidecar.Number != 0 || !IsSpare(p.Sidecar.Ref))
}

// Deviation says how Nomad departs from the plan if it runs the job as it is.
func (p *PortPlan) Deviation() string {
	switch {
	case p.Err != nil:
	case p.Sidecar != nil && p.Sidecar.Number != 0:
		return fmt.Sprintf("Nomad ignores sidecar port %d", p.Sidecar.Number)
	case p.Want.Static != p.Have.Static:
		return fmt.Sprintf("port %q is not on %d", p.Have.Label, p.Want.Static)
	case p.Want.HostNetwork != p.Have.HostNetwork, p.Method == ByReservation && p.Have.Static == 0:
		return fmt.Sprintf("port %q is not in range %q", p.Have.Label, p.Range.Name)
	}
	return ""
}
