package runner

import (
	"errors"
	"os"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// withholdCapabilities keeps the programs that this thread starts from
// inheriting its capabilities, such as those of a unit's AmbientCapabilities.
func withholdCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	sets[0].Inheritable, sets[1].Inheritable = 0, 0 // which empties the ambient set too
	return unix.Capset(&header, &sets[0])
}

// dieWithThread has a program killed when the thread that starts it ends.
func dieWithThread(attributes *syscall.SysProcAttr) { attributes.Pdeathsig = syscall.SIGKILL }

// awaitEnd waits until a child has ended, and leaves its status with the kernel.
func awaitEnd(pid int) {
	for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
		err = unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil)
	}
}

// widen lets a pipe hold as much as any user may ask for by default. If that is refused, it holds what it did.
func widen(pipe *os.File) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, 1<<20) })
	}
}

// groupLives reports whether a process group that takes signals has more than
// zombies. They hold no ports, and in a container nobody may ever reap them.
func groupLives(group int) bool {
	all, _ := procfs.AllProcs() // without the list, the signal's answer stands
	zombies := 0
	for _, process := range all {
		stat, err := process.Stat()
		if err != nil || stat.PGRP != group { // the process may have gone
			continue
		}
		if stat.State != "Z" {
			return true
		}
		zombies++
	}
	return zombies == 0
}
