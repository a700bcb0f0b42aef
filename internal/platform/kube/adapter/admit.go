package adapter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/ports"
)

// mutate answers a request with what edit does to its object. The patch is
// taken between two encodings of T, so that fields which T lacks are left alone.
func mutate[T any](req admission.Request, edit func(*T) (warnings []string, err error)) admission.Response {
	var object T
	if err := json.Unmarshal(req.Object.Raw, &object); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	before, errBefore := json.Marshal(&object)
	warnings, err := edit(&object)
	if err != nil {
		return admission.Denied(err.Error())
	}
	after, errAfter := json.Marshal(&object)
	if err := errors.Join(errBefore, errAfter); err != nil {
		return admission.Errored(http.StatusInternalServerError, err)
	}
	return admission.PatchResponseFromRaw(before, after).WithWarnings(warnings...)
}

// admitPod prepares a new Pod. It claims nothing, so a Pod that is refused
// later, or is a dry run, leaves nothing behind.
func (a *Adapter) admitPod(ctx context.Context, req admission.Request) admission.Response {
	return mutate(req, func(pod *corev1.Pod) ([]string, error) { return a.preparePod(ctx, pod, req.Namespace) })
}

func (a *Adapter) preparePod(ctx context.Context, pod *corev1.Pod, namespace string) (warnings []string, err error) {
	// A copy of a Pod, as a restore or "kubectl debug" makes, brings these along.
	for _, key := range slices.Sorted(maps.Keys(pod.Annotations)) {
		if isWrittenByBerth(key) {
			delete(pod.Annotations, key)
			warnings = append(warnings, fmt.Sprintf("annotation %s was removed: Berth writes it when the Pod is bound", key))
		}
	}
	// A mirror Pod only describes what a kubelet runs already.
	if _, static := pod.Annotations[corev1.MirrorPodAnnotationKey]; static || len(pod.Spec.Containers) == 0 {
		return warnings, nil
	}
	if err := restoreAliases(pod); err != nil {
		return nil, err
	}
	asked, err := readRequests(pod)
	if err != nil {
		return nil, err
	}
	if err := a.checkHostPorts(pod, asked, namespace); err != nil {
		return nil, err
	}
	all, err := a.mirror.allRanges()
	if err != nil { // any number may be in a range
		all = ports.Ranges{{Ports: api.Spans{{First: 1, Last: api.MaxPort}}, Protocol: api.TCPUDP, ManagedBy: api.ManagedByBerth}}
	}
	a.setRulesHold(pod, asked, all)
	if len(asked.annotated) == 0 {
		if hasHold(pod) && len(rangeLimits(pod)) > 0 {
			warnings = append(warnings, releaseCopy(pod))
		}
		setCheckHold(pod, pod.Spec.NodeName == "" && len(kube.InGrantableRanges(all, asked.hostPorts)) > 0)
		return warnings, nil
	}
	if err != nil {
		return nil, err
	}
	asked.annotated, err = kube.AssignRanges(all, asked.annotated, namespace)
	if err != nil {
		return nil, err
	}
	requestRanges(pod, demand(all, asked.annotated))
	warnings = append(warnings, blockWarnings(all, asked.annotated)...)
	warning, err := setPortVariable(pod, asked)
	if err != nil {
		return nil, err
	}
	if warning != "" {
		warnings = append(warnings, warning)
	}
	setEnvironment(pod, asked)
	addHold(pod, "BERTH_ADDR_"+api.EnvName(asked.annotated[0].Name))
	if a.config.RequireAgent {
		addGate(pod)
	}
	addAntiAffinity(pod, asked.annotated)
	if node := a.mirror.lastNode(types.NamespacedName{Namespace: namespace, Name: pod.Name}); node != "" && isSticky(pod) {
		preferNode(pod, node)
	}
	if pod.Spec.NodeName != "" {
		warnings = append(warnings, "spec.nodeName became a node affinity: Berth picks the ports when the scheduler binds the Pod")
		throughScheduler(pod)
	}
	return warnings, nil
}

// checkHostPorts refuses what can be told of a Pod's hostPorts before it is bound.
func (a *Adapter) checkHostPorts(pod *corev1.Pod, asked portRequests, namespace string) error {
	if len(asked.hostPorts) == 0 {
		return nil
	}
	rs, err := a.mirror.rangesOn(pod.Spec.NodeName)
	if pod.Spec.NodeName == "" {
		// The binding checks the rest: ranges that only some nodes have, or all while there is no state.
		_, forbidden := kube.Observe(rs.On(pod.Spec.NodeSelector), asked.hostPorts, namespace)
		return forbidden
	}
	if err != nil {
		return err
	}
	if _, forbidden := kube.Observe(rs, asked.hostPorts, namespace); forbidden != nil {
		return forbidden
	}
	return a.mirror.usage(pod.Spec.NodeName).checkFree(kube.InGrantableRanges(rs, asked.hostPorts))
}

// protectAnnotations refuses a change to the annotations that a Pod's ports rest on.
func protectAnnotations(_ context.Context, req admission.Request) admission.Response {
	var before, after metav1.PartialObjectMetadata
	if err := errors.Join(json.Unmarshal(req.OldObject.Raw, &before), json.Unmarshal(req.Object.Raw, &after)); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	for _, key := range slices.Concat(slices.Sorted(maps.Keys(after.Annotations)), slices.Sorted(maps.Keys(before.Annotations))) {
		old, had := before.Annotations[key]
		value, has := after.Annotations[key]
		switch {
		case old == value && had == has:
		case isWrittenByBerth(key):
			return admission.Denied(fmt.Sprintf("annotation %s is written by Berth when the Pod is bound, and cannot be changed", key))
		case isRequest(key):
			return admission.Denied(fmt.Sprintf("annotation %s cannot change once the Pod exists; change the Pod template, or make the Pod anew", key))
		}
	}
	return admission.Allowed("")
}
