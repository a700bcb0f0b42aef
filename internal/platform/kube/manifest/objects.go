// Package manifest reads Kubernetes objects from files: the Pod templates of
// any kind, Agones's and OpenKruise's host ports, and the Services that select them.
package manifest

import (
	"cmp"
	"fmt"
	"maps"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// Objects gathers the objects of any number of files, so that a Service or a
// Rollout can refer to a workload in another. The zero value is ready.
type Objects struct {
	workloads []object
	services  []service
	findings  []model.Finding
}

type object struct {
	model.Workload
	kind string
	ref  *reference // a Rollout's workloadRef
}

type reference struct {
	kind, name string
	source     yamldoc.Source
}

// Matches reports whether doc is a Kubernetes object.
func Matches(doc yamldoc.Node) bool { return doc.Get("kind").IsScalar() }

// Add reads one object or List, and passes over kinds that have no ports.
func (o *Objects) Add(doc yamldoc.Node) { EachObject(doc, o.add) }

// Merge adds the objects of other.
func (o *Objects) Merge(other Objects) {
	o.workloads = append(o.workloads, other.workloads...)
	o.services = append(o.services, other.services...)
	o.findings = append(o.findings, other.findings...)
}

func (o *Objects) add(doc yamldoc.Node, kind string) {
	if kind == "service" && apiGroup(doc) == "" {
		o.addService(doc)
		o.addNodePorts(doc)
		return
	}
	templates := Templates(doc, kind)
	for _, template := range templates {
		if template.Guessed {
			o.addGuessed(doc, kind, template)
		} else {
			o.workloads = append(o.workloads, readObject(doc, kind, template))
		}
	}
	o.noteUnread(doc, kind, templates)
}

// addGuessed adds what only looks like a Pod template. If it does not read as
// one, it may be a policy's pattern or hold parameters, which is no error.
func (o *Objects) addGuessed(doc yamldoc.Node, kind string, template PodTemplate) {
	var obj object
	err := doc.Try(func() {
		for entry := range ContainerPorts(template.Node) {
			if !entry.Get("containerPort").Exists() {
				entry.Failf("a port has no containerPort")
			}
		}
		obj = readObject(doc, kind, template)
	})
	if err != nil {
		o.findings = append(o.findings, model.UnknownKind.At(template.Source(),
			"this part of kind %.80q looks like a Pod template, but cannot be read as one (%v), so its ports are left out; plan the Pods that it makes", doc.Get("kind").Text(), err))
		return
	}
	o.workloads = append(o.workloads, obj)
	// Only custom resources, whose groups have a dot, can be of a kind that Berth has not heard of.
	if _, known := templatePaths[kind]; !known && !strings.Contains(apiGroup(doc), ".") && len(obj.Ports) > 0 {
		o.findings = append(o.findings, model.UnknownKind.At(doc.Get("kind").Source(),
			"Kubernetes has no built-in kind %.80q with a Pod template; check the spelling and apiVersion", doc.Get("kind").Text()))
	}
}

func readObject(doc yamldoc.Node, kind string, pod PodTemplate) object {
	obj := newObject(doc, kind)
	if pod.Label != "" {
		obj.Name = fmt.Sprintf("%s/%.63s", obj.Name, pod.Label)
		obj.Source = pod.Source()
	}
	obj.Labels = pod.Get("metadata", "labels").Labels()
	obj.Only = nodesOf(pod.Peek("spec"))
	template := readTemplate(pod.Node)
	template.Expose(readPortsToExpose(doc))
	template.Namespace, template.Bare = obj.Namespace, pod.Bare
	if pod.Bare {
		template.Requests, template.Aliases = nil, ""
	}
	template.KruisePorts = readKruisePorts(doc, pod.Node)
	if server := gameServerOf(doc, kind); server.Exists() {
		template.GameServer = readGameServer(server)
		if labels := server.Get("metadata", "labels").Labels(); labels != nil {
			maps.Copy(labels, obj.Labels)
			obj.Labels = labels
		}
	}
	template.Describe(&obj.Workload)
	noteUndeclared(&obj.Workload, pod.Node)
	withinLimit(doc, len(obj.Ports))
	if kind != "pod" || pod.Guessed {
		noteMisplaced(&obj.Workload, doc, kind)
	}
	if ref := doc.Get("spec", "workloadRef"); kind == "rollout" && ref.Exists() {
		obj.ref = &reference{cmp.Or(ref.Get("kind").Word(), "deployment"), ref.Get("name").Text(), ref.Source()}
	}
	return obj
}

func newObject(doc yamldoc.Node, kind string) object {
	meta := doc.Get("metadata")
	w := model.Workload{
		Name:      cmp.Or(meta.Get("name").Text(), meta.Get("generateName").Text(), kind),
		Source:    doc.Source(),
		Platform:  model.Kubernetes,
		Namespace: meta.Get("namespace").Text(),
	}
	if max(len(w.Name), len(w.Namespace)) > api.MaxName {
		meta.Failf("the name or namespace is longer than the limit of %d characters", api.MaxName)
	}
	w.Service = strings.TrimRight(w.Name, "-.")
	if w.Namespace != "" {
		w.Service += "." + w.Namespace
	}
	return object{Workload: w, kind: kind}
}

func noteMisplaced(w *model.Workload, doc yamldoc.Node, kind string) {
	for _, a := range requests(doc) {
		w.Notef(model.MisplacedOption, a.Source(),
			"%s is on the %s itself, where it has no effect; move it to the annotations of the Pod template", a.Key(), kind)
	}
}
