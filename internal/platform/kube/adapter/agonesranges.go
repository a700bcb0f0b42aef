package adapter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/ports"
)

// Agones shows its ranges in no object. Its chart gives them to its controller in these variables.
const (
	agonesMinPort    = "MIN_PORT"
	agonesMaxPort    = "MAX_PORT"
	agonesMoreRanges = "ADDITIONAL_PORT_RANGES"
)

// agonesIndex finds the Pods of Agones's controller, under agonesController.
const (
	agonesIndex      = "berth.agones"
	agonesRoleLabel  = agonesGroup + "/role"
	agonesController = "controller"
)

func isAgonesController(o kclient.Object) bool {
	return o.GetLabels()[agonesRoleLabel] == agonesController
}

func indexAgones(object kclient.Object) []string {
	if pod, ok := object.(*corev1.Pod); ok && isAgonesController(pod) && pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil {
		return []string{agonesController}
	}
	return nil
}

// agonesVariables returns those of a Pod's variables that give Agones its ranges.
func agonesVariables(pod *corev1.Pod) (found []corev1.EnvVar) {
	for _, c := range pod.Spec.Containers {
		for _, v := range c.Env {
			if slices.Contains([]string{agonesMinPort, agonesMaxPort, agonesMoreRanges}, v.Name) {
				found = append(found, v)
			}
		}
	}
	return found
}

// agonesRangesOf returns nil unless the Pod spells all its ranges out.
func agonesRangesOf(pod *corev1.Pod) kube.AgonesRanges {
	values := map[string]string{}
	for _, v := range agonesVariables(pod) {
		if v.ValueFrom != nil {
			return nil
		}
		values[v.Name] = v.Value
	}
	first, errFirst := strconv.ParseUint(values[agonesMinPort], 10, 16)
	last, errLast := strconv.ParseUint(values[agonesMaxPort], 10, 16)
	var more map[string][2]uint16
	if text := values[agonesMoreRanges]; errors.Join(errFirst, errLast) != nil || text != "" && json.Unmarshal([]byte(text), &more) != nil {
		return nil
	}
	theirs := kube.AgonesRanges{}
	for name, ends := range more {
		theirs[name] = api.Span{First: api.HostPort(ends[0]), Last: api.HostPort(ends[1])}
	}
	theirs[api.DefaultRange] = api.Span{First: api.HostPort(first), Last: api.HostPort(last)}
	return theirs
}

// compareWithAgones returns where Berth's ranges differ from those of any running controller, by range.
func (a *Adapter) compareWithAgones(ctx context.Context, ranges ports.Ranges) (map[string]error, error) {
	var controllers corev1.PodList
	err := a.cache.List(ctx, &controllers, kclient.MatchingFields{agonesIndex: agonesController})
	// In order, so that the message stays the same while two controllers disagree.
	slices.SortFunc(controllers.Items, func(x, y corev1.Pod) int { return strings.Compare(x.Name, y.Name) })
	differences := map[string]error{}
	for i := range controllers.Items {
		if theirs := agonesRangesOf(&controllers.Items[i]); theirs != nil {
			for name, difference := range theirs.Compare(ranges) {
				differences[name] = fmt.Errorf("%w (read from the Pod %s)", difference, kclient.ObjectKeyFromObject(&controllers.Items[i]))
			}
		}
	}
	return differences, err
}
