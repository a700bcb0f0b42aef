package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

const releasedCommit = "1598ef8"

// ReleasedSource returns a directory with the source of the latest release, from the
// repository's history. It stays in the user's cache, since it never changes.
// It reports false in a clone that lacks the commit.
func ReleasedSource(t testing.TB) (dir string, found bool) {
	t.Helper()
	cache, err := os.UserCacheDir()
	must(t, err)
	dir = filepath.Join(cache, "berth-lab", releasedCommit)
	if exists(dir) {
		return dir, true
	}
	archive := filepath.Join(t.TempDir(), "source.tar")
	if out, err := exec.Command("git", "-C", Root(t), "archive", "--output", archive, releasedCommit).CombinedOutput(); err != nil {
		t.Logf("this clone lacks commit %s: %s", releasedCommit, out)
		return "", false
	}
	// Another test binary may be doing the same, and must not find half of it.
	must(t, os.MkdirAll(filepath.Dir(dir), 0o755))
	unpacked, err := os.MkdirTemp(filepath.Dir(dir), releasedCommit)
	must(t, err)
	defer func() { _ = os.RemoveAll(unpacked) }()
	must(t, exec.Command("tar", "-C", unpacked, "-xf", archive).Run())
	if err := os.Rename(unpacked, dir); !exists(dir) {
		t.Fatal(err)
	}
	return dir, true
}
