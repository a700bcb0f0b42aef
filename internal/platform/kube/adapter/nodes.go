package adapter

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
)

// reconcileNode mirrors a Node into Berth, and Berth's ranges onto the Node.
func (a *Adapter) reconcileNode(ctx context.Context, name types.NamespacedName) (again time.Duration, err error) {
	have, registered := a.mirror.node(name.Name)
	node, err := find(ctx, a.cache, name, &corev1.Node{})
	if err == nil && node == nil && have.Labels[clusterLabel] == a.cluster {
		if node, err = find(ctx, a.live, name, &corev1.Node{}); err == nil && node == nil {
			a.log.Info("removing a node that has left the cluster", "node", name.Name)
			a.confirmed.Delete(name.Name)
			err = a.berth.DeleteNode(ctx, name.Name)
		}
	}
	if err != nil || node == nil {
		return 0, err
	}
	if owner := have.Labels[clusterLabel]; owner != "" && owner != a.cluster {
		return 0, otherClustersNode(have)
	}
	want := a.describe(node, have)
	if !want.Address.IsValid() {
		return 0, nil // the kubelet has yet to report one
	}
	current := registered && want.Address == have.Address && want.SecondAddress == have.SecondAddress &&
		want.PublicAddress == have.PublicAddress && maps.Equal(want.Labels, have.Labels)
	if !current {
		if _, err = a.berth.PutNode(ctx, want); err != nil {
			a.warn(node, err)
		}
	}
	// The watch brings a new node back here. Advertising it only then means
	// that the mirror has it when the first binding comes.
	if !registered {
		return 0, err
	}
	if have.Status.Recovering && !have.Status.Agent {
		err = errors.Join(err, a.report(ctx, name.Name))
	}
	// Labels that are on their way may bring more ranges, so the taint waits for them.
	again, failed := a.offer(ctx, node, have, current)
	return again, errors.Join(err, failed)
}

// offer lets Pods onto a node, as far as its firewall is known to be ready for them.
func (a *Adapter) offer(ctx context.Context, node *corev1.Node, registered api.Node, mayUntaint bool) (again time.Duration, err error) {
	all, err := a.mirror.allRanges()
	if err != nil {
		return 0, err
	}
	var g guard
	tainted := slices.ContainsFunc(node.Spec.Taints, isStartupTaint)
	if a.config.RequireAgent || tainted {
		g, err = a.checkGuard(ctx, node, registered, all)
	}
	if err != nil {
		return 0, err
	}
	if g.waiting {
		again = confirmRetry
	} else if g.problem != nil {
		a.events.Eventf(node, nil, corev1.EventTypeWarning, "Unguarded", "OfferPorts", "%s", noteOf(g.problem))
	}
	if a.config.RequireAgent && g.hasRanges && !tainted && isJoining(node, registered.Status) {
		again = confirmRetry // its agent's Pod is on its way, and brings no event
	}
	closed := func(name string) bool { return a.config.RequireAgent && !slices.Contains(g.ranges, name) }
	u := a.mirror.usage(node.Name)
	u.pods, err = a.podsOn(ctx, node.Name)
	if err != nil {
		return 0, err
	}
	// The taint goes first, since its patch needs the Node as it was read.
	err = a.keepTaint(ctx, node, registered, g, mayUntaint)
	return again, errors.Join(err, a.advertise(ctx, node.DeepCopy(), u.capacity(registered, all, closed)))
}

// describe returns a Node as Berth should have it. What Kubernetes has no word
// for stays as it is registered.
func (a *Adapter) describe(node *corev1.Node, registered api.Node) api.Node {
	external := addressesOf(node, corev1.NodeExternalIP)
	all := append(addressesOf(node, corev1.NodeInternalIP), external...)
	n := api.Node{
		Name:          node.Name,
		Address:       cmp.Or(cmp.Or(all...), registered.Address),
		PublicAddress: cmp.Or(cmp.Or(external...), registered.PublicAddress),
		Labels:        api.Labels{},
		ForwardTo:     registered.ForwardTo,
	}
	if i := slices.IndexFunc(all, func(o netip.Addr) bool { return o.IsGlobalUnicast() && o.Is4() != n.Address.Is4() }); i >= 0 {
		n.SecondAddress = all[i]
	}
	maps.Copy(n.Labels, node.Labels)
	n.Labels[clusterLabel] = a.cluster
	return n
}

func addressesOf(node *corev1.Node, kind corev1.NodeAddressType) (all []netip.Addr) {
	for _, given := range node.Status.Addresses {
		if address, err := netip.ParseAddr(given.Address); err == nil && given.Type == kind {
			all = append(all, address.Unmap())
		}
	}
	return all
}

// advertise sets the Node's capacity of each range. It sets what is allocatable
// too, which the kubelet would do only at its next report.
func (a *Adapter) advertise(ctx context.Context, node *corev1.Node, want map[corev1.ResourceName]int64) error {
	changes := map[corev1.ResourceName]*resource.Quantity{} // nil removes
	for _, list := range []corev1.ResourceList{node.Status.Capacity, node.Status.Allocatable} {
		for name := range list {
			if _, ok := want[name]; !ok && strings.HasPrefix(string(name), resourcePrefix) {
				changes[name] = nil
			}
		}
		for name, amount := range want {
			if have, ok := list[name]; !ok || have.Value() != amount {
				changes[name] = resource.NewQuantity(amount, resource.DecimalSI)
			}
		}
	}
	if len(changes) == 0 {
		return nil
	}
	amounts, err := json.Marshal(changes)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"status":{"capacity":%s,"allocatable":%[1]s}}`, amounts)
	return kclient.IgnoreNotFound(a.writer.Status().Patch(ctx, node, kclient.RawPatch(types.MergePatchType, patch)))
}

// report tells a restored Berth what the Pods of a node hold, which lets the
// node take claims again. Where there is an agent, it does this.
func (a *Adapter) report(ctx context.Context, node string) error {
	pods, err := a.podsOn(ctx, node)
	if err != nil {
		return err
	}
	var held []api.Claim
	for _, pod := range pods {
		asked, _ := a.honouredRequests(ctx, pod)
		claim, err := a.claimAgain(ctx, pod, asked)
		if err != nil || len(claim.Ports) == 0 {
			continue // the Pod's reconciler tells why
		}
		if have, ok := a.mirror.claim(claim.Name); ok && sameNumbers(have.Ports, claim.Ports) {
			claim = have
		} else {
			claim.UID, claim.Owner, claim.Created = strings.ToLower(rand.Text()), a.mirror.tokenName(), a.now().UTC()
		}
		held = append(held, claim)
	}
	if _, err := a.berth.ReportHoldings(ctx, node, held); err != nil {
		return fmt.Errorf("reporting after a restore: %w", err)
	}
	a.log.Info("Berth was restored from a backup; reported what a node's Pods hold", "node", node, "claims", len(held))
	return nil
}
