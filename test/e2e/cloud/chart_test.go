//go:build e2e && linux

package cloud_test

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/internal/testkit/lab"
)

func TestTheChartsArgumentsRunIt(t *testing.T) {
	t.Parallel()
	s := newSite(t, startGoogle)
	render := func(values string) (string, error) {
		cmd := exec.Command(lab.Peer(t, "helm"), "template", filepath.Join(lab.Root(t), "deploy/helm/berth"), "-f", "-")
		cmd.Stdin = strings.NewReader("tokens: {existingSecret: mine}\ntls: {existingSecret: mine}\n" + values)
		return s.OutputCmd(cmd)
	}
	if out, err := render(""); err != nil || strings.Contains(out, "berth-cloud") {
		t.Errorf("by default it must be left out: %v", err)
	}
	if _, err := render("cloud: {args: [azure]}"); err == nil {
		t.Error("it takes any cloud")
	}
	args, _ := json.Marshal(append(s.args(), "--cluster=prod"))
	out, err := render("cloud: {serviceAccountAnnotations: {role: berth}, credentialsSecret: keys, env: [{name: A, value: b}], args: " + string(args) + "}")
	must(t, err)
	parts := strings.Split(out, "# Source: berth/templates/cloud.yaml")
	must(t, has(parts[1], "role: berth"))
	var deployment appsv1.Deployment
	text, _, _ := strings.Cut(parts[2], "\n---")
	must(t, yaml.UnmarshalStrict([]byte(text), &deployment))
	pod := deployment.Spec.Template.Spec
	container := pod.Containers[0]
	if len(container.Env) != 4 || len(container.VolumeMounts) != 2 || pod.Volumes[1].Secret.SecretName != "keys" || strings.Contains(text, "admin") {
		t.Errorf("the Deployment is:\n%s", text)
	}
	s.Start(lab.Build(t, "./cmd/"+container.Command[0]), append(container.Args, "--token-file", s.dir+"/token")...).Await("in step with")
	must(t, s.differs(tools("10.1.0.0/24")))
}
