package manifest

import (
	"iter"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/yamldoc"
)

// readTemplate reads a Pod or a Pod template.
func readTemplate(pod yamldoc.Node) kube.Template {
	aliases := pod.Peek("metadata", "annotations", kube.AliasAnnotation)
	t := kube.Template{Aliases: aliases.Text(), AliasesSource: aliases.Source()}
	t.HostNetwork = pod.Get("spec", "hostNetwork").Bool()
	for entry := range ContainerPorts(pod) {
		if !withinLimit(entry.Node, len(t.Ports)+1) {
			break
		}
		t.Ports = append(t.Ports, entry.Read())
	}
	for _, a := range requests(pod) {
		if !withinLimit(a, len(t.Requests)+1) {
			break
		}
		t.Requests = append(t.Requests, kube.Request{Name: strings.TrimPrefix(a.Key(), kube.RequestPrefix), Options: a.Text(), Source: a.Source()})
	}
	return t
}

// PortEntry is an item of a container's ports.
type PortEntry struct {
	yamldoc.Node
	Container yamldoc.Node
	init      bool
}

// ContainerPorts yields the ports of a Pod's containers, the init containers last.
func ContainerPorts(pod yamldoc.Node) iter.Seq[PortEntry] {
	return func(yield func(PortEntry) bool) {
		for _, list := range []string{"containers", "initContainers"} {
			for _, container := range pod.Get("spec", list).Items() {
				for _, item := range container.Get("ports").Items() {
					if !yield(PortEntry{item, container, list == "initContainers"}) {
						return
					}
				}
			}
		}
	}
}

// Read returns the entry as the rules take it.
func (e PortEntry) Read() kube.ContainerPort {
	return kube.ContainerPort{
		Container: e.Container.Get("name").Text(),
		Name:      e.Get("name").Text(),
		Number:    api.TargetPort(e.Get("containerPort").Port()),
		Protocol:  strings.ToUpper(e.Get("protocol").Word()),
		HostPort:  api.HostPort(e.Get("hostPort").Port()),
		HostIP:    e.Get("hostIP").Word(),
		EndsFirst: e.init && e.Container.Get("restartPolicy").Word() != "always",
		Source:    e.Source(),
	}
}

func withinLimit(at yamldoc.Node, count int) bool {
	if count > api.MaxClaimPorts {
		at.Failf("%w", model.ErrTooManyPorts)
	}
	return count <= api.MaxClaimPorts
}

// requests returns an object's annotations that ask for ports.
func requests(object yamldoc.Node) []yamldoc.Node {
	return slices.DeleteFunc(object.Get("metadata", "annotations").LastEntries(), func(a yamldoc.Node) bool {
		return !strings.HasPrefix(a.Key(), kube.RequestPrefix)
	})
}

// nodesOf returns the labels that a Pod's node must have, or must not.
func nodesOf(spec yamldoc.Node) map[string]model.Condition {
	only := map[string]model.Condition{}
	// One of several terms will do, so then none is certain.
	terms := spec.Peek("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms").Children()
	if len(terms) == 1 {
		for _, match := range terms[0].Peek("matchExpressions").Children() {
			if key := match.Peek("key"); key.IsScalar() {
				only[key.Text()] = narrow(only[key.Text()], match)
			}
		}
	}
	for _, label := range spec.Peek("nodeSelector").Children() {
		if label.IsScalar() {
			only[label.Key()] = model.Condition{In: []string{label.Text()}}
		}
	}
	if name := spec.Peek("nodeName"); name.IsScalar() {
		only["the node's name"] = model.Condition{In: []string{name.Text()}}
	}
	return only
}

// narrow adds one of an affinity's expressions to a condition.
func narrow(c model.Condition, match yamldoc.Node) model.Condition {
	var values []string
	for _, value := range match.Get("values").Items() {
		values = append(values, value.Text())
	}
	switch match.Get("operator").Word() {
	case "in":
		c.In = values
	case "notin":
		c.NotIn = append(c.NotIn, values...)
	case "exists", "gt", "lt":
		c.Present = true
	case "doesnotexist":
		c.Absent = true
	}
	return c
}
