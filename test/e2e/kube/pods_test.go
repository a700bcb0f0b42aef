//go:build e2e && linux

package kube_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// Each test has ranges of its own, so that it can tell which numbers it gets.
const siteRanges = `
ranges:
  - {name: full, ports: 6000-6039}
  - {name: life, ports: 6100-6109, allow: [10.1.0.0/24]}
  - {name: shapes, ports: 6200-6219}
  - {name: retry, ports: 6300-6309}
  - {name: plain, ports: 6400-6403}
  - {name: private, ports: 6500-6509, namespaces: [owner]}
  - {name: edge, ports: 6600-6609, nodes: {pool: edge}}
  - {name: outage, ports: 6700-6709}
  - {name: restore, ports: 6800-6809}
  - {name: default, ports: 8000-8099}
  - {name: game, ports: 7000-7099, allow: [any], managedBy: agones}
  - {name: tools, ports: 7100-7199, allow: [10.1.0.0/24], managedBy: agones}
`

// TestSite shares one control plane. Its parts run in turn, since some stop Berth.
func TestSite(t *testing.T) {
	s := startSite(t, 5, siteRanges)
	s.balance("127.0.0.1:9444", "127.0.0.1:9445")
	leader := s.startAdapter(t, "127.0.0.1:9444")
	s.awaitCapacity(t, "n5", "full", "40")
	other := s.startAdapter(t, "127.0.0.1:9445")
	s.addNamespace(t, "probe", optedIn())
	s.awaitWebhooks(t)

	t.Run("a Pod is forwarded, published and released", s.testLife)
	t.Run("blocks, nodeName, hostNetwork and fixed numbers", s.testShapes)
	t.Run("what cannot be honoured is refused", s.testRefusals)
	t.Run("quota rejections and dry runs leak nothing", s.testNoLeaks)
	t.Run("a failed binding is retried on another node", s.testRetry)
	t.Run("ordinary hostPorts are recorded or rejected", s.testOrdinary)
	t.Run("nodes are mirrored", s.testNodes)
	for _, in := range []inputs{ownInputs(), stockInputs()} {
		t.Run("a Rollout has two names on one port, with "+in.name+" CRDs", func(t *testing.T) { s.testAliases(t, in) })
	}
	for _, in := range []inputs{ownInputs(), stockInputs()} {
		t.Run("Agones is installed after Berth, with "+in.name+" CRDs", func(t *testing.T) { s.testAgones(t, in) })
	}
	t.Run("PortRanges define ranges", s.testPortRanges)
	t.Run("a PortRange shows where Agones differs", s.testAgonesDiffers)
	t.Run("a Pod that finds no free block is unschedulable", s.testBlocks)
	t.Run("a StatefulSet's Pod gets its sticky number back", s.testSticky)
	t.Run("a Pod with a sticky port returns to its node, and knows its public address", s.testStickyNode)
	t.Run("a restored Berth learns of live Pods", s.testRestore)
	t.Run("200 Pods hold no number twice when the leader is killed", func(t *testing.T) { s.testCrowd(t, leader) })
	t.Run("an outage touches only what asks for ports", func(t *testing.T) { s.testOutage(t, other) })
	t.Run("a node and a Pod wait for the agent", s.testAgent)
	t.Run("ranges, tokens and claims return after all data is lost", s.testLoss)
	for _, adapter := range []*lab.Process{leader, other, s.adapter} {
		if strings.Contains(adapter.Output(), "is forbidden") {
			t.Error("the chart's RBAC refused something that berth-kube tried")
		}
	}
	t.Run("an upgrade keeps secrets and webhooks, and an uninstall removes them", s.testUpgrade)
}

// awaitWebhooks waits until the API server calls the adapter for namespace "probe".
func (s *site) awaitWebhooks(t testing.TB) {
	lab.Eventually(t, "the webhooks", func() error {
		_, err := s.tryCreate(t, newPod("probe", "probe", "a,range=none"), metav1.DryRunAll)
		return contains(fmt.Sprint(err), `there is no range "none"`)
	})
}

func (s *site) testLife(t *testing.T) {
	s.addNamespace(t, "life", optedIn())
	template := on("n1", newPod("life", "web-0", "http,range=life,allow=10.1.0.7", "game,range=life,protocol=udp"))
	template.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "http", ContainerPort: 8080}}
	pod := s.schedule(t, template)
	must(t, equal(fmt.Sprint(number(pod, "http"), " ", pod.Annotations["berth.dev/address"], " ", pod.Annotations["public-address.berth.dev/game"]), "6100 10.0.0.1 203.0.113.1:6100"))
	const held = "web-0 n1 6100/tcp 6100/udp"
	s.awaitClaims(t, "life", held)
	must(t, equal(s.claims(t, "life")[0].Ports[0].Target(), 8080))
	must(t, equal(fmt.Sprint(s.claims(t, "life")[0].Ports[0].Allow), "[10.1.0.7]"))

	s.setStatus(t, pod, "10.244.0.7", corev1.ConditionFalse)
	s.awaitClaims(t, "life", held+" to 10.244.0.7")
	s.setStatus(t, pod, "10.244.0.7", corev1.ConditionTrue)
	s.awaitEndpoints(t, "web.life", "game 10.0.0.1:6100/udp", "http 10.0.0.1:6100/tcp")

	// A claim that is released from under a live Pod comes back.
	must(t, s.berth.Release(t.Context(), s.claims(t, "life")[0].Name, ""))
	s.awaitClaims(t, "life", held+" to 10.244.0.7 ready")

	must(t, s.patch(t, pod, `{"metadata": {"labels": {"app": "quarantined"}}}`))
	s.awaitEndpoints(t, "web.life")
	s.awaitEvent(t, "life", "web-0", "name another service")

	// A successor of the same name, as a StatefulSet makes, has a claim of its own.
	s.remove(t, pod)
	pod = s.schedule(t, template)
	s.awaitClaims(t, "life", "web-0 n1 6101/tcp 6101/udp")
	must(t, s.patch(t, pod, `{"status": {"phase": "Succeeded"}}`, "status"))
	s.awaitClaims(t, "life")
}

func (s *site) testShapes(t *testing.T) {
	s.addNamespace(t, "shapes", optedIn())
	block := newPod("shapes", "block", "rtp,range=shapes,protocol=tcp+udp,count=10")
	block.Spec.NodeName = "n2"
	block = s.schedule(t, block)
	must(t, equal(block.Spec.Containers[0].Resources.Requests.Name("range.berth.dev/shapes", "").Value(), 10))

	host := on("n3", newPod("shapes", "host", "game,range=shapes"))
	host.Spec.HostNetwork = true
	s.setStatus(t, s.schedule(t, host), "10.0.0.3", corev1.ConditionTrue)
	s.awaitClaims(t, "shapes", "block n2 6200-6209/tcp+udp", "host n3 6200/tcp ready")

	// The scheduler itself keeps a fixed number's Pods apart.
	s.schedule(t, on("n4", newPod("shapes", "fixed-1", "a,host=6215")))
	s.create(t, on("n4", newPod("shapes", "fixed-2", "a,host=6215")))
	s.awaitEvent(t, "shapes", "fixed-2", "anti-affinity")
	s.create(t, on("n2", newPod("shapes", "taken", "a,host=6205")))
	s.awaitEvent(t, "shapes", "taken", `PortTaken: port "a": 6205/tcp on node n2 is held by claim "block.shapes.`)
	must(t, s.core.Pods("shapes").DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	s.awaitClaims(t, "shapes")
}

func (s *site) testRefusals(t *testing.T) {
	s.addNamespace(t, "owner", optedIn())
	for port, why := range map[string]string{
		"a,range=private":        "is not for namespace probe",
		"a,range=life,allow=any": "permit",
		"a,host=6500":            "is not for namespace probe",
		"a,host=22":              "is in no range",
		"a,range=game":           "agones picks the numbers",
		"a,rnage=life":           `unknown key "rnage"`,
	} {
		_, err := s.tryCreate(t, newPod("probe", "refused", port))
		refused(t, err, why)
	}
	_, err := s.tryCreate(t, withHostPort(6500, newPod("probe", "refused")))
	refused(t, err, "is not for namespace probe")

	copied := on("n1", newPod("owner", "copy", "a,range=private"))
	copied.Annotations["host-port.berth.dev/a"], copied.Annotations["berth.dev/address"] = "22", "192.0.2.1"
	pod := s.schedule(t, copied)
	must(t, equal(number(pod, "a")+" "+pod.Annotations["berth.dev/address"], "6500 10.0.0.1"))
	for annotation, why := range map[string]string{
		`"host-port.berth.dev/a": "6501"`: "is written by Berth",
		`"berth.dev/address": null`:       "is written by Berth",
		`"ports.berth.dev/b": ""`:         "cannot change once the Pod exists",
	} {
		refused(t, s.patch(t, pod, `{"metadata": {"annotations": {`+annotation+`}}}`), why)
	}
	must(t, s.patch(t, pod, `{"metadata": {"annotations": {"note": "free"}}}`))

	// Outside the webhooks' reach, a Pod that looks bound by Berth gets nothing.
	s.addNamespace(t, "outside", nil)
	lookalike := newPod("outside", "lookalike")
	lookalike.Annotations, lookalike.Spec = pod.Annotations, *pod.Spec.DeepCopy()
	lookalike.Annotations["host-port.berth.dev/a"] = "6505"
	s.create(t, lookalike)
	s.awaitEvent(t, "outside", "lookalike", "has not opted in")
	s.run(t, "", "kubectl label namespace outside berth.dev/enabled=true")
	turn := 0
	lab.Eventually(t, "the range to be refused", func() error {
		turn++
		s.setStatus(t, lookalike, fmt.Sprint("10.244.0.", 1+turn%2), corev1.ConditionTrue)
		return contains(s.run(t, "", "kubectl -n outside get events"), "is not for namespace outside")
	})
	s.awaitClaims(t, "outside")
}

// unscheduled returns a Pod that only the test binds.
func unscheduled(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.SchedulerName = "test"
	return pod
}

func (s *site) bind(t testing.TB, pod *corev1.Pod, node string, dryRun ...string) error {
	binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: corev1.ObjectReference{Kind: "Node", Name: node}}
	return s.core.Pods(pod.Namespace).Bind(t.Context(), binding, metav1.CreateOptions{DryRun: dryRun})
}

func (s *site) testNoLeaks(t *testing.T) {
	s.addNamespace(t, "quota", optedIn())
	s.run(t, "", "kubectl -n quota create quota ports --hard=requests.range.berth.dev/default=1")
	var pod *corev1.Pod
	lab.Eventually(t, "the quota to be counted", func() (err error) {
		pod, err = s.tryCreate(t, unscheduled(newPod("quota", "first", "a")))
		return err
	})
	for range 10 {
		_, err := s.tryCreate(t, newPod("quota", "second", "a"))
		refused(t, err, "exceeded quota")
	}
	dry, err := s.tryCreate(t, newPod("probe", "dry", "a"), metav1.DryRunAll)
	must(t, err)
	must(t, contains(fmt.Sprint(dry.Spec.Containers[0].Env), "{BERTH_PORT_A "))
	must(t, s.bind(t, pod, "n1", metav1.DryRunAll))

	// Not even a number that is cooling down shows that any was held.
	usage, err := s.berth.NodePorts(t.Context(), "n1")
	must(t, err)
	if slices.ContainsFunc(append(usage.Held, usage.Cooling...), func(u api.PortUse) bool { return u.Ports.Contains(8000) }) {
		t.Errorf("a number was claimed: %+v", usage)
	}
	must(t, equal(len(s.claims(t, "quota"))+len(s.claims(t, "probe")), 0))
}

func (s *site) testRetry(t *testing.T) {
	s.addNamespace(t, "retry", optedIn())
	// A scheduling gate makes the API server refuse a binding after the webhook has passed it.
	template := unscheduled(newPod("retry", "web", "a,range=retry"))
	template.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "test"}}
	pod := s.create(t, template)
	for range 2 {
		refused(t, s.bind(t, pod, "n1"), "schedulingGates")
	}
	s.awaitClaims(t, "retry", "web n1 6300/tcp")
	must(t, s.patch(t, pod, `{"spec": {"schedulingGates": null}}`))
	must(t, s.bind(t, pod, "n2"))
	s.awaitClaims(t, "retry", "web n2 6300/tcp")

	// A second binding fails, and leaves the first one's claim alone.
	uid := s.claims(t, "retry")[0].UID
	refused(t, s.bind(t, pod, "n3"), "already assigned")
	s.awaitClaims(t, "retry", "web n2 6300/tcp")
	must(t, equal(s.claims(t, "retry")[0].UID, uid))
}

func (s *site) testOrdinary(t *testing.T) {
	s.addNamespace(t, "plain", optedIn())
	s.addNamespace(t, "legacy", nil)
	s.schedule(t, on("n1", withHostPort(6400, newPod("plain", "inside"))))
	s.schedule(t, on("n1", withHostPort(9999, newPod("plain", "unranged"))))
	legacy := s.schedule(t, on("n1", withHostPort(6401, newPod("legacy", "legacy"))))
	s.awaitClaims(t, "legacy", "legacy n1 6401/tcp")
	s.awaitCapacity(t, "n1", "plain", "2")
	s.schedule(t, on("n1", newPod("plain", "asks", "a,range=plain")))

	pinned := withHostPort(6402, newPod("plain", "thief"))
	pinned.Spec.NodeName = "n1"
	lab.Eventually(t, "a refusal at creation", func() error {
		_, err := s.tryCreate(t, pinned, metav1.DryRunAll)
		return contains(fmt.Sprint(err), `hostPort 6402/tcp on node n1 is held by claim "asks.plain.`)
	})
	thief := s.create(t, on("n1", withHostPort(6402, newPod("plain", "thief"))))
	s.awaitEvent(t, "plain", "thief", "PortTaken: hostPort 6402/tcp on node n1 is held")
	s.remove(t, thief)
	s.awaitClaims(t, "plain", "inside n1 6400/tcp", "asks n1 6402/tcp")

	// Berth cannot refuse a Pod outside its namespaces, but says what is wrong.
	s.schedule(t, on("n1", withHostPort(6402, newPod("legacy", "clash"))))
	s.awaitEvent(t, "legacy", "clash", "is also held by asks.plain.")
	s.remove(t, legacy)
	s.awaitCapacity(t, "n1", "plain", "3")
}

func (s *site) testNodes(t *testing.T) {
	s.addNode(t, 6)
	s.awaitCapacity(t, "n6", "life", "10")
	s.awaitCapacity(t, "n6", "edge", "")
	s.awaitCapacity(t, "n6", "game", "")
	s.run(t, "", "kubectl label node n6 pool=edge")
	s.awaitCapacity(t, "n6", "edge", "10")
	node, err := s.berth.Node(t.Context(), "n6")
	must(t, err)
	must(t, equal(fmt.Sprint(node.Address, " ", node.PublicAddress, " ", node.Labels["pool"]), "10.0.0.6 203.0.113.6 edge"))

	// A kubelet that registers again may zero its extended resources.
	s.run(t, `status: {capacity: {range.berth.dev/life: "0"}, allocatable: {range.berth.dev/life: "0"}}`, "kubectl patch node n6 --subresource=status --type=merge --patch-file /dev/stdin")
	s.awaitCapacity(t, "n6", "life", "10")

	s.admin("claim", "by-hand", "--node", "n6", "--port", "a,range=edge,count=3")
	s.awaitCapacity(t, "n6", "edge", "7")
	_, err = s.berth.Reserve(t.Context(), api.Reservation{Name: "kept", Range: "edge"})
	must(t, err)
	s.awaitCapacity(t, "n6", "edge", "6")
	s.admin("release", "by-hand")
	s.run(t, "", "kubectl label node n6 pool-")
	s.awaitCapacity(t, "n6", "edge", "")

	s.run(t, "", "kubectl delete node n6")
	lab.Eventually(t, "the node to be removed", func() error {
		_, err := s.berth.Node(t.Context(), "n6")
		return equal(api.CodeOf(err), api.CodeNotFound)
	})
}

func (s *site) testRestore(t *testing.T) {
	s.addNamespace(t, "restore", optedIn())
	gone := s.schedule(t, on("n1", newPod("restore", "gone", "a,range=restore")))
	s.schedule(t, on("n1", newPod("restore", "stays", "a,range=restore")))
	backup := filepath.Join(s.dir, "backup")
	s.admin("backup", backup)
	s.remove(t, gone)
	s.setStatus(t, s.schedule(t, on("n1", newPod("restore", "later", "a,range=restore"))), "10.244.0.3", corev1.ConditionTrue)

	s.server.Stop()
	must(t, os.RemoveAll(filepath.Join(s.dir, "data")))
	s.Run(s.program, "restore", backup, "--data", filepath.Join(s.dir, "data"))
	s.startServer(t, "data")
	next := s.schedule(t, on("n1", newPod("restore", "next", "a,range=restore")))
	s.awaitClaims(t, "restore", "stays n1 6801/tcp", "later n1 6802/tcp to 10.244.0.3 ready", "next n1 "+number(next, "a")+"/tcp")
}

const crowd = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: crowd}
spec:
  replicas: 200
  selector: {matchLabels: {app: crowd}}
  template:
    metadata:
      labels: {app: crowd}
      annotations: {ports.berth.dev/game: "range=full,protocol=udp"}
    spec:
      terminationGracePeriodSeconds: 0
      containers: [{name: main, image: none}]
`

func (s *site) testCrowd(t *testing.T, leader *lab.Process) {
	s.addNamespace(t, "crowd", optedIn())
	s.run(t, crowd, "kubectl -n crowd create -f -")
	lab.Eventually(t, "the first Pods", func() error { return equal(len(s.claims(t, "crowd")) >= 40, true) })
	leader.Kill()
	t.Logf("the leader was killed with %d claims made", len(s.claims(t, "crowd")))

	// The Pods whose bindings it was answering are bound without ports, and get them from the next leader.
	var pods []corev1.Pod
	lab.Eventually(t, "every Pod to have a number", func() error {
		pods = s.awaitBound(t, "crowd", 200)
		return equal(slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return number(&pod, "game") == "" }), false)
	})
	var want []string
	holders := map[string]string{}
	for _, pod := range pods {
		place := pod.Spec.NodeName + " " + number(&pod, "game")
		if other, twice := holders[place]; twice {
			t.Errorf("%s and %s both have %s", pod.Name, other, place)
		}
		holders[place], want = pod.Name, append(want, pod.Name+" "+place+"/udp")
	}
	s.awaitClaims(t, "crowd", want...)

	extra := s.create(t, newPod("crowd", "extra", "game,range=full,protocol=udp"))
	s.awaitEvent(t, "crowd", "extra", "5 Insufficient range.berth.dev/full")
	must(t, s.patch(t, &pods[0], `{"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}}`))
	s.run(t, "", "kubectl -n crowd scale deployment crowd --replicas=199")
	extra = s.awaitNode(t, extra)
	must(t, equal(extra.Spec.NodeName+" "+number(extra, "game"), pods[0].Spec.NodeName+" "+number(&pods[0], "game")))
}

func (s *site) testOutage(t *testing.T, adapter *lab.Process) {
	s.installCRDs(t, ownInputs(), "agones-crds.yaml")
	s.run(t, "", "kubectl apply --server-side -f "+ownInputs().path(t, "", "rollout-crd.yaml"))
	s.addNamespace(t, "outage", optedIn())
	s.addNamespace(t, "bystander", nil)
	missed := s.schedule(t, on("n1", newPod("outage", "missed", "a,range=outage")))

	inRange := s.create(t, unscheduled(withHostPort(6709, newPod("outage", "in-range"))))
	unbound := s.create(t, unscheduled(newPod("outage", "unbound", "a,range=outage")))

	s.server.Stop()
	waiting := s.create(t, on("n2", newPod("outage", "waiting", "a,range=outage")))
	s.schedule(t, newPod("outage", "portless"))
	s.awaitEvent(t, "outage", "waiting", "BerthUnavailable")

	adapter.Stop()
	s.schedule(t, withHostPort(9998, newPod("bystander", "bystander")))
	s.schedule(t, newPod("berth", "own"))
	s.schedule(t, newPod("outage", "ordinary"))
	s.schedule(t, withHostPort(9997, newPod("outage", "unranged")))
	s.schedule(t, withHostPort(7050, newPod("outage", "of-agones")))
	// These two are bound unseen, and only their hold would keep a kubelet from starting them.
	must(t, s.bind(t, inRange, "n2"))
	must(t, equal(number(s.awaitNode(t, waiting), "a"), ""))
	for _, pod := range []*corev1.Pod{newPod("outage", "late", "a,range=outage"), withHostPort(6708, newPod("outage", "late"))} {
		_, err := s.tryCreate(t, pod)
		refused(t, err, `failed calling webhook "pods.berth.dev"`)
	}
	s.testRolloutsInAnOutage(t, "outage")
	must(t, s.patch(t, missed, `{"metadata": {"labels": {"still": "editable"}}}`))
	s.remove(t, missed)

	// This replica never saw the Pod that was deleted, and finds Agones installed before it.
	s.startServer(t, "data")
	restarted := s.startAdapter(t, "127.0.0.1:9444", "--metrics-listen", "127.0.0.1:8080")
	s.awaitOutput(t, `kubectl -n outage get pod in-range -o jsonpath={.metadata.annotations.berth\.dev/host-ports-checked}`, "true")
	s.remove(t, inRange)
	s.awaitClaims(t, "outage", "waiting n2 6700/tcp")
	restarted.Await("following Agones")

	refused(t, s.bind(t, unbound, "absent"), "does not know node absent")
	must(t, s.bind(t, unbound, "n1"))
	metrics := s.scrape(t, "http://127.0.0.1:8080/metrics")
	for _, line := range []string{`berth_kube_bindings_total{result="allowed"} 1`, `berth_kube_refusals_total{reason="BerthUnavailable"}`, `berth_kube_binding_duration_seconds_count{result="refused"}`} {
		must(t, contains(metrics, line))
	}
}
