//go:build !linux

package dockerd

import "io/fs"

// inode is zero on a system without cgroups.
func inode(fs.FileInfo) uint64 { return 0 }
