package store

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// Peers makes an embedded etcd a member of a cluster.
type Peers struct {
	Name string
	// Address is where the other members reach it, and Listen where it listens for them.
	Address, Listen api.ServerAddress
	// CertFile has its chain and key, and is read at each handshake. CAFile is read once.
	CertFile, CAFile string
	// Join, for a directory without data, has the addresses of all members, which have added this one.
	Join []api.ServerAddress
	// Alone removes all other members, without asking them.
	Alone bool
}

func peerURL(a api.ServerAddress) url.URL { return url.URL{Scheme: "https", Host: a.String()} }

func peerURLs(a api.ServerAddress) []string { return []string{new(peerURL(a)).String()} }

func (p *Peers) configure(cfg *embed.Config) {
	cfg.Name, cfg.ForceNewCluster = p.Name, p.Alone
	cfg.ListenPeerUrls, cfg.AdvertisePeerUrls = []url.URL{peerURL(p.Listen)}, []url.URL{peerURL(p.Address)}
	// A host with several addresses may call from another than it listens on.
	cfg.PeerTLSInfo = transport.TLSInfo{CertFile: p.CertFile, KeyFile: p.CertFile, TrustedCAFile: p.CAFile, ClientCertAuth: true, SkipClientSANVerify: true}
	cfg.SnapshotCatchUpEntries = 1000
	members := []string{p.Name + "=" + peerURLs(p.Address)[0]}
	for i, a := range p.Join {
		cfg.ClusterState = embed.ClusterStateFlagExisting
		if a != p.Address { // etcd matches the others by their URLs, and no node's name has a space
			members = append(members, fmt.Sprintf("other %d=%s", i, peerURLs(a)[0]))
		}
	}
	cfg.InitialCluster = strings.Join(members, ",")
}

// Member is one of an embedded etcd's.
type Member struct {
	ID uint64
	// Name is empty until it has started.
	Name                  string
	Address               api.ServerAddress
	Learner, Leader, Self bool
}

// Members lists the members as this one knows them. It needs no quorum.
func (s *Store) Members() (members []Member) {
	etcd := s.embedded.server.Server
	for _, m := range etcd.Cluster().Members() {
		var address api.ServerAddress
		_ = address.UnmarshalText([]byte(strings.TrimPrefix(m.PeerURLs[0], "https://"))) // a member that has always been alone has none
		members = append(members, Member{uint64(m.ID), m.Name, address, m.IsLearner, m.ID == etcd.Leader(), m.ID == etcd.MemberID()})
	}
	return members
}

// ErrQuorum means that etcd refused a change of its members, since too few of the others answer, or have for five seconds.
var ErrQuorum = errors.New("too few servers would be left that answer")

func membersError(err error) error {
	if errors.Is(err, rpctypes.ErrUnhealthy) || errors.Is(err, rpctypes.ErrMemberNotEnoughStarted) {
		return ErrQuorum
	}
	return translate(err)
}

// AddLearner adds a member without a vote.
func (s *Store) AddLearner(ctx context.Context, address api.ServerAddress) error {
	_, err := s.etcd.MemberAddAsLearner(ctx, peerURLs(address))
	return membersError(err)
}

// Promote gives this member a vote. It fails until the member has caught up.
func (s *Store) Promote(ctx context.Context) error {
	_, err := s.etcd.MemberPromote(ctx, uint64(s.embedded.server.Server.MemberID()))
	return membersError(err)
}

// RemoveMember removes a member for good.
func (s *Store) RemoveMember(ctx context.Context, id uint64) error {
	_, err := s.etcd.MemberRemove(ctx, id)
	return membersError(err)
}

// Relocate sets where other members are to find this one.
func (s *Store) Relocate(ctx context.Context, address api.ServerAddress) error {
	_, err := s.etcd.MemberUpdate(ctx, uint64(s.embedded.server.Server.MemberID()), peerURLs(address))
	return membersError(err)
}

// Removed is closed when this member has learnt that it is none any more, or the store is closed.
func (s *Store) Removed() <-chan struct{} { return s.embedded.server.Server.StoppingNotify() }

// CheckDisk fails if the disk is too full to take what other members commit. etcd would end the process.
func (s *Store) CheckDisk() error { return s.embedded.checkRoom(0) }

// underLeader ends a call when the leader changes. etcd drops what it had sent to the old one, and would wait for its timeout.
func (e *embedded) underLeader(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	changed := e.server.Server.LeaderChangedNotify()
	go func() {
		wait.Until(ctx, changed)
		cancel()
	}()
	return ctx, cancel
}

// HasData reports whether an embedded etcd has ever run in the directory.
func HasData(dir string) bool { return wal.Exist(datadir.ToWALDir(filepath.Join(dir, "etcd"))) }

// SetAside moves a stopped member's data out of the way, in place of what was there. It may hold the last copy of a change.
func SetAside(dir string) error {
	data, aside := filepath.Join(dir, "etcd"), filepath.Join(dir, "etcd.removed")
	if !HasData(dir) {
		return os.RemoveAll(data)
	}
	if err := os.RemoveAll(aside); err != nil {
		return err
	}
	return os.Rename(data, aside)
}
