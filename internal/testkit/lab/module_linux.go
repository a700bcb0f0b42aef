package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// InGuest is the variable that test/e2e/machine sets for the tests that it runs in its guest.
const InGuest = "BERTH_TEST_GUEST"

// RemoveModule has the kernel lack a module, such as "nft_connlimit", until the
// test and its subtests end. That affects the whole machine, so it skips a test
// outside the guest. The test cannot be parallel; its subtests can.
func RemoveModule(t *testing.T, module string) {
	t.Helper()
	if os.Getenv(InGuest) == "" {
		t.Skipf(`a kernel without %s is to be had only in the guest of "make machine"`, module)
	}
	// Setenv is refused in a parallel test. The other way round, it makes t.Parallel panic.
	t.Setenv(InGuest, "without "+module)
	refusal := filepath.Join("/run/modprobe.d", module+".conf")
	must(t, os.MkdirAll(filepath.Dir(refusal), 0o755))
	must(t, os.WriteFile(refusal, fmt.Appendf(nil, "install %s /bin/false\n", module), 0o644))
	t.Cleanup(func() { must(t, os.Remove(refusal)) })
	// The namespaces of earlier tests hold it until the kernel has cleared them away.
	Eventually(t, module+" to be unloaded", func() error {
		if !exists(filepath.Join("/sys/module", module)) {
			return nil
		}
		if out, err := exec.Command("rmmod", module).CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	})
}
