//go:build e2e && linux

package install_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func writeTree(t testing.TB, files map[string]string) (dir string) {
	dir = t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// inFolder runs a program with no variables, and returns what it prints whatever its status.
func inFolder(dir string, input []byte, program string, args ...string) ([]byte, error) {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env, cmd.Stdin = dir, []string{"HOME=" + dir}, bytes.NewReader(input)
	return cmd.Output()
}

// planned returns a line for each port that berth plan finds, in order.
func planned(t *testing.T, dir string, input []byte, arguments ...string) (lines []string) {
	out, _ := inFolder(dir, input, lab.Build(t, "./cmd/berth"), append([]string{"plan", "-o", "json"}, arguments...)...) // a manifest may have errors
	var report struct {
		Workloads []struct {
			Name  string
			Ports []api.Port
		}
	}
	if err := json.Unmarshal(out, &report); err != nil {
		t.Fatalf("%s: %v", out, err)
	}
	for _, w := range report.Workloads {
		for _, p := range w.Ports {
			for i := range p.Size() {
				host := int(p.HostPort) + min(int(p.HostPort), 1)*i
				lines = append(lines, fmt.Sprintf("%s %s %s %v:%d to %d %v", w.Name, p.Protocol, p.Policy, p.HostAddress, host, int(p.TargetPort)+i, p.Allow))
			}
		}
	}
	slices.Sort(lines)
	return slices.Compact(lines)
}

// agree plans some arguments, and what a tool makes of it. It returns how many ports that has, or -1 if the tool refuses.
func agree(t *testing.T, dir, arguments, tool string, args ...string) int {
	t.Helper()
	built, err := inFolder(dir, nil, lab.Peer(t, tool), args...)
	if err != nil {
		return -1
	}
	got, want := planned(t, dir, nil, strings.Fields(arguments)...), planned(t, dir, built, "-")
	if !slices.Equal(got, want) {
		t.Errorf("%s: plan has\n%s\nand %s has\n%s\nin\n%s", dir+" "+arguments, strings.Join(got, "\n"), tool, strings.Join(want, "\n"), built)
	}
	return len(want)
}

func pick(r *rand.Rand, choices ...string) string { return choices[r.IntN(len(choices))] }

func deployment(name, port string) string {
	return fmt.Sprintf("---\napiVersion: apps/v1\nkind: Deployment\nmetadata: {name: %s}\nspec: {template: {spec: {containers: [{name: c, image: x, ports: [%s]}]}}}\n", name, port)
}

// overlays returns a base of some Deployments, and two overlays on top of it.
func overlays(r *rand.Rand, deployments int) map[string]string {
	files := map[string]string{"base/kustomization.yaml": "resources: [all.yaml]"}
	for i := range deployments {
		files["base/all.yaml"] += deployment(fmt.Sprint("w", i), fmt.Sprintf("{name: p, containerPort: 80, hostPort: %d}", 7000+i))
	}
	for _, layer := range [][2]string{{"middle", "base"}, {"top", "middle"}} {
		target, number := fmt.Sprint("w", r.IntN(deployments)), fmt.Sprint(9000+r.IntN(100))
		files[layer[0]+"/p.yaml"] = deployment(target, pick(r, "{containerPort: 80, hostPort: "+number+"}", "{containerPort: 80, hostPort: null}", "{containerPort: 81, protocol: UDP, hostPort: "+number+"}", "{containerPort: 80, $patch: delete}"))
		files[layer[0]+"/part/kustomization.yaml"] = "{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component, patches: [{path: ../p.yaml}]}"
		files[layer[0]+"/kustomization.yaml"] = "resources: [../" + layer[1] + "]\n" + pick(r, "", "namePrefix: a-\n", "nameSuffix: -b\n", "namespace: n1\n") + pick(r,
			"patches: [{path: p.yaml}]", "patchesStrategicMerge: [p.yaml]", "components: [part]", "commonAnnotations: {ports.berth.dev/extra: target="+number+"}",
			`patches: [{target: {kind: Deployment}, patch: '[{"op": "add", "path": "/spec/template/spec/hostNetwork", "value": false}, {"op": "add", "path": "/spec/template/spec/containers/0/ports/-", "value": {"containerPort": `+number+`}}]'}]`,
			"configMapGenerator: [{name: c-"+layer[0]+", literals: [port="+number+"]}]\nreplacements: [{source: {name: c-"+layer[0]+", fieldPath: data.port}, targets: [{select: {name: "+target+"}, fieldPaths: [spec.template.spec.containers.0.ports.0.hostPort]}]}]")
	}
	return files
}

// project returns a Compose project with an override, an include and a base.
func project(r *rand.Rand) map[string]string {
	ports := func(tags ...string) string {
		n := 7000 + 10*r.IntN(4)
		return pick(r, tags...) + pick(r, fmt.Sprintf("['%d:80']", n), fmt.Sprintf("['127.0.0.1:%d:80', '%d:53/udp']", n, n+1), fmt.Sprintf("['%d-%d:90-91']", n, n+1),
			"['${PORT}:81']", "['${ABSENT:-7090}:82']", fmt.Sprintf("[{target: 80, published: '%d'}]", n), "['83']")
	}
	override := func() string {
		return pick(r, "{ports: "+ports("", "!override ")+"}", "{ports: !reset []}", "!reset null", "!override {image: y, ports: "+ports("")+"}",
			"{labels: [berth.allow=10.0.0.0/8], profiles: [p]}", "{expose: ['99']}", "{extends: {file: lib/base.yaml, service: second}}")
	}
	files := map[string]string{
		".env":          "PORT=7050\n",
		"lib/base.yaml": "services:\n  first: {image: x, ports: " + ports("") + "}\n  second: {extends: first, ports: " + ports("", "!override ") + "}",
		"sub/more.yaml": "services:\n  included: {image: x, ports: ['${OWN}:84', '${PORT}:85']}",
		"sub/.env":      "OWN=7060\nPORT=7061",
	}
	names := [][2]string{{"compose.yaml", "compose.override.yaml"}, {"docker-compose.yml", "docker-compose.override.yml"}, {"a.compose.yaml", "b.compose.yaml"}}[r.IntN(3)]
	if names[0] == "a.compose.yaml" {
		files[".env"] += "COMPOSE_FILE=" + names[0] + ":" + names[1]
	}
	files[names[0]] = pick(r, "", "include: [sub/more.yaml]\n") + "services:\n  a: {image: x, ports: " + ports("") + "}\n  b: {image: x, extends: " +
		pick(r, "a", "{file: lib/base.yaml, service: first}", "{file: lib/base.yaml, service: second}") + ", ports: " + ports("", "!override ") + "}"
	files[names[1]] = "services:\n  a: " + override() + "\n  b: " + override()
	files["first"], files["second"] = names[0], names[1]
	return files
}

func TestPlanBuildsWhatTheToolsBuild(t *testing.T) {
	t.Parallel()
	const rounds = 60
	kustomize := []string{"kustomize", "--load-restrictor", "LoadRestrictionsNone"}
	compose := []string{"--profile", "*", "config"}
	compared := map[string]int{}
	count := func(kind string, ports int) {
		if ports > 0 {
			compared[kind]++
		}
	}
	for seed := range uint64(rounds) {
		r := rand.New(rand.NewPCG(seed, 1))
		count("overlays", agree(t, filepath.Join(writeTree(t, overlays(r, 3)), "top"), "kustomization.yaml", "kubectl", kustomize...))
		files := project(r)
		dir, first, second := writeTree(t, files), files["first"], files["second"]
		count("projects", agree(t, dir, ". --exclude lib --exclude sub", "docker-compose", compose...))
		if seed%4 == 0 {
			count("named", agree(t, dir, first+" "+second, "docker-compose", append([]string{"-f", first, "-f", second}, compose...)...))
		}
	}
	if compared["overlays"] < rounds*2/3 || compared["projects"] < rounds*2/3 || compared["named"] < rounds/8 {
		t.Errorf("the tools took too few: %v", compared)
	}

	t.Run("the corpus", func(t *testing.T) {
		_ = filepath.WalkDir(lab.Shared(t, "cases"), func(path string, _ fs.DirEntry, _ error) error {
			if dir, name := filepath.Split(path); name == "kustomization.yaml" {
				count("cases", agree(t, dir, name, "kubectl", kustomize...))
			} else if name == "compose.yaml" && !strings.Contains(dir, "unset") { // Compose would take that variable as empty
				if _, err := os.Stat(dir + "compose.override.yaml"); err == nil {
					name += " compose.override.yaml" // else the file is also planned without it
				}
				count("cases", agree(t, dir, name, "docker-compose", compose...))
			}
			return nil
		})
		for _, kind := range []string{"agones", "kubernetes", "rollouts"} {
			paths, _ := filepath.Glob(lab.Shared(t, "corpus/"+kind) + "/*.y*ml") // the pattern is valid
			for _, path := range paths {
				dir := writeTree(t, map[string]string{"kustomization.yaml": "namePrefix: a-\nresources: [" + path + "]"})
				count("corpus", agree(t, dir, "kustomization.yaml", "kubectl", kustomize...))
			}
		}
		if compared["cases"] < 5 || compared["corpus"] < 20 {
			t.Errorf("too few were compared: %v", compared)
		}
	})
	t.Log(compared)
}

// BenchmarkTargetPlanKustomize times berth plan against kubectl kustomize, both as programs, on two
// overlays over one file of Deployments. Each is the least of five runs. The target is a ratio of at most 1.5.
func BenchmarkTargetPlanKustomize(b *testing.B) {
	for _, deployments := range []int{10, 100, 1000} {
		b.Run(fmt.Sprint(deployments), func(b *testing.B) {
			files := overlays(rand.New(rand.NewPCG(1, 1)), deployments)
			files["middle/kustomization.yaml"] = "resources: [../base]\npatches: [{path: p.yaml}]"
			files["top/kustomization.yaml"] = "resources: [../middle]\nnamePrefix: a-"
			dir := writeTree(b, files)
			least := func(program string, args ...string) time.Duration {
				took := time.Hour
				for range 5 {
					began := time.Now()
					if _, err := inFolder(dir, nil, program, args...); err != nil {
						b.Fatal(err)
					}
					took = min(took, time.Since(began))
				}
				return took
			}
			for b.Loop() {
				berth, kubectl := least(lab.Build(b, "./cmd/berth"), "plan", "top/kustomization.yaml"), least(lab.Peer(b, "kubectl"), "kustomize", "top")
				b.ReportMetric(berth.Seconds()*1000, "plan-ms")
				b.ReportMetric(float64(berth)/float64(kubectl), "x-kubectl")
			}
		})
	}
}
