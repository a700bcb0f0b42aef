//go:build e2e && linux

package kube_test

import (
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	admission "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	watching "k8s.io/apimachinery/pkg/watch"

	"github.com/berth/berth/internal/testkit/lab"
)

// BenchmarkTargetKubeBind compares how fast 500 Pods are bound to 5 nodes with
// one port each from Berth, and without. The Pods are made while the scheduler
// is stopped, and the time runs from its release until a watch has seen the last binding.
//
// "stock" is the scheduler as it ships, which limits itself to 50 calls a
// second; the baseline is a namespace that has not opted in. "unthrottled" lifts
// that limit, so that the control plane and Berth compete for this machine's
// processors. Its baseline is a webhook that gives every Pod the same annotation
// and does nothing else, and its target is a ratio of 0.9.
func BenchmarkTargetKubeBind(b *testing.B) {
	s := startBenchmark(b, 5)
	berth := batch{"probe", []string{"game,protocol=udp"}}
	b.Run("stock", func(b *testing.B) { s.compare(b, 1, berth, batch{namespace: "without"}) })
	s.unthrottle(b)
	s.serveBareWebhook(b)
	b.Run("unthrottled", func(b *testing.B) { s.compare(b, 6, berth, batch{namespace: "bare"}) })
}

// BenchmarkTargetKubeOrdinary compares how fast 500 Pods that ask for no port are
// bound in an enabled namespace that has 5,000 of Berth's Pods, and in one that
// has not opted in. The scheduler has no rate limit, and the target is a ratio
// of 0.7, with berth-kube up and with it down.
func BenchmarkTargetKubeOrdinary(b *testing.B) {
	const present, nodes = 5000, 10
	s := startBenchmark(b, nodes)
	s.unthrottle(b)
	pod := func(i int) *corev1.Pod {
		return unscheduled(newPod("probe", fmt.Sprint("present-", i), "game,protocol=udp"))
	}
	inParallel(b, present, func(i int) error {
		_, err := s.tryCreate(b, pod(i))
		return err
	})
	inParallel(b, present, func(i int) error { return s.bind(b, pod(i), fmt.Sprint("n", 1+i%nodes)) })
	b.Run("up", func(b *testing.B) { s.compare(b, 4, batch{namespace: "probe"}, batch{namespace: "without"}) })
	s.adapter.Stop()
	b.Run("down", func(b *testing.B) { s.compare(b, 4, batch{namespace: "probe"}, batch{namespace: "without"}) })
}

func startBenchmark(b *testing.B, nodes int) *site {
	s := startSite(b, nodes, "ranges: [{name: default, ports: 7000-7999}]")
	s.startAdapter(b, webhookAddress)
	s.addNamespace(b, "probe", optedIn())
	s.addNamespace(b, "without", nil)
	s.awaitWebhooks(b)
	for i := range nodes {
		s.awaitCapacity(b, fmt.Sprint("n", i+1), "default", "1000")
	}
	return s
}

func (s *site) unthrottle(b *testing.B) {
	s.scheduler.Stop()
	s.startScheduler(b, "--kube-api-qps=5000", "--kube-api-burst=5000")
	s.schedule(b, newPod("berth", "warm-up"))
}

// batch describes the Pods of one measurement.
type batch struct {
	namespace string
	ports     []string
}

// compare turns the order round each time, so that a drift of the machine's speed favours neither.
func (s *site) compare(b *testing.B, rounds int, berth, baseline batch) {
	took, order := map[string]time.Duration{}, []batch{baseline, berth}
	for b.Loop() {
		for range rounds {
			for _, pods := range order {
				took[pods.namespace] += s.timeBindings(b, pods.namespace, pods.ports)
			}
			slices.Reverse(order)
		}
	}
	pods := float64(b.N * rounds * benchmarkPods)
	b.ReportMetric(pods/took[berth.namespace].Seconds(), "berth-pods/s")
	b.ReportMetric(pods/took[baseline.namespace].Seconds(), "baseline-pods/s")
	b.ReportMetric(took[baseline.namespace].Seconds()/took[berth.namespace].Seconds(), "ratio")
	b.ReportMetric(0, "ns/op")
}

func inParallel(b *testing.B, count int, do func(int) error) {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range count {
		group.Go(func() error { return do(i) })
	}
	must(b, group.Wait())
}

const bareWebhook = `
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: bare}
webhooks:
  - name: bare.berth.dev
    clientConfig: {url: %s, caBundle: %s}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods/binding], operations: [CREATE]}]
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: bare}}
    sideEffects: None
    admissionReviewVersions: [v1]
`

// serveBareWebhook makes the namespace "bare", whose bindings pass the least of webhooks.
func (s *site) serveBareWebhook(b *testing.B) {
	answer := func(w http.ResponseWriter, r *http.Request) {
		var review admission.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		review.Request, review.Response = nil, &admission.AdmissionResponse{
			UID: review.Request.UID, Allowed: true, PatchType: new(admission.PatchTypeJSONPatch),
			Patch: []byte(`[{"op": "add", "path": "/metadata/annotations", "value": {"host-port.berth.dev/game": "7000"}}]`),
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(review) // the API server reports a lost answer
	}
	server := &httptest.Server{
		Listener: s.Listen("tcp", "127.0.0.1:0"), EnableHTTP2: true,
		Config: &http.Server{Handler: http.HandlerFunc(answer), ErrorLog: log.New(io.Discard, "", 0)},
	}
	server.StartTLS()
	b.Cleanup(server.Close)
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	s.run(b, fmt.Sprintf(bareWebhook, server.URL, base64.StdEncoding.EncodeToString(certificate)), "kubectl create -f -")
	s.addNamespace(b, "bare", nil)
	lab.Eventually(b, "the bare webhook to be called", func() error {
		pod := s.schedule(b, newPod("bare", "first"))
		s.remove(b, pod)
		return equal(number(pod, "game"), "7000")
	})
}

const benchmarkPods = 500

func (s *site) timeBindings(b *testing.B, namespace string, ports []string) time.Duration {
	const timed = "timed"
	s.scheduler.Signal(syscall.SIGSTOP)
	inParallel(b, benchmarkPods, func(i int) error {
		pod := newPod(namespace, fmt.Sprint("pod-", i), ports...)
		pod.Labels[timed] = ""
		_, err := s.tryCreate(b, pod)
		return err
	})
	list, err := s.core.Pods(namespace).List(b.Context(), metav1.ListOptions{Limit: 1})
	must(b, err)

	start := time.Now()
	s.scheduler.Signal(syscall.SIGCONT)
	bound, version := 0, list.ResourceVersion
	for bound < benchmarkPods { // the API server ends a watch that falls behind
		if time.Since(start) > lab.Patience {
			b.Fatalf("only %d Pods were bound", bound)
		}
		watch, err := s.core.Pods(namespace).Watch(b.Context(), metav1.ListOptions{LabelSelector: timed, FieldSelector: "spec.nodeName!=", ResourceVersion: version, TimeoutSeconds: new(int64(30))})
		must(b, err)
		for event := range watch.ResultChan() {
			pod, ok := event.Object.(*corev1.Pod)
			if !ok || len(ports) > 0 && number(pod, "game") == "" {
				b.Fatalf("after %d bindings came %v", bound, event.Object)
			}
			if version = pod.ResourceVersion; event.Type == watching.Added {
				bound++
			}
			if bound == benchmarkPods {
				break
			}
		}
		watch.Stop()
	}
	took := time.Since(start)

	must(b, s.core.Pods(namespace).DeleteCollection(b.Context(), metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: timed}))
	if len(ports) > 0 {
		s.awaitClaims(b, namespace)
	}
	return took
}
