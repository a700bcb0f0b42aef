// Package plan works out, with no server, which ports workloads would get and
// what would go wrong.
package plan

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// Report is the outcome of a plan. Its JSON form is a fixed interface.
type Report struct {
	Workloads []Workload `json:"workloads"`
	// Findings are the errors and warnings.
	Findings []model.Finding    `json:"findings"`
	Notes    []model.Finding    `json:"notes,omitempty"`
	Files    manifest.FileCount `json:"files"`
}

// Workload is a workload with the ports that it would get.
type Workload struct {
	Name   string         `json:"name"`
	Source yamldoc.Source `json:"source"`
	// PerNode is how many copies fit on an empty node. Nil means that ports set no limit.
	PerNode *int   `json:"perNode,omitzero"`
	Ports   []Port `json:"ports"`
}

func (w Workload) samePorts(o Workload) bool {
	return slices.EqualFunc(w.Ports, o.Ports, func(a, b Port) bool { return reflect.DeepEqual(a.Port, b.Port) })
}

// Port is a port whose Range is the one that would hold it.
type Port struct {
	api.Port
	// Audience says in words who may reach the host port.
	Audience string `json:"-"`

	placed model.Placed
}

// HostPorts says in words which host ports the port would get. It is empty for none.
func (p Port) HostPorts() string {
	switch {
	case p.Policy == api.PolicyFixed:
		return p.Span().String()
	case p.placed.Pool == nil:
		return ""
	}
	return fmt.Sprintf("%d of %s", p.Size(), p.placed.Pool)
}

// Count returns how many findings have the severity.
func (r Report) Count(severity model.Severity) int {
	n := 0
	for _, f := range r.Findings {
		if f.Severity == severity {
			n++
		}
	}
	return n
}

// NoteBuiltInRanges says, at the first finding that more ranges might end, that no berth.yaml was given.
func (r *Report) NoteBuiltInRanges() {
	if i := slices.IndexFunc(r.Findings, func(f model.Finding) bool {
		return f.Code == model.RangeUnknown || f.Code == model.Unguarded || f.Code == model.NotPermitted
	}); i >= 0 {
		r.Notes = append(r.Notes, model.BuiltInRanges.At(r.Findings[i].Source, "only the built-in ranges are known; give your own with -f berth.yaml"))
	}
}

type planner struct {
	ranges   ports.Ranges
	sources  api.NamedSources
	findings []model.Finding
	holders  []holder
}

// Make plans the workloads of set against normalized ranges and sources. It looks
// none of those up: one that is not a list is permitted by name, or not at all.
func Make(ranges []api.Range, set manifest.Set, sources ...api.NamedSource) Report {
	p := planner{ranges: ranges, sources: api.SourcesByName(sources), findings: slices.Clone(set.Findings)}
	report := Report{Workloads: []Workload{}, Findings: []model.Finding{}, Files: set.Files}
	shown := map[string][]Workload{}
	for i := range set.Workloads {
		planned := p.workload(&set.Workloads[i])
		// Several overlays may build the same of one base.
		key := fmt.Sprint(planned.Source, planned.Name)
		repeat := set.Workloads[i].Build != "" && slices.ContainsFunc(shown[key], planned.samePorts)
		if len(planned.Ports) > 0 && !repeat {
			shown[key] = append(shown[key], planned)
			report.Workloads = append(report.Workloads, planned)
		}
	}
	p.findConflicts()
	for _, f := range tidy(p.findings) {
		if f.Severity == model.Note {
			report.Notes = append(report.Notes, f)
		} else {
			report.Findings = append(report.Findings, f)
		}
	}
	return report
}

// tidy sorts findings by place, and drops the repeats that a shared template brings.
func tidy(findings []model.Finding) []model.Finding {
	seen := make(map[model.Finding]bool, len(findings))
	var unique []model.Finding
	for _, f := range findings {
		if !seen[f] {
			seen[f] = true
			unique = append(unique, f)
		}
	}
	slices.SortStableFunc(unique, func(a, b model.Finding) int {
		return cmp.Or(cmp.Compare(a.Source.File, b.Source.File), cmp.Compare(a.Source.Line, b.Source.Line))
	})
	return unique
}

func (p *planner) notef(code model.Code, at yamldoc.Source, format string, args ...any) {
	p.findings = append(p.findings, code.At(at, format, args...))
}

// workload has the platform's rules place the ports, and then checks what
// holds on every platform: that they do not collide, and that they fit.
func (p *planner) workload(w *model.Workload) Workload {
	placement := w.Place(p.ranges)
	placement.CheckAllow(p.sources)
	p.findings = append(p.findings, placement.Findings...)
	out := Workload{Name: w.Name, Source: w.Source}
	for _, placed := range placement.Ports {
		out.Ports = append(out.Ports, Port{Port: placed.Port.Port, Audience: placed.Audience, placed: placed})
	}
	if refusesPorts(w.Findings) || refusesPorts(placement.Findings) || !p.checkSelf(out.Ports) {
		out.PerNode = new(0)
		return out
	}
	out.PerNode = p.perNode(w, out.Ports)
	if fit := out.PerNode; fit != nil && *fit > 0 && *fit < w.Copies {
		p.notef(model.CannotShareNode, w.Source, "%s asks for %d copies, but its host ports leave room for %d on a node; run fewer, or give it a span of host ports", w.Name, w.Copies, *fit)
	}
	p.hold(w, out.Ports)
	return out
}

// refusesPorts reports whether a finding keeps a workload from getting its
// ports. A service that names a wrong port does not.
func refusesPorts(findings []model.Finding) bool {
	return slices.ContainsFunc(findings, func(f model.Finding) bool {
		return f.Severity == model.Error && f.Code != model.ServicePortUnknown
	})
}
