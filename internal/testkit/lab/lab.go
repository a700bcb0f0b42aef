// Package lab is the kit that tests share: it finds input and peers, builds
// Berth's programs, runs processes and, on Linux, makes hosts out of network
// namespaces. Only tests import it.
package lab

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"sync"
	"testing"
	"time"
)

// Patience is how long the kit waits for anything. It is long because it only
// matters when a test is about to fail.
const Patience = 60 * time.Second

// Eventually waits until check returns nil, and fails the test with check's
// last error if that takes longer than Patience.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited %s for %s: %v", Patience, what, err)
		}
		time.Sleep(pause)
	}
}

// Root returns the directory that holds the repository's go.mod.
func Root(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	must(t, err)
	for !exists(filepath.Join(dir, "go.mod")) {
		if dir == filepath.Dir(dir) {
			t.Fatal("no go.mod lies above the working directory")
		}
		dir = filepath.Dir(dir)
	}
	return dir
}

// Shared returns the absolute path of a file or directory in $BERTH_SHARED,
// by default "shared" beside the repository. It skips the test if that is absent.
func Shared(t testing.TB, rel string) string {
	t.Helper()
	dir := cmp.Or(os.Getenv("BERTH_SHARED"), filepath.Join("..", "shared"))
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(Root(t), dir)
	}
	file := filepath.Join(dir, filepath.FromSlash(rel))
	if !exists(file) {
		t.Skipf("%s is absent; set BERTH_SHARED to the directory that holds %s", file, rel)
	}
	return file
}

// Peer returns the path of another system's program: from $BERTH_PEERS (by
// default /opt/berth-peers) or from PATH. A CNI plugin is named "cni/portmap".
func Peer(t testing.TB, name string) string {
	t.Helper()
	peers := peersDir()
	for _, candidate := range []string{
		filepath.Join(peers, "bin", name),
		name,
		filepath.Join(peers, "lib", name),
		filepath.Join(peers, "lib", "cni", name),
		filepath.Join("/usr/sbin", name),
	} {
		if found, err := exec.LookPath(candidate); err == nil {
			return found
		}
	}
	lacking(t, "%s is neither in %s nor on PATH; \"make e2e\" installs it", name, peers)
	return ""
}

func peersDir() string { return cmp.Or(os.Getenv("BERTH_PEERS"), "/opt/berth-peers") }

// PeerFile returns the path of a file that is installed with the peers.
func PeerFile(t testing.TB, rel string) string {
	t.Helper()
	path := filepath.Join(peersDir(), rel)
	if !exists(path) {
		lacking(t, "there is no %s; \"make e2e\" installs it", path)
	}
	return path
}

// lacking skips a test that this machine cannot run. In CI it fails the test,
// so that a broken set-up does not pass unnoticed.
func lacking(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

// builds maps a package's directory to the func() (string, error) that builds it once.
var builds sync.Map

// Build returns the path of the program in a main package, such as
// "./cmd/berth". It takes the one in $BERTH_BIN if there is one, and else
// builds it, once for each test binary.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	root := Root(t)
	if dir := os.Getenv("BERTH_BIN"); dir != "" {
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(root, dir)
		}
		if file := filepath.Join(dir, path.Base(pkg)); exists(file) {
			return file
		}
	}
	return BuildFrom(t, root, pkg)
}

// BuildFrom is [Build] for the source in another directory, such as [ReleasedSource].
func BuildFrom(t testing.TB, root, pkg string) string {
	t.Helper()
	once, _ := builds.LoadOrStore(filepath.Join(root, pkg), sync.OnceValues(func() (string, error) { return build(root, pkg) }))
	file, err := once.(func() (string, error))()
	must(t, err)
	return file
}

// build keeps its output in the user's cache, where the go command finds it up
// to date the next time and does not link again.
func build(root, pkg string) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		cache = os.TempDir()
	}
	key := sha256.Sum256([]byte(root + "\x00" + pkg))
	dir := filepath.Join(cache, "berth-lab", fmt.Sprintf("%x", key[:8]))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	file := filepath.Join(dir, path.Base(pkg))
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", file, ".")
	cmd.Dir = filepath.Join(root, pkg) // which may be a module of its own
	// On one file system the program is renamed into place, so that another
	// test binary never runs half of it.
	cmd.Env = append(os.Environ(), "GOTMPDIR="+dir)
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", pkg, err, out)
	}
	return file, nil
}

func exists(file string) bool {
	_, err := os.Stat(file)
	return !errors.Is(err, os.ErrNotExist)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
