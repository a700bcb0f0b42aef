//go:build e2e && linux

package kube_test

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	watching "k8s.io/apimachinery/pkg/watch"

	"github.com/berth/berth/internal/lab"
)

// BenchmarkTargetKubeBind compares how fast 500 Pods are bound to 5 nodes with
// one port each from Berth, and without Berth in a namespace that has not opted
// in. The Pods are made while the scheduler is stopped, and the time runs from
// its release until a watch has seen the last binding.
//
// "stock" is the scheduler as it ships, which limits itself to 50 calls a
// second. "unthrottled" lifts that limit, so that the control plane and Berth
// compete for this machine's processors. The target is a ratio of 0.8.
func BenchmarkTargetKubeBind(b *testing.B) {
	s := startSite(b, 5, "ranges: [{name: default, ports: 7000-7999}]")
	s.startAdapter(b, webhookAddress)
	s.addNamespace(b, "probe", optedIn())
	s.addNamespace(b, "without", nil)
	s.awaitWebhooks(b)
	s.awaitCapacity(b, "n5", "default", "1000")

	compare := func(b *testing.B, order ...string) {
		took := map[string]time.Duration{}
		for b.Loop() {
			for _, namespace := range order {
				took[namespace] += s.timeBindings(b, namespace)
			}
		}
		pods := float64(b.N * benchmarkPods * len(order) / 2)
		b.ReportMetric(pods/took["probe"].Seconds(), "berth-pods/s")
		b.ReportMetric(pods/took["without"].Seconds(), "plain-pods/s")
		b.ReportMetric(took["without"].Seconds()/took["probe"].Seconds(), "ratio")
		b.ReportMetric(0, "ns/op")
	}
	b.Run("stock", func(b *testing.B) { compare(b, "without", "probe") })
	s.scheduler.Stop()
	s.startScheduler(b, "--kube-api-qps=5000", "--kube-api-burst=5000")
	s.schedule(b, newPod("berth", "warm-up"))
	b.Run("unthrottled", func(b *testing.B) { compare(b, "without", "probe", "probe", "without") })
}

const benchmarkPods = 500

func (s *site) timeBindings(b *testing.B, namespace string) time.Duration {
	var ports []string
	if namespace != "without" {
		ports = []string{"game,protocol=udp"}
	}
	s.scheduler.Signal(syscall.SIGSTOP)
	var creating errgroup.Group
	creating.SetLimit(16)
	for i := range benchmarkPods {
		creating.Go(func() error {
			_, err := s.tryCreate(b, newPod(namespace, fmt.Sprint("pod-", i), ports...))
			return err
		})
	}
	must(b, creating.Wait())
	list, err := s.core.Pods(namespace).List(b.Context(), metav1.ListOptions{Limit: 1})
	must(b, err)

	start := time.Now()
	s.scheduler.Signal(syscall.SIGCONT)
	bound, version := 0, list.ResourceVersion
	for bound < benchmarkPods { // the API server ends a watch that falls behind
		if time.Since(start) > lab.Patience {
			b.Fatalf("only %d Pods were bound", bound)
		}
		watch, err := s.core.Pods(namespace).Watch(b.Context(), metav1.ListOptions{FieldSelector: "spec.nodeName!=", ResourceVersion: version, TimeoutSeconds: new(int64(30))})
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

	must(b, s.core.Pods(namespace).DeleteCollection(b.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	s.awaitClaims(b, namespace)
	return took
}
