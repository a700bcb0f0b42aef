// Package manifest reads Nomad jobs from files, in HCL or in the API's JSON.
package manifest

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/yamldoc"
)

// ReadHCL returns a workload for each group of the jobs in text, which has
// been through [yamldoc.Text]. It evaluates only what bears on ports, reads no
// other file, and notes in vars which variables the file declares.
func ReadHCL(name string, text []byte, vars *Variables) ([]model.Workload, error) {
	body, err := parse(name, text)
	if err != nil {
		return nil, err
	}
	e := newEvaluator(body, vars)
	e.usesMeta = bytes.Contains(text, []byte(nomad.MetaPrefix))
	var workloads []model.Workload
	for _, b := range (block{e: e, body: body}).blocks("job") {
		found, err := hclJob(b).Workloads()
		if err = cmp.Or(e.err, err); err != nil {
			return nil, err
		}
		workloads = append(workloads, found...)
	}
	return workloads, e.err
}

func hclJob(b block) nomad.Job {
	j := nomad.Job{ID: cmp.Or(b.optionalText("id"), b.label), Namespace: b.optionalText("namespace"), Meta: hclMeta(b)}
	j.Name = cmp.Or(b.optionalText("name"), b.label)
	j.NodePool, j.Datacenters, j.Constraints = b.optionalText("node_pool"), b.optionalTexts("datacenters"), hclConstraints(b)
	for _, n := range b.blocks("group") {
		g := nomad.Group{Name: n.label, Source: n.source, Meta: hclMeta(n), Constraints: hclConstraints(n, "task")}
		addHCL(&g, n, n, "")
		for _, task := range n.blocksWith("task", "service", "network") {
			addHCL(&g, task.first("resources"), task, task.label)
		}
		g.TaskMeta = hclTaskMeta(n)
		j.Groups = append(j.Groups, g)
	}
	// A task outside any group is a group of its own.
	for _, task := range b.blocksWith("task", "service", "network") {
		g := nomad.Group{Name: task.label, Source: task.source}
		addHCL(&g, task.first("resources"), task, task.label)
		j.Groups = append(j.Groups, g)
	}
	return j
}

// hclConstraints returns those of a block, and of the blocks of some kinds within it.
func hclConstraints(b block, within ...string) (all []nomad.Constraint) {
	// Only a warning depends on them, so what does not evaluate is no mistake.
	defer func(earlier error) { b.e.err = earlier }(b.e.err)
	for _, c := range b.blocks("constraint") {
		operator := "="
		if c.body.Attributes["operator"] != nil {
			operator = c.optionalText("operator")
		}
		all = append(all, nomad.Constraint{LTarget: c.optionalText("attribute"), Operand: operator, RTarget: c.optionalText("value")})
	}
	for _, kind := range within {
		for _, inner := range b.blocksWith(kind, "constraint") {
			all = append(all, hclConstraints(inner)...)
		}
	}
	return all
}

func (b block) optionalTexts(name string) (all []string) {
	if list := b.value(name, cty.List(cty.String), false); !list.IsNull() {
		for _, item := range list.Elements() {
			if !item.IsNull() {
				all = append(all, item.AsString())
			}
		}
	}
	return all
}

// hclTaskMeta returns the meta of a group's tasks, if the file has keys of Berth's at all.
func hclTaskMeta(group block) map[string][]nomad.Setting {
	if !group.e.usesMeta {
		return nil
	}
	meta := map[string][]nomad.Setting{}
	// Only a warning depends on it, so what does not evaluate is no mistake.
	earlier := group.e.err
	for _, task := range group.blocks("task") {
		meta[task.label] = hclMeta(task)
	}
	group.e.err = earlier
	return meta
}

// hclMeta reads meta as a block or as a map. Only Berth's own keys must evaluate.
func hclMeta(b block) []nomad.Setting {
	var meta []nomad.Setting
	add := func(in block, key string, expr hclsyntax.Expression) {
		ours := strings.HasPrefix(key, nomad.MetaPrefix)
		if v := in.convert(expr, cty.String, key, ours); !v.IsNull() {
			meta = append(meta, nomad.Setting{Key: key, Value: v.AsString(), Source: sourceOf(expr.Range())})
		}
	}
	for _, m := range b.blocks("meta") {
		for _, key := range slices.Sorted(maps.Keys(m.body.Attributes)) {
			add(m, key, m.body.Attributes[key].Expr)
		}
	}
	attr := b.body.Attributes["meta"]
	if attr == nil {
		return meta
	}
	if object, ok := attr.Expr.(*hclsyntax.ObjectConsExpr); ok {
		for _, item := range object.Items {
			if key := b.convert(item.KeyExpr, cty.String, "a key of meta", b.e.usesMeta); !key.IsNull() {
				add(b, key.AsString(), item.ValueExpr)
			}
		}
	} else if v := b.convert(attr.Expr, cty.Map(cty.String), "meta", b.e.usesMeta); !v.IsNull() {
		for key, value := range v.Elements() {
			if !value.IsNull() {
				meta = append(meta, nomad.Setting{Key: key.AsString(), Value: value.AsString(), Source: b.sourceOf("meta")})
			}
		}
	}
	return meta
}

func addHCL(g *nomad.Group, networks, services block, task string) {
	for _, network := range networks.blocks("network") {
		if task == "" {
			g.Mode = cmp.Or(g.Mode, strings.ToLower(network.text("mode")))
		}
		for _, p := range append(network.blocks("port"), network.blocks("reserved_ports")...) {
			p.only("static", "to", "host_network", "ignore_collision")
			g.Ports = append(g.Ports, nomad.Port{
				Label:           p.label,
				Source:          p.source,
				Task:            task,
				Static:          p.number("static", 0),
				To:              p.number("to", -1),
				HostNetwork:     p.text("host_network"),
				IgnoreCollision: p.flag("ignore_collision"),
			})
		}
	}
	for _, s := range services.blocks("service") {
		g.Services = append(g.Services, hclService(s, task))
	}
}

func (b block) ref(name string) nomad.PortRef {
	return nomad.PortRef{Text: b.text(name), Source: b.sourceOf(name)}
}

func hclService(b block, task string) nomad.Service {
	s := nomad.Service{Name: b.optionalText("name"), Source: b.source, Task: task, Port: b.ref("port"), Tags: b.optionalTexts("tags")}
	for _, c := range b.blocks("check") {
		s.Checks = append(s.Checks, nomad.Check{
			Type:     strings.ToLower(c.optionalText("type")),
			Path:     c.optionalText("path"),
			Port:     c.ref("port"),
			Expose:   c.flag("expose"),
			Interval: c.duration("interval"),
			Timeout:  c.duration("timeout"),
		})
	}
	connect := b.first("connect")
	for _, side := range connect.blocks("sidecar_service") {
		s.Name = b.text("name") // now it names a port
		s.Sidecar = hclSidecar(side)
	}
	gw := connect.first("gateway")
	s.Gateway = nomad.Gateway{Terminating: len(gw.blocks("terminating")) > 0, Mesh: len(gw.blocks("mesh")) > 0}
	for _, l := range gw.first("ingress").blocks("listener") {
		s.Gateway.Listeners = append(s.Gateway.Listeners, nomad.Listener{Port: l.number("port", 0), Source: l.sourceOf("port")})
	}
	return s
}

func hclSidecar(b block) *nomad.Sidecar {
	proxy := b.first("proxy")
	s := &nomad.Sidecar{Port: b.ref("port"), LocalPort: proxy.number("local_service_port", 0)}
	for _, u := range proxy.blocks("upstreams") {
		s.Upstreams = append(s.Upstreams, api.Upstream{Service: u.text("destination_name"), LocalPort: api.TargetPort(u.number("local_bind_port", 0))})
	}
	for _, path := range proxy.first("expose").blocks("path") {
		s.Exposed = append(s.Exposed, path.ref("listener_port"))
	}
	return s
}

// duration is zero for a value that Nomad would refuse anyway.
func (b block) duration(name string) time.Duration {
	d, _ := time.ParseDuration(b.optionalText(name))
	return d
}

func sourceOf(r hcl.Range) yamldoc.Source {
	return yamldoc.Source{File: r.Filename, Line: r.Start.Line}
}
