//go:build unix

package store

import (
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Directory identifies an embedded etcd's data directory in a way that no
// copy of its files shares. It is empty for an external etcd, and for one of several members.
// It has the change
// time of the lock file, which is never written and which no program can set,
// and the inode of etcd's own folder, in case only that was replaced.
func (s *Store) Directory() string {
	if s.embedded == nil || len(s.Members()) > 1 {
		return ""
	}
	var lock, member unix.Stat_t
	if unix.Stat(s.embedded.lock.Name(), &lock) != nil || unix.Stat(filepath.Join(s.embedded.Dir, "etcd", "member"), &member) != nil {
		return ""
	}
	return fmt.Sprint(lock.Ctim.Nano(), "/", member.Ino)
}
