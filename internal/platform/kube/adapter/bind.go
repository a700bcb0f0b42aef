package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/ports"
)

// Nothing tells the adapter that a binding failed after the webhook. So the
// claim of a Pod that is still unbound is freed at abandonAfter, and a binding
// uses one only up to reuseWithin. The time between the two is longer than the
// API server lets a request run, so no binding lands on a freed claim.
const (
	reuseWithin  = 20 * time.Second
	abandonAfter = 2 * time.Minute
)

// bindTimeout leaves time to answer with a reason before the API server gives up.
const bindTimeout = (webhookTimeoutSeconds - 2) * time.Second

// admitBinding claims a Pod's ports on the node that the scheduler chose. The
// API server copies the Binding's annotations to the Pod as it sets the node.
func (a *Adapter) admitBinding(ctx context.Context, req admission.Request) admission.Response {
	ctx, cancel := context.WithTimeout(ctx, bindTimeout)
	defer cancel()
	return mutate(req, func(b *corev1.Binding) ([]string, error) {
		maps.DeleteFunc(b.Annotations, func(key, _ string) bool { return isWrittenByBerth(key) || isRequest(key) })
		began := a.now()
		pod, err := a.podToBind(ctx, types.NamespacedName{Namespace: req.Namespace, Name: cmp.Or(req.Name, b.Name)}, b.UID)
		if pod == nil || !usesHostPorts(pod) {
			return nil, err
		}
		dryRun := req.DryRun != nil && *req.DryRun
		annotations, err := a.bind(ctx, pod, b.Target.Name, dryRun)
		if !dryRun {
			a.metrics.count(a.now().Sub(began), err)
		}
		if err != nil {
			if !dryRun {
				a.warn(pod, err)
			}
			return nil, err
		}
		// The numbers are this Pod's, and must not land on a successor of its name.
		b.UID = pod.UID
		for key, value := range annotations {
			metav1.SetMetaDataAnnotation(&b.ObjectMeta, key, value)
		}
		return nil, nil
	})
}

// podToBind returns the Pod of a binding, or nil if the API server is going to
// refuse the binding by itself.
func (a *Adapter) podToBind(ctx context.Context, name types.NamespacedName, uid types.UID) (*corev1.Pod, error) {
	pod := &corev1.Pod{}
	// Without a uid to compare, the cache might offer a predecessor.
	if uid == "" || a.cache.Get(ctx, name, pod, kclient.UnsafeDisableDeepCopy) != nil || pod.UID != uid {
		pod = &corev1.Pod{}
		if err := a.live.Get(ctx, name, pod); err != nil {
			return nil, err
		}
	}
	if uid != "" && pod.UID != uid || pod.Spec.NodeName != "" || pod.DeletionTimestamp != nil {
		return nil, nil
	}
	return pod, nil
}

// bind makes a Pod's claims on a node, and returns the annotations that tell of them.
func (a *Adapter) bind(ctx context.Context, pod *corev1.Pod, nodeName string, dryRun bool) (map[string]string, error) {
	asked, _ := a.honouredRequests(ctx, pod) // the reconciler reports what is not honoured
	if len(asked.annotated)+len(asked.hostPorts) == 0 {
		return nil, nil
	}
	ports, err := a.portsToClaim(ctx, pod, asked)
	if err != nil {
		return nil, err
	}
	onNode, _ := a.mirror.rangesOn(nodeName) // there is a state
	if _, forbidden := kube.Observe(onNode, asked.hostPorts, pod.Namespace); forbidden != nil {
		return nil, forbidden
	}
	hostPorts := kube.InGrantableRanges(onNode, asked.hostPorts)
	if len(hostPorts) > 0 {
		if err := a.mirror.usage(nodeName).checkFree(hostPorts); err != nil {
			return nil, err
		}
	}
	if dryRun {
		return nil, nil
	}
	record, err := a.recordHostPorts(ctx, pod, nodeName, hostPorts)
	if err != nil {
		return nil, err
	}
	if len(ports) == 0 {
		return checkedAnnotations(pod), nil
	}
	annotations, err := a.claimPorts(ctx, pod, nodeName, ports)
	if err != nil && record.UID != "" && api.CodeOf(err) != api.CodeUnavailable {
		err = errors.Join(err, a.berth.Release(ctx, record.Name, record.UID))
	}
	return annotations, err
}

// portsToClaim returns a Pod's annotated ports with their ranges, if it may have them.
func (a *Adapter) portsToClaim(ctx context.Context, pod *corev1.Pod, asked portRequests) ([]api.Port, error) {
	// The API server calls the webhook for no other namespace, but it may not be the caller.
	if err := a.checkEnabled(ctx, pod.Namespace); err != nil {
		return nil, err
	}
	all, err := a.mirror.allRanges()
	if err != nil {
		return nil, err
	}
	ports, err := kube.AssignRanges(all, asked.annotated, pod.Namespace)
	if err != nil {
		return nil, err
	}
	return ports, checkCounted(pod, demand(all, ports))
}

// recordHostPorts records hostPorts. Berth never refuses such a record, but
// names what it overlaps, which catches a claim that the mirror had yet to show.
func (a *Adapter) recordHostPorts(ctx context.Context, pod *corev1.Pod, node string, ports []api.Port) (api.Claim, error) {
	if len(ports) == 0 {
		return api.Claim{}, nil
	}
	record, err := a.putForBinding(ctx, pod, a.newClaim(kindPod, pod, node, managedByKubernetes, ports))
	if err != nil {
		return record, err
	}
	for _, name := range record.Overlaps {
		other, err := a.berth.Claim(ctx, name)
		if err == nil {
			err = usage{others: []api.Claim{other}}.checkFree(ports)
		}
		if err != nil && api.CodeOf(err) != api.CodeNotFound {
			return record, errors.Join(err, a.berth.Release(ctx, record.Name, record.UID))
		}
	}
	return record, nil
}

// wantedClaim returns the claim to make for a Pod's ports on a node, and that node.
func (a *Adapter) wantedClaim(ctx context.Context, pod *corev1.Pod, nodeName string, requested []api.Port) (api.Claim, api.Node, error) {
	claim := a.newClaim(kindPod, pod, nodeName, "", requested)
	claim.Service = serviceOf(pod)
	node, known := a.mirror.node(nodeName)
	if !known {
		return claim, node, api.Errorf(api.CodeNodeUnknown, "Berth does not know node %s yet; if this lasts, see the log of berth-kube", nodeName)
	}
	unrecorded, err := a.unrecordedPorts(ctx, pod, nodeName)
	if err != nil {
		return claim, node, err
	}
	for _, p := range requested {
		if slices.ContainsFunc(unrecorded, func(o api.Port) bool { return ports.ShareNumber(p, o) }) {
			return claim, node, api.Errorf(api.CodePortTaken, "port %q: another Pod on node %s uses host port %s; choose another number, or leave it to Berth", p.Name, nodeName, p.Span())
		}
	}
	claim.Avoid = numbersOf(unrecorded)
	return claim, node, nil
}

func (a *Adapter) claimPorts(ctx context.Context, pod *corev1.Pod, nodeName string, requested []api.Port) (map[string]string, error) {
	claim, node, err := a.wantedClaim(ctx, pod, nodeName, requested)
	if err != nil {
		return nil, err
	}
	if isSticky(pod) {
		if err := a.releasePredecessor(ctx, pod, claim.Name); err != nil {
			return nil, err
		}
	}
	claim, err = a.putForBinding(ctx, pod, claim)
	if api.CodeOf(err) == api.CodeRangeExhausted {
		return nil, errors.Join(err, a.giveUpEarlierNodes(ctx, pod, nodeName))
	}
	if err != nil {
		return nil, err
	}
	return grantAnnotations(claim, node), nil
}

// releasePredecessor frees a sticky claim that an earlier Pod of the same name
// still has, as when a StatefulSet replaces its Pod before the leader has seen it go.
func (a *Adapter) releasePredecessor(ctx context.Context, pod *corev1.Pod, name string) error {
	earlier, err := a.berth.Claim(ctx, name)
	if api.CodeOf(err) == api.CodeNotFound {
		return nil
	}
	if err != nil || holderUID(earlier) == pod.UID {
		return err
	}
	if err := a.checkUnbound(ctx, pod); err != nil {
		return err
	}
	return a.release(ctx, earlier)
}

// checkUnbound asks the API server whether a Pod still exists, and has no node.
func (a *Adapter) checkUnbound(ctx context.Context, pod *corev1.Pod) error {
	var live corev1.Pod
	if err := a.live.Get(ctx, kclient.ObjectKeyFromObject(pod), &live); err != nil {
		return err
	}
	if live.UID != pod.UID || live.Spec.NodeName != "" {
		return fmt.Errorf("pod %s has been bound or replaced in the meantime", pod.Name)
	}
	return nil
}

// giveUpEarlierNodes frees what a Pod's failed bindings hold on other nodes.
// In a full range, such Pods would otherwise wait for each other's numbers
// until abandonAfter. The scheduler tries another node only once the last
// binding has returned, so a Pod that is still unbound will not land there.
func (a *Adapter) giveUpEarlierNodes(ctx context.Context, pod *corev1.Pod, nodeName string) error {
	name := kclient.ObjectKeyFromObject(pod)
	earlier := slices.DeleteFunc(slices.Clone(a.mirror.claimsOf(holder{kindPod, name})), func(c api.Claim) bool {
		return holderUID(c) != pod.UID || c.Node == nodeName
	})
	if len(earlier) == 0 {
		return nil
	}
	live, err := find(ctx, a.live, name, &corev1.Pod{})
	if live == nil || live.UID != pod.UID || live.Spec.NodeName != "" {
		return err
	}
	for _, c := range earlier {
		err = errors.Join(err, a.release(ctx, c))
	}
	return err
}

// unrecordedPorts returns what the node's Pods use, but Berth does not show:
// a hostPort that is a moment old, or anything after Berth has lost its data.
func (a *Adapter) unrecordedPorts(ctx context.Context, binding *corev1.Pod, node string) ([]api.Port, error) {
	pods, err := a.podsOn(ctx, node)
	var ports []api.Port
	for _, pod := range pods {
		_, claimed := a.mirror.claim(claimName(pod, node, ""))
		// The cache may still have a predecessor of the Pod that is being bound.
		if claimed && !hasHostPorts(pod) || pod.Name == binding.Name && pod.Namespace == binding.Namespace {
			continue
		}
		asked, _ := a.honouredRequests(ctx, pod)
		if !claimed && len(asked.annotated) > 0 {
			// A number that would be refused keeps nobody out, but the Pod's others do.
			for _, p := range asked.annotated {
				lost, _ := a.claimAgain(ctx, pod, portRequests{annotated: []api.Port{p}})
				ports = append(ports, lost.Ports...)
			}
		}
		if _, recorded := a.mirror.claim(claimName(pod, node, managedByKubernetes)); !recorded {
			ports = append(ports, asked.hostPorts...)
		}
	}
	return ports, err
}

// putForBinding makes a claim, or takes over that of a recent attempt.
func (a *Adapter) putForBinding(ctx context.Context, pod *corev1.Pod, want api.Claim) (api.Claim, error) {
	earlier, retried := a.mirror.claim(want.Name)
	if !retried {
		claim, err := a.berth.PutClaim(ctx, want)
		if err != nil || a.age(claim) < reuseWithin {
			return claim, err
		}
		earlier = claim
	}
	// The earlier attempt may have succeeded, and its claim be in use.
	if err := a.checkUnbound(ctx, pod); err != nil {
		return api.Claim{}, err
	}
	if a.age(earlier) >= reuseWithin || earlier.Service != want.Service {
		if err := a.berth.Release(ctx, earlier.Name, earlier.UID); err != nil {
			return api.Claim{}, err
		}
	}
	return a.berth.PutClaim(ctx, want)
}
