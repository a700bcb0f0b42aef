// Package adapter is the Kubernetes adapter. Its webhooks give Pods ports as they
// are bound and fold the aliases of Rollouts; its controllers keep Berth's
// ranges, nodes and claims in line with PortRanges, Nodes, Pods and Agones's GameServers.
package adapter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	registration "k8s.io/api/admissionregistration/v1"
	authentication "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	kevents "k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	registry "sigs.k8s.io/controller-runtime/pkg/metrics"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// Config says what the adapter connects.
type Config struct {
	Kubernetes *rest.Config
	// Berth needs an adapter token, the same for every replica.
	Berth *client.Client
	// Admin, if set, has an admin token, with which PortRanges and Tokens are applied.
	Admin *client.Client
	// Tokens, which Admin needs, gives those to keep in Berth, with their present secrets.
	Tokens func() []api.Token
	// ConfigMap, if set, names one in Namespace with the chart's ranges and service policies.
	ConfigMap string
	// RequireAgent gives a node capacity, and lets a Pod become Ready, only once
	// the node's agent has confirmed the rules. It taints a node that lacks its agent.
	RequireAgent bool
	// AgentRunDir, if set, is the agents' run directory on the nodes. Pods whose
	// ports would be open without rules then wait until the agent has loaded them.
	AgentRunDir string
	// Namespace holds the adapter's Secret, Lease and Service, and cannot opt
	// in. Empty means that of the adapter's service account, else kube-system.
	Namespace string
	// Webhooks is where the API server's calls arrive.
	Webhooks net.Listener
	// WebhookURL, if set, is registered in place of the Service.
	WebhookURL *url.URL
	// MetricsAddress, if set, serves Prometheus metrics over HTTP.
	MetricsAddress string
	Log            *slog.Logger
}

// Adapter is one replica of berth-kube.
type Adapter struct {
	config Config
	berth  *client.Client
	mirror *mirror
	// cache may be behind, and its objects are trimmed. Live asks the API server.
	cache     kclient.Reader
	live      kclient.Reader
	writer    kclient.Client
	informers cache.Cache
	events    kevents.EventRecorder
	log       *slog.Logger
	now       func() time.Time

	// cluster is the uid of kube-system, which tells clusters that share a Berth apart.
	cluster    string
	namespace  string
	webhookURL *url.URL
	hasAgones  atomic.Bool
	// confirmed has the last confirmation of each node, by name.
	confirmed sync.Map
	// portless has the Pods on nodes that cannot get their claim. One that has been Ready stays so.
	portless troubles
	// misplaced has the GameServers with a number that is not of the range that they name.
	misplaced troubles
	metrics   bindingMetrics
}

// New returns an adapter that does nothing until it is run.
func New(cfg Config) *Adapter {
	return &Adapter{config: cfg, berth: cfg.Berth, log: cfg.Log, now: time.Now, namespace: cfg.Namespace, webhookURL: cfg.WebhookURL, metrics: newBindingMetrics()}
}

// Run runs the replica until ctx ends. Every replica serves the webhooks, and
// the one that holds the Lease runs the controllers.
func (a *Adapter) Run(ctx context.Context) error {
	cfg := a.config
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), registration.AddToScheme(scheme), authentication.AddToScheme(scheme)); err != nil {
		return err
	}
	cfg.Kubernetes = rest.CopyConfig(cfg.Kubernetes)
	cfg.Kubernetes.QPS = -1 // the API server's fairness does better than a limit here
	direct, err := kclient.New(cfg.Kubernetes, kclient.Options{Scheme: scheme})
	if err != nil {
		return err
	}
	a.live, a.writer = direct, direct
	if err := a.identify(ctx); err != nil {
		return err
	}
	ca, err := a.authority(ctx)
	if err != nil {
		return err
	}
	if cfg.MetricsAddress == "" {
		cfg.MetricsAddress = "0"
	}
	mgr, err := manager.New(cfg.Kubernetes, manager.Options{
		Scheme:         scheme,
		Logger:         logr.FromSlogHandler(cfg.Log.Handler()),
		Cache:          cache.Options{DefaultTransform: trim},
		Metrics:        metrics.Options{BindAddress: cfg.MetricsAddress},
		LeaderElection: true, LeaderElectionID: ownName, LeaderElectionNamespace: a.namespace, LeaderElectionReleaseOnCancel: true,
	})
	if err != nil {
		return err
	}
	a.mirror, a.cache, a.informers, a.events = newMirror(a.cluster), mgr.GetCache(), mgr.GetCache(), mgr.GetEventRecorder(ownName)
	// Asking for these now makes the manager fill them before the webhooks are served.
	_, err = a.informers.GetInformer(ctx, &corev1.Namespace{})
	server := webhookServer{a, cfg.Webhooks, ca}
	if err := errors.Join(err, a.informers.IndexField(ctx, &corev1.Pod{}, nodeIndex, indexByNode), a.informers.IndexField(ctx, &corev1.Pod{}, agonesIndex, indexAgones),
		mgr.Add(server), mgr.Add(manager.RunnableFunc(server.keepRegistered)), mgr.Add(a.newKeeper()), a.addControllers(mgr)); err != nil {
		return err
	}
	registry.Registry.MustRegister(a.metrics.bindings, a.metrics.refusals, a.metrics.duration)
	following, stop := context.WithCancel(ctx)
	defer stop()
	go a.mirror.follow(following, a.berth, a.log)
	return mgr.Start(ctx)
}

// identify learns which cluster this is, and the adapter's own namespace.
func (a *Adapter) identify(ctx context.Context) error {
	var system corev1.Namespace
	if err := a.live.Get(ctx, types.NamespacedName{Name: metav1.NamespaceSystem}, &system); err != nil {
		return fmt.Errorf("reaching Kubernetes: %w", err)
	}
	a.cluster = string(system.UID)
	if a.namespace != "" {
		return nil
	}
	var self authentication.SelfSubjectReview
	if err := a.writer.Create(ctx, &self); err != nil {
		return fmt.Errorf("asking Kubernetes for the adapter's own namespace: %w; name it with --namespace", err)
	}
	a.namespace = metav1.NamespaceSystem
	if account, ok := strings.CutPrefix(self.Status.UserInfo.Username, "system:serviceaccount:"); ok {
		a.namespace, _, _ = strings.Cut(account, ":")
	}
	return nil
}
