package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"

	"github.com/berth/berth/internal/control/ledger"
)

// ErrFull means that the store may not grow. It still has room for changes that
// free or rewrite what it holds.
var ErrFull = errors.New("the store is full")

// MayGrow must be asked before a commit that stores more. It returns ErrFull if
// that would use up the room which is kept for other changes.
func (s *Store) MayGrow(ctx context.Context) error {
	if s.embedded == nil {
		return s.quota.mayGrow(ctx, s.aside.Load())
	}
	if s.embedded.inUse()-s.aside.Load() >= s.embedded.Quota {
		return fmt.Errorf("%w: its data has reached the quota of %d MiB; release claims, or raise the server's --quota-mib", ErrFull, s.embedded.Quota>>20)
	}
	return nil
}

// SetAside has MayGrow leave so many bytes out of its count. etcd's own quota has room for a sixteenth of Berth's.
func (s *Store) SetAside(bytes int64) { s.aside.Store(bytes) }

// Quota returns the store's, in bytes.
func (s *Store) Quota(ctx context.Context) (int64, error) {
	if s.embedded == nil {
		return s.quota.size(ctx)
	}
	return s.embedded.Quota, nil
}

const (
	// diskReserve is the free space below which writes are refused. etcd exits
	// when a write fails, and needs 64 MB at once for each new log segment.
	diskReserve = 96 << 20
	// closingReserve takes its place for a commit that closes something. Those
	// are small, and etcd has made its next log segment in advance.
	closingReserve = 4 << 20
	// spareBytes is the size of a file that is removed to give such commits room
	// on a disk that something else has filled.
	spareBytes = 16 << 20
)

func (e *embedded) inUse() int64 { return e.server.Server.Backend().SizeInUse() }

// hardQuota is etcd's own, at which it refuses even a release. It lies above
// Berth's by what may be set aside, and by more than can be written between two rounds of upkeep.
func (e *embedded) hardQuota() int64 { return e.Quota + e.Quota/16 + max(e.Quota/8, 256<<20) }

// checkRoom refuses unless the disk has the reserve and extra bytes free.
func (e *embedded) checkRoom(extra int64) error { return e.checkFree(diskReserve + extra) }

func (e *embedded) checkFree(need int64) error {
	if free, known := freeBytes(e.Dir); known && free < need {
		return fmt.Errorf("%w: the disk of %s has %d MB free, and Berth needs %d MB", ErrNoSpace, e.Dir, free>>20, need>>20)
	}
	return nil
}

// admit checks that the disk has room for a commit.
func (e *embedded) admit(closes bool) error {
	if !closes {
		return e.checkRoom(0)
	}
	if e.checkFree(closingReserve) != nil {
		_ = os.Remove(e.spareFile()) // if it is gone already, the next check says so
	}
	return e.checkFree(closingReserve)
}

// count tells upkeep what a commit may have turned into history. It is called
// after the commit, or upkeep could compact too early and not come back.
func (e *embedded) count(parts []ledger.Txn) {
	if len(parts) > 0 && parts[0].Closes {
		e.closed.Store(true)
	}
	size := 0
	for _, part := range parts {
		for _, r := range part.Writes {
			size += len(r.Name) + len(r.Value)
		}
	}
	e.written.Add(int64(size))
}

func (e *embedded) spareFile() string { return filepath.Join(e.Dir, "spare-room") }

// keepSpareFile makes the spare file, if it is missing and the disk has room.
func (e *embedded) keepSpareFile() {
	if fileutil.Exist(e.spareFile()) || e.checkRoom(2*spareBytes) != nil {
		return
	}
	file, err := os.OpenFile(e.spareFile(), os.O_WRONLY|os.O_CREATE, 0o600)
	if err == nil {
		err = errors.Join(fileutil.Preallocate(file, spareBytes, true), file.Close())
	}
	if err != nil {
		e.Log.Warn("cannot set room aside; releases will fail if the disk fills", "error", err)
	}
}
