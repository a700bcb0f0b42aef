//go:build e2e && linux

package kube_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/internal/testkit/lab"
)

// inputs are where a test's CRDs and manifests come from.
type inputs struct {
	// name ends the names of the test's namespaces.
	name string
	// rollout is the name, and the label app, of the one in rollout.yaml.
	rollout string
	path    func(t *testing.T, sharedDir, file string) string
}

func ownInputs() inputs {
	return inputs{"own", "shop", func(t *testing.T, _, file string) string {
		return filepath.Join(lab.Root(t), "test", "e2e", "kube", "testdata", file)
	}}
}

// stockInputs skips a test where the shared files are absent.
func stockInputs() inputs {
	return inputs{"stock", "bug-demo", func(t *testing.T, dir, file string) string { return lab.Shared(t, dir+"/"+file) }}
}

func (in inputs) manifest(t *testing.T, file string) string {
	text, err := os.ReadFile(in.path(t, "cases", file))
	must(t, err)
	return string(text)
}

// installCRDs puts a file's CRDs in place of all others.
func (s *site) installCRDs(t *testing.T, in inputs, file string) {
	file = in.path(t, "corpus/crds", file)
	s.run(t, "", "kubectl delete crd --field-selector metadata.name!=portranges.berth.dev")
	s.run(t, "", "kubectl apply --server-side -f "+file)
	lab.Eventually(t, "the CRDs to be served", func() error {
		_, err := s.try(t, "", "kubectl wait --for=condition=Established crd --all") // fails while one has no status
		return err
	})
}

// templatePod makes a Pod from a Rollout's template, as the Rollouts controller would.
func (s *site) templatePod(t *testing.T, namespace, rollout string) *corev1.Pod {
	var template corev1.PodTemplateSpec
	must(t, json.Unmarshal([]byte(s.run(t, "", "kubectl -n "+namespace+" get rollout "+rollout+" -o jsonpath={.spec.template}")), &template))
	template.Namespace, template.GenerateName = namespace, rollout+"-"
	return s.schedule(t, &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec})
}

func portNames(pod *corev1.Pod) string {
	var names []string
	for _, p := range pod.Spec.Containers[0].Ports {
		names = append(names, p.Name)
	}
	return strings.Join(names, " ")
}

const bothNames = `
apiVersion: v1
kind: Service
metadata: {name: both}
spec:
  selector: {app: %s}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: metrics, port: 9090, targetPort: metrics}
`

func (s *site) testAliases(t *testing.T, in inputs) {
	s.installCRDs(t, in, "rollout-crd.yaml")
	t.Run("the webhook folds it", func(t *testing.T) { s.testRollout(t, in) })
	t.Run("the post-renderer folds a chart", func(t *testing.T) { s.testPostRenderer(t, in) })
}

func (s *site) testRollout(t *testing.T, in inputs) {
	manifest, namespace := in.manifest(t, "rollout.yaml"), "rollouts-"+in.name
	s.addNamespace(t, namespace, optedIn())
	_, err := s.try(t, manifest, "kubectl -n default apply -f -")
	refused(t, err, "Duplicate value")

	s.run(t, manifest+"\n---"+fmt.Sprintf(bothNames, in.rollout), "kubectl -n "+namespace+" apply -f -")
	s.setStatus(t, s.templatePod(t, namespace, in.rollout), "10.244.0.8", corev1.ConditionTrue)
	lab.Eventually(t, "the Service to resolve both names", func() error {
		ports := s.run(t, "", "kubectl -n "+namespace+" get endpointslices -o jsonpath={.items[*].ports[*].port}")
		return equal(ports, "8080 8080")
	})

	without, _, _ := strings.Cut(manifest, "        - name: metrics")
	for _, step := range []struct{ command, input, names string }{
		{"apply -f -", manifest + "        - {name: admin, containerPort: 8080}\n", "http metrics admin"},
		{"apply -f -", strings.Replace(manifest, "name: metrics", "name: stats", 1), "http stats"},
		{"patch rollout " + in.rollout + ` --type=json -p [{"op":"replace","path":"/spec/template/spec/containers/0/image","value":"new"}]`, "", "http stats"},
		{"apply -f -", without, "http"},
		{"replace -f -", manifest, "http metrics"},
		{"replace -f -", without, "http"},
	} {
		s.run(t, step.input, "kubectl -n "+namespace+" "+step.command)
		must(t, equal(portNames(s.templatePod(t, namespace, in.rollout)), step.names))
	}
}

func (s *site) testPostRenderer(t *testing.T, in inputs) {
	manifest, namespace := in.manifest(t, "rollout.yaml"), "helm-"+in.name
	s.addNamespace(t, namespace, optedIn())
	s.write(t, "demo/Chart.yaml", "{apiVersion: v2, name: demo, version: 1.0.0}")
	s.write(t, "demo/templates/rollout.yaml", strings.Replace(manifest, "        - name: metrics", "{{- if .Values.alias }}\n        - name: {{ .Values.alias }}", 1)+"{{- end }}\n")
	s.Env = append(s.Env, "PATH="+filepath.Dir(s.program)+":"+os.Getenv("PATH"))
	s.run(t, "", "helm plugin install "+chartDir(t)+"-fold")
	defer s.run(t, "", "helm plugin uninstall berth-fold")

	chart := filepath.Join(s.dir, "demo")
	_, err := s.try(t, "", "helm -n "+namespace+" install unfolded --set alias=metrics "+chart)
	refused(t, err, "duplicate entries")
	for _, alias := range []string{"metrics", "stats", ""} {
		s.run(t, "", "helm -n "+namespace+" upgrade --install demo --post-renderer berth-fold --set alias="+alias+" "+chart)
		must(t, equal(portNames(s.templatePod(t, namespace, in.rollout)), strings.TrimSpace("http "+alias)))
	}

	// The way that needs no Berth: the patch in docs/rollouts.md.
	s.run(t, "", "kubectl patch crd rollouts.argoproj.io --type=json --patch-file "+filepath.Join(lab.Root(t), "deploy", "rollout-crd-patch.yaml"))
	lab.Eventually(t, "the patched CRD to take the Rollout", func() error {
		_, err := s.try(t, manifest, "kubectl -n default apply --server-side -f -")
		return err
	})
}

// testRolloutsInAnOutage runs while berth-kube is down.
func (s *site) testRolloutsInAnOutage(t *testing.T, namespace string) {
	twoNames, apply := ownInputs().manifest(t, "rollout.yaml"), "kubectl -n "+namespace+" apply -f -"
	oneName, _, _ := strings.Cut(twoNames, "        - name: metrics")
	s.run(t, oneName, apply)
	s.run(t, oneName+"        - {name: voice, containerPort: 8080, protocol: UDP}\n", apply)
	_, err := s.try(t, twoNames, apply)
	refused(t, err, `failed calling webhook "rollouts.berth.dev"`)
}
