// Package store keeps the ledger's records in etcd: keys, transactions and
// watches. It is the only package that knows etcd.
package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdcredentials "go.etcd.io/etcd/client/v3/credentials"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/pki"
)

// DefaultPrefix is where Berth's keys are, unless another prefix is given.
const DefaultPrefix = "/berth/"

var (
	// ErrNoSpace means that the disk or etcd's quota is full. etcd may have
	// carried out the transaction that it answered this way, but not later.
	ErrNoSpace = errors.New("the store is out of space")
	// ErrTooLarge means that etcd refused a transaction for its size.
	ErrTooLarge = errors.New("the change is too large for one etcd transaction")
	// ErrCompacted means that a watch cannot go on; list again.
	ErrCompacted = errors.New("etcd has compacted the history")
)

// headKey is rewritten by every commit. Its revision tells a mirror how far it
// has to come, which etcd's own revision cannot, since others may share etcd.
func headKey() ledger.Key { return ledger.Key{Kind: ledger.KindMeta, Name: "head"} }

// Unchanged is a condition that holds if nobody has committed since a revision.
func Unchanged(revision int64) ledger.Condition {
	return ledger.Condition{Key: headKey(), Revision: revision}
}

// WroteNothing reports whether a watched commit had no part that went in.
func WroteNothing(commit []ledger.Record) bool { return len(commit) == 1 && commit[0].Key == headKey() }

// CommitID returns the ID that a watched commit was sent with.
func CommitID(commit []ledger.Record) string {
	for _, r := range slices.Backward(commit) {
		if r.Key == headKey() {
			return string(r.Value)
		}
	}
	return ""
}

// Store is a connection to etcd. It is safe for concurrent use.
type Store struct {
	etcd     *clientv3.Client
	prefix   string
	embedded *embedded      // nil for an external etcd
	quota    *externalQuota // nil for an embedded etcd
	aside    atomic.Int64
}

// External says how to reach an etcd cluster.
type External struct {
	Endpoints []string
	// Prefix lets several Berth clusters share one etcd. Empty means DefaultPrefix.
	Prefix string
	TLS    pki.Client
	// Username and Password are for an etcd with authentication turned on.
	Username, Password string
	// Quota is etcd's, in bytes. Zero means the one that etcd tells, which it does from 3.6 on, or else its default.
	Quota int64
}

// Connect returns a store on an external etcd. Without a Username it does not
// wait for etcd to be reachable.
func Connect(cfg External) (*Store, error) {
	retry := backoff.DefaultConfig
	retry.BaseDelay, retry.MaxDelay = 100*time.Millisecond, 2*time.Second
	etcdCfg := clientv3.Config{
		Endpoints: cfg.Endpoints, Username: cfg.Username, Password: cfg.Password,
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 3 * time.Second,
		DialOptions: []grpc.DialOption{
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 3 * time.Second}),
			grpc.WithChainUnaryInterceptor(keepCause),
		},
		Logger: zap.NewNop(),
	}
	if cfg.TLS != nil {
		etcdCfg.TLS = cfg.TLS()
		etcdCfg.DialOptions = append(etcdCfg.DialOptions, grpc.WithTransportCredentials(cfg.TLS.Credentials(etcdcredentials.NewTransportCredential)))
	}
	if cfg.Username != "" {
		etcdCfg.DialTimeout = 10 * time.Second
	}
	etcd, err := clientv3.New(etcdCfg)
	if err != nil {
		return nil, fmt.Errorf("connecting to etcd at %s: %w", strings.Join(cfg.Endpoints, ","), err)
	}
	prefix := DefaultPrefix
	if cfg.Prefix != "" {
		prefix = strings.TrimSuffix(cfg.Prefix, "/") + "/"
	}
	return &Store{etcd: etcd, prefix: prefix, quota: &externalQuota{status: etcdserverpb.NewMaintenanceClient(etcd.ActiveConnection()), given: cfg.Quota}}, nil
}

// keepCause saves what gRPC knows of a call that found no connection, such as
// a refused certificate. etcd's client would reduce it to "deadline exceeded".
func keepCause(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := invoke(ctx, method, req, reply, conn, opts...)
	if s := status.Convert(err); s.Code() == codes.DeadlineExceeded {
		return errors.New(s.Message())
	}
	return err
}

// Close ends the connection, and stops an embedded etcd.
func (s *Store) Close() {
	if s.embedded != nil {
		s.embedded.close()
		return
	}
	_ = s.etcd.Close() // it reports only that the connection was closed
}

func (s *Store) path(k ledger.Key) string { return s.prefix + string(k.Kind) + "/" + k.Name }

// record converts an etcd pair. It returns false for a key with more than two
// parts, which belongs to a cluster whose prefix lies within this one's.
func (s *Store) record(kv *mvccpb.KeyValue) (ledger.Record, bool) {
	kind, name, _ := strings.Cut(string(kv.Key[len(s.prefix):]), "/")
	return ledger.Record{Key: ledger.Key{Kind: ledger.Kind(kind), Name: name}, Value: kv.Value, Revision: kv.ModRevision}, !strings.Contains(name, "/")
}

// Epoch reads the epoch. Its ID is empty if the store has no data.
func (s *Store) Epoch(ctx context.Context) (ledger.Epoch, error) {
	value, err := s.Get(ctx, ledger.EpochKey())
	if value == nil {
		return ledger.Epoch{}, err
	}
	return ledger.ParseEpoch(value)
}

// read is etcd's Get. An embedded etcd has no client that would repeat one after an election.
func (s *Store) read(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	for {
		if resp, err := s.etcd.Get(ctx, key, opts...); !errors.Is(err, rpctypes.ErrLeaderChanged) {
			return resp, err
		}
	}
}

// Get reads one record's value, which is nil if there is none.
func (s *Store) Get(ctx context.Context, key ledger.Key) ([]byte, error) {
	resp, err := s.read(ctx, s.path(key))
	if err != nil || len(resp.Kvs) == 0 {
		return nil, translate(err)
	}
	return resp.Kvs[0].Value, nil
}

// Init starts the first epoch, unless the store has data.
func (s *Store) Init(ctx context.Context) error {
	epoch, err := s.Epoch(ctx)
	if err != nil {
		return err
	}
	if epoch.ID != "" {
		// Stored data may have up to 32 MiB of filler there. If this fails, the next start tries again.
		_, _ = s.etcd.Delete(ctx, s.prefix+"room/reserve/", clientv3.WithPrefix())
		return nil
	}
	first := ledger.Epoch{ID: rand.Text(), Format: ledger.Format}
	_, err = s.Commit(ctx, []ledger.Condition{{Key: ledger.EpochKey()}}, ledger.Txn{Writes: []ledger.Record{first.Record()}})
	return err
}

// Head returns the revision of the latest commit, as agreed by a quorum.
func (s *Store) Head(ctx context.Context) (int64, error) { return s.Revision(ctx, headKey()) }

// Revision returns when a record was last written, or zero if it is absent.
func (s *Store) Revision(ctx context.Context, key ledger.Key) (int64, error) {
	resp, err := s.read(ctx, s.path(key), clientv3.WithKeysOnly())
	if err != nil || len(resp.Kvs) == 0 {
		return 0, translate(err)
	}
	return resp.Kvs[0].ModRevision, nil
}

// Outcome is the result of a commit.
type Outcome struct {
	// Committed says for each part whether its conditions held.
	Committed []bool
	// Head is the revision at which a mirror has this commit, and whatever
	// made a condition fail.
	Head int64
}

// Commit runs independent transactions in one revision. If one of the shared
// conditions fails, all do. After any error but ErrNoSpace and ErrTooLarge, the
// commit may still take effect.
func (s *Store) Commit(ctx context.Context, shared []ledger.Condition, parts ...ledger.Txn) (Outcome, error) {
	if s.embedded != nil {
		if err := s.embedded.admit(len(parts) > 0 && parts[0].Closes); err != nil {
			return Outcome{}, err
		}
		defer s.embedded.count(parts)
		if s.embedded.Peers != nil {
			var cancel context.CancelFunc
			ctx, cancel = s.embedded.underLeader(ctx)
			defer cancel()
		}
	}
	var ops []clientv3.Op
	flat := len(parts) == 1 && len(parts[0].Conditions) == 0 // etcd checks a nested write once for each level
	if flat {
		ops = s.writes(parts[0].Writes)
	} else {
		ops = make([]clientv3.Op, 0, len(parts)+1)
		for _, part := range parts {
			ops = append(ops, clientv3.OpTxn(s.compares(part.Conditions), s.writes(part.Writes), nil))
		}
	}
	head, id := s.path(headKey()), ""
	if len(parts) > 0 {
		id = parts[0].ID
	}
	resp, err := s.etcd.Txn(ctx).If(s.compares(shared)...).Then(append(ops, clientv3.OpPut(head, id))...).Else(clientv3.OpGet(head)).Commit()
	if s.embedded == nil && errors.Is(err, rpctypes.ErrNoSpace) {
		return Outcome{}, fmt.Errorf("%w; compact and defragment it, then run: etcdctl alarm disarm", translate(err))
	}
	if err != nil {
		return Outcome{}, translate(err)
	}
	out := Outcome{Committed: make([]bool, len(parts))}
	if !resp.Succeeded {
		for _, kv := range resp.Responses[0].GetResponseRange().GetKvs() {
			out.Head = kv.ModRevision
		}
		return out, nil
	}
	out.Head = resp.Header.Revision
	for i := range parts {
		out.Committed[i] = flat || resp.Responses[i].GetResponseTxn().GetSucceeded()
	}
	return out, nil
}

func (s *Store) compares(conditions []ledger.Condition) []clientv3.Cmp {
	cmps := make([]clientv3.Cmp, len(conditions))
	for i, g := range conditions {
		cmps[i] = clientv3.Compare(clientv3.ModRevision(s.path(g.Key)), "=", g.Revision)
	}
	return cmps
}

// chunk is how many writes go in one nested transaction. etcd allows 128
// operations along any path, so two levels of these hold thousands.
const chunk = 61

func (s *Store) writes(records []ledger.Record) []clientv3.Op {
	ops := make([]clientv3.Op, 0, min(len(records), chunk)+1) // Commit may add one
	if len(records) > chunk {
		for part := range slices.Chunk(records, chunk) {
			ops = append(ops, clientv3.OpTxn(nil, s.writes(part), nil))
		}
		return ops
	}
	for _, r := range records {
		if r.Deleted {
			ops = append(ops, clientv3.OpDelete(s.path(r.Key)))
		} else {
			ops = append(ops, clientv3.OpPut(s.path(r.Key), string(r.Value)))
		}
	}
	return ops
}

func translate(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, rpctypes.ErrNoSpace):
		return fmt.Errorf("%w: etcd has reached its quota", ErrNoSpace)
	case errors.Is(err, rpctypes.ErrRequestTooLarge), errors.Is(err, rpctypes.ErrTooManyOps):
		return fmt.Errorf("%w: %w", ErrTooLarge, err)
	case errors.Is(err, rpctypes.ErrCompacted):
		return ErrCompacted
	}
	return fmt.Errorf("etcd: %w", err)
}
