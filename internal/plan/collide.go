package plan

import (
	"cmp"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
)

// place names the address of a host port. Empty means any of the node's.
func (p Port) place() string {
	if p.HostAddress.IsValid() {
		return p.HostAddress.String()
	}
	if p.declared.HostNetwork == p.Range {
		return ""
	}
	return p.declared.HostNetwork
}

// clashes reports whether two ports cannot be on one node.
func (p Port) clashes(o Port) bool {
	return p.Policy == api.PolicyFixed && o.Policy == api.PolicyFixed &&
		p.Span().Overlaps(o.Span()) && p.Protocol.Overlaps(o.Protocol) &&
		(!p.declared.Shared || !o.declared.Shared) &&
		(p.place() == "" || o.place() == "" || p.place() == o.place())
}

// checkSelf finds the fixed ports of one workload that collide.
func (p *planner) checkSelf(ports []Port) bool {
	sound := true
	for i, port := range ports {
		// One number on two of Nomad's host networks is taken as meant.
		at := slices.IndexFunc(ports[:i], func(o Port) bool {
			return port.clashes(o) && (port.declared.HostNetwork == o.declared.HostNetwork || port.place() == o.place())
		})
		if at >= 0 {
			sound = false
			p.notef(model.SelfCollision, port.declared.Source, "ports %q and %q both ask for host port %d; change one, or make one an alias of the other",
				ports[at].Name, port.Name, max(port.HostPort, ports[at].HostPort))
		}
	}
	return sound
}

// holder is a workload's fixed port.
type holder struct {
	*Port
	workload *model.Workload
}

func (p *planner) hold(w *model.Workload, ports []Port) {
	// A Rollout replaces the Pods of the workload that it refers to, which is planned itself.
	if w.Template.File != "" {
		return
	}
	for i := range ports {
		if ports[i].Policy == api.PolicyFixed {
			p.holders = append(p.holders, holder{&ports[i], w})
		}
	}
}

// findConflicts names one rival for each fixed port that has any before it.
// A sweep in the order of numbers keeps that linear where thousands of
// workloads ask for one port.
func (p *planner) findConflicts() {
	type class struct {
		protocol api.Protocol
		shared   bool
		place    string
		anyPlace bool
	}
	slices.SortStableFunc(p.holders, func(a, b holder) int { return cmp.Compare(a.HostPort, b.HostPort) })
	furthest := map[class]holder{}
	for _, h := range p.holders {
		var rivals []holder
		for _, protocol := range h.Protocol.Each() {
			for _, shared := range []bool{false, true} {
				rivals = append(rivals, furthest[class{protocol, shared, "", true}], furthest[class{protocol, shared, "", false}], furthest[class{protocol, shared, h.place(), false}])
			}
			for _, c := range []class{{protocol, h.declared.Shared, "", true}, {protocol, h.declared.Shared, h.place(), false}} {
				if best, ok := furthest[c]; !ok || best.Span().Last < h.Span().Last {
					furthest[c] = h
				}
			}
		}
		if i := slices.IndexFunc(rivals, func(o holder) bool { return o.Port != nil && o.workload != h.workload && h.clashes(*o.Port) }); i >= 0 {
			p.notef(model.CannotShareNode, h.declared.Source, "%s and %s (%s) both need host port %d, so they cannot share a node; make one dynamic, or change its number",
				h.workload.Name, rivals[i].workload.Name, rivals[i].declared.Source, h.HostPort)
		}
	}
}
