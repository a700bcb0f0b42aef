//go:build e2e && linux

package kube_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func (s *site) tryRange(t *testing.T, name, spec string) error {
	_, err := s.try(t, fmt.Sprintf("apiVersion: berth.dev/v1alpha1\nkind: PortRange\nmetadata: {name: %s}\nspec: {%s}", name, spec), "kubectl apply -f -")
	return err
}

// applyRange applies a PortRange, and waits until its status says this of the new spec.
func (s *site) applyRange(t *testing.T, name, spec, verdict string) {
	t.Helper()
	must(t, s.tryRange(t, name, spec))
	s.awaitVerdict(t, name, verdict)
}

// awaitVerdict waits until a PortRange's Ready condition, as "REASON:MESSAGE", has this text.
func (s *site) awaitVerdict(t *testing.T, name, verdict string) {
	t.Helper()
	const ready = `.status.conditions[?(@.type=="Ready")]`
	lab.Eventually(t, "the status of "+name, func() error {
		out := s.run(t, "", "kubectl get portrange "+name+" -o jsonpath={.metadata.generation}/{.status.observedGeneration}/{"+ready+".reason}:{"+ready+".message}")
		parts := strings.SplitN(out, "/", 3)
		if parts[0] != parts[1] {
			return fmt.Errorf("it is out of date: %s", out)
		}
		return contains(parts[2], verdict)
	})
}

// awaitRange waits until Berth has a range as "PORTS AUDIENCE", or with "" lacks it.
func (s *site) awaitRange(t *testing.T, name, want string) {
	t.Helper()
	lab.Eventually(t, "range "+name, func() error {
		r, err := s.berth.Range(t.Context(), name)
		if api.CodeOf(err) == api.CodeNotFound {
			return equal("", want)
		}
		return equal(fmt.Sprint(r.Ports, " ", r.Audience()), want)
	})
}

func (s *site) testPortRanges(t *testing.T) {
	for spec, why := range map[string]string{
		"allow: [any]":                   "spec.ports: Required",
		"ports: 70000":                   "less than or equal to 65535",
		"ports: 9000, deny: [a.example]": "write an address, a CIDR",
		"ports: 9000, alow: [any]":       `unknown field "spec.alow"`,
		"ports: 9000, namespaces: []":    "at least 1 items",
	} {
		refused(t, s.tryRange(t, "bad", spec), why)
	}
	s.applyRange(t, "bad", "ports: 9000, allow: [10.1.0.5/8]", "has host bits set")
	s.applyRange(t, "bad", "ports: other, protocol: udp, permit: [any], exempt: [10.1.0.0/24]", "needs managedBy: docker")
	s.applyRange(t, "life", "ports: 9000", "NameTaken:")
	s.applyRange(t, "lobby", "ports: 9000-9009, allow: [10.1.0.0/24], grantable: 8h, perSource: {flows: 64}", "Applied")
	s.applyRange(t, "rival", "ports: 9005-9019, allow: [any]", `Overlap:range "rival" (9005-9019) overlaps range "lobby"`)
	refused(t, s.tryRange(t, "lobby", "name: other, ports: 9000-9009"), "name cannot change")
	s.run(t, "", "kubectl delete portrange bad life rival")
	s.awaitRange(t, "life", "6100-6109 10.1.0.0/24")
	s.awaitRange(t, "rival", "")
	s.applyRange(t, "high", "ports: 29990-30009", "Applied:30000-30009 is in the default NodePort range")
	s.run(t, "", "kubectl delete portrange high")

	// A change that goes round Kubernetes is undone.
	_, err := s.berth.PutRange(t.Context(), api.Range{Name: "lobby", Ports: api.Spans{{First: 9000, Last: 9009}}, Allow: []api.Source{"any"}})
	must(t, err)
	s.awaitRange(t, "lobby", "9000-9009 10.1.0.0/24")

	s.addNamespace(t, "lobby", optedIn())
	s.awaitCapacity(t, "n1", "lobby", "10")
	pod := s.schedule(t, on("n1", newPod("lobby", "web", "a,range=lobby")))
	lab.Eventually(t, "the columns", func() error {
		return contains(strings.Join(strings.Fields(s.run(t, "", "kubectl get portranges")), " "), "lobby 9000-9009 10.1.0.0/24 1 49 True Applied False")
	})
	s.applyRange(t, "lobby", "ports: 9005-9009, allow: [any]", `InUse:cannot shrink range "lobby"`)
	s.awaitOutput(t, "kubectl get portrange lobby -o jsonpath={.status.conditions[*].reason}", "SpecNotApplied")
	lab.Eventually(t, "doctor to report it", func() error {
		out, _ := s.Output(s.program, "doctor", "--token-file", filepath.Join(s.dir, "admin.token")) // it exits with 1
		return contains(out, "PortRange lobby is not applied")
	})
	s.run(t, "", "kubectl delete portrange lobby --wait=false")
	s.awaitVerdict(t, "lobby", `DeletionWaits:cannot remove range "lobby": Pod lobby/web holds 9000 on node n1`)
	s.awaitRange(t, "lobby", "9000-9009 10.1.0.0/24")
	// A deletion can wait for days, and must not keep anybody from narrowing the range.
	s.applyRange(t, "lobby", "ports: 9000-9009, allow: [10.1.0.0/28]", "DeletionWaits:")
	s.awaitRange(t, "lobby", "9000-9009 10.1.0.0/28")
	s.awaitOutput(t, "kubectl get portrange lobby -o jsonpath={.status.applied.allow}", "10.1.0.0/28")
	s.remove(t, pod)
	s.run(t, "", "kubectl wait --for=delete portrange/lobby --timeout=60s")
	s.awaitRange(t, "lobby", "")

	s.testValues(t)
}

func (s *site) testValues(t *testing.T) {
	set := func(prune bool, file string) {
		s.run(t, file, fmt.Sprintf("helm -n berth upgrade berth %s -f - --set agent.enabled=false,prune=%t", chartDir(t), prune))
	}
	set(true, "ranges: [{name: Old_Style, ports: [9100, 9102-9103]}, {name: dropped, ports: 9110}, {name: kept, ports: 9120}]")
	s.awaitRange(t, "Old_Style", "9100,9102-9103 this host only")
	s.awaitVerdict(t, "kept", "Applied")
	s.run(t, "", `kubectl patch portrange kept --type=merge -p {"spec":{"ports":"9121"}}`)
	s.awaitOutput(t, "kubectl get portrange kept -o jsonpath={.spec.ports}", "9120")
	s.awaitOutput(t, "kubectl get events -A --field-selector involvedObject.name=kept", "SetFromValues")
	s.run(t, "{apiVersion: berth.dev/v1alpha1, kind: PortRange, metadata: {name: kept}, spec: {ports: 9121}}", "kubectl replace -f -")
	s.awaitOutput(t, "kubectl get events -A --field-selector involvedObject.name=kept", "ValuesIgnored")
	s.run(t, "", "kubectl label portrange kept berth.dev/from-values=true")
	s.awaitOutput(t, "kubectl get portrange kept -o jsonpath={.spec.ports}", "9120")

	set(true, "ranges: [{name: Old_Style, ports: 9100, allow: [any]}, {name: kept, ports: 9120}]")
	s.awaitRange(t, "Old_Style", "9100 anyone")
	s.awaitRange(t, "dropped", "")
	set(false, "ranges: [{name: Old_Style, ports: 9100}]")
	s.awaitOutput(t, "kubectl get portranges -l !berth.dev/from-values", "kept")
	s.awaitRange(t, "kept", "9120 this host only")
	s.awaitRange(t, "life", "6100-6109 10.1.0.0/24")
}

func (s *site) testBlocks(t *testing.T) {
	s.addNamespace(t, "media", optedIn())
	s.applyRange(t, "media", "ports: 9200-9234, blockSize: 10", "Applied")
	s.awaitCapacity(t, "n1", "media", "3")
	s.admin("claim", "by-hand", "--node", "n1", "--port", "a,range=media")
	s.awaitCapacity(t, "n1", "media", "2")
	for i, want := range []string{"9210 9213", "9220 9223"} {
		pod := s.schedule(t, on("n1", newPod("media", fmt.Sprint("sfu-", i), "rtp,range=media,count=4")))
		must(t, equal(number(pod, "rtp")+" "+pod.Annotations["last-port.berth.dev/rtp"], want))
	}
	// Most numbers are free, but no block is.
	extra := s.create(t, on("n1", newPod("media", "extra", "rtp,range=media,count=4")))
	s.awaitOutput(t, "kubectl -n media get pod extra -o jsonpath={.status.conditions[0].reason}", corev1.PodReasonUnschedulable)
	s.admin("release", "by-hand")
	must(t, equal(number(s.awaitNode(t, extra), "rtp"), "9200"))
}

const statefulSet = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: world}
spec:
  selector: {matchLabels: {app: world}}
  template:
    metadata:
      labels: {app: world}
      annotations: {ports.berth.dev/game: "range=sticky,sticky=true"}
    spec:
      nodeSelector: {kubernetes.io/hostname: n1}
      terminationGracePeriodSeconds: 0
      containers: [{name: main, image: none}]
`

func (s *site) testSticky(t *testing.T) {
	s.addNamespace(t, "sticky", optedIn())
	s.applyRange(t, "sticky", "ports: 9300-9309, cooldown: 0s", "Applied")
	s.awaitCapacity(t, "n1", "sticky", "10")
	s.run(t, statefulSet, "kubectl -n sticky create -f -")
	s.awaitClaims(t, "sticky", "world-0 n1 9300/tcp")
	s.run(t, "", "kubectl -n sticky scale statefulset world --replicas=0")
	s.awaitClaims(t, "sticky")
	s.schedule(t, on("n1", newPod("sticky", "other", "game,range=sticky")))
	s.run(t, "", "kubectl -n sticky scale statefulset world --replicas=1")
	s.awaitClaims(t, "sticky", "other n1 9301/tcp", "world-0 n1 9300/tcp")

	// The StatefulSet replaces a deleted Pod at once.
	must(t, s.core.Pods("sticky").DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	next := s.awaitBound(t, "sticky", 1)[0]
	must(t, equal(number(&next, "game"), "9300"))
	s.awaitClaims(t, "sticky", "world-0 n1 9300/tcp")
	must(t, equal(s.claims(t, "sticky")[0].Labels[api.ObjectUIDLabel], string(next.UID)))
}

// testStickyNode has a Pod return to a node that the scheduler would not choose, since it is the busiest.
func (s *site) testStickyNode(t *testing.T) {
	s.addNamespace(t, "turn", optedIn())
	busy := on("n3", newPod("turn", "busy"))
	busy.Spec.Containers[0].Resources.Requests = corev1.ResourceList{"cpu": resource.MustParse("32")}
	s.schedule(t, busy)
	relay := func() *corev1.Pod { return newPod("turn", "relay-0", "rtp,range=sticky,sticky=true") }
	first := s.schedule(t, on("n3", relay()))
	s.remove(t, first)
	s.awaitClaims(t, "turn")
	next := s.schedule(t, relay())
	must(t, equal(next.Spec.NodeName+" "+number(next, "rtp"), "n3 "+number(first, "rtp")))

	env := next.Spec.Containers[0].Env
	i := slices.IndexFunc(env, func(v corev1.EnvVar) bool { return v.Name == "BERTH_PUBLIC_IP" })
	must(t, equal(i >= 0, true))
	must(t, equal(env[i].ValueFrom.FieldRef.FieldPath, "metadata.annotations['berth.dev/public-address']"))
	must(t, equal(next.Annotations["berth.dev/public-address"], "203.0.113.3"))
	s.remove(t, next)
	s.remove(t, busy)
	s.awaitClaims(t, "turn")
}

// testLoss starts the server on an empty directory, while a change and a deletion wait.
func (s *site) testLoss(t *testing.T) {
	s.applyRange(t, "sticky", "ports: 9305-9309, cooldown: 0s", "InUse:")
	s.run(t, "", "kubectl delete portrange media --wait=false")
	s.awaitVerdict(t, "media", "DeletionWaits:")
	s.server.Stop()
	s.startServer(t, "empty")
	s.awaitClaims(t, "sticky", "world-0 n1 9300/tcp")
	s.awaitClaims(t, "media", "extra n1 9200-9203/tcp", "sfu-0 n1 9210-9213/tcp", "sfu-1 n1 9220-9223/tcp")
	s.awaitRange(t, "sticky", "9300-9309 this host only")
	s.awaitRange(t, "media", "9200-9234 this host only")
	must(t, contains(s.admin("token", "list"), "agent"))
}
