//go:build e2e && linux

package kube_test

import (
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

const fleet = `
apiVersion: agones.dev/v1
kind: Fleet
metadata: {name: arenas}
spec:
  template:
    spec:
      ports: [{name: game, range: game, containerPort: 7654}]
      template:
        spec:
          containers: [{name: arena, image: none}]
`

// allocated is what Agones's controller, which does not run here, would write.
const allocated = `
status:
  state: Scheduled
  nodeName: n1
  address: 203.0.113.1
  ports: [{name: default, port: 7042}, {name: tool1, port: 7101}, {name: tool2, port: 7150}, {name: tool3, port: 7199}]
`

func (s *site) testAgones(t *testing.T, in inputs) {
	s.installCRDs(t, in, "agones-crds.yaml")
	manifest, namespace := in.manifest(t, "gameserver.yaml"), "agones-"+in.name
	s.addNamespace(t, namespace, optedIn())
	create := "kubectl -n " + namespace + " create -f -"
	_, err := s.try(t, strings.Replace(manifest, "range: game", "range: gmae", 1), create)
	refused(t, err, `port "default": there is no range "gmae"; namespace `+namespace+` may use: game, tools`)
	_, err = s.try(t, strings.Replace(fleet, "range: game", "range: life", 1), create)
	refused(t, err, `berth picks the numbers of range "life", not Agones`)
	_, err = s.try(t, strings.Replace(fleet, "range: game", "range: tools, portPolicy: Static, hostPort: 7050", 1), create)
	refused(t, err, `it names range "tools" (7100-7199), which does not have 7050/udp`)
	s.run(t, fleet+"---\n"+manifest, create)
	_, err = s.try(t, strings.Replace(fleet, "range: game", "range: gone", 1), "kubectl -n "+namespace+" replace -f -")
	refused(t, err, `there is no range "gone"`)

	patch := "kubectl -n " + namespace + " patch gameserver arena --type=merge --patch-file /dev/stdin"
	const held = "arena n1 7042/udp 7101/tcp 7150/tcp 7199/tcp"
	s.run(t, allocated, patch)
	s.awaitClaims(t, namespace, held)
	claim := s.claims(t, namespace)[0]
	must(t, equal(claim.ManagedBy, api.ManagedByAgones))
	must(t, equal(claim.Ports[0].Range+" "+claim.Ports[1].Range, "game tools"))

	s.run(t, "status: {state: Allocated}", patch)
	s.awaitEndpoints(t, "arena."+namespace, "default 10.0.0.1:7042/udp", "tool1 10.0.0.1:7101/tcp", "tool2 10.0.0.1:7150/tcp", "tool3 10.0.0.1:7199/tcp")
	s.run(t, "status: {state: Unhealthy}", patch)
	s.awaitClaims(t, namespace, held)
	s.run(t, "status: {ports: [{name: default, port: 9000}]}", patch)
	s.awaitEvent(t, namespace, "arena", "9000 is in none of Berth's ranges")
	s.run(t, "", "kubectl -n "+namespace+" delete gameserver arena")
	s.awaitClaims(t, namespace)
}

// agonesController has the variables that Agones's chart gives its controller.
const agonesController = `
apiVersion: v1
kind: Pod
metadata: {name: agones-controller, labels: {agones.dev/role: controller}}
spec:
  containers:
    - name: controller
      image: none
      env:
        - {name: MIN_PORT, value: "15000"}
        - {name: MAX_PORT, value: "15999"}
        - {name: ADDITIONAL_PORT_RANGES, value: '{"game":[7000,7099],"tools":[7100,7199],"voice":[7350,7399]}'}
`

func (s *site) testAgonesDiffers(t *testing.T) {
	s.applyRange(t, "voice", "ports: 7300-7399, managedBy: agones", "Applied")
	s.run(t, agonesController, "kubectl -n default create -f -")
	s.setStatus(t, newPod("default", "agones-controller"), "10.244.0.9", corev1.ConditionTrue)
	const difference = `range "voice" is 7350-7399 in the running Agones, and 7300-7399 in Berth`
	s.awaitVerdict(t, "voice", "AgonesDiffers:"+difference)
	lab.Eventually(t, "doctor to tell", func() error {
		out, _ := s.Output(s.program, "doctor", "--token-file", filepath.Join(s.dir, "admin.token")) // it fails with a finding
		return contains(out, difference)
	})
	s.applyRange(t, "voice", "ports: 7350-7399, managedBy: agones", "Applied")
	s.run(t, "", "kubectl -n default delete pod agones-controller --force")
	s.run(t, "", "kubectl delete portrange voice")
}
