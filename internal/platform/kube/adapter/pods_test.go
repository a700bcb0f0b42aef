package adapter

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/ports"
)

func TestAClaimIsFreedOnlyOnEvidence(t *testing.T) {
	w := newWorld(t)
	first := w.bound(w.admitted("web-0", "first"))
	w.put(first, w.stored)
	w.reconcile(first)
	w.expect("first:7000") // the cache has not seen the Pod

	second := w.bound(w.admitted("web-0", "second"))
	w.put(first, w.cached)
	w.put(second, w.stored)
	w.reconcile(first)
	w.expect("second:7001") // the cache still has its predecessor

	must(t, w.stored.Delete(t.Context(), second))
	w.reconcile(first)
	w.expect("")
}

func TestAnotherClustersClaimsAreLeftAlone(t *testing.T) {
	w := newWorld(t)
	pod := w.bound(w.admitted("web", "theirs"))
	w.cluster, w.mirror = "c2", newMirror("c2")
	w.reconcile(pod)
	w.expect("theirs:7000")
}

func TestTheClaimOfAFailedBinding(t *testing.T) {
	w := newWorld(t)
	pod := w.admitted("web", "web")
	w.put(pod, w.cached, w.stored)
	claimUID := func() string {
		c, err := w.berth.Claim(t.Context(), claimName(pod, "n1", ""))
		must(t, err)
		return c.UID
	}
	w.bound(pod)
	first := claimUID()
	w.reconcile(pod)
	if w.bound(pod); claimUID() != first {
		t.Error("a prompt retry did not use the claim that there was")
	}

	w.now = func() time.Time { return time.Now().Add(abandonAfter + time.Second) }
	landed := w.bound(pod)
	if claimUID() == first {
		t.Error("a late retry used a claim that may be freed at any moment")
	}

	w.put(landed, w.stored)
	w.reconcile(pod)
	if _, err := w.bind(t.Context(), pod, "n1", false); err == nil {
		t.Error("a Pod was bound twice")
	}
	w.expect("web:7000") // only the cache thinks that the Pod is unbound

	w.put(pod, w.stored)
	w.reconcile(pod)
	w.expect("")
}

func TestAPodThatFindsANodeFullGivesUpItsEarlierOne(t *testing.T) {
	w := newWorld(t)
	pod := w.admitted("web", "web")
	w.put(pod, w.cached, w.stored)
	landed := w.bound(pod)
	_, err := w.berth.PutNode(t.Context(), api.Node{Name: "full", Address: netip.MustParseAddr("10.0.0.9")})
	must(t, err)
	earlier, err := w.berth.Claim(t.Context(), claimName(pod, "n1", ""))
	must(t, err)
	r, err := w.berth.Range(t.Context(), earlier.Ports[0].Range)
	must(t, err)
	_, err = w.berth.PutClaim(t.Context(), api.Claim{Name: "hog", Node: "full", Ports: []api.Port{{Range: r.Name, Count: r.Ports.Size(), Protocol: api.TCPUDP}}})
	must(t, err)
	w.sync()
	for _, step := range []struct {
		stored *corev1.Pod
		want   api.Code
	}{{landed, ""}, {pod, api.CodeNotFound}} {
		w.put(step.stored, w.stored)
		if _, err := w.bind(t.Context(), pod, "full", false); api.CodeOf(err) != api.CodeRangeExhausted {
			t.Fatalf("got %v", err)
		}
		if _, err := w.berth.Claim(t.Context(), earlier.Name); api.CodeOf(err) != step.want {
			t.Errorf("with the Pod on node %q, its earlier claim gave %v", step.stored.Spec.NodeName, err)
		}
	}
}

func TestLivePodsKeepTheirNumbersWhenBerthLosesItsData(t *testing.T) {
	w := newWorld(t)
	old := w.bound(w.admitted("old", "old"))
	if got := old.Annotations[addressPrefix+"a"]; got != "[fd00::1]:7000" {
		t.Errorf("the address is %s", got)
	}
	w = newWorld(t)
	w.put(old, w.cached, w.stored)
	w.bound(w.admitted("new", "new"))
	w.reconcile(old)
	w.expect("old:7000 new:7001")
}

func TestAnnotationsGetNoMoreThanAPodCouldAskFor(t *testing.T) {
	w := newWorld(t)
	for _, number := range []string{"22", "70000", "x"} {
		pod := w.admitted("web", "web")
		pod.Spec.NodeName, pod.Annotations[hostPortPrefix+"a"] = "n1", number
		w.put(pod, w.cached, w.stored)
		w.reconcile(pod)
		w.expect("")
	}
}

func TestALookalikeInAnotherNamespaceKeepsNobodyOut(t *testing.T) {
	w := newWorld(t)
	lookalike := w.admitted("lookalike", "lookalike")
	lookalike.Namespace, lookalike.Spec.NodeName, lookalike.Annotations[hostPortPrefix+"a"] = "outside", "n1", "7000"
	w.put(lookalike, w.cached, w.stored)
	w.reconcile(lookalike)
	w.bound(w.admitted("web", "web"))
	w.expect("web:7000")
}

func TestAHostPortLosesToAClaimThatTheMirrorLacks(t *testing.T) {
	w := newWorld(t)
	w.bound(w.admitted("web", "web"))
	thief := parsePod(t, `{metadata: {name: thief, namespace: games, uid: thief}, spec: {containers: [{name: c, ports: [{containerPort: 80, hostPort: 7000}]}]}}`)
	if _, err := w.bind(t.Context(), thief, "n1", false); api.CodeOf(err) != api.CodePortTaken {
		t.Errorf("the binding gave %v", err)
	}
	w.expect("web:7000")
}

func TestAHostPortInAnotherNamespacesRangeIsKeptButNotOpened(t *testing.T) {
	rs := ports.Ranges{{Name: "private", Ports: api.Spans{{First: 1, Last: 9}}, Namespaces: []string{"owner"}}}
	for namespace, shut := range map[string]bool{"owner": false, "other": true} {
		ports, forbidden := kube.Observe(rs, []api.Port{{HostPort: 5}}, namespace)
		if ports[0].HostAddress.IsLoopback() != shut || (forbidden != nil) != shut {
			t.Errorf("%s: %+v, %v", namespace, ports, forbidden)
		}
	}
}

func TestPodAddressFollowsTheNodesFamily(t *testing.T) {
	pod := &corev1.Pod{Status: corev1.PodStatus{PodIPs: []corev1.PodIP{{IP: "10.244.0.2"}, {IP: "fd44::2"}}}}
	for node, want := range map[string]string{"10.0.0.1": "[10.244.0.2 fd44::2]", "fd00::1": "[fd44::2 10.244.0.2]"} {
		if got := podAddresses(pod, api.Node{Address: netip.MustParseAddr(node)}); fmt.Sprint(got) != want {
			t.Errorf("on %s it is %s", node, got)
		}
	}
}

func TestAStickyNumberPassesToTheNextPodOfItsName(t *testing.T) {
	w := newWorld(t)
	sticky := func(uid string) *corev1.Pod {
		pod := w.admitted("web-0", uid)
		pod.Annotations["ports.berth.dev/a"] = "range=game,sticky=true"
		w.put(pod, w.stored)
		return pod
	}
	first := w.bound(sticky("first"))
	w.put(first, w.cached)
	w.sync()
	// Neither the cache nor the leader has seen the first Pod go.
	second := w.bound(sticky("second"))
	w.expect("second:7000")
	w.put(second, w.stored)
	w.reconcile(first)
	w.expect("second:7000")
}

func TestAPredecessorsClaimOpensNoGate(t *testing.T) {
	w := newWorld(t)
	pod := w.admitted("web-0", "first")
	pod.Annotations["ports.berth.dev/a"] = "range=game,sticky=true"
	addGate(pod)
	w.put(pod, w.stored)
	first := w.bound(pod)
	first.Status.PodIPs = []corev1.PodIP{{IP: "fd77::2"}}
	w.put(first, w.cached, w.stored)
	w.reconcile(first)
	w.sync()
	// The successor has the same name, and so the same claim's name, and even the same address.
	second := first.DeepCopy()
	second.UID = "second"
	for pod, opens := range map[*corev1.Pod]bool{first: true, second: false} {
		gate, _, err := w.nextGate(t.Context(), pod)
		if must(t, err); (gate != nil) != opens {
			t.Errorf("the %s Pod's gate becomes %v", pod.UID, gate)
		}
	}
}

func TestCapacityInBlocks(t *testing.T) {
	rs := ports.Ranges{{Name: "media", Ports: api.Spans{{First: 100, Last: 144}}, BlockSize: 10}}
	holding := []api.Claim{{Labels: api.Labels{uidLabel: "a"}, Ports: []api.Port{{Range: "media", HostPort: 100, Count: 12}}}}
	byNumbers := parsePod(t, `{metadata: {uid: a}, spec: {containers: [{name: c, resources: {limits: {range.berth.dev/media: 12}}}]}}`)
	for _, c := range []struct {
		name   string
		usage  usage
		closed bool
		want   int64
	}{
		{"the rest of a span is no block", usage{}, false, 4},
		{"one number spoils its block", usage{reservations: []api.Reservation{{HostPort: 125}}}, false, 3},
		{"but not a block that a Pod has", usage{counted: holding, reservations: []api.Reservation{{HostPort: 115}}}, false, 4},
		{"a closed range keeps what is in use", usage{counted: holding}, true, 2},
		{"a Pod from before the blockSize keeps its request", usage{counted: holding, pods: []*corev1.Pod{byNumbers}}, false, 14},
	} {
		if got := c.usage.capacity(api.Node{}, rs, func(string) bool { return c.closed })["range.berth.dev/media"]; got != c.want {
			t.Errorf("%s: %d, want %d", c.name, got, c.want)
		}
	}
}

func TestCapacity(t *testing.T) {
	rs := ports.Ranges{
		{Name: "game", Ports: api.Spans{{First: 10, Last: 19}}},
		{Name: "agones", Ports: api.Spans{{First: 20, Last: 29}}, ManagedBy: api.ManagedByAgones},
		{Name: "edge", Ports: api.Spans{{First: 30, Last: 39}}, Nodes: api.Labels{"pool": "edge"}},
	}
	block := func(first api.HostPort, count int) []api.Claim {
		return []api.Claim{{Ports: []api.Port{{Range: "game", HostPort: first, Count: count}}}}
	}
	strangers := api.NodeStatus{AgentStatus: api.AgentStatus{Strangers: api.PortSet{TCP: api.Spans{{First: 10, Last: 11}}, UDP: api.Spans{{First: 11, Last: 12}}}}}
	for _, c := range []struct {
		name   string
		usage  usage
		status api.NodeStatus
		want   int
	}{
		{"the scheduler counts Pods itself", usage{counted: block(10, 4)}, api.NodeStatus{}, 10},
		{"other claims and reservations are taken off", usage{others: block(10, 4), reservations: []api.Reservation{{HostPort: 13}, {HostPort: 19}}}, api.NodeStatus{}, 5},
		{"strangers are taken off", usage{}, strangers, 7},
		{"a number is not counted twice", usage{counted: block(10, 2)}, strangers, 9},
		{"a draining node has no room", usage{counted: block(10, 4)}, api.NodeStatus{Draining: true}, 4},
	} {
		if got := fmt.Sprint(c.usage.capacity(api.Node{Status: c.status}, rs, func(string) bool { return false })); got != fmt.Sprintf("map[range.berth.dev/game:%d]", c.want) {
			t.Errorf("%s: %s", c.name, got)
		}
	}
}
