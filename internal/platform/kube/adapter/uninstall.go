package adapter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/internal/wait"
)

// retiringName is that of the DaemonSet with which the chart retires the agents.
const retiringName = "berth-uninstall"

// Uninstall clears what an adapter has put on PortRanges and Nodes, and waits until the
// chart's agents are retired. If ctx ends first, the error says what is left.
func Uninstall(ctx context.Context, cluster *rest.Config, namespace string, log *slog.Logger) error {
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), appsv1.AddToScheme(scheme)); err != nil {
		return err
	}
	cluster = rest.CopyConfig(cluster)
	cluster.QPS = -1
	direct, err := kclient.New(cluster, kclient.Options{Scheme: scheme})
	if err != nil {
		return err
	}
	a := &Adapter{live: direct, writer: direct, namespace: namespace, log: log}
	var left error
	for {
		err := a.uninstallPass(ctx)
		if err == nil {
			return nil
		}
		if left == nil || ctx.Err() == nil && err.Error() != left.Error() {
			left = err
			log.Info("the uninstall is not finished", "reason", left)
		}
		if !wait.For(ctx, 500*time.Millisecond) {
			return left
		}
	}
}

func (a *Adapter) uninstallPass(ctx context.Context) error {
	var nodes corev1.NodeList
	if err := a.live.List(ctx, &nodes); err != nil {
		return err
	}
	// A Pod on a node that is down neither ends nor starts, and must not hold up the rest.
	up := map[string]bool{}
	for _, n := range nodes.Items {
		up[n.Name] = slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		})
	}
	replicas, err := a.ownPods(ctx, "kube")
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(replicas, func(p corev1.Pod) bool { return up[p.Spec.NodeName] && !finished(&p) }); i >= 0 {
		return fmt.Errorf("the Pod %s still runs, and would put back what is cleared", replicas[i].Name)
	}
	err = a.clearPortRanges(ctx)
	for i := range nodes.Items {
		err = errors.Join(err, a.clearNode(ctx, &nodes.Items[i]))
	}
	return errors.Join(err, a.checkRetired(ctx, up))
}

// ownPods lists those of one of the chart's components.
func (a *Adapter) ownPods(ctx context.Context, component string, options ...kclient.ListOption) ([]corev1.Pod, error) {
	var pods corev1.PodList
	labels := kclient.MatchingLabels{"app.kubernetes.io/name": "berth", "app.kubernetes.io/component": component}
	err := a.live.List(ctx, &pods, append(options, kclient.InNamespace(a.namespace), labels)...)
	return pods.Items, err
}

// clearPortRanges removes the finalizers, and what of each status is no longer true.
func (a *Adapter) clearPortRanges(ctx context.Context) error {
	objects, err := a.listPortRanges(ctx)
	if meta.IsNoMatchError(err) || apierrors.IsNotFound(err) {
		return nil
	}
	for _, object := range objects {
		if i := slices.Index(object.Finalizers, rangeFinalizer); i >= 0 {
			object.Finalizers = slices.Delete(object.Finalizers, i, i+1)
			err = errors.Join(err, a.savePortRange(ctx, object))
		}
		if len(object.Status.Conditions) > 0 {
			err = errors.Join(err, a.saveStatus(ctx, object, portRangeStatus{Applied: object.Status.Applied}))
		}
	}
	return err
}

// clearNode removes a node's capacity, and the taint unless that is its pool's own.
func (a *Adapter) clearNode(ctx context.Context, node *corev1.Node) error {
	taints := slices.DeleteFunc(slices.Clone(node.Spec.Taints), func(t corev1.Taint) bool { return isStartupTaint(t) && t.Value == noAgent })
	if len(taints) < len(node.Spec.Taints) {
		if err := a.setTaints(ctx, node, taints, "removed a node's taint"); err != nil {
			return err
		}
	}
	return a.advertise(ctx, node, nil)
}

// checkRetired returns an error while a node that is up may still forward.
func (a *Adapter) checkRetired(ctx context.Context, up map[string]bool) error {
	set, err := find(ctx, a.live, types.NamespacedName{Namespace: a.namespace, Name: retiringName}, &appsv1.DaemonSet{})
	if set == nil {
		return err // the chart ran no agents
	}
	pods, err := a.ownPods(ctx, "retire")
	if err != nil {
		return err
	}
	pods = slices.DeleteFunc(pods, func(p corev1.Pod) bool { return !metav1.IsControlledBy(&p, set) })
	if set.Status.ObservedGeneration == 0 || len(pods) < int(set.Status.DesiredNumberScheduled) {
		return fmt.Errorf("the DaemonSet %s lacks Pods; see its Events", retiringName)
	}
	var skipped []string
	for _, pod := range pods {
		switch node := daemonsNode(&pod); {
		case conditionOf(&pod, corev1.PodInitialized).Status == corev1.ConditionTrue:
		case up[node]:
			return fmt.Errorf("node %s may still forward ports; see the Events of the Pod %s, and run there: berth agent retire", node, pod.Name)
		default:
			skipped = append(skipped, node)
		}
	}
	if len(skipped) > 0 {
		a.log.Warn("these nodes are not ready, and keep their forwards until they reboot", "nodes", skipped)
	}
	return nil
}

// daemonsNode returns the node of a DaemonSet's Pod, which until it is bound is only in its affinity.
func daemonsNode(pod *corev1.Pod) string {
	if affinity := affinityOf(pod).NodeAffinity; pod.Spec.NodeName == "" && affinity != nil && affinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		for _, term := range affinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
			for _, field := range term.MatchFields {
				if field.Key == metav1.ObjectNameField && len(field.Values) == 1 {
					return field.Values[0]
				}
			}
		}
	}
	return pod.Spec.NodeName
}
