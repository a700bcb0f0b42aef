// Package disk writes files whole, and follows those that others replace.
package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Create writes a new file whole or not at all. It fails with
// fs.ErrExist if there is one.
func Create(path string, mode fs.FileMode, data []byte) error {
	return writeVia(path, mode, data, os.Link)
}

// Replace writes a file whole, or leaves the old one as it was.
func Replace(path string, mode fs.FileMode, data []byte) error {
	return writeVia(path, mode, data, os.Rename)
}

// Renew is Replace for a file that another user reads: it keeps the
// old one's owner, group and mode. The mode given is for a first file.
func Renew(path string, mode fs.FileMode, data []byte) error {
	old, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Replace(path, mode, data)
	} else if err != nil {
		return err
	}
	owner := old.Sys().(*syscall.Stat_t)
	return writeVia(path, old.Mode().Perm(), data, func(from, to string) error {
		if err := os.Chown(from, int(owner.Uid), int(owner.Gid)); err != nil {
			return fmt.Errorf("%s: cannot keep its owner and group (%d:%d): %w; run this as root", path, owner.Uid, owner.Gid, errors.Unwrap(err))
		}
		return os.Rename(from, to)
	})
}

// writeVia writes a temporary file beside path, and has publish give it that name.
func writeVia(path string, mode fs.FileMode, data []byte, publish func(from, to string) error) (err error) {
	// Without the temporary name, the error is the same at each try.
	defer func() {
		if failed, ok := errors.AsType[*fs.PathError](err); ok {
			err = &fs.PathError{Op: "write", Path: path, Err: failed.Err}
		}
	}()
	temp, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+"-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(temp.Name()) }() // gone already after a rename
	_, err = temp.Write(data)
	if err := errors.Join(err, temp.Chmod(mode), temp.Sync(), temp.Close()); err != nil {
		return err
	}
	return publish(temp.Name(), path)
}
