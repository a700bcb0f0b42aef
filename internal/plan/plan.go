// Package plan works out, with no server, which ports workloads would get and
// what would go wrong.
package plan

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// Report is the outcome of a plan. Its JSON form is a fixed interface.
type Report struct {
	Workloads []Workload      `json:"workloads"`
	Findings  []model.Finding `json:"findings"`
}

// Workload is a workload with the ports that it would get.
type Workload struct {
	Name   string         `json:"name"`
	Source yamldoc.Source `json:"source"`
	// PerNode is how many copies fit on an empty node. Nil means that ports set no limit.
	PerNode *int   `json:"perNode,omitzero"`
	Ports   []Port `json:"ports"`
}

// Port is a normalized port, whose Range is the one that would hold it.
type Port struct {
	api.Port
	// Audience says in words who may reach the host port.
	Audience string `json:"-"`

	declared model.Port
	spans    api.Spans // of Range
}

// HostPorts says in words which host ports the port would get. It is empty for none.
func (p Port) HostPorts() string {
	switch {
	case p.Policy == api.PolicyFixed:
		return p.Span().String()
	case p.spans == nil:
		return ""
	}
	return fmt.Sprintf("%d of %s", p.Size(), p.spans)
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

type planner struct {
	ranges   []api.Range
	names    []string
	findings []model.Finding
	holders  []holder
}

// Make plans the workloads of set against normalized ranges.
func Make(ranges []api.Range, set manifest.Set) Report {
	p := planner{ranges: ranges, findings: slices.Clone(set.Findings)}
	for _, r := range ranges {
		p.names = append(p.names, r.Name)
	}
	report := Report{Workloads: []Workload{}}
	for i := range set.Workloads {
		if w := &set.Workloads[i]; len(w.Ports) > 0 {
			report.Workloads = append(report.Workloads, p.workload(w))
		}
	}
	p.findConflicts()
	report.Findings = tidy(p.findings)
	return report
}

// tidy sorts findings by place, and drops the repeats that a shared template brings.
func tidy(findings []model.Finding) []model.Finding {
	seen := make(map[model.Finding]bool, len(findings))
	unique := []model.Finding{}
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

func (p *planner) workload(w *model.Workload) Workload {
	out := Workload{Name: w.Name, Source: w.Source}
	sound := !slices.ContainsFunc(w.Findings, func(f model.Finding) bool { return f.Code == model.InvalidPort || f.Code == model.SelfCollision })
	for _, declared := range w.Ports {
		port, ok := p.port(w, declared)
		out.Ports, sound = append(out.Ports, port), sound && ok
	}
	if sound {
		sound = p.checkNames(out.Ports)
	}
	if sound = p.checkSelf(out.Ports) && sound; !sound {
		out.PerNode = new(0)
		return out
	}
	out.PerNode = p.perNode(w, out.Ports)
	p.hold(w, out.Ports)
	return out
}

// port finds a port's range, and reports whether the port can be granted.
func (p *planner) port(w *model.Workload, declared model.Port) (Port, bool) {
	asked := declared.Request(p.ranges)
	if asked.Range == "" && asked.Policy == api.PolicyDynamic && w.Platform == model.Marathon {
		// An app cannot name a range: its numbers come from Mesos's offers.
		if i := slices.IndexFunc(p.ranges, func(r api.Range) bool { return r.ManagedBy == api.ManagedByMarathon }); i >= 0 {
			asked.Range = p.ranges[i].Name
		}
	}
	port, err := normalize(asked)
	if err != nil {
		p.notef(model.InvalidPort, declared.Source, "%v", err)
		return Port{Port: asked, declared: declared}, false
	}
	out := Port{Port: port, declared: declared}
	if port.Policy == api.PolicyNone {
		return out, true
	}
	r, ok := p.rangeOf(port, asked.Range != "", declared.Source)
	if r == nil {
		if ok {
			out.Audience = "anyone (unguarded)"
		}
		return out, ok
	}
	out.Range, out.Audience, out.spans = r.Name, r.Audience(), r.Ports
	if declared.OnHost && port.Policy == api.PolicyDynamic && !r.ManagedBy.Foreign() {
		out.Audience = "anyone (host mode)" // there is no address to forward to
	}
	if declared.PlatformOnly && port.Policy == api.PolicyDynamic && asked.Range == "" && w.Platform == model.Nomad {
		out.Audience = "anyone (left to Nomad)"
	}
	inCluster := w.Platform == model.Kubernetes || w.Platform == model.Agones
	if inCluster && w.Namespace != "" && len(r.Namespaces) > 0 && !slices.Contains(r.Namespaces, w.Namespace) {
		p.notef(model.RangeForbidden, declared.Source, "port %q: range %q is not for namespace %q; add that to the range's namespaces, or use another range", port.Name, r.Name, w.Namespace)
		return out, false
	}
	return out, true
}

// normalize lets an Agones port of policy None go without a number.
func normalize(port api.Port) (api.Port, error) {
	if port.Policy == api.PolicyNone && port.TargetPort == 0 {
		return port, nil
	}
	return port.Normalize()
}

func (p *planner) named(name string) *api.Range {
	if i := slices.Index(p.names, name); i >= 0 {
		return &p.ranges[i]
	}
	return nil
}

// rangeOf returns the range that holds the port, which is nil for an unguarded one.
func (p *planner) rangeOf(port api.Port, explicit bool, at yamldoc.Source) (*api.Range, bool) {
	if port.Range == "" {
		return p.rangeByNumber(port, at)
	}
	r := p.named(port.Range)
	switch {
	case r == nil && !explicit:
		p.notef(model.RangeUnknown, at, "port %q names no range, so it needs range %q, which is not defined; add that to berth.yaml, or name a range", port.Name, port.Range)
	case r == nil && len(p.names) == 0:
		p.notef(model.RangeUnknown, at, "port %q: range %q is not defined; add it to berth.yaml", port.Name, port.Range)
	case r == nil:
		p.notef(model.RangeUnknown, at, "port %q: range %q is not defined; add it to the berth.yaml that you give with -f, or use another, such as %q",
			port.Name, port.Range, yamldoc.Nearest(port.Range, p.names))
	case port.Policy == api.PolicyFixed && !r.Ports.Covers(port.Span()):
		p.notef(model.OutsideRange, at, "port %q: %s is outside range %q (%s); pick a number in it, widen it, or name no range", port.Name, port.Span(), r.Name, r.Ports)
	default:
		return r, true
	}
	return nil, false
}

func (p *planner) rangeByNumber(port api.Port, at yamldoc.Source) (*api.Range, bool) {
	for i := range p.ranges {
		switch r := &p.ranges[i]; {
		case r.Ports.Covers(port.Span()):
			return r, true
		case r.Ports.Overlaps(port.Span()):
			p.notef(model.OutsideRange, at, "port %q: block %s is only partly in range %q (%s); move it wholly in or out", port.Name, port.Span(), r.Name, r.Ports)
			return nil, false
		}
	}
	p.notef(model.Unguarded, at, "port %q: host port %s is in no range, so Berth leaves it open to anyone; add a range that holds it, or move it into one", port.Name, port.Span())
	return nil, true
}

// checkNames refuses the names that a claim could not tell apart.
func (p *planner) checkNames(ports []Port) bool {
	named := make([]api.Port, len(ports))
	for i, port := range ports {
		named[i] = api.Port{Name: port.Name, Aliases: port.Aliases}
	}
	_, err := api.NormalizePorts(named)
	if err != nil {
		i, _ := yamldoc.FieldIndex(err) // without an index, the first port stands for all
		p.notef(model.InvalidPort, ports[i].declared.Source, "%v", err)
	}
	return err == nil
}
