package dockerd

import (
	"io/fs"
	"syscall"
)

// inode is a cgroup's id, for its directory.
func inode(info fs.FileInfo) uint64 { return info.Sys().(*syscall.Stat_t).Ino }
