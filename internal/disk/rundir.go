package disk

import (
	"os"
	"path/filepath"
	"runtime"
)

// RulesLoaded is the empty file that an agent makes in its run directory once its rules
// are in the kernel. Like them, it lasts until the next boot.
const RulesLoaded = "rules-loaded"

// RunDirs returns where to look for what runs on this host; the first is this user's own.
// None is writable by other users, since commands send their token to the
// servers that they read there.
func RunDirs() []string {
	if dir := os.Getenv("BERTH_RUN_DIR"); dir != "" {
		return []string{dir}
	}
	system := "/var/run/berth"
	if runtime.GOOS == "linux" {
		system = "/run/berth"
	}
	if os.Geteuid() == 0 {
		return []string{system}
	}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); dir != "" {
		return []string{filepath.Join(dir, "berth"), system}
	}
	if dir, err := os.UserCacheDir(); err == nil {
		return []string{filepath.Join(dir, "berth", "run"), system}
	}
	return []string{system}
}
