package plan

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// web has its port on line 9.
const web = `apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  template:
    spec:
      containers:
      - name: c
        ports: [{containerPort: 80, hostPort: 7001}]
`

func TestKustomizationsAreBuilt(t *testing.T) {
	with := func(more files) files {
		more["base/web.yaml"], more["base/kustomization.yaml"] = "kind: ConfigMap\nmetadata: {name: first}\n---\n"+web, "resources: [web.yaml]"
		return more
	}
	const base = "resources: [../base]\n"
	runFolders(t, map[string]folderCase{
		"a base is planned only through its overlay": {with(files{"prod/kustomization.yaml": base + "namePrefix: p-"}), "base/web.yaml:4 p-web 7001"},
		"a patch file has its own line": {with(files{"prod/kustomization.yaml": base + "patches: [{path: p.yaml}]", "prod/p.yaml": strings.Replace(web, "7001", "9000", 1)}),
			"base/web.yaml:4 web 9000; prod/p.yaml:9 unguarded_port"},
		"and so has one in the kustomization": {with(files{"prod/kustomization.yaml": base + "patches:\n- target: {kind: Deployment}\n  patch: |\n    - op: add\n      path: /spec/template/spec/containers/0/ports/-\n      value: {containerPort: 81, hostPort: 9000}"}),
			"base/web.yaml:4 web 7001; prod/kustomization.yaml:7 unguarded_port"},
		"a patch takes a port away": {with(files{"prod/kustomization.yaml": base + "patches: [{path: p.yaml}]", "prod/p.yaml": strings.Replace(web, "7001", "null", 1)}), "base/web.yaml:4 web "},
		"two environments are no rivals": {with(files{"a/kustomization.yaml": base + "namePrefix: a-", "b/kustomization.yaml": base + "namePrefix: b-", "c/kustomization.yaml": base + "namePrefix: b-"}),
			"base/web.yaml:4 a-web 7001; base/web.yaml:4 b-web 7001"},
		"unless one build has both": {with(files{"a/kustomization.yaml": base + "namePrefix: a-", "b/kustomization.yaml": base + "namePrefix: b-", "Kustomization": "resources: [a, b]"}),
			"base/web.yaml:4 a-web 7001; base/web.yaml:4 b-web 7001; base/web.yaml:12 cannot_share_node"},
		"secrets need not be there": {with(files{"prod/kustomization.yaml": base + "secretGenerator: [{name: s, envs: [s.env], files: [k=key.pem]}]"}), "base/web.yaml:4 web 7001"},
		"a remote base and a chart are warnings": {with(files{"prod/kustomization.yaml": "resources:\n- ../base\n- git@git.example:a/b\nhelmCharts: [{name: x}]"}),
			"base/web.yaml:4 web 7001; prod/kustomization.yaml:3 not_read; prod/kustomization.yaml:4 not_read"},
		"a plugin is not run": {with(files{"prod/kustomization.yaml": base + "generators: [g.yaml]", "prod/g.yaml": "apiVersion: x/v1\nkind: G\nmetadata: {name: g, annotations: {config.kubernetes.io/function: 'exec: {path: /bin/true}'}}"}),
			"base/web.yaml:4 web 7001; prod/kustomization.yaml not_read"},
		"a file that none lists": {with(files{"base/other.yaml": strings.NewReplacer("web", "other", "7001", "7002").Replace(web)}), "base/web.yaml:4 web 7001; base/other.yaml:1 other 7002"},
		"a broken file":          {files{"kustomization.yaml": "resources: [a.yaml]", "a.yaml": "kind: Pod\nspec: ["}, "a.yaml:2 unreadable"},
	})
}

func TestABuildFetchesNothing(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("%s was fetched", r.URL) }))
	defer server.Close()
	for _, text := range []string{"resources: [URL]", "components: [URL]", "patches: [{path: URL}]", "openapi: {path: URL}", "configMapGenerator: [{name: c, files: [URL]}]",
		`transformers: ["{apiVersion: builtin, kind: PatchTransformer, metadata: {name: t}, path: 'URL'}"]`} {
		if got := planFolder(t, files{"kustomization.yaml": strings.Replace(text, "URL", server.URL+"/a/b.yaml", 1)}); len(got) == 0 || !strings.HasSuffix(got[0], " not_read") {
			t.Errorf("%s gave %q", text, got)
		}
	}
}

func TestComposeProjects(t *testing.T) {
	db := func(rest string) string { return "services:\n  db: {" + rest + "}\n" }
	const public = "image: x, ports: ['9000:1']"
	runFolders(t, map[string]folderCase{
		"an override adds a port":  {files{"compose.yaml": db("image: x, ports: ['7001:1']"), "compose.override.yml": "\n" + db("ports: ['9000:2']")}, "compose.yaml:2 db 7001; compose.override.yml:3 unguarded_port"},
		"replaces them":            {files{"compose.yaml": db(public), "compose.override.yaml": db("ports: !override ['7002:1']")}, "compose.yaml:2 db 7002"},
		"resets them":              {files{"compose.yaml": db(public), "compose.override.yaml": db("ports: !reset []")}, ""},
		"or the service":           {files{"compose.yaml": db(public), "compose.override.yaml": "services: {db: !reset null}"}, ""},
		"COMPOSE_FILE names files": {files{".env": "COMPOSE_FILE=d/a.yml:d/b.yml\nP=7002", "d/a.yml": db(public), "d/b.yml": db("ports: !override ['$P:1']")}, "d/a.yml:2 db 7002"},
		"that must exist":          {files{".env": "COMPOSE_FILE=a.yml"}, "a.yml unreadable"},
		"an unset variable costs its own port": {files{"compose.yaml": "include: [a.yaml]\nservices: {x: {extends: {file: lib/.b.yaml, service: db}}}", "a.yaml": db("image: x, ports: ['$A:1', '7001:2']"), "lib/.b.yaml": db("image: x, ports: ['${B:?}:1', '7002:2']")},
			"a.yaml:2 db 7001; compose.yaml:2 x 7002; a.yaml:2 not_read; lib/.b.yaml:2 not_read"},
		"an include has its own variables": {files{"compose.yaml": "include: [{path: d/a.yaml, env_file: d/vars}]", "d/vars": "P=7003", "d/a.yaml": db("image: x, ports: ['$P:1']")}, "d/a.yaml:2 db 7003"},
		"files that include each other": {files{"a.yaml": "include: [b.yaml]\n" + db("image: x, ports: ['7001:1']"), "b.yaml": "include: [a.yaml]"},
			"a.yaml:3 db 7001; b.yaml:1 not_read"},
		"two projects are rivals": {files{"a/compose.yaml": db("image: x, ports: ['7001:1']"), "b/compose.yaml": db("image: x, ports: ['7001:1']")},
			"a/compose.yaml:2 db 7001; b/compose.yaml:2 db 7001; b/compose.yaml:2 cannot_share_node"},
		"profiles keep services apart": {files{"compose.yaml": profiles}, "compose.yaml:2 a 7001; compose.yaml:3 b 7001"},
		"unless both are on":           {files{"compose.yaml": profiles, ".env": "COMPOSE_PROFILES=cpu,gpu"}, "compose.yaml:2 a 7001; compose.yaml:3 b 7001; compose.yaml:3 cannot_share_node"},
		"a stack has no loopback":      {files{"stack.yml": db("image: x, ports: ['127.0.0.1:9000:1'], deploy: {replicas: 3}")}, "stack.yml:2 db 9000; stack.yml:2 misplaced_option; stack.yml:2 unguarded_port"},
	})
}

const profiles = "services:\n  a: {image: x, profiles: [cpu], ports: ['7001:1']}\n  b: {image: x, profiles: [gpu], ports: ['7001:1']}"

func TestQuadlets(t *testing.T) {
	runFolders(t, map[string]folderCase{
		"ports have their lines":  {files{"a.container": "\ufeff[Unit]\r\n# PublishPort=1:1\r\n[Container]\r\nPublishPort=7001:80\r\nPublishPort = 9000-9001:81-82/udp\r\n"}, "a.container:1 a 7001; a.container:5 unguarded_port"},
		"a drop-in replaces them": {files{"a.pod": "[Pod]\nPublishPort=9000:1", "a.pod.d/x.conf": "[Pod]\nPublishPort=\nPublishPort=7002:1"}, "a.pod:1 a 7002"},
		"the host's network":      {files{"a.container": "[Container]\nNetwork=host\nExposeHostPort=7003"}, "a.container:1 a 7003"},
		"what is not read":        {files{"a.container": "[Container]\nPublishPort=${P}:80\nPodmanArgs=--rm -p 9000:80"}, "a.container:2 not_read; a.container:3 not_read"},
		"a label":                 {files{"a.container": "[Container]\nPublishPort=8000:80\nLabel=a=\"b c\" berth.allow=any"}, "a.container:1 a 8000; a.container:2 sources_not_permitted"},
		"a mistake":               {files{"a.container": "[Container]\nPublishPort=70000:80"}, "a.container:2 unreadable"},
		"Perl's documentation":    {files{"a.pod": "=head1 NAME\n\n[ a list\n"}, "a.pod skipped_file"},
	})
}

func TestNodeSelectorsKeepWorkloadsApart(t *testing.T) {
	on := func(name, where string) string {
		return strings.Replace(deployment(where+"containers: [{name: c, ports: [{containerPort: 1, hostPort: 7001}]}]"), "web", name, 1) + "---\n"
	}
	const both = "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [b, c]}]}]}}}, "
	a, b, c := on("a", "nodeSelector: {pool: a}, "), on("b", "nodeSelector: {pool: b}, "), on("c", "nodeSelector: {pool: c}, ")
	runFolders(t, map[string]folderCase{
		"three pools":       {files{"f.yaml": a + b + c}, "f.yaml:1 a 7001; f.yaml:6 b 7001; f.yaml:11 c 7001"},
		"an affinity":       {files{"f.yaml": a + on("x", both)}, "f.yaml:1 a 7001; f.yaml:6 x 7001"},
		"that meets a pool": {files{"f.yaml": a + on("d", "nodeSelector: {pool: d}, ") + c + on("x", both)}, "f.yaml:1 a 7001; f.yaml:6 d 7001; f.yaml:11 c 7001; f.yaml:16 x 7001; f.yaml:19 cannot_share_node"},
	})
}
