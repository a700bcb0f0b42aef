package adapter

import (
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

// setRulesHold makes a Pod wait for the rules if it needs to. It takes the hold from a copy that does not.
func (a *Adapter) setRulesHold(pod *corev1.Pod, asked portRequests, all ports.Ranges) {
	pod.Spec.Volumes = slices.DeleteFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == rulesVolume })
	for _, c := range containers(&pod.Spec) {
		c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == rulesVolume })
	}
	inRange := func(p api.Port) bool { return len(all.Around(p)) > 0 }
	exposed := pod.Spec.HostNetwork && len(asked.annotated) > 0 || slices.ContainsFunc(asked.hostPorts, inRange)
	if !exposed || a.config.AgentRunDir == "" {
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
