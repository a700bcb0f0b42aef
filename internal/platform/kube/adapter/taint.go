package adapter

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
)

// noAgent is the value of a startup taint that berth-kube has put on itself.
const noAgent = "no-agent"

func isStartupTaint(t corev1.Taint) bool { return t.Key == startupTaint }

// rebootedAlone reports whether a node has booted, which takes its rules, and no agent has come since.
func rebootedAlone(node *corev1.Node, status api.NodeStatus) bool {
	agent, boot := status.AgentIdentity, node.Status.NodeInfo.BootID
	return agent != nil && agent.Process.Boot != "" && boot != "" && agent.Process.Boot != boot
}

// isJoining reports whether a node takes no Pods yet, and has never had an agent.
func isJoining(node *corev1.Node, status api.NodeStatus) bool {
	return !status.Agent && slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeNotReady })
}

// getsAgent reports whether a Pod of the chart's DaemonSet is on a node. One that
// the DaemonSet leaves out must not be tainted, since nothing would ever end that.
func (a *Adapter) getsAgent(ctx context.Context, node *corev1.Node) (bool, error) {
	pods, err := a.ownPods(ctx, "agent", kclient.MatchingFields{"spec.nodeName": node.Name}, &kclient.ListOptions{Raw: &metav1.ListOptions{ResourceVersion: "0"}})
	return len(pods) > 0, err
}

// keepTaint keeps new Pods off a node until its agent has rules, and again once it
// has lost that agent. G must be fresh from a server: while the cluster's DNS is
// down there is none, and so no taint keeps the DNS's own Pods from coming back.
func (a *Adapter) keepTaint(ctx context.Context, node *corev1.Node, registered api.Node, g guard, mayUntaint bool) error {
	status := registered.Status
	// An agent that has only stopped is being replaced or uninstalled, and its rules stay.
	lost := a.config.RequireAgent && status.Firewall && (status.Silent || rebootedAlone(node, status))
	i := slices.IndexFunc(node.Spec.Taints, isStartupTaint)
	if i < 0 {
		if !a.config.RequireAgent || !g.hasRanges || !lost && !isJoining(node, status) {
			return nil
		}
		if !lost {
			if coming, err := a.getsAgent(ctx, node); !coming {
				return err
			}
		}
		taint := corev1.Taint{Key: startupTaint, Value: noAgent, Effect: corev1.TaintEffectNoSchedule}
		return a.setTaints(ctx, node, append(slices.Clone(node.Spec.Taints), taint), "a node lacks its agent; tainted it")
	}
	ready := mayUntaint && g.problem == nil
	if node.Spec.Taints[i].Value == noAgent {
		// What an agent cannot mend, such as a data path that goes round its rules, must not empty a cluster unasked.
		ready = ready || g.settled && status.Agent || !a.config.RequireAgent
	}
	if lost || !ready {
		return nil
	}
	return a.setTaints(ctx, node, slices.DeleteFunc(slices.Clone(node.Spec.Taints), isStartupTaint), "a node's agent has confirmed its rules; removed its taint")
}

func (a *Adapter) setTaints(ctx context.Context, node *corev1.Node, taints []corev1.Taint, done string) error {
	changed := node.DeepCopy()
	changed.Spec.Taints = taints
	if err := a.writer.Patch(ctx, changed, mergeUnlessStale(node)); err != nil {
		return kclient.IgnoreNotFound(err)
	}
	a.log.Info(done, "node", node.Name)
	return nil
}
