package store

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// upkeep drops old history, gives freed space back to the disk, and lifts
// etcd's quota alarm once there is room. etcd does none of it unasked.
func (e *embedded) upkeep(ctx context.Context) {
	tick := time.NewTicker(min(e.History, time.Second))
	defer tick.Stop()
	old, noted := e.server.Server.KV().Rev(), time.Now()
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.server.Server.StoppingNotify():
			return
		case <-tick.C:
		}
		e.keepSpareFile()
		var err error
		switch {
		case e.server.Server.Lead() == 0:
		case e.checkRoom(0) != nil: // even compaction writes
		case len(e.server.Server.Alarms()) > 0:
			err = e.relieve(ctx)
		case e.crowded():
			err = e.shedAll(ctx, e.Quota/4)
		case time.Since(noted) >= e.History:
			err = e.shed(ctx, old, max(16<<20, e.inUse()))
			old, noted = e.server.Server.KV().Rev(), time.Now()
		case e.inUse() >= e.Quota:
			// Freed pages count as in use until later commits, and a full
			// store may have none.
			e.server.Server.Backend().ForceCommit()
		}
		if err != nil && ctx.Err() == nil {
			e.Log.Warn("etcd upkeep failed", "error", err)
		}
	}
}

// crowded reports whether all history should go now, so that it does not count
// against the quota. That fails a backup that is being read, so it is done only
// when it may free something.
func (e *embedded) crowded() bool {
	used := e.inUse()
	if used >= e.Quota && e.closed.Swap(false) {
		return true
	}
	return used > e.Quota/4*3 && e.written.Load() > e.Quota/32
}

// shedAll drops all history. What is written meanwhile counts toward the next time.
func (e *embedded) shedAll(ctx context.Context, worth int64) error {
	e.written.Store(0)
	return e.shed(ctx, e.server.Server.KV().Rev(), worth)
}

// shed compacts up to a revision, then defragments if that would free more
// than worth bytes. Defragmenting stops all reads and writes while it lasts.
func (e *embedded) shed(ctx context.Context, revision, worth int64) error {
	if revision > e.server.Server.KV().FirstRev() {
		if _, err := e.client.Compact(ctx, revision, clientv3.WithCompactPhysical()); err != nil && !errors.Is(err, rpctypes.ErrCompacted) { // by another member
			return err
		}
	}
	db := e.server.Server.Backend()
	db.ForceCommit()
	before, used := db.Size(), db.SizeInUse()
	if before-used <= worth || e.checkRoom(used) != nil {
		return nil
	}
	if err := e.server.Server.Defragment(); err != nil {
		return err
	}
	e.Log.Info("defragmented etcd", "bytes_before", before, "bytes_after", db.Size())
	return nil
}

func (e *embedded) relieve(ctx context.Context) error {
	err := e.shedAll(ctx, e.hardQuota()/20)
	if err != nil || e.server.Server.Backend().Size() > e.hardQuota()/20*19 {
		return err
	}
	for _, alarm := range e.server.Server.Alarms() {
		if alarm.Alarm == etcdserverpb.AlarmType_NOSPACE {
			if _, err := e.client.AlarmDisarm(ctx, &clientv3.AlarmMember{MemberID: alarm.MemberID, Alarm: alarm.Alarm}); err != nil {
				return err
			}
			e.Log.Info("etcd is below its quota again")
		}
	}
	return nil
}
