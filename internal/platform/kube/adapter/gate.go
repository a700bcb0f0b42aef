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

// keepGate keeps a bound Pod's readiness gate. It returns how soon it must run again, or zero.
func (a *Adapter) keepGate(ctx context.Context, pod *corev1.Pod) (time.Duration, error) {
	gate, again, err := a.nextGate(ctx, pod)
	if gate == nil {
		return again, err
	}
	return again, a.setGate(ctx, pod, *gate)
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

func (a *Adapter) setGate(ctx context.Context, pod *corev1.Pod, gate corev1.PodCondition) error {
	var patch struct {
		Metadata struct {
			// UID keeps the patch from a successor of the same name.
			UID types.UID `json:"uid"`
		} `json:"metadata"`
		Status struct {
			Conditions []podCondition `json:"conditions"`
		} `json:"status"`
	}
	patch.Metadata.UID, patch.Status.Conditions = pod.UID, []podCondition{{gate, gate.Message}}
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
