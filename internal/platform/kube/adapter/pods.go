package adapter

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/platform/reconcile"
)

// honouredRequests returns those of a Pod's requests that Berth acts on. The error says
// why the Pod's annotations are not among them; its hostPorts always are.
func (a *Adapter) honouredRequests(ctx context.Context, pod *corev1.Pod) (portRequests, error) {
	asked, err := readRequests(pod)
	if err == nil && !wasAdmitted(pod, asked.annotated) {
		err = a.checkEnabled(ctx, pod.Namespace)
		if err == nil {
			err = errors.New("the Pod gets no ports: it is a static Pod, or was made before its namespace opted in or Berth was installed; make it anew")
		}
	}
	if err != nil {
		return withoutAnnotations(pod), err
	}
	return asked, nil
}

func (a *Adapter) checkEnabled(ctx context.Context, name string) error {
	var namespace corev1.Namespace
	if name == a.namespace {
		return fmt.Errorf("the Pod gets no ports: %s is Berth's own namespace, which cannot opt in; use another", name)
	}
	if err := a.cache.Get(ctx, types.NamespacedName{Name: name}, &namespace); err != nil {
		return err
	}
	if namespace.Labels[enabledLabel] != "true" {
		return fmt.Errorf("the Pod gets no ports, since its namespace has not opted in; make it anew after: kubectl label namespace %s %s=true", name, enabledLabel)
	}
	return nil
}

// reconcilePod brings the claims of every Pod that has had a name in line with
// the one that has it now.
func (a *Adapter) reconcilePod(ctx context.Context, name types.NamespacedName) (again time.Duration, err error) {
	claims := a.mirror.claimsOf(holder{kindPod, name})
	pod, err := find(ctx, a.cache, name, &corev1.Pod{})
	// The cache can lack a Pod that exists. What it says of one that it has,
	// that it is finished or bound, never stops being true.
	if err == nil && slices.ContainsFunc(claims, func(c api.Claim) bool { return pod == nil || pod.UID != holderUID(c) || a.abandoned(pod, c) }) {
		pod, err = find(ctx, a.live, name, &corev1.Pod{})
	}
	if err != nil {
		return 0, err
	}
	for _, c := range claims {
		switch {
		case pod == nil || pod.UID != holderUID(c) || finished(pod) || pod.Spec.NodeName != "" && pod.Spec.NodeName != c.Node || a.abandoned(pod, c):
			err = errors.Join(err, a.release(ctx, c))
		case pod.Spec.NodeName == "":
			again = reuseWithin
		}
	}
	if pod == nil || finished(pod) || pod.Spec.NodeName == "" {
		a.portless.set(name, nil)
		return again, err
	}
	kept := a.keepPod(ctx, pod)
	again, failed := a.keepGate(ctx, pod)
	return again, errors.Join(err, kept, failed)
}

func (a *Adapter) abandoned(pod *corev1.Pod, c api.Claim) bool {
	return pod.Spec.NodeName == "" && a.age(c) > abandonAfter
}

// keepPod keeps the claims of a Pod that is on its node.
func (a *Adapter) keepPod(ctx context.Context, pod *corev1.Pod) error {
	asked, ignored := a.honouredRequests(ctx, pod)
	if ignored != nil {
		a.warn(pod, ignored)
	}
	record, forbidden := a.hostPortClaim(pod, asked)
	if forbidden != nil {
		a.warn(pod, forbidden)
	}
	a.checkRulesHold(ctx, pod, asked)
	err := a.observe(ctx, pod, record)
	var why error
	if len(asked.annotated) > 0 {
		why = a.keepPorts(ctx, pod, asked)
	} else if hasHold(pod) && !asksForPorts(pod) && pod.Annotations[checkedAnnotation] == "" {
		why = a.endHold(ctx, pod, asked)
	}
	if _, known := a.mirror.node(pod.Spec.NodeName); !known && isRefusal(why) {
		why = api.Errorf(api.CodeNotFound, "the Pod's ports are closed while Berth lacks node %s, as it does when the Node is deleted", pod.Spec.NodeName)
	}
	_, lasts := errors.AsType[lastingError](why)
	if why == nil || lasts || isRefusal(why) { // an outage says nothing of this Pod
		a.portless.set(kclient.ObjectKeyFromObject(pod), why)
	}
	if all := errors.Join(err, why); all != nil && ctx.Err() == nil {
		a.warn(pod, all)
	}
	if lasts {
		return err
	}
	return errors.Join(err, why)
}

// lastingError is one after which trying again is of no use until the ranges change.
type lastingError struct{ error }

func (e lastingError) Unwrap() error { return e.error }

// hostPortClaim returns the record of a Pod's hostPorts, which may have no ports.
func (a *Adapter) hostPortClaim(pod *corev1.Pod, asked portRequests) (api.Claim, error) {
	rs, _ := a.mirror.rangesOn(pod.Spec.NodeName) // reconcilers wait for a state
	ports, forbidden := kube.Observe(rs, kube.InGrantableRanges(rs, asked.hostPorts), pod.Namespace)
	return a.withTargets(a.newClaim(kindPod, pod, pod.Spec.NodeName, managedByKubernetes, ports), pod), forbidden
}

// keepPorts forwards and publishes a Pod's claim as its status says, and puts
// the claim back if Berth has lost it.
func (a *Adapter) keepPorts(ctx context.Context, pod *corev1.Pod, asked portRequests) error {
	name := claimName(pod, pod.Spec.NodeName, "")
	have, ok := a.mirror.claim(name)
	if ok && holderUID(have) != pod.UID {
		return nil // a predecessor's sticky claim, whose release brings the Pod back here
	}
	if !ok {
		// A new Pod is often seen a moment before its claim, whose event is on its way.
		if _, err := a.berth.Claim(ctx, name); api.CodeOf(err) != api.CodeNotFound {
			return err
		}
	}
	if _, given := pod.Annotations[hostPortPrefix+asked.annotated[0].Name]; !given && pod.DeletionTimestamp == nil {
		return a.endHold(ctx, pod, asked)
	}
	if bound, numbered := boundPorts(pod, asked.annotated); ok && (!numbered || sameNumbers(have.Ports, bound)) {
		if have.Service != serviceOf(pod) {
			a.warn(pod, errors.New("the Pod's labels name another service than when it was bound, so it is not published; put the label back, or make the Pod anew"))
		}
		_, err := a.update(ctx, have, a.withStatus(have, pod))
		return err
	}
	want, err := a.claimAgain(ctx, pod, asked)
	if err != nil {
		return lastingError{err}
	}
	if _, err := reconcile.Put(ctx, a.berth, have, want); err != nil {
		return fmt.Errorf("cannot put back the claim that Berth has lost: %w", err)
	}
	a.log.Info("put back a Pod's claim", "claim", want.Name)
	return nil
}

// claimAgain returns the claim for the numbers in a Pod's annotations. Those
// may be forged, so they get no more than the Pod could have asked for with host=.
func (a *Adapter) claimAgain(ctx context.Context, pod *corev1.Pod, asked portRequests) (api.Claim, error) {
	if err := a.checkEnabled(ctx, pod.Namespace); err != nil {
		return api.Claim{}, err
	}
	ports, ok := boundPorts(pod, asked.annotated)
	if !ok {
		return api.Claim{}, errors.New("the Pod was bound while Berth's webhook did not cover it, and has no ports; make it anew")
	}
	rs, _ := a.mirror.rangesOn(pod.Spec.NodeName) // reconcilers wait for a state
	ports, err := kube.AssignRanges(rs, ports, pod.Namespace)
	if err != nil {
		return api.Claim{}, err
	}
	claim := a.newClaim(kindPod, pod, pod.Spec.NodeName, "", ports)
	claim.Service = serviceOf(pod)
	return a.withStatus(claim, pod), nil
}

// withStatus returns the claim with the Pod's address and readiness.
func (a *Adapter) withStatus(c api.Claim, pod *corev1.Pod) api.Claim {
	ready := conditionOf(pod, corev1.PodReady).Status == corev1.ConditionTrue
	c = a.withTargets(c, pod)
	ready = ready && (pod.Spec.HostNetwork || c.TargetAddress.IsValid())
	c.Ready = new(ready && pod.DeletionTimestamp == nil && c.Service == serviceOf(pod))
	return c
}

// withTargets returns the claim with the addresses that the Pod has of its own.
func (a *Adapter) withTargets(c api.Claim, pod *corev1.Pod) api.Claim {
	c.TargetAddress, c.TargetAddresses = netip.Addr{}, nil
	if pod.Spec.HostNetwork {
		return c
	}
	node, _ := a.mirror.node(c.Node)
	addresses := podAddresses(pod, node)
	if len(addresses) > 0 {
		c.TargetAddress = addresses[0]
	}
	if len(addresses) > 1 {
		c.TargetAddresses = addresses
	}
	return c
}

// podAddresses returns a Pod's address in each IP family. That of the node's
// family goes first, since most proxies get only the first.
func podAddresses(pod *corev1.Pod, node api.Node) (addresses []netip.Addr) {
	for _, ip := range pod.Status.PodIPs {
		address, err := netip.ParseAddr(ip.IP)
		if err == nil && address.IsGlobalUnicast() && address != node.Address && address != node.SecondAddress {
			addresses = append(addresses, address)
		}
	}
	if len(addresses) > 1 && addresses[0].Is4() != node.Address.Is4() {
		slices.Reverse(addresses)
	}
	return addresses
}

// podsOn returns the unfinished Pods of a node that concern Berth. They belong
// to the cache, and must not be changed.
func (a *Adapter) podsOn(ctx context.Context, node string) ([]*corev1.Pod, error) {
	var list corev1.PodList
	err := a.cache.List(ctx, &list, kclient.MatchingFields{nodeIndex: node}, kclient.UnsafeDisableDeepCopy)
	pods := make([]*corev1.Pod, len(list.Items))
	for i := range list.Items {
		pods[i] = &list.Items[i]
	}
	return pods, err
}
