package adapter

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	jsonpatch "github.com/evanphx/json-patch/v5"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	kevents "k8s.io/client-go/tools/events"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/servertest"
)

// world is an adapter with a real Berth. Its cache and its API server are
// separate fakes, and its mirror moves only at sync, so that a test can let either lag.
type world struct {
	*Adapter
	t              *testing.T
	server         *servertest.Server
	cached, stored kclient.Client
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newWorld(t *testing.T) *world {
	scheme := runtime.NewScheme()
	must(t, corev1.AddToScheme(scheme))
	newFake := func() kclient.Client {
		games := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "games", Labels: map[string]string{enabledLabel: "true"}}}
		// The API server takes labels and annotations in a patch of a Pod's status, but the fake would not.
		patchStatus := func(ctx context.Context, c kclient.Client, _ string, object kclient.Object, patch kclient.Patch, _ ...kclient.SubResourcePatchOption) error {
			return c.Patch(ctx, object, patch)
		}
		return fake.NewClientBuilder().WithScheme(scheme).WithObjects(games).WithInterceptorFuncs(interceptor.Funcs{SubResourcePatch: patchStatus}).
			WithIndex(&corev1.Pod{}, nodeIndex, indexByNode).Build()
	}
	w := &world{t: t, server: servertest.Start(t), cached: newFake(), stored: newFake()}
	w.Adapter = &Adapter{
		berth: w.server.Client, mirror: newMirror("c1"), cache: w.cached, live: w.stored, writer: w.stored,
		events: &kevents.FakeRecorder{}, log: slog.New(slog.DiscardHandler), now: time.Now, cluster: "c1", namespace: "berth", metrics: newBindingMetrics(),
	}
	w.server.AddRange(t, "game", "7000-7009")
	w.server.AddNode(t, "n1", "fd00::1")
	w.sync()
	return w
}

// sync brings the mirror up to date.
func (w *world) sync() {
	_ = w.berth.Watch(w.t.Context(), client.WatchOptions{}, func(e api.Event) error {
		w.mirror.apply(e, api.AdminToken)
		return errNoState // any error ends the watch
	})
}

func parsePod(t *testing.T, text string) *corev1.Pod {
	t.Helper()
	pod := &corev1.Pod{}
	must(t, yaml.UnmarshalStrict([]byte(text), pod))
	return pod
}

// admitted returns a Pod with one port, as the webhook leaves it.
func (w *world) admitted(name, uid string) *corev1.Pod {
	pod := parsePod(w.t, `{metadata: {namespace: games, annotations: {ports.berth.dev/a: range=game}}, spec: {containers: [{name: main}]}}`)
	pod.Name, pod.UID = name, types.UID(uid)
	_, err := w.preparePod(w.t.Context(), pod, pod.Namespace)
	must(w.t, err)
	return pod
}

// put stores a Pod in place of any that has its name.
func (w *world) put(pod *corev1.Pod, into ...kclient.Client) {
	for _, c := range into {
		must(w.t, kclient.IgnoreNotFound(c.Delete(w.t.Context(), pod)))
		must(w.t, c.Create(w.t.Context(), pod.DeepCopy()))
	}
}

// bound claims a Pod's ports on n1, and returns the Pod as that binding would leave it.
func (w *world) bound(pod *corev1.Pod) *corev1.Pod {
	w.t.Helper()
	annotations, err := w.bind(w.t.Context(), pod, "n1", false)
	must(w.t, err)
	pod = pod.DeepCopy()
	pod.Spec.NodeName = "n1"
	for key, value := range annotations {
		pod.Annotations[key] = value
	}
	return pod
}

func (w *world) reconcile(pod *corev1.Pod) {
	w.t.Helper()
	w.sync()
	_, err := w.reconcilePod(w.t.Context(), kclient.ObjectKeyFromObject(pod))
	must(w.t, err)
}

// expect checks the claims, each as "UID:NUMBER", in order of number.
func (w *world) expect(want string) {
	w.t.Helper()
	held, err := w.berth.NodePorts(w.t.Context(), "n1")
	must(w.t, err)
	var got []string
	for _, use := range held.Held {
		c, err := w.berth.Claim(w.t.Context(), use.Claim)
		must(w.t, err)
		got = append(got, fmt.Sprint(holderUID(c), ":", use.Ports))
	}
	if strings.Join(got, " ") != want {
		w.t.Fatalf("the claims are %q, want %q", got, want)
	}
}

// admit sends YAML through a webhook, and returns the patched object as JSON, or the refusal.
func admit(t *testing.T, handle admission.HandlerFunc, object, oldObject string) string {
	t.Helper()
	var req admission.Request
	var err error
	req.Namespace = "games"
	req.Object.Raw, err = yaml.YAMLToJSON([]byte(object))
	must(t, err)
	if oldObject != "" {
		req.OldObject.Raw, err = yaml.YAMLToJSON([]byte(oldObject))
		must(t, err)
	}
	resp := handle(t.Context(), req)
	if !resp.Allowed {
		return resp.Result.Message
	}
	text, err := json.Marshal(resp.Patches)
	must(t, err)
	patch, err := jsonpatch.DecodePatch(text)
	must(t, err)
	patched, err := patch.Apply(req.Object.Raw)
	must(t, err)
	patched, err = yaml.YAMLToJSON(patched) // sorts the keys
	must(t, err)
	return string(patched)
}
