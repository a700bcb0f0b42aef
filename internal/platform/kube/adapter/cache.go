package adapter

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
)

// nodeIndex finds the unfinished Pods that concern Berth by their node, or by everyNode.
const (
	nodeIndex = "berth.node"
	everyNode = "*"
)

func indexByNode(object kclient.Object) []string {
	if pod, ok := object.(*corev1.Pod); ok && pod.Spec.NodeName != "" && !finished(pod) && usesHostPorts(pod) {
		return []string{pod.Spec.NodeName, everyNode}
	}
	return nil
}

// trim keeps of an object what the adapter reads. The cache holds every Pod of
// the cluster, since any may have a hostPort in a range.
func trim(object any) (any, error) {
	switch o := object.(type) {
	case *corev1.Pod:
		return trimPod(o), nil
	case *corev1.Node:
		return &corev1.Node{
			ObjectMeta: trimMeta(o.ObjectMeta),
			Spec:       corev1.NodeSpec{Taints: o.Spec.Taints},
			Status: corev1.NodeStatus{
				Addresses: o.Status.Addresses, Capacity: o.Status.Capacity, Allocatable: o.Status.Allocatable,
				NodeInfo: corev1.NodeSystemInfo{BootID: o.Status.NodeInfo.BootID},
			},
		}, nil
	case *corev1.Namespace:
		return &corev1.Namespace{ObjectMeta: trimMeta(o.ObjectMeta)}, nil
	case *unstructured.Unstructured:
		o.SetManagedFields(nil)
		o.SetAnnotations(nil)
		unstructured.RemoveNestedField(o.Object, "spec", "template")
	}
	return object, nil
}

func trimMeta(m metav1.ObjectMeta) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: m.Name, Namespace: m.Namespace, UID: m.UID, ResourceVersion: m.ResourceVersion, DeletionTimestamp: m.DeletionTimestamp, Labels: m.Labels}
}

func trimPod(pod *corev1.Pod) *corev1.Pod {
	small := &corev1.Pod{ObjectMeta: trimMeta(pod.ObjectMeta), Spec: corev1.PodSpec{NodeName: pod.Spec.NodeName}, Status: corev1.PodStatus{Phase: pod.Status.Phase}}
	if !usesHostPorts(pod) {
		if isAgonesController(pod) {
			small.Spec.Containers = []corev1.Container{{Env: agonesVariables(pod)}}
		} else {
			small.Labels = nil
		}
		return small
	}
	small.Annotations = map[string]string{}
	for key, value := range pod.Annotations {
		if isRequest(key) || key == checkedAnnotation || strings.HasPrefix(key, hostPortPrefix) {
			small.Annotations[key] = value
		}
	}
	small.Spec.HostNetwork, small.Status.PodIPs = pod.Spec.HostNetwork, pod.Status.PodIPs
	small.Spec.ReadinessGates = pod.Spec.ReadinessGates
	for _, v := range pod.Spec.Volumes {
		if isHoldVolume(v) || isRulesVolume(v) {
			small.Spec.Volumes = append(small.Spec.Volumes, v)
		}
	}
	small.Spec.Containers, small.Spec.InitContainers = trimContainers(pod.Spec.Containers), trimContainers(pod.Spec.InitContainers)
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodReady || c.Type == corev1.PodScheduled || c.Type == portsOpen {
			c.Message = ""
			small.Status.Conditions = append(small.Status.Conditions, c)
		}
	}
	return small
}

func trimContainers(all []corev1.Container) []corev1.Container {
	var small []corev1.Container
	for _, c := range all {
		small = append(small, corev1.Container{Name: c.Name, Ports: c.Ports, RestartPolicy: c.RestartPolicy, Resources: corev1.ResourceRequirements{Limits: c.Resources.Limits}})
	}
	return small
}
