package runner

import (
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

func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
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
