package registry_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/servertest"
)

func heartbeatOfN1(t *testing.T, s *servertest.Server) {
	t.Helper()
	s.Heartbeat(t, "n1", api.Heartbeat{Position: s.Position(t)})
}

func TestAChangeThatWasDecidedBeforeARestoreDoesNotLandInIt(t *testing.T) {
	t.Parallel()
	for kind, write := range everyKindOfWrite() {
		t.Run(kind, func(t *testing.T) {
			s, h := start(t, "7000-7099", registry.Config{})
			compareSingleKeys(t, h, s)
			frozen, thaw := h.freezeNextCommit()
			result := make(chan error)
			go func() { result <- write(t.Context(), s.Registry) }()
			<-frozen
			begun := ledger.Epoch{ID: "restored", Format: ledger.Format, Restoring: true}
			_, err := h.Store.Commit(t.Context(), nil, ledger.Txn{Writes: []ledger.Record{begun.Record()}})
			thaw()
			must(t, err)
			if err := <-result; err == nil {
				t.Error("the change succeeded")
			}
			expectNoGhost(t, h)
		})
	}
}

func TestAStaleMirrorGivesAWatcherNoSnapshot(t *testing.T) {
	_, h := start(t, "7000-7099", registry.Config{})
	other := servertest.StartWith(t, servertest.Options{Store: h.Store})
	stale := servertest.StartWith(t, servertest.Options{Store: h, Registry: registry.Config{Patience: time.Millisecond}})
	h.lag.Lock()
	defer h.lag.Unlock()
	mustClaim(t, other, claimOn("n1", "a"))
	err := stale.Registry.Watch(t.Context(), admin(), api.WatchFilter{}, func(...api.Event) error {
		return errors.New("the watcher was taken back to before the claim")
	})
	if api.CodeOf(err) != api.CodeUnavailable {
		t.Errorf("got %v", err)
	}
}

func TestAConflictOnOneNodeOfABatchIsNotAnsweredAsAGrant(t *testing.T) {
	a, h := start(t, "7000-7999", registry.Config{Patience: time.Minute})
	b := servertest.StartWith(t, servertest.Options{Store: h.Store, Registry: registry.Config{Patience: time.Minute}})
	a.AddNode(t, "n2", "10.0.0.2")
	compareSingleKeys(t, h, a, b)
	// The rival takes a number on n2 between the decision and the commit of every other batch.
	var commits atomic.Int64
	h.hook(func(commit func() (store.Outcome, error)) (store.Outcome, error) {
		if n := commits.Add(1); n%2 == 0 {
			if _, _, err := b.Registry.PutClaim(t.Context(), admin(), claimOn("n2", fmt.Sprint("rival", n))); err != nil {
				return store.Outcome{}, err
			}
		}
		return commit()
	})
	var callers sync.WaitGroup
	for caller, node := range []string{"n1", "n2", "n1", "n2", "n1", "n2"} {
		callers.Go(func() {
			for i := range 10 {
				granted, _, err := a.Registry.PutClaim(t.Context(), admin(), claimOn(node, fmt.Sprint("c", caller, "-", i)))
				stored, readErr := a.Client.Claim(t.Context(), granted.Name)
				if err != nil || readErr != nil || stored.Ports[0].HostPort != granted.Ports[0].HostPort {
					t.Errorf("granted %+v, %v; stored %+v, %v", granted, err, stored, readErr)
					return
				}
			}
		})
	}
	callers.Wait()
}

// rewindable stands for an external etcd that is replaced by an older copy of
// itself. As with a real one, an open watch hears nothing of that.
type rewindable struct {
	registry.Store
	now atomic.Pointer[store.Store]
}

func (r *rewindable) Directory() string { return "" }

func (r *rewindable) Head(ctx context.Context) (int64, error) { return r.now.Load().Head(ctx) }

func (r *rewindable) Revision(ctx context.Context, key ledger.Key) (int64, error) {
	return r.now.Load().Revision(ctx, key)
}

func (r *rewindable) Commit(ctx context.Context, shared []ledger.Condition, parts ...ledger.Txn) (store.Outcome, error) {
	return r.now.Load().Commit(ctx, shared, parts...)
}

func (r *rewindable) List(ctx context.Context, each func([]ledger.Record) error) (int64, error) {
	return r.now.Load().List(ctx, each)
}

func (r *rewindable) Watch(ctx context.Context, after int64, each func([]ledger.Record) error) error {
	return r.now.Load().Watch(ctx, after, each)
}

func TestAServerNoticesThatEtcdWasRolledBackAndFencesTheNodes(t *testing.T) {
	t.Parallel()
	open := func(dir string) *store.Store {
		data, err := store.Open(t.Context(), store.Embedded{Dir: dir})
		must(t, err)
		return data
	}
	serve := func(data *store.Store) (*servertest.Server, *rewindable) {
		etcd := &rewindable{Store: data}
		etcd.now.Store(data)
		return servertest.StartWith(t, servertest.Options{Store: etcd}), etcd
	}
	original, copied := t.TempDir(), t.TempDir()
	first := open(original)
	s, _ := serve(first)
	s.AddRange(t, "default", "7000-7099")
	s.AddNode(t, "n1", "10.0.0.1")
	heartbeatOfN1(t, s)
	s.Stop()
	first.Close()
	must(t, os.CopyFS(copied, os.DirFS(original)))

	newer, older := open(original), open(copied)
	t.Cleanup(newer.Close)
	t.Cleanup(older.Close)
	s, etcd := serve(newer)
	heartbeatOfN1(t, s)
	mustClaim(t, s, claimOn("n1", "lost"))
	etcd.now.Store(older)

	if claims, err := s.Client.Claims(t.Context(), api.ClaimFilter{}); err != nil || len(claims) > 0 {
		t.Errorf("the server answers from data that etcd no longer has: %+v, %v", claims, err)
	}
	if n, err := s.Client.Node(t.Context(), "n1"); err != nil || !n.Status.Recovering {
		t.Errorf("the node, whose workload still has the lost claim's port, is %+v, %v", n, err)
	}
}

func TestAServerThatHasJustStartedGrantsOnlyWhereTheAgentHasSpoken(t *testing.T) {
	const grace = 6 * time.Second // after which it grants all the same
	s, h := start(t, "7000-7099", registry.Config{})
	s.AddNode(t, "without-agent", "10.0.0.2")
	heartbeatOfN1(t, s)
	s.Stop()

	began := time.Now()
	s = servertest.StartWith(t, servertest.Options{Store: h})
	result := make(chan error, 1)
	go func() {
		_, _, err := s.Registry.PutClaim(t.Context(), admin(), claimOn("n1", "early"))
		result <- err
	}()
	for i := range 5 {
		mustClaim(t, s, claimOn("without-agent", fmt.Sprint("later", i)))
	}
	if len(result) > 0 && time.Since(began) < grace {
		t.Error("the claim was answered before the agent had checked the data")
	}
	heartbeatOfN1(t, s)
	must(t, <-result)
}
