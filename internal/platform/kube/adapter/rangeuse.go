package adapter

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/ports"
)

// claimsReturnWithin is how long after putting lost ranges back no range is
// shrunk or removed. Until the claims are back too, Berth cannot tell that one is in use.
const claimsReturnWithin = 30 * time.Second

// checkUnused refuses to take numbers from a range while they may be in use. Berth
// checks only its claims, and a running Pod has none while its Node is deleted.
// Want is zero for a removal.
func (k *keeper) checkUnused(ctx context.Context, have, want api.Range) error {
	if k.now().Sub(k.restored) < claimsReturnWithin {
		return api.Errorf(api.CodeRangeInUse, "Berth has just lost data, and the range may be in use; this waits up to %s for the claims to return", claimsReturnWithin)
	}
	pods, err := k.podsOn(ctx, everyNode)
	if err != nil {
		return err
	}
	// A fixed order keeps the status from changing at every pass.
	slices.SortFunc(pods, func(a, b *corev1.Pod) int { return cmp.Compare(a.UID, b.UID) })
	for _, pod := range pods {
		for _, p := range k.heldIn(ctx, pod, have) {
			if !ports.Has(have, p) || !k.lostOn(pod.Spec.NodeName, have, want, p.Protocol).Overlaps(p.Span()) {
				continue
			}
			verb := "shrink"
			if want.Name == "" {
				verb = "remove"
			}
			return api.Errorf(api.CodeRangeInUse, "cannot %s range %q: Pod %s holds %s on node %s", verb, have.Name, kclient.ObjectKeyFromObject(pod), p.Span(), pod.Spec.NodeName)
		}
	}
	return nil
}

// lostOn returns the numbers that a change takes from a range, in a protocol on a node. One
// that Berth does not know may have any labels.
func (a *Adapter) lostOn(name string, have, want api.Range, protocol api.Protocol) api.Spans {
	node, known := a.mirror.node(name)
	switch {
	case !known:
		node.Labels = have.Nodes
	case !have.AppliesTo(node.Labels):
		return nil
	}
	if !want.AppliesTo(node.Labels) {
		return have.Ports
	}
	if protocol != api.TCPUDP {
		have.Protocol = cmp.Or(protocol, api.TCP)
	}
	return ports.Ranges{want}.Unguarded(have)
}

// heldIn returns the ports of a Pod that would have a claim, if they lie in a range.
func (a *Adapter) heldIn(ctx context.Context, pod *corev1.Pod, r api.Range) []api.Port {
	asked, _ := a.honouredRequests(ctx, pod)
	if r.ManagedBy == api.ManagedByAgones && pod.Labels[agonesGroup+"/gameserver"] != "" {
		return asked.hostPorts
	}
	bound, _ := boundPorts(pod, asked.annotated)
	return kube.InGrantableRanges(ports.Ranges{r}, append(bound, asked.hostPorts...))
}
