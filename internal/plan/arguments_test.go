package plan

import (
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/internal/manifest"
)

// command is a plan of some files. Its words are paths, -GLOB to exclude, and NAME=VALUE for the environment.
type command struct {
	files       files
	words, want string
}

func (c command) report(t *testing.T) Report {
	t.Helper()
	enterFolder(t, c.files)
	var paths, exclude, environ []string
	for word := range strings.FieldsSeq(c.words) {
		if glob, is := strings.CutPrefix(word, "-"); is {
			exclude = append(exclude, glob)
		} else if strings.Contains(word, "=") {
			environ = append(environ, word)
		} else {
			paths = append(paths, word)
		}
	}
	reader, err := manifest.NewReader(manifest.Options{Environ: environ})
	if err != nil {
		t.Fatal(err)
	}
	return Make(rangesOf(t, testRanges), Gather(reader, paths, exclude, nil))
}

func runCommands(t *testing.T, cases map[string]command) {
	t.Helper()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			if got := strings.Join(placesOf(c.report(t)), "; "); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

// shop is a Compose file with its service on line 2.
func shop(rest string) string { return "services:\n  shop: {" + rest + "}\n" }

func shopOn(port string) string { return shop("image: x, ports: ['" + port + ":1']") }

func TestNamedComposeFiles(t *testing.T) {
	hiding := files{"compose.yaml": shopOn("9000"), "compose.override.yaml": shop("ports: !reset []"), "compose.live.yaml": shop("init: true")}
	adding := files{"compose.yaml": shopOn("7001"), "compose.override.yaml": shop("ports: ['9000:2']")}
	const open = "compose.yaml:2 shop 9000; compose.yaml:2 unguarded_port"
	runCommands(t, map[string]command{
		"no override hides a port":    {hiding, "compose.yaml", open},
		"nor with two files":          {hiding, "compose.yaml compose.live.yaml", open},
		"unless it is named":          {hiding, "compose.yaml compose.override.yaml", ""},
		"an excluded override":        {hiding, ". -*.override.yaml", open},
		"a file beside its folder":    {hiding, ". compose.yaml", open},
		"an override still adds":      {adding, "compose.yaml", "compose.yaml:2 shop 7001; compose.override.yaml:2 unguarded_port"},
		"unless it is excluded":       {adding, "compose.yaml -compose.override.yaml", "compose.yaml:2 shop 7001"},
		"an excluded folder's file":   {files{".env": "COMPOSE_FILE=a.yml:dev/b.yml", "a.yml": shopOn("7001"), "dev/b.yml": shop("ports: !reset []")}, ". -dev", "a.yml:2 shop 7001"},
		"whole files stay apart":      {files{"a.yml": shopOn("7001"), "b.yml": shopOn("7002")}, "a.yml b.yml", "a.yml:2 shop 7001; b.yml:2 shop 7002"},
		"a tag makes a fragment":      {files{"a.yml": shopOn("9000"), "b.yml": shop("image: y, ports: !override ['7002:1']")}, "a.yml b.yml", "a.yml:2 shop 7002"},
		"a project counts only once":  {files{"compose.yaml": shopOn("7001")}, ". compose.yaml ./", "compose.yaml:2 shop 7001"},
		"a fragment with its mistake": {files{"a.yml": shopOn("7001"), "b.yml": shop("expose: [x]")}, "a.yml b.yml", "b.yml:2 unreadable"},
	})
}

func TestComposeFragments(t *testing.T) {
	over := func(port, name, fragment string) files {
		return files{"compose.yaml": shopOn(port), name: shop(fragment)}
	}
	copies, label := over("7001", "live.yml", "scale: 2"), over("8000", "live.yml", "labels: [berth.allow=any]")
	global := over("127.0.0.1:7001", "live.yml", "deploy: {mode: global}")
	const plain, merged = "compose.yaml:2 shop 7001", "compose.yaml live.yml"
	runCommands(t, map[string]command{
		"copies are merged":    {copies, merged, plain + "; compose.yaml:2 cannot_share_node"},
		"a label is":           {label, merged, "compose.yaml:2 shop 8000; compose.yaml:2 sources_not_permitted"},
		"a sign of Swarm is":   {global, merged, plain + "; compose.yaml:2 misplaced_option"},
		"and a stack's name":   {over("127.0.0.1:7001", "stack.yml", "init: true"), "compose.yaml stack.yml", plain + "; compose.yaml:2 misplaced_option"},
		"copies in a folder":   {copies, ".", plain + "; live.yml:1 not_read"},
		"a label in a folder":  {label, ".", "compose.yaml:2 shop 8000; live.yml:1 not_read"},
		"Swarm in a folder":    {global, ".", plain + "; live.yml:1 not_read"},
		"over any name":        {files{"base.yml": shopOn("7001"), "live.yml": shop("scale: 2")}, ".", "base.yml:2 shop 7001; live.yml:1 not_read"},
		"named by itself":      {copies, "live.yml", "live.yml:1 not_read"},
		"also named":           {copies, ". " + merged, plain + "; compose.yaml:2 cannot_share_node"},
		"no change is silent":  {over("7001", "live.yml", "labels: [team=a], deploy: {replicas: 1}"), ".", plain},
		"as are further ports": {over("7001", "live.yml", "ports: ['7005:2']"), ".", plain + "; live.yml:2 shop 7005"},
		"and a foreign file":   {over("7001", "values.yml", "expose: true"), ".", plain},
	})
}

func TestAnArgumentRemovesNoFinding(t *testing.T) {
	patch := strings.Replace(web, "7001", "7002", 1)
	overlay := files{"live/web.yaml": strings.Replace(web, "7001", "9000", 1), "live/kustomization.yaml": "resources: [web.yaml]",
		"next/kustomization.yaml": "resources: [../live]\npatches: [{path: p.yaml}]", "next/p.yaml": patch}
	const include = "include: [part/compose.yaml]"
	runCommands(t, map[string]command{
		"a base":        {overlay, "live next", "live/web.yaml:1 web 9000; live/web.yaml:1 web 7002; live/web.yaml:9 unguarded_port"},
		"within a tree": {overlay, ". live", "live/web.yaml:1 web 7002; live/web.yaml:1 web 9000; live/web.yaml:9 unguarded_port"},
		"a base's file": {overlay, "next live/web.yaml", "live/web.yaml:1 web 9000; live/web.yaml:1 web 7002; live/web.yaml:9 unguarded_port"},
		"a file twice":  {files{"a/web.yaml": web}, ". a a/web.yaml", "a/web.yaml:1 web 7001"},
		"an included project's override": {files{"compose.yaml": include, "part/compose.yaml": shopOn("7001"), "part/compose.override.yaml": shop("ports: ['9000:2']")}, ". part",
			"part/compose.yaml:2 shop 7001; part/compose.yaml:2 shop 7001; part/compose.override.yaml:2 unguarded_port"},
		"and its variables": {files{"compose.yaml": include, ".env": "N=7001", "part/compose.yaml": shopOn("$N"), "part/.env": "N=9000"}, ". part",
			"part/compose.yaml:2 shop 7001; part/compose.yaml:2 shop 9000; part/compose.yaml:2 unguarded_port"},
	})
}

func TestComposesFilesOfVariables(t *testing.T) {
	several := files{"compose.yaml": shopOn("${N:-7001}"), ".env": "N=7002", "one": "N=7003", "two": "N=7004", "none": ""}
	runCommands(t, map[string]command{
		"beside the first file":   {files{".env": "COMPOSE_FILE=d/a.yml", "d/.env": "N=7002", "d/a.yml": shopOn("${N:-7001}")}, ".", "d/a.yml:2 shop 7002"},
		"after the folder's":      {files{".env": "COMPOSE_FILE=d/a.yml\nN=7003", "d/.env": "N=7002", "d/a.yml": shopOn("$N")}, ".", "d/a.yml:2 shop 7003"},
		"the last that is listed": {several, ". COMPOSE_ENV_FILES=one,two", "compose.yaml:2 shop 7004"},
		"in place of .env":        {several, ". COMPOSE_ENV_FILES=none", "compose.yaml:2 shop 7001"},
		"which must exist":        {several, ". COMPOSE_ENV_FILES=gone", "gone unreadable"},
		"none at all":             {several, ". COMPOSE_DISABLE_ENV_FILE=true", "compose.yaml:2 shop 7001"},
	})
}

func TestTextThatShowsAHostPort(t *testing.T) {
	object := func(spec string) files {
		return files{"a.yaml": "apiVersion: x.example/v1\nkind: Release\nspec: " + spec}
	}
	const warned = "a.yaml:3 not_read"
	runFolders(t, map[string]folderCase{
		"a chart's template":  {files{"c/Chart.yaml": "name: c", "c/templates/s.yaml": "name: {{ .a }}-b\ntype: NodePort"}, "c/templates/s.yaml:2 not_read; c skipped_template"},
		"its values":          {files{"c/Chart.yaml": "name: c", "c/values.yaml": "gate: {serviceType: 'NodePort'}"}, "c/values.yaml:1 not_read; c skipped_template"},
		"but not a condition": {files{"c/Chart.yaml": "name: c", "c/values.yaml": "type: ClusterIP # or type: NodePort\nnodePorts: {a: ''}\nexternalIPs: []", "c/templates/s.yaml": `{{ if eq .type "NodePort" }}`}, "c skipped_template"},
		"a template":          {files{"s.yaml.j2": "spec:\n  type: NodePort"}, "s.yaml.j2:2 not_read"},
		"a release's values":  {object("{values: {gate: {type: NodePort}}}"), warned},
		"its numbers":         {object("{values: {nodePorts: {web: 30001}}}"), "a.yaml:3 unknown_kind"},
		"a schema":            {object("{properties: {hostPort: {type: integer, maximum: 65535}}}"), ""},
		"values in a string":  {object(`{values: "gate:\n  hostPort:\n    enabled: true"}`), warned},
		"a parameter":         {object("{parameters: [{name: gate.hostPort, value: '9000'}]}"), warned},
		"for the network":     {object("{parameters: [{name: gate.hostNetwork, value: 'true'}]}"), warned},
		"that is off":         {object("{parameters: [{name: gate.hostNetwork, value: 'false'}, {name: gate.type, value: LoadBalancer}]}"), ""},
		"Compose in a string": {object(`{file: "services:\n  a:\n    ports:\n    - 9000:80"}`), warned},
		"external addresses":  {files{"a.yaml": "apiVersion: v1\nkind: Service\nspec: {externalIPs: [192.0.2.9], ports: [{port: 25}]}"}, warned},
		"a load balancer":     {files{"a.yaml": "apiVersion: v1\nkind: Service\nspec: {type: LoadBalancer, externalIPs: [], ports: [{port: 25}]}"}, ""},
		"pasta's options":     {files{"a.container": "[Container]\nNetwork=pasta:--mtu,1400,-u,9000\nNetwork=pasta:-t,none"}, "a.container:2 not_read"},
		"a unit":              {files{"a.service": "[Service]\nExecStart=docker run \\\n  --publish=9000:1 x", "b.service": "[Service]\nExecStart=docker compose -p 1a up\nExecStop=docker run x mkdir -p /a"}, "a.service:2 not_read"},
	})
}

func TestNoFalseWarning(t *testing.T) {
	on := func(name, where string) string {
		return strings.Replace(deployment(where+", containers: [{name: c, ports: [{containerPort: 1, hostPort: 7001}]}]"), "web", name, 1) + "---\n"
	}
	needs := func(match string) string {
		return "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: disk, operator: " + match + "}]}]}}}"
	}
	pair := func(a, b string) files { return files{"f.yaml": on("a", a) + on("b", b)} }
	const fast, apart = "nodeSelector: {disk: fast}", "f.yaml:1 a 7001; f.yaml:6 b 7001"
	const rivals = apart + "; f.yaml:9 cannot_share_node"
	runFolders(t, map[string]folderCase{
		"NotIn":            {pair(fast, needs("NotIn, values: [fast]")), apart},
		"DoesNotExist":     {pair(needs("DoesNotExist"), fast), apart},
		"against Exists":   {pair(needs("Exists"), needs("DoesNotExist")), apart},
		"a value is left":  {pair(needs("In, values: [fast, slow]"), needs("NotIn, values: [fast]")), rivals},
		"no label will do": {pair(needs("DoesNotExist"), needs("NotIn, values: [fast]")), rivals},
		"any value will":   {pair(needs("Exists"), fast), rivals},

		"a stack of programs": {files{"compose.web-stack.yaml": shopOn("127.0.0.1:9000")}, "compose.web-stack.yaml:2 shop 9000"},
		"update_config":       {files{"a.yml": shop("image: x, ports: ['127.0.0.1:9000:1'], deploy: {update_config: {delay: 1s}}")}, "a.yml:2 shop 9000"},
		"a merged suffix":     {files{".env": "COMPOSE_FILE=a.txt", "a.txt": shopOn("7001") + "    \nx-a:\n  ports: []"}, "a.txt:2 shop 7001"},
		"an included one":     {files{"compose.yaml": "include: [a.txt]", "a.txt": shopOn("7001") + "x-a:\n  ports: []"}, "a.txt:2 shop 7001"},
	})
}

func TestFindingsSayWhereAndWhy(t *testing.T) {
	built := func(kustomization string, more files) files {
		more["kustomization.yaml"], more["base/kustomization.yaml"], more["base/web.yaml"] = kustomization, "resources: [web.yaml]", web
		return more
	}
	for name, c := range map[string]struct {
		files files
		// want starts the only finding.
		want string
	}{
		"an inherited port":  {files{"compose.yaml": shop("extends: {file: .b.yaml, service: shop}"), ".b.yaml": "\n" + shopOn("9000")}, ".b.yaml:3: port"},
		"from the same file": {files{"compose.yaml": shopOn("127.0.0.1:9000") + "  b: {extends: shop, network_mode: none}"}, "compose.yaml:2: with network_mode"},
		"a replacement": {built("resources: [base, n.yaml]\nreplacements: [{source: {name: numbers, fieldPath: data.web}, targets: [{select: {name: web}, fieldPaths: [spec.template.spec.containers.0.ports.0.hostPort]}]}]",
			files{"n.yaml": "kind: ConfigMap\nmetadata: {name: numbers}\ndata: {web: '9000'}"}), "n.yaml:3: port"},
		"a generated object": {built("resources: [base]\nconfigMapGenerator: [{name: c, files: [.text]}]", files{".text": "hostPort: 9000"}), "kustomization.yaml:2: this text"},
		"two namespaces": {built("resources: [x, z]", files{"x/kustomization.yaml": "{namespace: x, resources: [../base]}", "z/kustomization.yaml": "{namespace: z, resources: [../base]}"}),
			"base/web.yaml:9: z/web and x/web"},
		"a placeholder":     {files{"kustomization.yaml": "resources: [a.yaml]", "a.yaml": strings.Replace(web, "7001", "$NUMBER", 1)}, "a.yaml:9: $NUMBER: this is an unrendered"},
		"a build's cause":   {files{"kustomization.yaml": "resources: [a]", "a/kustomization.yaml": "resources: [gone.yaml]"}, "kustomization.yaml: kustomize cannot build this here, so its files are planned as they stand, without its patches: a/gone.yaml: no such file"},
		"a patch's":         {built("resources: [a]", files{"a/kustomization.yaml": "resources: [../base]\npatches: [{patch: '{kind: Pod, metadata: {name: b}}'}]"}), "kustomization.yaml: kustomize cannot build this here, so its files are planned as they stand, without its patches: no resource matches"},
		"a quadlet's key":   {files{"a.container": "[Container]\nNetwork=host"}, `a.container:1: service "a" uses the host's network, and the file does not say which ports it listens on; list them under ExposeHostPort`},
		"a stack by name":   {files{"stack.yml": shopOn("127.0.0.1:7001")}, "stack.yml:2: the name stack.yml makes this a Swarm stack"},
		"a stack by a sign": {files{"a.yml": shop("image: x, ports: ['127.0.0.1:7001:1'], deploy: {placement: {}}")}, "a.yml:2: deploy.placement at a.yml:2 makes this a Swarm stack"},
	} {
		t.Run(name, func(t *testing.T) {
			got := command{files: c.files, words: "."}.report(t).Findings
			if len(got) != 1 || !strings.HasPrefix(got[0].Source.String()+": "+got[0].Message, c.want) {
				t.Errorf("got %v, want %q", got, c.want)
			}
		})
	}
}

func TestALinkToAFolderIsNamed(t *testing.T) {
	folder := t.TempDir()
	if err := os.Symlink(t.TempDir(), folder+"/live"); err != nil {
		t.Fatal(err)
	}
	if got := (command{words: folder}).report(t).Notes; len(got) != 1 || got[0].Source.File != folder+"/live" {
		t.Errorf("got %v", got)
	}
}

func TestABuildPrintsNothing(t *testing.T) {
	capture, err := os.Create(t.TempDir() + "/stderr")
	if err != nil {
		t.Fatal(err)
	}
	defer func(before *os.File) { os.Stderr, _ = before, capture.Close() }(os.Stderr)
	os.Stderr = capture
	planFolder(t, files{"kustomization.yaml": "resources: [web.yaml]\ncommonLabels: {a: b}", "web.yaml": web})
	if printed, err := os.ReadFile(capture.Name()); err != nil || len(printed) > 0 {
		t.Errorf("printed %q: %v", printed, err)
	}
}
