package adapter

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/internal/platform/kube"
)

// A Pod may be bound while berth-kube is down. It then has no ports, and nobody
// has checked its hostPorts. The hold keeps its containers from starting: each
// mounts an empty volume at a subPathExpr that names a variable, and the kubelet
// waits for as long as the annotation behind that variable is missing.
const (
	holdVolume = "berth-ports"
	holdPath   = "/.berth-ports"
	// checkedVariable holds a Pod that has only plain hostPorts.
	checkedVariable = "BERTH_HOST_PORTS_CHECKED"
)

func isHoldVolume(v corev1.Volume) bool     { return v.Name == holdVolume && v.DownwardAPI != nil }
func isHoldMount(m corev1.VolumeMount) bool { return m.Name == holdVolume && m.MountPath == holdPath }
func hasHold(pod *corev1.Pod) bool          { return slices.ContainsFunc(pod.Spec.Volumes, isHoldVolume) }

// addHold makes every container wait until this variable of its own has a value.
func addHold(pod *corev1.Pod, variable string) {
	if !hasHold(pod) {
		// An emptyDir would count as local data, which stops "kubectl drain" and autoscalers.
		source := corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: holdVolume, VolumeSource: source})
	}
	mount := corev1.VolumeMount{Name: holdVolume, MountPath: holdPath, ReadOnly: true, SubPathExpr: "$(" + variable + ")"}
	for _, c := range containers(&pod.Spec) {
		if i := slices.IndexFunc(c.VolumeMounts, isHoldMount); i >= 0 {
			c.VolumeMounts[i] = mount
		} else {
			c.VolumeMounts = append(c.VolumeMounts, mount)
		}
	}
}

// setCheckHold gives a Pod that asks for no ports the hold for its hostPorts, or none.
func setCheckHold(pod *corev1.Pod, held bool) {
	pod.Spec.Volumes = slices.DeleteFunc(pod.Spec.Volumes, isHoldVolume)
	for _, c := range containers(&pod.Spec) {
		c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, isHoldMount)
		if held && !hasVariable(c.Env, checkedVariable) {
			c.Env = append(c.Env, fromAnnotation(checkedVariable, checkedAnnotation))
		}
	}
	if held {
		addHold(pod, checkedVariable)
	}
}

// checkedAnnotations returns what ends the hold of a Pod that asks for no ports.
func checkedAnnotations(pod *corev1.Pod) map[string]string {
	if !hasHold(pod) {
		return nil
	}
	return map[string]string{checkedAnnotation: "true"}
}

// releaseCopy lets a copy of a Pod be scheduled and become Ready that no longer asks
// for ports, as "kubectl debug --copy-to" makes. It returns a warning.
func releaseCopy(pod *corev1.Pod) string {
	requestRanges(pod, nil)
	pod.Spec.ReadinessGates = slices.DeleteFunc(pod.Spec.ReadinessGates, func(g corev1.PodReadinessGate) bool { return g.ConditionType == portsOpen })
	return "this copy of a Pod lacks the annotations that ask for ports, so it gets none, and Berth's variables are empty; to give it ports, use kubectl debug --keep-annotations"
}

// endHold does what the binding would have done. A claim that an earlier attempt
// has left on the node is used as it is.
func (a *Adapter) endHold(ctx context.Context, pod *corev1.Pod, asked portRequests) error {
	const waits = "the Pod was bound while berth-kube was down, and waits for its ports; to try another node, delete it: %w"
	node := pod.Spec.NodeName
	onNode, _ := a.mirror.rangesOn(node) // reconcilers wait for a state
	if err := a.mirror.usage(node).checkFree(kube.InGrantableRanges(onNode, asked.hostPorts)); err != nil {
		return fmt.Errorf(waits, err)
	}
	if len(asked.annotated) == 0 {
		return a.annotate(ctx, pod, checkedAnnotations(pod))
	}
	ports, err := a.portsToClaim(ctx, pod, asked)
	if err != nil {
		return lastingError{err}
	}
	want, registered, err := a.wantedClaim(ctx, pod, node, ports)
	if err != nil {
		return err
	}
	claim, ok := a.mirror.claim(want.Name)
	if !ok {
		if claim, err = a.berth.PutClaim(ctx, want); err != nil {
			return fmt.Errorf(waits, err)
		}
	}
	return a.annotate(ctx, pod, grantAnnotations(claim, registered))
}

// annotate patches the status, which may carry annotations, so berth-kube needs no right to change a Pod's spec.
func (a *Adapter) annotate(ctx context.Context, pod *corev1.Pod, annotations map[string]string) error {
	changed := pod.DeepCopy()
	for key, value := range annotations {
		metav1.SetMetaDataAnnotation(&changed.ObjectMeta, key, value)
	}
	// A stale cache must not renumber a Pod that has started.
	err := a.writer.Status().Patch(ctx, changed, mergeUnlessStale(pod))
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return nil // the event for that brings the Pod back here
	}
	return err
}
