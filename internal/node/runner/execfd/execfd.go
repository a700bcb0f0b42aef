// Package execfd carries open files across an exec.
package execfd

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Pass returns a descriptor of the file that the next program of this process
// will have. So would a child, so none may be started from then on.
func Pass(file syscall.Conn) (fd int, err error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return 0, err
	}
	if failed := raw.Control(func(own uintptr) { fd, err = unix.Dup(int(own)) }); failed != nil {
		return 0, failed
	}
	return fd, err
}

// Take returns the file that the last program has passed, and keeps it from children.
func Take(fd int, name string) *os.File {
	unix.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), name)
}
