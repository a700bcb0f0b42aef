package adapter

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/reconcile"
)

// find reads an object. It returns nil if there is none, or none of its kind.
func find[T kclient.Object](ctx context.Context, from kclient.Reader, name types.NamespacedName, into T) (T, error) {
	var none T
	switch err := from.Get(ctx, name, into); {
	case err == nil:
		return into, nil
	case apierrors.IsNotFound(err) || meta.IsNoMatchError(err):
		return none, nil
	default:
		return none, err
	}
}

// mergeUnlessStale patches what differs from a cached object, and fails if that is out of date.
func mergeUnlessStale(cached kclient.Object) kclient.Patch {
	return kclient.MergeFromWithOptions(cached, kclient.MergeFromWithOptimisticLock{})
}

func (a *Adapter) age(c api.Claim) time.Duration { return a.now().Sub(c.Created) }

func (a *Adapter) release(ctx context.Context, c api.Claim) error {
	a.log.Debug("releasing", "claim", c.Name)
	return a.berth.Release(ctx, c.Name, c.UID)
}

// update brings a claim of the mirror, which is zero if there is none, to the wanted one.
func (a *Adapter) update(ctx context.Context, have, want api.Claim) (api.Claim, error) {
	granted, err := reconcile.Put(ctx, a.berth, have, want)
	if api.CodeOf(err) == api.CodeClaimConflict && have.Name != "" {
		return have, nil // it has been released, and the event for that brings the object back here
	}
	return granted, err
}

// observe keeps an observed claim as wanted. One without ports is not kept.
func (a *Adapter) observe(ctx context.Context, object runtime.Object, want api.Claim) error {
	have, ok := a.mirror.claim(want.Name)
	if len(want.Ports) == 0 {
		if ok {
			return a.release(ctx, have)
		}
		return nil
	}
	granted, err := a.update(ctx, have, want)
	if err == nil && granted.UID != have.UID && len(granted.Overlaps) > 0 && a.mirror.usage(want.Node).checkFree(granted.Ports) != nil {
		a.warn(object, api.Errorf(api.CodePortTaken, "a hostPort on node %s is also held by %s, and only one of them gets its traffic; choose a number outside Berth's own ranges",
			want.Node, strings.Join(granted.Overlaps, ", ")))
	}
	return err
}

// warn shows problem as an Event on an object.
func (a *Adapter) warn(object runtime.Object, problem error) {
	a.events.Eventf(object, nil, corev1.EventTypeWarning, reasonOf(problem), "ClaimPorts", "%s", noteOf(problem))
}

// reasonOf returns the reason of a problem's Event.
func reasonOf(problem error) string {
	switch api.CodeOf(problem) {
	case api.CodeRangeExhausted:
		return "RangeExhausted"
	case api.CodePortTaken:
		return "PortTaken"
	case api.CodeUnavailable, api.CodeOutcomeUnknown, api.CodeUnauthenticated, api.CodeNodeUnknown:
		return "BerthUnavailable"
	}
	return "PortsRefused"
}

// noteOf shortens a problem, since the API server refuses a note of more than 1,024 bytes.
func noteOf(problem error) string {
	note := problem.Error()
	return strings.ToValidUTF8(note[:min(len(note), 1000)], "")
}

func otherClustersNode(node api.Node) error {
	return fmt.Errorf("node %s in Berth belongs to the cluster whose kube-system has uid %s; if that cluster is gone: berth nodes remove %s", node.Name, node.Labels[clusterLabel], node.Name)
}
