//go:build !linux

package runner

import (
	"os"
	"syscall"
)

// dieWithThread has nothing to do on a system without a parent-death signal.
func dieWithThread(*syscall.SysProcAttr) {}

// awaitEnd and widen serve the handover of programs, which only Linux has.
func awaitEnd(int)   {}
func widen(*os.File) {}

// withholdCapabilities has nothing to do on a system without them.
func withholdCapabilities() error { return nil }

// groupLives reports whether a process group that takes signals has more than
// zombies. Here the system reaps those at once.
func groupLives(int) bool { return true }
