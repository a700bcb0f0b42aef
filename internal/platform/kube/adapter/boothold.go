package adapter

import (
	"context"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/ports"
)

// After a boot, the kubelet starts a node's Pods alongside its agent. A port that
// Berth forwards leads nowhere until then, but a hostPort, or one on the node's
// network, would be open to anyone. So such a Pod mounts the empty file that the
// agent makes once it has loaded its rules, and which a boot takes with them. The
// kubelet sets up no Pod whose file is missing.
const (
	rulesVolume = "berth-rules"
	rulesPath   = "/.berth-rules"
	// evictableVolumes lists the hostPaths that need not keep Cluster Autoscaler from emptying a node.
	evictableVolumes = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
)

func isRulesVolume(v corev1.Volume) bool { return v.Name == rulesVolume }

// needsRulesHold reports whether a Pod would be open after a boot, and the adapter is to prevent that.
func (a *Adapter) needsRulesHold(pod *corev1.Pod, asked portRequests, all ports.Ranges) bool {
	inRange := func(p api.Port) bool { return len(all.Around(p)) > 0 }
	return a.config.AgentRunDir != "" && (pod.Spec.HostNetwork && len(asked.annotated) > 0 || slices.ContainsFunc(asked.hostPorts, inRange))
}

// checkRulesHold tells of a Pod in an enabled namespace that lacks the hold. No volume can be added to a Pod.
func (a *Adapter) checkRulesHold(ctx context.Context, pod *corev1.Pod, asked portRequests) {
	onNode, _ := a.mirror.rangesOn(pod.Spec.NodeName) // reconcilers wait for a state
	if a.needsRulesHold(pod, asked, onNode) && !slices.ContainsFunc(pod.Spec.Volumes, isRulesVolume) && a.checkEnabled(ctx, pod.Namespace) == nil {
		a.events.Eventf(pod, nil, corev1.EventTypeWarning, "OpenAtBoot", "HoldPod",
			"after a crash of its node, this Pod would start before Berth's rules; it is older than its range or its namespace's label, or berth-kube was down; make it anew")
	}
}

// setRulesHold makes a Pod wait for the rules if it needs to. It takes the hold from a copy that does not.
func (a *Adapter) setRulesHold(pod *corev1.Pod, asked portRequests, all ports.Ranges) {
	pod.Spec.Volumes = slices.DeleteFunc(pod.Spec.Volumes, isRulesVolume)
	for _, c := range containers(&pod.Spec) {
		c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == rulesVolume })
	}
	if !a.needsRulesHold(pod, asked, all) {
		return
	}
	file := &corev1.HostPathVolumeSource{Path: path.Join(a.config.AgentRunDir, disk.RulesLoaded), Type: new(corev1.HostPathFile)}
	// They go first, so that the order is the same at a second call.
	pod.Spec.Volumes = slices.Insert(pod.Spec.Volumes, 0, corev1.Volume{Name: rulesVolume, VolumeSource: corev1.VolumeSource{HostPath: file}})
	first := &pod.Spec.Containers[0]
	first.VolumeMounts = slices.Insert(first.VolumeMounts, 0, corev1.VolumeMount{Name: rulesVolume, MountPath: rulesPath, ReadOnly: true})
	if listed := strings.FieldsFunc(pod.Annotations[evictableVolumes], func(r rune) bool { return r == ',' }); !slices.Contains(listed, rulesVolume) {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, evictableVolumes, strings.Join(append(listed, rulesVolume), ","))
	}
}
