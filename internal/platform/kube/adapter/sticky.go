package adapter

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/api"
)

// maxLastNodes bounds the names of Pods that are remembered, since generated ones never return.
const maxLastNodes = 50_000

// lastNodes has the node on which each Pod's name last had a sticky port. It
// outlasts the claims, but not the process. The mirror's mutex guards it.
type lastNodes struct {
	// When recent is full it takes the place of older, so the oldest names go first.
	recent, older map[types.NamespacedName]string
}

func (l *lastNodes) note(c api.Claim) {
	if !slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.Sticky }) {
		return
	}
	if l.recent == nil || len(l.recent) >= maxLastNodes {
		l.older, l.recent = l.recent, map[types.NamespacedName]string{}
	}
	l.recent[holderOf(c).NamespacedName] = c.Node
}

// lastNode returns "" if it knows of none.
func (m *mirror) lastNode(pod types.NamespacedName) string {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return cmp.Or(m.lastNodes.recent[pod], m.lastNodes.older[pod])
}

// preferNode asks the scheduler for a node. It is no demand, since the node may be full or gone.
func preferNode(pod *corev1.Pod, node string) {
	affinity := affinityOf(pod)
	if affinity.NodeAffinity == nil {
		affinity.NodeAffinity = &corev1.NodeAffinity{}
	}
	named := corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}
	term := corev1.PreferredSchedulingTerm{Weight: 100, Preference: corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{named}}}
	terms := &affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution
	if !slices.ContainsFunc(*terms, func(t corev1.PreferredSchedulingTerm) bool { return sameJSON(t, term) }) {
		*terms = append(*terms, term)
	}
}
