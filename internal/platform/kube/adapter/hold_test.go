package adapter

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
)

func (w *world) storedPod(pod *corev1.Pod) *corev1.Pod {
	w.t.Helper()
	stored := &corev1.Pod{}
	must(w.t, w.stored.Get(w.t.Context(), kclient.ObjectKeyFromObject(pod), stored))
	return stored
}

func TestEveryContainerWaitsForItsPortsAndACopyWithoutThemDoesNot(t *testing.T) {
	w := newWorld(t)
	pod := parsePod(t, admit(t, w.admitPod, `{metadata: {annotations: {ports.berth.dev/a-b: range=game}},
spec: {initContainers: [{name: first}], containers: [{name: main, resources: {}}]}}`, ""))
	for _, c := range containers(&pod.Spec) {
		if len(c.VolumeMounts) != 1 || c.VolumeMounts[0].SubPathExpr != "$(BERTH_ADDR_A_B)" || !hasVariable(c.Env, "BERTH_ADDR_A_B") {
			t.Errorf("%s mounts %v", c.Name, c.VolumeMounts)
		}
	}
	pod.Annotations = nil
	addGate(pod)
	warnings, err := w.preparePod(t.Context(), pod, "games")
	must(t, err)
	if !strings.Contains(fmt.Sprint(warnings), "--keep-annotations") || hasGate(pod) || len(rangeLimits(pod)) > 0 {
		t.Errorf("the copy got the warnings %q, and is %v", warnings, pod.Spec)
	}
	if left := len(pod.Spec.Volumes) + len(pod.Spec.Containers[0].VolumeMounts) + len(pod.Spec.InitContainers[0].VolumeMounts); left > 0 {
		t.Errorf("the copy is still held: %v", pod.Spec)
	}
}

func TestAPodThatWasBoundWithoutPortsGetsThemOnce(t *testing.T) {
	w := newWorld(t)
	pod := w.admitted("web", "web")
	pod.Spec.NodeName = "n1"
	w.put(trimPod(pod), w.cached)
	w.put(pod, w.stored)
	w.reconcile(pod)
	w.expect("web:7000")
	if got := w.storedPod(pod).Annotations[addressPrefix+"a"]; got != "[fd00::1]:7000" {
		t.Fatalf("its address is %q", got)
	}

	// The Pod has started. Berth loses the claim, and the cache still shows no numbers.
	must(t, w.berth.Release(t.Context(), claimName(pod, "n1", ""), ""))
	w.bound(w.admitted("other", "other"))
	w.reconcile(pod)
	if got := w.storedPod(pod).Annotations[hostPortPrefix+"a"]; got != "7000" {
		t.Errorf("a running Pod's number became %s", got)
	}
}

func TestAPodThatWasBoundWhereItsNumberIsTakenKeepsWaiting(t *testing.T) {
	w := newWorld(t)
	w.bound(w.admitted("first", "first"))
	pod := w.admitted("web", "web")
	pod.Spec.NodeName, pod.Annotations["ports.berth.dev/a"] = "n1", "host=7000"
	w.put(pod, w.cached, w.stored)
	w.sync()
	_, err := w.reconcilePod(t.Context(), kclient.ObjectKeyFromObject(pod))
	if !strings.Contains(fmt.Sprint(err), "to try another node, delete it") || w.storedPod(pod).Annotations[addressAnnotation] != "" {
		t.Errorf("got %v, and annotations %v", err, w.storedPod(pod).Annotations)
	}
	w.expect("first:7000")
}

func TestAPlainHostPortThatWasBoundUncheckedWaitsUntilItsNumberIsFree(t *testing.T) {
	w := newWorld(t)
	first := w.bound(w.admitted("first", "first"))
	once := admit(t, w.admitPod, `{metadata: {name: plain, namespace: games, uid: plain},
spec: {containers: [{name: c, resources: {}, ports: [{containerPort: 80, hostPort: 7000}]}]}}`, "")
	if twice := admit(t, w.admitPod, once, ""); twice != once {
		t.Errorf("the second call made %s of %s", twice, once)
	}
	pod := parsePod(t, once)
	if c := pod.Spec.Containers[0]; len(c.VolumeMounts) != 1 || c.VolumeMounts[0].SubPathExpr != "$("+c.Env[0].Name+")" {
		t.Fatalf("nothing holds it: %s", once)
	}
	pod.Spec.NodeName = "n1"
	w.put(trimPod(pod), w.cached)
	w.put(pod, w.stored)
	w.sync()
	_, err := w.reconcilePod(t.Context(), kclient.ObjectKeyFromObject(pod))
	if !strings.Contains(fmt.Sprint(err), "is held by claim") || w.storedPod(pod).Annotations[checkedAnnotation] != "" {
		t.Errorf("got %v, and annotations %v", err, w.storedPod(pod).Annotations)
	}
	must(t, w.berth.Release(t.Context(), claimName(first, "n1", ""), ""))
	w.reconcile(pod)
	if got := w.storedPod(pod).Annotations; got[checkedAnnotation] == "" {
		t.Errorf("its number is free, and its annotations are %v", got)
	}
}
