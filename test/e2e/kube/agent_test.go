//go:build e2e && linux

package kube_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// testAgent gives node n7 a real agent, whose rules go into the control plane's network namespace.
func (s *site) testAgent(t *testing.T) {
	s.adapter.Stop()
	s.startAdapter(t, "127.0.0.1:9444", "--require-agent")
	s.addNamespace(t, "gated", optedIn())
	startAgent := func() *lab.Process {
		// No container runtime gives these Pods their addresses.
		return s.Start(s.program, "agent", "--node", "n7", "--address", "10.0.0.7", "--cni-results=", "--data", filepath.Join(s.dir, "agent"), "--token-file", filepath.Join(s.dir, "agent.token"))
	}
	const taints = "kubectl get node n7 -o jsonpath=[{.spec.taints[*].key}]"
	startup := corev1.Taint{Key: "berth.dev/unguarded", Effect: corev1.TaintEffectNoSchedule}

	s.addNode(t, 7, startup, corev1.Taint{Key: "other", Effect: corev1.TaintEffectPreferNoSchedule})
	s.awaitEvent(t, "default", "n7", "Unguarded: node n7 has no agent")
	s.awaitCapacity(t, "n7", "life", "0")
	s.awaitOutput(t, taints, "[berth.dev/unguarded other]")
	agent := startAgent()
	s.awaitOutput(t, taints, "[other]")
	s.awaitCapacity(t, "n7", "life", "10")

	const gate = `kubectl -n gated get pod web -o jsonpath={.status.conditions[?(@.type=="berth.dev/PortsOpen")].status}/`
	pod := s.schedule(t, on("n7", newPod("gated", "web", "a,range=life")))
	must(t, equal(pod.Spec.ReadinessGates[0].ConditionType, "berth.dev/PortsOpen"))
	agent.Signal(syscall.SIGSTOP)
	s.setStatus(t, pod, "10.244.7.2", corev1.ConditionFalse)
	s.awaitOutput(t, gate, "False/")
	agent.Signal(syscall.SIGCONT)
	s.awaitOutput(t, gate, "True/")

	// The gate stays open through restarts, although berth-kube handles the Pod again meanwhile.
	agent.Stop()
	s.server.Stop()
	s.startServer(t, "data")
	s.setStatus(t, pod, "10.244.7.2", corev1.ConditionTrue)
	s.awaitClaims(t, "gated", "web n7 6100/tcp to 10.244.7.2 ready")
	agent = startAgent()
	agent.Await("agent ready")
	must(t, contains(s.run(t, "", gate), "True/"))

	// The kubelet reports a boot in which no agent has run. The test has only one, and so goes back to it.
	boot := func(id string) {
		s.run(t, "status: {nodeInfo: {bootID: "+id+"}}", "kubectl patch node n7 --subresource=status --type=merge --patch-file /dev/stdin")
	}
	boot("another")
	s.awaitOutput(t, taints, "[other berth.dev/unguarded]")
	s.awaitEvent(t, "default", "n7", "its agent has not run since")
	_, err := s.core.Pods("default").Create(t.Context(), on("n7", newPod("default", "plain")), metav1.CreateOptions{})
	must(t, err)
	s.awaitEvent(t, "default", "plain", "untolerated taint")
	thisBoot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	must(t, err)
	boot(strings.TrimSpace(string(thisBoot)))
	s.awaitOutput(t, "kubectl -n default get pod plain -o jsonpath={.spec.nodeName}", "n7")
	s.run(t, "", "kubectl -n default delete pod plain --force")

	s.remove(t, pod)
	s.run(t, "", "kubectl delete node n7")
	agent.Await("its Kubernetes Node is gone")
	_, err = s.berth.Node(t.Context(), "n7")
	must(t, equal(api.CodeOf(err), api.CodeNotFound))
	must(t, equal(strings.Count(agent.Output(), "registered the node"), 1))
	must(t, contains(s.Run(s.program, "firewall", "show"), "6100-6109"))

	s.addNode(t, 7, startup)
	s.awaitOutput(t, taints, "[]")
	s.testNewNodes(t)
	s.setStatus(t, s.schedule(t, on("n7", newPod("gated", "web", "a,range=life"))), "10.244.7.3", corev1.ConditionFalse)
	s.awaitOutput(t, gate, "True/")
	agent.Stop()
}

// testNewNodes adds two nodes as kubelets do, and gives only one a Pod of the chart's agent.
func (s *site) testNewNodes(t *testing.T) {
	notReady := corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}
	s.addNode(t, 8, notReady)
	s.addNode(t, 9, notReady)
	s.awaitCapacity(t, "n8", "life", "0")
	agent := newPod("berth", "agent")
	agent.Labels, agent.Spec.NodeName = map[string]string{"app.kubernetes.io/name": "berth", "app.kubernetes.io/component": "agent"}, "n9"
	_, err := s.core.Pods("berth").Create(t.Context(), agent, metav1.CreateOptions{})
	must(t, err)
	s.awaitOutput(t, "kubectl get nodes n8 n9 -o jsonpath=[{.items[*].spec.taints[*].key}]", "[node.kubernetes.io/not-ready node.kubernetes.io/not-ready berth.dev/unguarded]")
	must(t, equal(s.run(t, "", "kubectl get node n8 -o jsonpath={.spec.taints[*].key}"), notReady.Key))
	s.run(t, "", "kubectl -n berth delete pod agent --force")
	s.run(t, "", "kubectl delete nodes n8 n9")
}
