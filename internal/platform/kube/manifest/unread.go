package manifest

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// noteUndeclared warns of host ports that a Pod may have, and does not declare as Kubernetes reads them.
func noteUndeclared(w *model.Workload, pod yamldoc.Node) {
	keys := []string{"name", "containerPort", "hostPort", "hostIP", "protocol"}
	for entry := range ContainerPorts(pod) {
		for _, field := range entry.Children() {
			// Keys that start with $ steer a strategic merge patch.
			if key := field.Key(); !slices.Contains(keys, key) && !strings.HasPrefix(key, "$") {
				w.Notef(model.NotRead, field.Source(), "a container's port has no key %.80q, so it is not read; the keys are %s", key, strings.Join(keys, ", "))
			}
		}
	}
	if hostNetwork := pod.Get("spec", "hostNetwork"); hostNetwork.Bool() && len(w.Ports) == 0 {
		w.Notef(model.NotRead, hostNetwork.Source(), "%s uses the host's network, and the manifest does not say which ports it listens on; list them under ports", w.Name)
	}
}

// noteUnread warns of an object that seems to declare ports where none are read.
func (o *Objects) noteUnread(doc yamldoc.Node, kind string, templates []PodTemplate) {
	// A policy says what Pods may have, and makes none.
	if group := apiGroup(doc); kind == "podsecuritypolicy" || strings.HasSuffix(group, "gatekeeper.sh") || strings.HasSuffix(group, "kyverno.io") {
		return
	}
	read := readPlaces(doc, kind, templates)
	sign := doc.Find(func(n yamldoc.Node) bool { return read[n.YAML()] }, func(n yamldoc.Node) bool {
		// Some programs call an address to dial a hostPort.
		isPort := n.IsScalar() && slices.Contains([]string{"containerPort", "hostPort", "portPolicy"}, n.Key()) && !strings.Contains(n.Text(), ":")
		return isPort || SuggestsHostPort(n)
	})
	if sign.Exists() && !strings.Contains(strings.ToLower(sign.Key()), "port") && !strings.EqualFold(sign.Key(), "hostNetwork") {
		o.findings = append(o.findings, model.NotRead.At(sign.Source(), "this text, in kind %.80q, shows a host port, which is not planned; plan the manifests that are made from it", doc.Get("kind").Text()))
	} else if sign.Exists() {
		o.findings = append(o.findings, model.UnknownKind.At(sign.Source(),
			"Berth reads no %.80s at this place in kind %.80q; check the kind, the spelling and the indentation, or plan the Pods that it makes", sign.Key(), doc.Get("kind").Text()))
	}
}

// readPlaces returns the parts of an object that were read, or that ask for nothing.
func readPlaces(doc yamldoc.Node, kind string, templates []PodTemplate) map[*yaml.Node]bool {
	places := []yamldoc.Node{doc.Peek("status"), doc.Peek("metadata"), gameServerOf(doc, kind).Peek("spec", "ports")}
	for _, template := range templates {
		if template.Guessed {
			places = append(places, template.Node)
			continue
		}
		places = append(places, template.Peek("metadata"), template.Peek("spec", "hostNetwork"))
		for entry := range ContainerPorts(template.Node) {
			places = append(places, entry.Node)
		}
	}
	read := map[*yaml.Node]bool{}
	for _, place := range places {
		read[place.YAML()] = true
	}
	return read
}
