package store

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

const (
	// etcdDefaultQuota is that of an etcd which does not tell its own.
	etcdDefaultQuota = 2 << 30
	// growthPercent is the share of the quota up to which Berth stores more.
	growthPercent = 80
	// sizeEvery is how often etcd brings its size up to date.
	sizeEvery = 100 * time.Millisecond
)

// externalQuota keeps Berth from filling an external etcd. At its quota etcd
// refuses every put, and even a release needs some. Others may share that etcd,
// so Berth only looks: compacting it and lifting its alarm are for its operator.
type externalQuota struct {
	status etcdserverpb.MaintenanceClient
	// given, unless zero, replaces the quota that etcd tells.
	given int64

	mu     sync.Mutex
	looked time.Time
	// verdict is what the last look found: ErrFull, why etcd did not tell, or nil.
	verdict error
}

func (q *externalQuota) mayGrow(ctx context.Context) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.looked) > sizeEvery {
		q.verdict, q.looked = q.look(ctx), time.Now()
	}
	return q.verdict
}

func (q *externalQuota) look(ctx context.Context) error {
	status, err := q.status.Status(ctx, &etcdserverpb.StatusRequest{})
	if err != nil {
		return translate(err)
	}
	// The file grows only once its free pages are used, so what is in use decides. A negative quota is none.
	if quota := cmp.Or(q.given, status.DbSizeQuota, etcdDefaultQuota); quota > 0 && status.DbSizeInUse >= quota/100*growthPercent {
		return fmt.Errorf("%w: etcd has used %d%% of its quota of %d MiB; release claims, have etcd compact its history, or raise its --quota-backend-bytes, and Berth's --quota-mib for an etcd before 3.6",
			ErrFull, growthPercent, quota>>20)
	}
	return nil
}
