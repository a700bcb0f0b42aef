package kube

import (
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// Template is what a manifest says of the Pods of one workload.
type Template struct {
	Pod
	// Aliases is the value of [AliasAnnotation], which is at AliasesSource.
	Aliases       string
	AliasesSource yamldoc.Source
	// Bare is set if the manifest has no place for the Pods' annotations.
	Bare bool
	// GameServer is nil unless Agones makes the Pods.
	GameServer *GameServer
	// KruisePorts are those that OpenKruise's host-port network adds.
	KruisePorts []KruisePort

	// exposed are those that [Template.Expose] has taken out.
	exposed []model.Port
}

// rules are those of one Template.
type rules struct {
	namespace       string
	gameServer      []declaredGameServerPort
	kruise, exposed []model.Port
	pod             PodPorts
}

// Describe gives a workload the template's ports, findings and rules.
func (t Template) Describe(w *model.Workload) {
	r := rules{namespace: t.Namespace}
	if t.GameServer != nil {
		w.Platform = model.Agones
		r.gameServer = t.GameServer.declare(w)
	}
	r.kruise, r.exposed = t.declareKruisePorts(w), t.exposed
	w.Ports = append(w.Ports, t.exposed...)

	t.validate(w)
	pod, err := t.WithAliases(t.Aliases)
	if err != nil {
		w.Notef(model.InvalidPort, t.AliasesSource, "%v", err)
	}
	r.pod = pod.Resolve()
	w.Findings = append(w.Findings, r.pod.malformed...)
	offset := len(w.Ports)
	for _, p := range r.pod.all {
		w.Ports = append(w.Ports, p.display(offset))
	}
	w.Rules = r
}

// Place implements [model.Rules].
func (r rules) Place(ranges ports.Ranges) model.Placement {
	var pl model.Placement
	placeGameServer(&pl, r.gameServer, ranges, r.namespace)
	placeKruisePorts(&pl, r.kruise)
	placeExposedPorts(&pl, r.exposed)
	r.pod.place(&pl, ranges)
	return pl
}
