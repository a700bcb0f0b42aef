package plan

import (
	"cmp"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
)

// address names where on the node a host port is. Empty means everywhere.
func (p Port) address() string {
	if p.HostAddress.IsValid() {
		return p.HostAddress.String()
	}
	return p.placed.HostNetwork
}

// collides reports whether two ports cannot be on one node.
func (p Port) collides(o Port) bool {
	a, b := p.placed, o.placed
	apart := a.HostNetwork != "" && b.HostNetwork != "" && a.HostNetwork != b.HostNetwork
	shared := a.Shared && b.Shared
	return !apart && !shared && ports.Collide(p.Port, o.Port)
}

// checkSelf reports the fixed ports of one workload that collide, and whether there are none.
func (p *planner) checkSelf(all []Port) bool {
	ok := true
	for i, port := range all {
		// Within one workload, a named host network is taken to differ from the usual one.
		at := slices.IndexFunc(all[:i], func(o Port) bool { return port.placed.HostNetwork == o.placed.HostNetwork && port.collides(o) })
		if at >= 0 {
			ok = false
			p.notef(model.SelfCollision, port.placed.Source, "ports %q and %q both ask for host port %d; change one, or make one an alias of the other",
				all[at].Name, port.Name, max(port.HostPort, all[at].HostPort))
		}
	}
	return ok
}

// holder is a workload's fixed port.
type holder struct {
	*Port
	workload *model.Workload
}

// rivals reports whether two ports may be meant for one node.
func (h holder) rivals(o holder) bool {
	a, b := h.workload, o.workload
	// One name in two files, or one object in two builds, is taken for two environments' copies.
	sameName := a.Name == b.Name && a.Platform == b.Platform && a.Project == b.Project
	copies := sameName && (a.Source.File != b.Source.File || a.Build != b.Build) || a.Source == b.Source && a.Build != b.Build
	if a == b || copies || slices.Contains(a.Bases, b.Source) || slices.Contains(b.Bases, a.Source) {
		return false
	}
	return a.Only.Meet(b.Only)
}

// nameBeside returns the workload's name, with its namespace if the other has that name too.
func (h holder) nameBeside(o holder) string {
	if w := h.workload; w.Name == o.workload.Name && w.Namespace != "" {
		return w.Namespace + "/" + w.Name
	}
	return h.workload.Name
}

func (p *planner) hold(w *model.Workload, all []Port) {
	// This workload replaces the one whose template it uses, which is planned itself.
	if w.Template.File != "" {
		return
	}
	for i := range all {
		if all[i].Policy == api.PolicyFixed {
			p.holders = append(p.holders, holder{&all[i], w})
		}
	}
}

// class is a set of ports of which any can stand for the others in a collision.
type class struct {
	protocol api.Protocol
	shared   bool
	address  string
	// allAddresses is set for the class that takes in every address.
	allAddresses bool
}

// maxCandidates is how many earlier ports of a class each port is compared with at most.
const maxCandidates = 256

// candidates are the ports of a class whose spans reach as far as the sweep has come.
type candidates []holder

func (c candidates) with(h holder) candidates {
	if len(c) > 0 && c[len(c)-1].HostPort != h.HostPort {
		c = slices.DeleteFunc(c, func(o holder) bool { return o.Span().Last < h.HostPort })
	}
	if len(c) == maxCandidates {
		c = c[:len(c)-1]
	}
	return append(c, h)
}

// findConflicts names one rival for each fixed port that has any before it.
// A sweep in the order of numbers keeps that linear where thousands of
// workloads ask for one port.
func (p *planner) findConflicts() {
	slices.SortStableFunc(p.holders, func(a, b holder) int { return cmp.Compare(a.HostPort, b.HostPort) })
	seen := map[class]candidates{}
	for _, h := range p.holders {
		if rival, found := h.rivalAmong(seen); found {
			p.notef(model.CannotShareNode, h.placed.Source, "%s and %s (%s) both need host port %d, so they cannot share a node; make one dynamic, or change its number",
				h.nameBeside(rival), rival.nameBeside(h), rival.placed.Source, h.HostPort)
		}
		for _, protocol := range h.Protocol.Each() {
			for _, c := range []class{{protocol, h.placed.Shared, "", true}, {protocol, h.placed.Shared, h.address(), false}} {
				seen[c] = seen[c].with(h)
			}
		}
	}
}

func (h holder) rivalAmong(seen map[class]candidates) (holder, bool) {
	for _, protocol := range h.Protocol.Each() {
		for _, shared := range []bool{false, true} {
			for _, c := range []class{{protocol, shared, "", true}, {protocol, shared, "", false}, {protocol, shared, h.address(), false}} {
				for _, o := range seen[c] {
					if h.collides(*o.Port) && h.rivals(o) {
						return o, true
					}
				}
			}
		}
	}
	return holder{}, false
}
