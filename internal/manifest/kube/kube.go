// Package kube reads the ports of Kubernetes objects, with those of Argo
// Rollouts and Agones.
package kube

import (
	"cmp"
	"strings"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// AnnotationPrefix starts the key of a Pod's annotation that asks for a port.
const AnnotationPrefix = "ports.berth.dev/"

// Objects gathers the objects of any number of files, so that a Service or a
// Rollout can refer to a workload in another. The zero value is ready.
type Objects struct {
	workloads []object
	services  []service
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
func (o *Objects) Add(doc yamldoc.Node) { o.add(doc, "") }

// Merge adds the objects of other.
func (o *Objects) Merge(other Objects) {
	o.workloads = append(o.workloads, other.workloads...)
	o.services = append(o.services, other.services...)
}

func (o *Objects) add(doc yamldoc.Node, impliedKind string) {
	kind := cmp.Or(strings.TrimSpace(doc.Get("kind").Text()), impliedKind)
	if itemKind, ok := strings.CutSuffix(kind, "List"); ok && doc.Get("items").IsList() {
		for _, item := range doc.Get("items").Items() {
			o.add(item, itemKind)
		}
		return
	}
	var template, gameServer yamldoc.Node
	switch kind {
	case "Service":
		o.addService(doc)
		return
	case "Pod":
		template = doc
	case "PodTemplate":
		template = doc.Get("template")
	case "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet", "Job", "Rollout":
		template = doc.Get("spec", "template")
	case "CronJob":
		template = doc.Get("spec", "jobTemplate", "spec", "template")
	case "GameServer":
		gameServer, template = doc, doc.Get("spec", "template")
	case "GameServerSet", "Fleet":
		gameServer = doc.Get("spec", "template")
		template = gameServer.Get("spec", "template")
	default:
		return
	}
	obj := newObject(doc, kind)
	obj.Labels = template.Get("metadata", "labels").Labels()
	if gameServer.Exists() {
		readGameServer(&obj.Workload, gameServer)
	}
	readPod(&obj.Workload, template)
	if kind != "Pod" {
		noteMisplaced(&obj.Workload, doc, kind)
	}
	if ref := doc.Get("spec", "workloadRef"); kind == "Rollout" && ref.Exists() {
		obj.ref = &reference{cmp.Or(ref.Get("kind").Text(), "Deployment"), ref.Get("name").Text(), ref.Source()}
	}
	o.workloads = append(o.workloads, obj)
}

func newObject(doc yamldoc.Node, kind string) object {
	meta := doc.Get("metadata")
	w := model.Workload{
		Name:      cmp.Or(meta.Get("name").Text(), meta.Get("generateName").Text(), strings.ToLower(kind)),
		Source:    doc.Source(),
		Platform:  model.Kubernetes,
		Namespace: meta.Get("namespace").Text(),
	}
	w.Service = strings.TrimRight(w.Name, "-.")
	if w.Namespace != "" {
		w.Service += "." + w.Namespace
	}
	return object{Workload: w, kind: kind}
}

func noteMisplaced(w *model.Workload, doc yamldoc.Node, kind string) {
	for _, a := range portAnnotations(doc) {
		w.Notef(model.MisplacedOption, a.Source(),
			"%s is on the %s itself, where it has no effect; move it to the annotations of the Pod template", a.Key(), kind)
	}
}
