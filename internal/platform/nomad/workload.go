package nomad

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
)

// builder turns one group into a workload.
type builder struct {
	model.Workload
	group Group
	scope Scope
	plan  *GroupPlan
}

// Workloads returns one for each group of the job.
func (j Job) Workloads() ([]model.Workload, error) {
	workloads := make([]model.Workload, len(j.Groups))
	scope := j.Scope(Group{})
	for i, g := range j.Groups {
		if max(len(j.ID), len(j.Name), len(j.Namespace), len(g.Name)) > api.MaxName {
			return nil, g.Source.Errorf("the name of the job, its namespace or the group is longer than the limit of %d characters", api.MaxName)
		}
		scope.Group, scope.Meta = g.Name, metaMap(g.Meta)
		// `berth run` gives a sidecar its port in any network mode.
		b := builder{group: g, scope: scope, plan: collect(g, scope, true)}
		b.Workload = model.Workload{Name: j.ID + "/" + g.Name, Source: g.Source, Platform: model.Nomad, Namespace: j.Namespace, Only: j.Only(g), Rules: rules{g, scope}}
		b.addPorts()
		if len(b.Ports) > api.MaxClaimPorts || b.plan.tooMany {
			return nil, g.Source.Errorf("%w", model.ErrTooManyPorts)
		}
		b.addLabels()
		for _, s := range g.Services {
			b.Services = append(b.Services, b.service(s))
		}
		b.Service = b.serviceName(j)
		workloads[i] = b.Workload
	}
	if len(workloads) > 0 {
		workloads[0].Findings = append(workloads[0].Findings, misplaced("the job", j.Meta)...)
	}
	return workloads, nil
}

func (b *builder) addPorts() {
	b.Findings = append(b.Findings, b.plan.invalid...)
	for _, p := range b.plan.ports {
		if p.isSpare() {
			continue
		}
		b.Ports = append(b.Ports, p.declared(b.group.onHost()))
		_, twoNumbers := p.fixedNumber()
		if err := cmp.Or(p.Err, twoNumbers); err != nil {
			b.Notef(model.InvalidPort, p.source, "%v", p.explain(err))
		}
		b.noteStockNomad(p)
	}
}

// noteStockNomad warns of what Nomad does with a port if the job is submitted as it is.
func (b *builder) noteStockNomad(p *PortPlan) {
	if p.Have.IgnoreCollision && !b.group.onHost() {
		b.Notef(model.PlatformRejects, p.Have.Source, "port %q: Nomad allows ignore_collision only in host mode; remove it", p.Have.Label)
	}
	if p.Sidecar == nil {
		return
	}
	switch ref := b.group.Services[p.Sidecar.Index].Sidecar.Port; {
	case p.Sidecar.Number != 0:
		b.Notef(model.NomadIgnoresSidecarPort, ref.Source,
			"stock Nomad takes the sidecar's port \"%d\" for a label and picks a number of its own; submit the job with `berth nomad run` to get %[1]d", p.Sidecar.Number)
	case p.Have.Static != 0 && !IsSpare(ref.Text):
		b.Notef(model.PlatformRejects, p.Have.Source,
			"stock Nomad adds a dynamic port %q for the sidecar, and refuses this static one as its duplicate; submit the job with `berth nomad run`", p.Have.Label)
	}
}

func (b *builder) addLabels() {
	for _, m := range b.group.Meta {
		if strings.HasPrefix(m.Key, MetaPrefix) || strings.HasPrefix(m.Key, SidecarMetaPrefix) {
			continue
		}
		if b.Labels == nil {
			b.Labels = api.Labels{}
		}
		b.Labels[m.Key] = m.Value
	}
}

// serviceName is that of the first service with a sidecar, or else of the first.
func (b *builder) serviceName(j Job) string {
	name := PlainName(j.ID + "-" + b.group.Name)
	if len(b.Services) > 0 {
		meshed := slices.IndexFunc(b.Services, func(s model.Service) bool { return s.Sidecar != nil })
		name = b.Services[max(meshed, 0)].Name
	}
	if j.Namespace != "" && j.Namespace != "default" {
		name += "." + j.Namespace
	}
	return name
}

// service finds the ports that a service and its checks name.
func (b *builder) service(s Service) model.Service {
	name := b.scope.serviceName(s)
	out := model.Service{Name: PlainName(name), Source: s.Source, Tags: s.Tags}
	subject := fmt.Sprintf("service %q", out.Name)
	if s.Gateway.Terminating && s.Port.Text == "" {
		s.Port.Text = terminatingLabel(name)
	}
	if s.Gateway.Mesh && s.Port.Text == "" {
		b.Notef(model.ServicePortUnknown, s.Source, "mesh gateway %q names no port, and Nomad needs one for its WAN address; %s", name, b.PortAdvice())
	}
	out.Port, out.Number = b.lookup(s.Port, s.Task, subject)
	for _, c := range s.Checks {
		check := model.Check{Type: c.Type, Port: out.Port, Number: out.Number, Path: c.Path, Interval: c.Interval, Timeout: c.Timeout, Exposed: c.Expose}
		if c.Port.Text != "" {
			check.Port, check.Number = b.lookup(c.Port, s.Task, "a check of "+subject)
		} else if s.Port.Text == "" && !c.Expose && slices.Contains([]string{"tcp", "http", "grpc"}, c.Type) {
			b.Notef(model.ServicePortUnknown, c.Port.Source, "neither %s nor its %s check names a port; %s", subject, c.Type, b.PortAdvice())
		}
		out.Checks = append(out.Checks, check)
	}
	if s.Sidecar == nil {
		return out
	}
	out.Sidecar = &model.Sidecar{LocalPort: api.TargetPort(s.Sidecar.LocalPort), Upstreams: s.Sidecar.Upstreams}
	for _, ref := range s.Sidecar.Exposed {
		b.lookup(ref, "", "an exposed path of "+subject)
	}
	return out
}

// lookup returns the name of the port that ref stands for, or its literal
// number. What only a client can interpolate yields neither.
func (b *builder) lookup(ref PortRef, task, subject string) (string, api.TargetPort) {
	label := b.scope.Expand(ref.Text, task)
	if p := cmp.Or(b.plan.find(task, label), b.plan.find("", label)); p != nil && !p.isSpare() {
		return p.name, 0
	}
	if number, err := strconv.Atoi(label); err == nil && number >= 1 && number <= api.MaxPort {
		return "", api.TargetPort(number)
	}
	if env, ok := PortOfVariable(label); ok {
		if p := b.plan.first(func(p *PortPlan) bool { return api.EnvName(p.name) == env }); p != nil {
			return p.name, 0
		}
	} else if label == "" || strings.Contains(label, "${") {
		return "", 0
	}
	b.Notef(model.ServicePortUnknown, ref.Source, "%s names port %.80q, which group %q does not have, and Nomad finds that out only at run time; %s",
		subject, label, b.group.Name, b.PortAdvice())
	return "", 0
}
