package adapter

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/berth/berth/internal/wait"
)

type (
	queue      = workqueue.TypedRateLimitingInterface[types.NamespacedName]
	events     = source.TypedSource[types.NamespacedName]
	eventsFunc = source.TypedFunc[types.NamespacedName]
	// reconciler handles one object. It returns how soon it must run again without an event, or zero.
	reconciler = func(context.Context, types.NamespacedName) (time.Duration, error)
)

// addControllers adds what the leader runs. Each controller hears of its
// objects from Kubernetes and of their claims from Berth, so that a missed
// event on one side is made up for by the other's next list.
func (a *Adapter) addControllers(mgr manager.Manager) error {
	add := func(name string, do reconciler, sources ...events) error {
		c, err := controller.NewTyped(name, mgr, controller.TypedOptions[types.NamespacedName]{
			MaxConcurrentReconciles: 16,
			RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[types.NamespacedName](50*time.Millisecond, 15*time.Second),
			Reconciler: reconcile.TypedFunc[types.NamespacedName](func(ctx context.Context, name types.NamespacedName) (reconcile.Result, error) {
				if !wait.Until(ctx, a.mirror.ready) {
					return reconcile.Result{}, nil
				}
				again, err := do(ctx, name)
				if err != nil {
					return reconcile.Result{}, err // the rate limiter says when to try again
				}
				return reconcile.Result{RequeueAfter: again}, nil
			}),
		})
		for _, s := range sources {
			if err == nil {
				err = c.Watch(s)
			}
		}
		return err
	}
	return errors.Join(
		add("pods", a.reconcilePod, a.objectEvents(&corev1.Pod{}), a.claimEvents(kindPod)),
		add("nodes", a.reconcileNode, a.objectEvents(&corev1.Node{}), eventsFunc(a.nodeEvents)),
		add("gameservers", a.reconcileGameServer, a.gameServerEvents(mgr.GetRESTMapper()), a.claimEvents(kindGameServer)),
	)
}

// relevant returns the name of an object, unless it is a Pod that Berth leaves alone.
func relevant(_ context.Context, object kclient.Object) []types.NamespacedName {
	if pod, ok := object.(*corev1.Pod); ok && !usesHostPorts(pod) {
		return nil
	}
	return []types.NamespacedName{kclient.ObjectKeyFromObject(object)}
}

func (a *Adapter) objectEvents(object kclient.Object) source.TypedSyncingSource[types.NamespacedName] {
	return source.TypedKind(a.informers, object, handler.TypedEnqueueRequestsFromMapFunc(relevant))
}

// enqueueAll queues every relevant object in the cache.
func (a *Adapter) enqueueAll(ctx context.Context, list kclient.ObjectList, q queue) {
	err := a.cache.List(ctx, list, kclient.UnsafeDisableDeepCopy)
	if err == nil {
		err = meta.EachListItem(list, func(item runtime.Object) error {
			for _, name := range relevant(ctx, item.(kclient.Object)) {
				q.Add(name)
			}
			return nil
		})
	}
	if err != nil && ctx.Err() == nil {
		a.log.Error("cannot list the cache", "error", err)
	}
}

func (a *Adapter) claimEvents(k kind) events {
	return eventsFunc(func(ctx context.Context, q queue) error {
		a.mirror.listen(func(c change) {
			if c.everything {
				c.holders = a.mirror.holders()
				if k == kindPod {
					a.enqueueAll(ctx, &corev1.PodList{}, q)
				} else if a.hasAgones.Load() {
					list := &unstructured.UnstructuredList{}
					list.SetGroupVersionKind(newGameServer().GroupVersionKind())
					a.enqueueAll(ctx, list, q)
				}
			}
			for _, h := range c.holders {
				if h.kind == k {
					q.Add(h.NamespacedName)
				}
			}
		})
		return nil
	})
}

func (a *Adapter) nodeEvents(ctx context.Context, q queue) error {
	// A burst of claims on a node makes one pass.
	const settle = 100 * time.Millisecond
	a.mirror.listen(func(c change) {
		if c.everything {
			c.nodes = a.mirror.nodeNames()
			a.enqueueAll(ctx, &corev1.NodeList{}, q)
		}
		for _, name := range c.nodes {
			q.AddAfter(types.NamespacedName{Name: name}, settle)
		}
	})
	return nil
}

// gameServerEvents starts to watch GameServers once their CRD is there, which may be never.
func (a *Adapter) gameServerEvents(mapper meta.RESTMapper) events {
	return eventsFunc(func(ctx context.Context, q queue) error {
		gvk := newGameServer().GroupVersionKind()
		installed := func() bool {
			_, err := mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
			return err == nil
		}
		go func() {
			for !installed() {
				if !wait.For(ctx, 5*time.Second) {
					return
				}
			}
			a.log.Info("following Agones")
			a.hasAgones.Store(true)
			if err := a.objectEvents(newGameServer()).Start(ctx, q); err != nil {
				a.log.Error("cannot watch GameServers", "error", err)
			}
		}()
		return nil
	})
}
