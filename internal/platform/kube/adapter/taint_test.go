package adapter

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
)

func TestTheTaintOfANode(t *testing.T) {
	const none, pools, ours = "", "berth.dev/unguarded:NoSchedule", "berth.dev/unguarded=no-agent:NoSchedule"
	agent := func(boot string) api.NodeStatus {
		return api.NodeStatus{Agent: true, AgentStatus: api.AgentStatus{Firewall: true}, AgentIdentity: &api.AgentIdentity{Process: api.Process{Boot: boot}}}
	}
	silent, stopped := agent("this"), agent("this")
	silent.Silent, stopped.Stopped = true, true
	confirmed := guard{hasRanges: true, settled: true}
	lagging := guard{hasRanges: true, problem: errors.New("not confirmed")}
	bypassed := guard{hasRanges: true, settled: true, problem: errors.New("bypassed")}
	for name, c := range map[string]struct {
		status     api.NodeStatus
		guard      guard
		optional   bool
		had, wants string
	}{
		"a reboot without the agent":         {status: agent("last"), guard: confirmed, wants: ours},
		"a silent agent":                     {status: silent, guard: lagging, wants: ours},
		"an agent that is being replaced":    {status: stopped, guard: lagging},
		"a node that never had an agent":     {guard: bypassed},
		"a new node whose agent is starting": {guard: bypassed, had: ours, wants: ours},
		"a node that has no ranges":          {status: silent},
		"agents are not required":            {status: silent, optional: true, guard: lagging},
		"agents are no longer required":      {status: silent, optional: true, guard: lagging, had: ours},
		"the last boot's word is not taken":  {status: agent("last"), guard: confirmed, had: ours, wants: ours},
		"the agent is back, without rules":   {status: agent("this"), guard: lagging, had: ours, wants: ours},
		"the agent is back, with rules":      {status: agent("this"), guard: confirmed, had: ours},
		"the agent is back, and bypassed":    {status: agent("this"), guard: bypassed, had: ours},
		"a new node that is bypassed":        {status: agent("this"), guard: bypassed, had: pools, wants: pools},
		"a new node that has its rules":      {status: agent("this"), guard: confirmed, had: pools, wants: none},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.config.RequireAgent = !c.optional
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1"}, Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: "other"}}}}
			node.Status.NodeInfo.BootID = "this"
			if value, ok := map[string]string{pools: "", ours: noAgent}[c.had]; ok {
				node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: startupTaint, Value: value, Effect: corev1.TaintEffectNoSchedule})
			}
			must(t, w.stored.Create(t.Context(), node.DeepCopy()))
			stored := &corev1.Node{}
			must(t, w.stored.Get(t.Context(), kclient.ObjectKeyFromObject(node), stored))
			node.ResourceVersion = stored.ResourceVersion
			cached, err := trim(node)
			must(t, err)

			must(t, w.keepTaint(t.Context(), cached.(*corev1.Node), api.Node{Status: c.status}, c.guard, true))
			must(t, w.stored.Get(t.Context(), kclient.ObjectKeyFromObject(node), stored))
			got := ""
			for _, taint := range stored.Spec.Taints {
				got += taint.ToString()
			}
			if got != "other"+c.wants {
				t.Errorf("the taints are %q, want other and %q", got, c.wants)
			}
		})
	}
}
