package up

import (
	"os"

	"golang.org/x/sys/unix"
)

// memoryFile returns a file that needs no room on a disk, and that no other user can open.
func memoryFile() (*os.File, error) {
	fd, err := unix.MemfdCreate("berth-handover", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "handover"), nil
}
