// Package layout_test holds the code to the layers in docs/architecture.md.
package layout_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

const module = "github.com/berth/berth/"

// layers lists the packages from the innermost out. One may import those of
// its own layer and of earlier ones. A name covers the packages below it,
// except those that a later layer names.
func layers() [][]string {
	return [][]string{
		{"api"},
		{"internal/loopback", "internal/wait", "internal/disk"},
		{"client"},
		{"internal/ports", "internal/systemd", "internal/version"},
		{"internal/yamldoc", "internal/netlist", "internal/config", "internal/manifest", "internal/plan", "internal/platform"},
		{"internal/node/firewall", "internal/node/sockets", "internal/node/addresses", "internal/node/datapath", "internal/node/proc", "internal/pki", "internal/mesh/identity"},
		{"internal/node/replica", "internal/draft", "internal/membership", "internal/connect", "internal/doctor"},
		{"internal/control/ledger"},
		{"internal/control/store"},
		{"internal/control/registry", "internal/control/gate"},
		{"internal/discovery"},
		{"internal/control/explain", "internal/control/signin", "internal/control/refresh", "internal/control/server", "internal/control/web"},
		{"internal/control/serve", "internal/control/cluster", "internal/verify"},
		{"internal/node/agent", "internal/node/runner", "internal/mesh/relay", "internal/mesh/sidecar"},
		{"internal/node/up", "internal/platform/reconcile", "internal/platform/kube/adapter", "internal/platform/nomad/adapter", "internal/platform/marathon/adapter", "internal/platform/docker/adapter", "internal/platform/cloud/adapter"},
		{"internal/cli", "cmd", "examples"},
		{"internal/testkit", "test"},
	}
}

func under(pkg string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return pkg == root || strings.HasPrefix(pkg, root+"/") })
}

func layerOf(pkg string) int {
	for i, layer := range slices.Backward(layers()) {
		if under(pkg, layer...) {
			return i
		}
	}
	return -1
}

// objection says why a package may not import another, or returns "".
func objection(pkg, imported string) string {
	own, isOwn := strings.CutPrefix(imported, module)
	domain, _, _ := strings.Cut(imported, "/")
	switch {
	case layerOf(pkg) < 0:
		return "the package is in no layer"
	case under(pkg, "test"):
	case pkg == "api" && strings.Contains(domain, "."):
		return "api uses the standard library only"
	case isOwn && layerOf(own) > layerOf(pkg):
		return "it is in a later layer"
	case under(imported, "github.com/aws", "google.golang.org/api", "cloud.google.com") && pkg != "cmd/berth-cloud":
		return "only berth-cloud's own module has the clouds' SDKs"
	case domain == "go.etcd.io" && pkg != "internal/control/store":
		return "only the store knows etcd"
	case under(pkg, "internal/platform", "internal/node", "internal/mesh") && under(own, "internal/control"):
		return "adapters and what runs on a node reach the servers only through client"
	case (under(imported, "k8s.io", "sigs.k8s.io/controller-runtime") || under(own, "internal/platform/kube/adapter")) && !under(pkg, "internal/platform/kube/adapter", "cmd/berth-kube"):
		return "the berth program must build without Kubernetes"
	case under(pkg, "internal/ports", "internal/control/ledger", "internal/node/replica") && under(imported, "os", "sync", "context", "math/rand", "crypto/rand", "log"):
		return "the core is pure"
	}
	return platformObjection(pkg, imported)
}

// platformPart splits internal/platform/X/PART. The part is "rules" for the
// platform's own package, and both are empty for a package of no platform.
func platformPart(pkg string) (platform, part string) {
	rest, found := strings.CutPrefix(pkg, "internal/platform/")
	if !found || rest == "reconcile" {
		return "", ""
	}
	names := append(strings.Split(rest, "/"), "rules")
	return names[0], names[1]
}

// platformObjection holds each platform to one pure package of rules, which its
// manifest and adapter packages both feed.
func platformObjection(pkg, imported string) string {
	own := strings.TrimPrefix(imported, module)
	platform, part := platformPart(pkg)
	importedPlatform, importedPart := platformPart(own)
	pure := []string{
		"cmp", "crypto/sha256", "errors", "fmt", "iter", "maps", "net/netip", "regexp", "slices", "strconv", "strings", "time",
		"api", "internal/ports", "internal/manifest/model", "internal/yamldoc",
	}
	switch {
	case !slices.Contains([]string{"", "rules", "manifest", "adapter"}, part):
		return "a platform has only its rules, manifest and adapter"
	case (part == "rules" || pkg == "internal/manifest/model") && !slices.Contains(pure, own):
		return "the rules are pure"
	case platform != "" && importedPlatform != "" && importedPlatform != platform:
		return "one platform knows nothing of another"
	case part == "adapter" && (importedPart == "manifest" || own == "internal/manifest" || own == "internal/plan"):
		return "an adapter shares only the rules with the readers of files"
	case part == "manifest" && own == "client":
		return "files are read with no server"
	case under(pkg, "internal/plan", "internal/ports", "internal/control") && importedPlatform != "":
		return "it has no branch for any platform"
	}
	return ""
}

func TestWrongImportsAreObjectedTo(t *testing.T) {
	const platform = "internal/platform/"
	for _, c := range []struct{ pkg, imported, why string }{
		{platform + "kube", "os", "pure"},
		{platform + "kube", module + "client", "pure"},
		{platform + "nomad", "github.com/hashicorp/nomad/api", "pure"},
		{platform + "kube/manifest", "k8s.io/api/core/v1", "without Kubernetes"},
		{"internal/cli", module + platform + "kube/adapter", "without Kubernetes"},
		{platform + "kube/manifest", module + platform + "nomad", "nothing of another"},
		{platform + "nomad/manifest", module + platform + "nomad/adapter", "later layer"},
		{platform + "nomad/adapter", module + platform + "nomad/manifest", "only the rules"},
		{platform + "nomad/manifest", module + "client", "no server"},
		{platform + "nomad/helpers", "fmt", "has only"},
		{platform + "cloud/adapter", "github.com/aws/aws-sdk-go-v2/aws", "own module"},
		{"internal/plan", module + platform + "nomad", "no branch"},
	} {
		if got := objection(c.pkg, c.imported); !strings.Contains(got, c.why) {
			t.Errorf("%s importing %s: got %q, want %q", c.pkg, c.imported, got, c.why)
		}
	}
}

// The rules on imports see only the project's own files, and a library could bring Kubernetes along.
func TestBerthLinksNoModuleOfKubernetes(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", module+"cmd/berth").Output()
	if err != nil || !strings.Contains(string(out), module+"internal/platform/kube\n") {
		t.Fatalf("listed %.200q: %v", out, err)
	}
	for pkg := range strings.FieldsSeq(string(out)) {
		if under(pkg, "k8s.io/api", "k8s.io/apimachinery", "k8s.io/client-go", "sigs.k8s.io/controller-runtime") {
			t.Errorf("berth links %s", pkg)
		}
	}
}

func TestImportsPointInwards(t *testing.T) {
	root, files := os.DirFS(lab.Root(t)), 0
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, source, parser.ImportsOnly)
		if err != nil {
			return err
		}
		files++
		for _, spec := range file.Imports {
			if why := objection(path.Dir(name), strings.Trim(spec.Path.Value, `"`)); why != "" {
				t.Errorf("%s imports %s: %s", name, spec.Path.Value, why)
			}
		}
		return nil
	})
	if err != nil || files == 0 {
		t.Fatalf("read %d files: %v", files, err)
	}
}
