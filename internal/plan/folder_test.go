package plan

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

type files = map[string]string

type folderCase struct {
	files files
	want  string
}

func runFolders(t *testing.T, cases map[string]folderCase) {
	t.Helper()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			if got := strings.Join(planFolder(t, c.files), "; "); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

// planFolder plans a folder of files.
func planFolder(t *testing.T, files files) []string {
	t.Helper()
	return placesOf(command{files: files, words: "."}.report(t))
}

// enterFolder makes a new folder of files the working directory.
func enterFolder(t *testing.T, files files) {
	t.Helper()
	t.Chdir(t.TempDir())
	for name, text := range files {
		if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

// placesOf returns a line for each workload, finding and note.
func placesOf(report Report) (lines []string) {
	for _, w := range report.Workloads {
		lines = append(lines, fmt.Sprintf("%s %s %s", w.Source, w.Name, w.Ports[0].HostPorts()))
	}
	for _, f := range slices.Concat(report.Findings, report.Notes) {
		lines = append(lines, fmt.Sprintf("%s %s", f.Source, f.Code))
	}
	return lines
}

// deployment has the Pod's spec on line 4.
func deployment(spec string) string {
	return "kind: Deployment\nmetadata: {name: web}\nspec:\n  template: {spec: {" + spec + "}}\n"
}

func TestAFolderHidesNoHostPort(t *testing.T) {
	runFolders(t, map[string]folderCase{
		"Flux's patch": {files{"a.yaml": "apiVersion: kustomize.toolkit.fluxcd.io/v1\nkind: Kustomization\nspec: {patches: [{patch: 'hostNetwork: true'}]}"}, "a.yaml:3 not_read"},

		"ports beside the containers":   {files{"a.yaml": deployment("containers: [{name: c}], ports: [{hostPort: 9000}]")}, "a.yaml:4 unknown_kind"},
		"port for ports":                {files{"a.yaml": deployment("containers: [{name: c, port: [{hostPort: 9000}]}]")}, "a.yaml:4 unknown_kind"},
		"hostnetwork":                   {files{"a.yaml": deployment("hostnetwork: true, containers: [{name: c}]")}, "a.yaml:4 unknown_kind"},
		"a template with no spec":       {files{"a.yaml": "kind: Job\nspec:\n  template: {containers: [{ports: [{hostPort: 9000}]}]}"}, "a.yaml:3 unknown_kind"},
		"indented with no-break spaces": {files{"a.yaml": "kind: Pod\nspec:\n\u00a0\u00a0containers: []"}, "a.yaml:3 unreadable"},

		"an operator's hostNetwork":   {files{"a.yaml": "apiVersion: monitoring.coreos.com/v1\nkind: Prometheus\nspec: {hostNetwork: true}"}, "a.yaml:3 unknown_kind"},
		"which a policy only permits": {files{"a.yaml": "apiVersion: policy/v1beta1\nkind: PodSecurityPolicy\nspec: {hostNetwork: true}"}, ""},
		"a chart's switch":            {files{"a.yaml": "controller:\n  hostPort: {enabled: true}"}, "a.yaml:2 not_read"},
		"that is off":                 {files{"a.yaml": "controller:\n  hostPort: {enabled: false}\n  hostNetwork: false"}, ""},
		"a chart's values as text":    {files{"a.yaml": "apiVersion: argoproj.io/v1alpha1\nkind: Application\nspec: {source: {helm: {values: 'hostPort: 9000'}}}"}, "a.yaml:3 not_read"},
		"under any key":               {files{"a.yaml": "apiVersion: helm.cattle.io/v1\nkind: HelmChart\nspec: {valuesContent: \"a:\\n  hostPort: 9000\"}"}, "a.yaml:3 not_read"},
		"a chart":                     {files{"c/Chart.yaml": "name: c", "c/values.yaml": "# hostPort: 1\nport: 2", "c/templates/a.yaml": "x:\n  hostPort: {{ .Values.port }}"}, "c/templates/a.yaml:2 not_read; c skipped_template"},
		"a job with another suffix":   {files{"a.job": "# The shop.\n" + nomadPort(`port "p" { static = 7001 }`), "README": "Write:\n" + nomadPort(`port "p" {}`)}, "a.job:5 not_read"},

		"Compose's network named host": {files{"compose.yaml": "services: {a: {image: x, networks: [n], expose: [7001]}}\nnetworks: {n: {external: true, name: host}}"}, "compose.yaml:1 a 7001"},
		"Marathon's publish":           {files{"a.json": `{"id": "a", "ports": [], "container": {"docker": {"parameters": [{"key": "publish", "value": "9000:80"}]}}}`}, "a.json:1 not_read"},
		"Nomad's reserved_ports":       {files{"a.nomad": nomadPort(`reserved_ports "p" { static = 7001 }`)}, "a.nomad:2 j/g 7001"},
		"a misspelled meta key": {files{"a.nomad": strings.Replace(nomadPort(`port "p" { static = 7001 }`), "network", "meta { berth_ports_p = \"range=game\" }\nnetwork", 1)},
			"a.nomad:2 j/g 7001; a.nomad:3 misplaced_option"},
		"try around a function that Berth lacks": {files{"a.nomad": nomadPort(`port "p" { static = try(yamldecode("a: 9000").a, 7001) }`)}, "a.nomad:4 unreadable"},
		"around one that Nomad lacks":            {files{"a.nomad": nomadPort(`port "p" { static = try(tonumber("7002"), 7001) }`)}, "a.nomad:4 unreadable"},
		"an extended service's real rival": {files{"compose.yaml": "services:\n  a: {image: x, ports: ['7001:1']}\n  b: {image: x, ports: ['7001:1']}", "test.yaml": "services: {a: {extends: {file: compose.yaml, service: a}}}"},
			"compose.yaml:2 a 7001; compose.yaml:3 b 7001; test.yaml:1 a 7001; compose.yaml:2 cannot_share_node; compose.yaml:3 cannot_share_node"},
		"a broken file with a manifest's name": {files{"compose.yaml": "include: [", "kustomization.yaml": "resources: [", "p.yaml": "- path: /spec/hostNetwork\n  value: ["},
			"compose.yaml:1 unreadable; kustomization.yaml:1 unreadable; p.yaml:2 unreadable"},
		"can around one":            {files{"a.nomad": nomadPort(`port "p" { static = can(file("a")) ? 9000 : 7001 }`)}, "a.nomad:4 unreadable"},
		"one in a branch not taken": {files{"a.nomad": nomadPort(`port "p" { static = true ? 7001 : file("a") }`)}, "a.nomad:2 j/g 7001"},
	})
}

// nomadPort has the port on line 4.
func nomadPort(port string) string {
	return "job \"j\" {\ngroup \"g\" {\nnetwork {\n" + port + "\n}\n}\n}\n"
}

func TestAnOrdinaryFolderDoesNotFail(t *testing.T) {
	runFolders(t, map[string]folderCase{
		"a service that is only extended": {files{
			"common.yaml": "services: {base: {image: x, ports: ['7001:80']}}", "compose.yaml": "services: {web: {extends: {file: common.yaml, service: base}}}"},
			"common.yaml:1 base 7001; compose.yaml:1 web 7001"},
		"an included file has its project's variables": {files{
			".env": "P=7003", "compose.yaml": "include: [db/compose.yaml]", "db/compose.yaml": "services:\n  db: {image: x, ports: ['${P}:80']}"},
			"db/compose.yaml:2 db 7003"},
		"also through another": {files{"a.yaml": "services: {a: {image: x, ports: ['7001:80']}}", "b.yaml": "services: {b: {extends: {file: a.yaml, service: a}}}", "c.yaml": "services: {c: {extends: {file: b.yaml, service: b}}}"},
			"a.yaml:1 a 7001; b.yaml:1 b 7001; c.yaml:1 c 7001"},
		"hostPort as a word": {files{
			"c.yaml": "kind: ConfigMap\ndata: {a: 'see /hostPort', b: 'hostPort: 10.0.0.1:7233', c: 'args: [--db.hostPort=a:1]'}",
			"a.yaml": "apiVersion: temporal.io/v1\nkind: Worker\nspec: {hostPort: 'frontend:7233'}",
			"b.yaml": "apiVersion: kyverno.io/v1\nkind: Policy\nspec: {pattern: {containerPort: '>1024'}}"}, ""},
		"and keeps its warnings": {files{"compose.yaml": "include: [db.yaml]", "db.yaml": "services:\n  db: {image: x, port: ['7003:80']}"}, "db.yaml:2 not_read"},
		"another program's files": {files{"tsconfig.json": "{\n// a comment\n\"importHelpers\": true,}", "app.yml": "version: @version@", "fr.json": "{\"a\": \"caf\xe9\"}"},
			"app.yml skipped_file; fr.json:1 skipped_file; tsconfig.json:3 skipped_file"},
		"but a broken manifest does": {files{"a.yaml": "kind: Pod\nspec: [", "b.yaml": "services:\n  a: [", "c.json": "{\"hostPort\": 1", "d.yaml": "k\x00"},
			"a.yaml:2 unreadable; b.yaml:2 unreadable; c.json:1 unreadable; d.yaml unreadable"},
		"as does a bad .env": {files{"compose.yaml": "services: {a: {image: x}}", ".env": "A=1\nB C=2"}, ".env:2 unreadable"},
	})
}
