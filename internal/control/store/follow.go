package store

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/internal/control/ledger"
)

// etcd counts the rest of the range for every page, so pages grow as long as
// their records are small.
const (
	firstPage   = 1000
	pageBytes   = 8 << 20
	pageTimeout = 30 * time.Second
)

// List passes every record to each, in pages, as of one revision, which it
// returns. It fetches the next page while each works on the last.
func (s *Store) List(ctx context.Context, each func([]ledger.Record) error) (revision int64, err error) {
	pages := make(chan []ledger.Record, 1)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(pages)
		from, limit := s.prefix, firstPage
		for {
			resp, err := s.page(ctx, from, limit, revision)
			if err != nil {
				return err
			}
			if revision == 0 {
				revision = resp.Header.Revision
			}
			records, size := s.records(resp.Kvs)
			select {
			case pages <- records:
			case <-ctx.Done():
				return ctx.Err()
			}
			if !resp.More {
				return nil
			}
			from = string(resp.Kvs[len(resp.Kvs)-1].Key) + "\x00"
			limit = max(1, min(8*limit, limit*pageBytes/size))
		}
	})
	group.Go(func() error {
		for page := range pages {
			if err := each(page); err != nil {
				return err
			}
		}
		return nil
	})
	err = group.Wait()
	return revision, err
}

func (s *Store) page(ctx context.Context, from string, limit int, revision int64) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	resp, err := s.read(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(s.prefix)), clientv3.WithLimit(int64(limit)), clientv3.WithRev(revision))
	return resp, translate(err)
}

func (s *Store) records(kvs []*mvccpb.KeyValue) (records []ledger.Record, size int) {
	records = make([]ledger.Record, 0, len(kvs))
	for _, kv := range kvs {
		size += len(kv.Key) + len(kv.Value)
		if r, ok := s.record(kv); ok {
			records = append(records, r)
		}
	}
	return records, size
}

// Watch passes each later commit's records to each, in order, until ctx ends
// or something fails.
func (s *Store) Watch(ctx context.Context, after int64, each func([]ledger.Record) error) error {
	// A member that is cut off from its leader would otherwise stay quiet for ever.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	for resp := range s.etcd.Watch(ctx, s.prefix, clientv3.WithPrefix(), clientv3.WithRev(after+1)) {
		if err := resp.Err(); err != nil {
			return translate(err)
		}
		commit := make([]ledger.Record, 0, len(resp.Events))
		for i, event := range resp.Events {
			if r, ok := s.record(event.Kv); ok {
				r.Deleted = event.Type == mvccpb.DELETE
				commit = append(commit, r)
			}
			if last := i+1 == len(resp.Events) || resp.Events[i+1].Kv.ModRevision != event.Kv.ModRevision; last && len(commit) > 0 {
				if err := each(commit); err != nil {
					return err
				}
				commit = commit[len(commit):]
			}
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return errors.New("etcd closed the watch")
}
