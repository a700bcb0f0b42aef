package adapter

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/api"
)

// A Pod may be bound while berth-kube is down, and then has no ports. The hold
// keeps its containers from starting until it has: each mounts an empty volume
// at a subPathExpr that names a port's address, and the kubelet waits for as
// long as such a variable is empty.
const (
	holdVolume = "berth-ports"
	holdPath   = "/.berth-ports"
)

func isHoldVolume(v corev1.Volume) bool     { return v.Name == holdVolume && v.DownwardAPI != nil }
func isHoldMount(m corev1.VolumeMount) bool { return m.Name == holdVolume && m.MountPath == holdPath }
func hasHold(pod *corev1.Pod) bool          { return slices.ContainsFunc(pod.Spec.Volumes, isHoldVolume) }

// addHold makes every container wait for this port, and so for all.
func addHold(pod *corev1.Pod, p api.Port) {
	if !hasHold(pod) {
		// An emptyDir would count as local data, which stops "kubectl drain" and autoscalers.
		source := corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: holdVolume, VolumeSource: source})
	}
	mount := corev1.VolumeMount{Name: holdVolume, MountPath: holdPath, ReadOnly: true, SubPathExpr: "$(BERTH_ADDR_" + api.EnvName(p.Name) + ")"}
	for _, c := range containers(&pod.Spec) {
		if i := slices.IndexFunc(c.VolumeMounts, isHoldMount); i >= 0 {
			c.VolumeMounts[i] = mount
		} else {
			c.VolumeMounts = append(c.VolumeMounts, mount)
		}
	}
}

// releaseCopy lets a copy of a Pod start and become Ready that no longer asks for
// ports, as "kubectl debug --copy-to" makes. It returns a warning.
func releaseCopy(pod *corev1.Pod) string {
	pod.Spec.Volumes = slices.DeleteFunc(pod.Spec.Volumes, isHoldVolume)
	for _, c := range containers(&pod.Spec) {
		c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, isHoldMount)
	}
	requestRanges(pod, nil)
	pod.Spec.ReadinessGates = slices.DeleteFunc(pod.Spec.ReadinessGates, func(g corev1.PodReadinessGate) bool { return g.ConditionType == portsOpen })
	return "this copy of a Pod lacks the annotations that ask for ports, so it gets none, and Berth's variables are empty; to give it ports, use kubectl debug --keep-annotations"
}

// endHold gives ports to a Pod that was bound without them. A claim that an
// earlier attempt has left on the node is used as it is.
func (a *Adapter) endHold(ctx context.Context, pod *corev1.Pod, asked portRequests) error {
	node := pod.Spec.NodeName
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
			return fmt.Errorf("the Pod was bound while berth-kube was down, and waits for its ports; to try another node, delete it: %w", err)
		}
	}
	numbered := pod.DeepCopy()
	maps.Copy(numbered.Annotations, grantAnnotations(claim, registered))
	// A stale cache must not renumber a Pod that has started.
	err = a.writer.Status().Patch(ctx, numbered, mergeUnlessStale(pod))
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return nil // the event for that brings the Pod back here
	}
	return err
}
