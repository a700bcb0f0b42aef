package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// DefaultQuota is the size at which an embedded etcd takes no new claims.
const DefaultQuota = 8 << 30

// Embedded configures an etcd inside this process.
type Embedded struct {
	Dir string
	// Quota is in bytes. Zero means DefaultQuota.
	Quota int64
	// History is how long old revisions are kept at least. Zero means a minute.
	History time.Duration
	// Peers is nil for an etcd that listens on no port.
	Peers *Peers
	Log   *slog.Logger
}

type embedded struct {
	Embedded
	server *embed.Etcd
	client *clientv3.Client
	lock   *fileutil.LockedFile

	// closed is set by a commit that may have freed something.
	closed atomic.Bool
	// written is how many bytes were committed since all history was last dropped.
	written atomic.Int64

	stopUpkeep context.CancelFunc
}

// Open starts an etcd member, and keeps it compacted and defragmented. With
// Peers, it does not wait for a leader.
func Open(ctx context.Context, cfg Embedded) (*Store, error) {
	cfg.Quota, cfg.History = cmp.Or(cfg.Quota, DefaultQuota), cmp.Or(cfg.History, time.Minute)
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	if err := os.MkdirAll(cfg.Dir, 0o700); err != nil {
		return nil, fmt.Errorf("making the data directory: %w", err)
	}
	lock, err := lockData(cfg.Dir)
	if errors.Is(err, fileutil.ErrLocked) {
		return nil, fmt.Errorf("another Berth process is using the data in %s; stop it, or give another --data", cfg.Dir)
	} else if err != nil {
		return nil, fmt.Errorf("locking the data directory: %w", err)
	}
	e := &embedded{Embedded: cfg, lock: lock}
	if err := e.start(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("starting etcd in %s: %w", cfg.Dir, err), lock.Close())
	}
	e.keepSpareFile()
	upkeepCtx, stop := context.WithCancel(context.Background())
	e.stopUpkeep = stop
	// etcd keeps its database open until this has returned, also when it stops by itself.
	e.server.Server.GoAttach(func() { e.upkeep(upkeepCtx) })
	return &Store{etcd: e.client, prefix: DefaultPrefix, embedded: e}, nil
}

func lockData(dir string) (*fileutil.LockedFile, error) {
	return fileutil.TryLockFile(filepath.Join(dir, "server.lock"), os.O_WRONLY|os.O_CREATE, 0o600)
}

// InUse reports whether a process has a store open in the directory.
func InUse(dir string) bool {
	lock, err := lockData(dir)
	if err == nil {
		_ = lock.Close() // nothing was written
	}
	return errors.Is(err, fileutil.ErrLocked)
}

func (e *embedded) start(ctx context.Context) (err error) {
	if err := e.checkRoom(0); err != nil {
		return err
	}
	cfg := embed.NewConfig()
	cfg.Dir = filepath.Join(e.Dir, "etcd")
	damaged := func(what string, cause any) error {
		return fmt.Errorf("%s is damaged (%v); restore a backup into a new directory, or move %s away, and the agents bring their claims back", what, cause, cfg.Dir)
	}
	// etcd panics on a damaged file, and for its database in a goroutine of its own.
	database := datadir.ToBackendFileName(cfg.Dir)
	if db, err := bbolt.Open(database, 0, &bbolt.Options{ReadOnly: true, Timeout: time.Second}); err == nil {
		_ = db.Close() // nothing was written
	} else if errors.Is(err, bolterrors.ErrInvalid) || errors.Is(err, bolterrors.ErrChecksum) {
		return damaged(database, err)
	}
	defer func() {
		if r := recover(); r != nil {
			err = damaged("a file of it", r)
		}
	}()
	cfg.ListenClientUrls, cfg.ListenPeerUrls = nil, nil
	cfg.QuotaBackendBytes = e.hardQuota()
	cfg.SnapshotCount, cfg.SnapshotCatchUpEntries = 2000, 100 // entries stay in memory until then, and no follower needs them
	if e.Peers == nil {
		cfg.TickMs, cfg.ElectionMs = 10, 50 // a lone member waits out one election before it leads
	} else {
		e.Peers.configure(cfg)
	}
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(logBridge{e.Log}))
	if e.server, err = embed.StartEtcd(cfg); err != nil {
		return err
	}
	e.client = v3client.New(e.server.Server)
	if e.Peers != nil {
		return nil
	}
	if n := len(e.server.Server.Cluster().Members()); n > 1 {
		e.server.Close()
		return fmt.Errorf("it is one of %d servers, and cannot run without the folder cluster beside it", n)
	}
	select {
	case <-e.server.Server.ReadyNotify():
		return nil
	case <-e.server.Server.StopNotify():
		err = errors.New("it stopped while starting")
	case <-ctx.Done():
		err = ctx.Err()
	}
	e.server.Close()
	return err
}

func (e *embedded) close() {
	e.stopUpkeep()
	_ = e.client.Close() // it reports only that it was cancelled
	e.server.Close()
	_ = e.lock.Close()
}

// logBridge passes etcd's log to slog. Short of a crash, what matters of it
// comes back as an error, so the rest is for debugging only. Fields other than
// errors are dropped, since they may quote stored values.
type logBridge struct{ log *slog.Logger }

func (b logBridge) Enabled(level zapcore.Level) bool  { return level >= zapcore.WarnLevel }
func (b logBridge) With([]zapcore.Field) zapcore.Core { return b }
func (b logBridge) Sync() error                       { return nil }

func (b logBridge) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if b.Enabled(entry.Level) {
		return checked.AddCore(entry, b)
	}
	return checked
}

func (b logBridge) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	level := slog.LevelDebug
	if entry.Level > zapcore.ErrorLevel {
		level = slog.LevelError
	}
	var attrs []slog.Attr
	for _, f := range fields {
		if f.Type == zapcore.ErrorType {
			attrs = append(attrs, slog.Any(f.Key, f.Interface))
		}
	}
	b.log.LogAttrs(context.Background(), level, "etcd: "+entry.Message, attrs...)
	return nil
}
