package adapter

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
)

// unmarkAfter is how long after its binding a Pod keeps waitingLabel at most.
// Most Pods lose it sooner, in the write that opens their gate.
const unmarkAfter = 15 * time.Second

func hasGate(pod *corev1.Pod) bool {
	return slices.Contains(pod.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: portsOpen})
}

func addGate(pod *corev1.Pod) {
	if !hasGate(pod) {
		pod.Spec.ReadinessGates = append(pod.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: portsOpen})
	}
}

// conditionOf returns the zero condition if the Pod has none of this type.
func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

// keepMarks keeps a Pod's readiness gate and its waitingLabel. It returns how
// soon it must run again, or zero.
func (a *Adapter) keepMarks(ctx context.Context, pod *corev1.Pod) (time.Duration, error) {
	marked := pod.Labels[waitingLabel] == "true"
	if pod.Spec.NodeName == "" {
		// There was no room for the label, or somebody has removed it.
		if asked, _ := a.honouredRequests(ctx, pod); !marked && len(asked.annotated) > 0 && a.mayMark(ctx, pod.Namespace) {
			return 0, a.patchPod(ctx, pod, new("true"), nil)
		}
		return 0, nil
	}
	gate, again, err := a.nextGate(ctx, pod)
	if err != nil {
		return 0, err
	}
	left := unmarkAfter - a.now().Sub(conditionOf(pod, corev1.PodScheduled).LastTransitionTime.Time)
	if gate != nil || marked && left <= 0 {
		return again, a.patchPod(ctx, pod, nil, gate)
	}
	if marked && again == 0 {
		again = left
	}
	return again, nil
}

// nextGate returns the gate's condition if it is to change, and how soon to ask again.
// A gate that is open stays open: the rules outlast any restart of Berth's.
func (a *Adapter) nextGate(ctx context.Context, pod *corev1.Pod) (*corev1.PodCondition, time.Duration, error) {
	have := conditionOf(pod, portsOpen)
	if !hasGate(pod) || have.Status == corev1.ConditionTrue || finished(pod) || pod.DeletionTimestamp != nil {
		return nil, 0, nil
	}
	// Until the claim leads to the Pod, an event of one of the two is still to come.
	claim, ok := a.mirror.claim(claimName(pod, pod.Spec.NodeName, ""))
	if !ok || holderUID(claim) != pod.UID || !pod.Spec.HostNetwork && (!claim.Forwarded() || !slices.Equal(claim.Targets(), a.withStatus(claim, pod).Targets())) {
		return nil, 0, nil
	}
	next := &corev1.PodCondition{Type: portsOpen, Status: corev1.ConditionTrue, Reason: "Enforced", LastTransitionTime: metav1.NewTime(a.now())}
	if !a.config.RequireAgent {
		next.Reason = "NotRequired"
		return next, 0, nil
	}
	wait := api.Wait{Claim: claim.Name, UntilSettled: true}
	if have.Type == "" {
		wait.For = confirmWait // only once, so that a hung agent's Pods hold up no others
	}
	waited, err := a.berth.Wait(ctx, wait)
	if err != nil {
		return nil, 0, err
	}
	if len(waited.Lagging) == 0 {
		return next, 0, nil
	}
	lag := waited.Lagging[0]
	next.Status, next.Reason, next.Message = corev1.ConditionFalse, string(lag.Cause), lag.Reason
	if next.Reason == have.Reason {
		next = nil
	}
	if lag.Settled {
		return next, 5 * confirmRetry, nil
	}
	return next, confirmRetry, nil
}

// patchPod sets waitingLabel, or with nil removes it, and sets the gate's
// condition if one is given. A patch of the status may carry labels, so
// berth-kube needs no right to change a Pod's spec.
func (a *Adapter) patchPod(ctx context.Context, pod *corev1.Pod, waiting *string, gate *corev1.PodCondition) error {
	var patch struct {
		Metadata struct {
			// UID keeps the patch from a successor of the same name.
			UID    types.UID          `json:"uid"`
			Labels map[string]*string `json:"labels"`
		} `json:"metadata"`
		Status struct {
			Conditions []podCondition `json:"conditions,omitempty"`
		} `json:"status,omitzero"`
	}
	patch.Metadata.UID, patch.Metadata.Labels = pod.UID, map[string]*string{waitingLabel: waiting}
	if gate != nil {
		patch.Status.Conditions = []podCondition{{*gate, gate.Message}}
	}
	text, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return kclient.IgnoreNotFound(a.writer.Status().Patch(ctx, pod.DeepCopy(), kclient.RawPatch(types.StrategicMergePatchType, text)))
}

// podCondition also encodes an empty message, so that a patch clears the last one.
type podCondition struct {
	corev1.PodCondition
	Message string `json:"message"`
}
