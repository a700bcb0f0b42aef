//go:build unix

package client

import (
	"errors"
	"net"
	"syscall"
)

const canTellQuiet = true

// quiet reports whether an idle connection has nothing to be read: neither its
// end, nor bytes that nobody asked for. It does not wait.
func quiet(conn net.Conn) (ok bool) {
	raw, err := conn.(*net.TCPConn).SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		var b [1]byte
		_, err := syscall.Read(int(fd), b[:])
		ok = errors.Is(err, syscall.EAGAIN)
	}) == nil && ok
}
