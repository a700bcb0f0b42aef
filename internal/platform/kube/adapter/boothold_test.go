package adapter

import (
	"fmt"
	"strings"
	"testing"

	kevents "k8s.io/client-go/tools/events"
)

func TestOnlyPodsThatWouldBeOpenWaitForTheRules(t *testing.T) {
	w := newWorld(t)
	w.config.AgentRunDir = "/run/agent"
	for _, c := range []struct {
		annotations, spec, port string
		held                    bool
	}{
		{"ports.berth.dev/a: range=game", "", "", false},
		{"ports.berth.dev/a: range=game", "hostNetwork: true,", "", true},
		{"", "", "{containerPort: 80, hostPort: 7000}", true},
		{"", "", "{containerPort: 80, hostPort: 80}", false},
		{"", "volumes: [{name: berth-rules, hostPath: {path: /run/agent/rules-loaded}}],", "", false},
	} {
		once := admit(t, w.admitPod, fmt.Sprintf(`{metadata: {annotations: {%s: cache, %s}}, spec: {%s containers: [{name: c, resources: {}, ports: [%s]}]}}`,
			evictableVolumes, c.annotations, c.spec, c.port), "")
		for _, part := range []string{`"path":"/run/agent/rules-loaded"`, `"type":"File"`, rulesPath, `"cache,berth-rules"`} {
			if strings.Contains(once, part) != c.held {
				t.Errorf("%v, as to %s: %s", c, part, once)
			}
		}
		if twice := admit(t, w.admitPod, once, ""); twice != once {
			t.Errorf("the second call made %s of %s", twice, once)
		}
	}
}

func TestAHostPortIsHeldWhileTheRangesAreUnknown(t *testing.T) {
	w := newWorld(t)
	w.config.AgentRunDir, w.mirror = "/run/agent", newMirror("c1")
	pod := parsePod(t, admit(t, w.admitPod, `{metadata: {}, spec: {containers: [{name: c, resources: {}, ports: [{containerPort: 80, hostPort: 7000}]}]}}`, ""))
	if len(pod.Spec.Volumes) != 2 {
		t.Errorf("its volumes are %v", pod.Spec.Volumes)
	}
}

func TestAPodThatIsOlderThanItsHoldIsToldOf(t *testing.T) {
	const plain = `{metadata: {name: plain, namespace: games, uid: plain}, spec: {nodeName: n1, containers: [{name: c, resources: {}, ports: [{containerPort: 80, hostPort: 7000}]}]}}`
	for _, held := range []bool{false, true} {
		w, events := newWorld(t), kevents.NewFakeRecorder(10)
		w.config.AgentRunDir, w.events = "/run/agent", events
		pod := parsePod(t, plain)
		if held {
			pod = parsePod(t, admit(t, w.admitPod, plain, ""))
		}
		w.put(trimPod(pod), w.cached, w.stored)
		w.reconcile(pod)
		if told := len(events.Events) > 0 && strings.Contains(<-events.Events, "OpenAtBoot"); told == held {
			t.Errorf("held: %t, told: %t", held, told)
		}
	}
}
