package up

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/plan"
	"github.com/berth/berth/internal/ports"
)

// Plan is a berth.yaml, with the copies of its workloads.
type Plan struct {
	File  config.File
	Specs []runner.Spec
}

// NewPlan returns the plan of the file that was read from path, for a node.
func NewPlan(file config.File, path, node string) (Plan, error) {
	p := Plan{File: file}
	for _, w := range file.Workloads {
		copies, err := runner.FromConfig(w, node, filepath.Dir(path))
		if err != nil {
			return Plan{}, err
		}
		p.Specs = append(p.Specs, copies...)
	}
	return p, nil
}

// running returns the workloads that have a copy.
func (p Plan) running() []config.Workload {
	return slices.DeleteFunc(slices.Clone(p.File.Workloads), func(w config.Workload) bool { return w.Count == 0 })
}

func (p Plan) warnings() (warnings []string) {
	for _, w := range p.running() {
		if w.User == "" && os.Geteuid() == 0 {
			warnings = append(warnings, fmt.Sprintf("workload %s runs as root; give it a user, or write user: root if it must", w.Name))
		}
		if err := w.CheckContainer(); err != nil {
			warnings = append(warnings, err.Error()+"; start the container with Docker or Podman itself, and give berth up --docker")
		}
	}
	return warnings
}

// CheckPrograms returns the first reason why a program of the file at path could not be started.
func (p Plan) CheckPrograms(path string) error {
	for _, s := range p.Specs {
		if s.User != nil && s.User.Err != nil {
			return s.User.Err
		}
	}
	for _, w := range p.running() {
		if err := runner.CheckProgram(w, filepath.Dir(path)); err != nil {
			return err
		}
	}
	return nil
}

// check returns the first reason why the workloads could not run on a node that has these ranges.
func (p Plan) check(r *runner.Runner, path string, node api.Node, ranges []api.Range) error {
	if err := p.CheckPrograms(path); err != nil {
		return err
	}
	workloads := p.running()
	set := plan.FromConfig(config.File{Workloads: workloads})
	for i, w := range workloads {
		set.Workloads[i].Copies = w.Count
	}
	for _, f := range plan.Make(ranges, set, p.File.Sources...).Findings {
		if f.Severity == model.Error || f.Code == model.CannotShareNode {
			return f.Source.Errorf("%s", f.Message)
		}
	}
	if err := checkRoom(workloads, ranges); err != nil {
		return err
	}
	for _, spec := range p.Specs {
		spec.Claim.Ports = withSampleAddresses(spec.Claim.Ports, node, ranges)
		if err := r.Check(spec, node); err != nil {
			return fmt.Errorf("%s: %s: %w", path, spec.Claim.Name, err)
		}
	}
	return nil
}

// withSampleAddresses gives an address to each port that will get one from its range's network, so that its variables can be checked.
func withSampleAddresses(given []api.Port, node api.Node, ranges ports.Ranges) []api.Port {
	sample := slices.Clone(given)
	for i, p := range sample {
		normal, _ := p.Normalize() // the plan has refused a wrong one
		if r, _ := ports.RangeFor(ranges, normal); r.Network.IsValid() {
			sample[i].HostAddress = node.Address
		}
	}
	return sample
}

// checkRoom refuses workloads that each fit into a range, but not together.
func checkRoom(workloads []config.Workload, ranges ports.Ranges) error {
	type pool struct {
		rangeName string
		protocol  api.Protocol
	}
	needs := map[pool]int{}
	for _, w := range workloads {
		for _, p := range w.Ports {
			r, err := ports.RangeFor(ranges, p)
			if err != nil || r.Name == "" {
				continue
			}
			for _, protocol := range p.Protocol.Each() {
				from := pool{r.Name, protocol}
				needs[from] += w.Count * r.Footprint(p).Size()
				if needs[from] > r.Ports.Size() {
					return w.Source.Errorf("with workload %q, the copies need %d %s numbers of range %q, which has %d; widen it, or run fewer", w.Name, needs[from], protocol, r.Name, r.Ports.Size())
				}
			}
		}
	}
	return nil
}
