package store

import (
	"cmp"
	"context"
	"fmt"
	"math"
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
	// These are what the last look found. A negative quota is none.
	quota, inUse int64
	err          error
}

// look returns etcd's quota, and how much is in use. The file grows only once its free pages are used, so that decides.
func (q *externalQuota) look(ctx context.Context, within time.Duration) (quota, inUse int64, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.looked) > within || q.err != nil && time.Since(q.looked) > sizeEvery {
		status, err := q.status.Status(ctx, &etcdserverpb.StatusRequest{})
		q.quota, q.inUse = cmp.Or(q.given, status.GetDbSizeQuota(), etcdDefaultQuota), status.GetDbSizeInUse()
		q.err, q.looked = translate(err), time.Now()
	}
	return q.quota, q.inUse, q.err
}

func (q *externalQuota) size(ctx context.Context) (int64, error) {
	quota, _, err := q.look(ctx, time.Minute)
	if quota < 0 {
		return math.MaxInt64, err
	}
	return quota, err
}

func (q *externalQuota) mayGrow(ctx context.Context, aside int64) error {
	quota, inUse, err := q.look(ctx, sizeEvery)
	if err == nil && quota > 0 && inUse-aside >= quota/100*growthPercent {
		return fmt.Errorf("%w: etcd has used %d%% of its quota of %d MiB; release claims, have etcd compact its history, or raise its --quota-backend-bytes, and Berth's --quota-mib for an etcd before 3.6",
			ErrFull, growthPercent, quota>>20)
	}
	return err
}
