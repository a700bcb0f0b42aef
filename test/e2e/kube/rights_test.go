//go:build e2e && linux

package kube_test

import (
	"fmt"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	bpflink "github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"

	"github.com/berth/berth/internal/testkit/lab"
)

// testDataPaths has the chart's agent, under the runtime's seccomp profile, find
// an empty tcx program beside the interfaces that Calico and Cilium make.
func (c *realNode) testDataPaths(t *testing.T) {
	const status = inServer + "berth claims -o json"
	must(t, equal(c.arenaClaim(t).Status.Reason, ""))
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, License: "MIT", Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, -1), asm.Return()}})
	must(t, err)
	defer func() { _ = program.Close() }()
	var tcx bpflink.Link
	must(t, c.Do(func() error {
		eth, err := netlink.LinkByName("eth0")
		if err == nil {
			tcx, err = bpflink.AttachTCX(bpflink.TCXOptions{Interface: eth.Attrs().Index, Attach: ebpf.AttachTCXIngress, Program: program})
		}
		return err
	}))
	c.awaitOutput(t, status, "(tcx on eth0) gets packets ahead of netfilter, and the agent cannot tell")

	ip := lab.Peer(t, "ip")
	c.Run(ip, "link", "add", "bpfin.cali", "type", "veth", "peer", "name", "bpfout.cali")
	c.awaitOutput(t, status, "Calico's eBPF program")
	c.arenaClaim(t) // which is enforced
	c.Run(ip, "link", "delete", "bpfin.cali")

	c.Run(ip, "link", "add", "cilium_host", "type", "veth", "peer", "name", "cilium_net")
	c.awaitOutput(t, status, "Cilium's eBPF program")
	must(t, contains(c.run(t, "", status), `"unguarded"`))
	must(t, tcx.Close())
	c.arenaClaim(t)

	// Without CAP_BPF, the profile refuses the call with which the agent looks.
	const capabilities = "/spec/template/spec/containers/0/securityContext/capabilities/add"
	granted := c.run(t, "", "kubectl -n berth get daemonset berth-agent -o jsonpath={.spec.template.spec.containers[0].securityContext.capabilities.add}")
	grant := func(list string) {
		c.run(t, "", fmt.Sprintf(`kubectl -n berth patch daemonset berth-agent --field-manager=helm --type=json -p [{"op":"replace","path":%q,"value":%s}]`, capabilities, list))
	}
	grant(`["NET_ADMIN"]`)
	c.awaitOutput(t, status, "CAP_BPF")
	must(t, contains(c.run(t, "", status), `"unguarded"`))
	c.Run(ip, "link", "delete", "cilium_host")
	must(t, contains(c.arenaClaim(t).Status.Reason, "CAP_BPF"))
	grant(granted)
	c.run(t, "", "kubectl -n berth rollout status daemonset/berth-agent --timeout=60s")
}

const rangesOverTheNodesOwn = `
apiVersion: berth.dev/v1alpha1
kind: PortRange
metadata: {name: admin}
spec: {ports: 2220-2229, open: always, allow: [10.1.0.0/24]}
---
apiVersion: berth.dev/v1alpha1
kind: PortRange
metadata: {name: wide}
spec: {ports: 10250-10260, managedBy: agones, allow: [10.1.0.0/24]}
`

// testLockOut has the chart's agent tell the node's sshd and kubelet from another of its programs; node.sh starts all three.
func (c *realNode) testLockOut(t *testing.T) {
	c.reach(t, c.outsider, "tcp", sshPort, true)
	c.reach(t, c.outsider, "tcp", otherPort, true)
	c.run(t, rangesOverTheNodesOwn, "kubectl create -f -")
	c.reach(t, c.outsider, "tcp", otherPort, false)
	c.reach(t, c.outsider, "tcp", sshPort, true)
	c.awaitOutput(t, "kubectl -n berth logs -l app.kubernetes.io/component=agent --tail=-1", "10250/tcp (kubelet)")
	c.reach(t, c.outsider, "tcp", 10250, true)
	c.run(t, "", "kubectl delete portrange admin wide")
}

// greedyGame wants more than the node has left, unless Berth's Pods give way.
const greedyGame = `
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: games}
value: 1000000000
---
apiVersion: v1
kind: Pod
metadata: {name: greedy, namespace: games}
spec:
  priorityClassName: games
  containers: [{name: game, image: "localhost/pause:test", resources: {requests: {cpu: %q}}}]
`

func (c *realNode) testPriority(t *testing.T) {
	const parts = "kubectl -n berth get pods -l app.kubernetes.io/component!=test -o jsonpath={.items[*].spec.priorityClassName}"
	must(t, contains(c.run(t, "", parts), "system-node-critical"))
	cpu := c.run(t, "", "kubectl get node n1 -o jsonpath={.status.allocatable.cpu}")
	c.run(t, fmt.Sprintf(greedyGame, cpu), "kubectl create -f -")
	c.awaitOutput(t, "kubectl -n games get pod greedy -o jsonpath={.status.conditions[*].message}", "preemption: 0/1 nodes are available")
	c.run(t, "", "kubectl -n games delete pod greedy")
}
