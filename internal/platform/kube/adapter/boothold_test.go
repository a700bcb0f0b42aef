package adapter

import (
	"fmt"
	"strings"
	"testing"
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
