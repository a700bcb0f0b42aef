package adapter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/api"
)

// The conditions of a PortRange.
const (
	// rangeReady is true if Berth has the range as the spec has it, and Agones does not disagree.
	rangeReady = "Ready"
	// rangeEnforced is true if the agents of all its nodes guard the range as the spec has it.
	rangeEnforced = "Enforced"
)

// usageInterval keeps a busy range from having its status written at every pass.
const usageInterval = 5 * time.Second

// report writes the outcome of a pass into the objects. Failure is why it ended early, if it did.
func (p *rangePass) report(ctx context.Context, failure error) error {
	var err error
	if failure != nil {
		p.usage = nil
	} else if len(p.objects) > 0 && (p.changed || p.usage == nil || p.now().Sub(p.counted) > usageInterval) {
		p.usage, err = p.admin.Usage(ctx, "")
		p.counted = p.now()
	}
	for _, object := range p.objects {
		if object.DeletionTimestamp != nil && !slices.Contains(object.Finalizers, rangeFinalizer) {
			continue
		}
		if status := p.statusOf(object, failure); !sameJSON(status, object.Status) {
			err = errors.Join(err, p.saveStatus(ctx, object, status))
		}
	}
	return err
}

func (p *rangePass) statusOf(object *portRange, failure error) portRangeStatus {
	status := object.Status
	status.Conditions, status.ObservedGeneration = slices.Clone(status.Conditions), object.Generation
	set := func(kind string, holds metav1.ConditionStatus, reason, message string) {
		meta.SetStatusCondition(&status.Conditions, metav1.Condition{Type: kind, Status: holds, Reason: reason, Message: message, ObservedGeneration: object.Generation})
	}
	want, _ := object.wanted() // an invalid one is among the refusals, and equals no range
	refusal := p.refusals[object]
	applied := object.owns() && want.Name != "" && sameJSON(p.have[want.Name], want)
	if applied {
		status.Applied, status.OpenTo = &want, want.Audience()
	}
	switch wait := p.waits[object]; {
	case wait != nil && refusal != nil:
		set(rangeReady, metav1.ConditionFalse, "DeletionWaits", fmt.Sprintf("%v; nor is its spec applied: %v", wait, refusal))
	case wait != nil:
		set(rangeReady, metav1.ConditionFalse, "DeletionWaits", wait.Error())
	case refusal != nil:
		set(rangeReady, metav1.ConditionFalse, refusalReason(refusal), refusal.Error())
	case applied && p.differences[want.Name] != nil:
		set(rangeReady, metav1.ConditionFalse, "AgonesDiffers", p.differences[want.Name].Error())
	case applied:
		set(rangeReady, metav1.ConditionTrue, "Applied", nodePortNote(want))
	case failure != nil && object.Generation != object.Status.ObservedGeneration:
		set(rangeReady, metav1.ConditionFalse, "BerthUnavailable", failure.Error())
	}
	if status.Applied == nil {
		return status
	}
	i := slices.IndexFunc(p.usage, func(u api.Usage) bool { return u.Range == status.Applied.Name })
	if i < 0 {
		set(rangeEnforced, metav1.ConditionUnknown, "BerthUnavailable", "Berth has not said which nodes guard the range; see the log of berth-kube")
		return status
	}
	u := p.usage[i]
	status.Usage = &rangeUsage{Nodes: u.Nodes, Used: u.Used, Free: u.Free}
	switch {
	case refusal != nil && !sameJSON(*status.Applied, want):
		set(rangeEnforced, metav1.ConditionFalse, "SpecNotApplied", "the nodes guard status.applied, not this spec")
	case u.Nodes == 0:
		set(rangeEnforced, metav1.ConditionFalse, "NoNodes", "no node has the range")
	case u.NotEnforced > 0:
		set(rangeEnforced, metav1.ConditionFalse, "NodesUnguarded", fmt.Sprintf("not on %d of %d nodes: %s", u.NotEnforced, u.Nodes, u.Reason))
	default:
		set(rangeEnforced, metav1.ConditionTrue, "Enforced", "")
	}
	return status
}

// nodePortNote is no refusal, since a cluster can have its node ports elsewhere.
func nodePortNote(r api.Range) string {
	shared := r.Ports.Intersect(api.Spans{{First: 30000, Last: 32767}})
	if len(shared) == 0 {
		return ""
	}
	return fmt.Sprintf("%s is in the default NodePort range; Berth closes a Service's node port there, and may give its number to a Pod", shared)
}

func refusalReason(refusal error) string {
	switch api.CodeOf(refusal) {
	case api.CodeRangeOverlap:
		return "Overlap"
	case api.CodeRangeInUse:
		return "InUse"
	case api.CodeExists:
		return "NameTaken"
	case api.CodeForbidden:
		return "NeedsAdminToken"
	}
	return "Invalid"
}
