//go:build e2e && linux

package kube_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

const releasedCommit = "1598ef8"

// released returns the chart and the two programs of the latest release, from
// the repository's history. They stay in the user's cache, since they never change.
// In a shallow clone today's stand in, and an upgrade proves less.
func released(t *testing.T) (chart string, programs []string) {
	run := func(dir, program string, args ...string) error {
		cmd := exec.Command(program, args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Logf("%s: %s", cmd, out)
		}
		return err
	}
	cache, err := os.UserCacheDir()
	must(t, err)
	dir := filepath.Join(cache, "berth-lab", releasedCommit)
	chart, programs = filepath.Join(dir, "deploy", "helm", "berth"), []string{filepath.Join(dir, "bin", "berth"), filepath.Join(dir, "bin", "berth-kube")}
	done := filepath.Join(dir, "built")
	if _, err := os.Stat(done); err == nil {
		return chart, programs
	}
	archive := filepath.Join(t.TempDir(), "source.tar")
	if run(lab.Root(t), "git", "archive", "--output", archive, releasedCommit) != nil {
		t.Logf("this clone lacks commit %s, so the upgrade starts from today's chart", releasedCommit)
		return chartDir(t), []string{lab.Build(t, "./cmd/berth"), lab.Build(t, "./cmd/berth-kube")}
	}
	must(t, os.MkdirAll(dir, 0o755))
	must(t, run(dir, "tar", "-xf", archive))
	must(t, run(dir, "go", "build", "-buildvcs=false", "-o", "bin/", "./cmd/berth", "./cmd/berth-kube"))
	must(t, os.WriteFile(done, nil, 0o644))
	return chart, programs
}
