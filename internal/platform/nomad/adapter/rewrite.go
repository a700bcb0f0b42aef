package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/nomad"
)

// Rewriter changes the ports of jobs so that stock Nomad puts them in their ranges.
type Rewriter struct {
	// Berth is called only for a job that needs a number reserved.
	Berth   *client.Client
	Ranges  []api.Range
	Cluster string
	// DryRun reserves nothing. A port that has no reservation yet gets the number that is free now.
	DryRun bool
	// Submits says that the job goes to Nomad at once, so that sync may free its numbers if it never arrives.
	Submits bool

	// authorize, if set, is asked before anything is reserved.
	authorize func() error
}

// Report says what a rewrite did, in sentences for the job's author.
type Report struct {
	Changes, Warnings []string
	// made are the new reservations, and changed those that were repeated, as they were before.
	made, changed []api.Reservation
}

// Rewrite changes the job in place. A job that cannot have what it asks for is
// refused before anything is reserved.
func (r Rewriter) Rewrite(ctx context.Context, j *Job) (Report, error) {
	plans := make([]*nomad.GroupPlan, len(j.view.TaskGroups))
	var refusals []error
	for i, g := range j.view.TaskGroups {
		plans[i] = j.view.planGroup(g, r.Ranges)
		for _, err := range plans[i].Errors() {
			refusals = append(refusals, fmt.Errorf("group %q: %w", g.Name, err))
		}
	}
	if len(refusals) > 0 {
		return Report{}, errors.Join(refusals...)
	}
	var report Report
	if err := r.reserve(ctx, &j.view, plans, &report); err != nil {
		return Report{}, err
	}
	for i, g := range j.view.TaskGroups {
		e := editor{Report: &report, group: g, document: j.group(i)}
		for _, p := range plans[i].Ports() {
			e.edit(p)
		}
		for _, warning := range plans[i].Warnings {
			e.warnf("%s", warning.Message)
		}
		e.checkCopies(&j.view, plans[i])
	}
	return report, nil
}

// editor changes the document of one group.
type editor struct {
	*Report
	group    group
	document object
}

func (e editor) notef(format string, args ...any) {
	e.Changes = append(e.Changes, fmt.Sprintf("group %q: ", e.group.Name)+fmt.Sprintf(format, args...))
}

func (e editor) warnf(format string, args ...any) {
	e.Warnings = append(e.Warnings, fmt.Sprintf("group %q: ", e.group.Name)+fmt.Sprintf(format, args...))
}

func (e editor) edit(p *nomad.PortPlan) {
	if p.Warning != "" {
		e.warnf("port %q: %s", p.Have.Label, p.Warning)
	}
	// For a static port Nomad hands -1 on to the proxy as its number, and for a sidecar 0 too.
	if p.Want.Static != 0 && (p.Sidecar != nil && p.Want.To <= 0 || p.Have.Static == 0 && p.Want.To == nomad.SameNumber) {
		p.Want.To = p.Want.Static
	}
	if p.Want != p.Have {
		declarePort(e.document.item("Networks", 0), p.Want)
	}
	if p.NeedsVariable() {
		e.pointSidecar(p)
	}
	if p.Want != p.Have || p.NeedsVariable() {
		e.notef("port %q %s", p.Want.Label, describe(p))
	}
}

func describe(p *nomad.PortPlan) string {
	var parts []string
	if p.Want.Static != 0 {
		parts = append(parts, fmt.Sprintf("static %d", p.Want.Static))
	}
	if p.Want.HostNetwork != p.Have.HostNetwork {
		parts = append(parts, fmt.Sprintf("on host_network %q", p.Want.HostNetwork))
	}
	if p.Options.TargetPort != 0 {
		parts = append(parts, fmt.Sprintf("mapped to %d", p.Want.To))
	}
	if p.Range.Name != "" {
		parts = append(parts, fmt.Sprintf("in range %q (%s)", p.Range.Name, p.Range.Ports))
	}
	if p.Method == nomad.ByReservation {
		parts = append(parts, "reserved on every node, so one copy fits on each")
	}
	return "is now " + strings.Join(parts, ", ")
}

// pointSidecar has a sidecar name its port through a variable, which only the client expands.
func (e editor) pointSidecar(p *nomad.PortPlan) {
	meta := e.document.child("Meta")
	key := nomad.SidecarMetaPrefix + strings.ToLower(api.EnvName(strings.TrimPrefix(p.Want.Label, api.SidecarPortName(""))))
	if other := meta.get(key); other != nil && other != p.Want.Label {
		key += "_" + nomad.Digest(p.Want.Label)
	}
	meta[key] = p.Want.Label
	e.document.item("Services", p.Sidecar.Index).child("Connect").child("SidecarService").set("Port", "${NOMAD_META_"+key+"}")
	if p.Sidecar.Number != 0 {
		takePort(e.document.item("Networks", 0), p.Sidecar.Ref)
	}
}

// checkCopies warns if a static number of Berth's making limits the group.
func (e editor) checkCopies(j *job, plan *nomad.GroupPlan) {
	count, canaries := *cmp.Or(e.group.Count, new(1)), *cmp.Or(e.group.Update.Canary, j.Update.Canary, new(0))
	for _, p := range plan.Ports() {
		if p.Want.Static == 0 || !p.NeedsRange() || count+canaries < 2 {
			continue
		}
		need := fmt.Sprintf("count = %d needs", count)
		if canaries > 0 {
			need = fmt.Sprintf("count = %d and canary = %d need", count, canaries)
		}
		e.warnf("port %q is static %d, which allows one copy per node: %s %d nodes. A dynamic port in a range with managedBy: nomad has no such limit",
			p.Want.Label, p.Want.Static, need, count+canaries)
		return
	}
}
