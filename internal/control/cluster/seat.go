package cluster

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/server"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/pki"
)

const (
	// describeWait is below a client's timeout.
	describeWait = 10 * time.Second
	// askAfter is how long a server goes without a leader before it asks the others whether it is still a member.
	askAfter = 3 * time.Second
)

// seat is one run of a Member's server.
type seat struct {
	*Member
	node     string
	address  api.ServerAddress
	store    *store.Store
	registry *registry.Registry

	authority   atomic.Pointer[pki.Authority]
	certificate atomic.Pointer[tls.Certificate]
	// trusted is the serial of the oldest CA that etcd was started with.
	trusted int
	// news is replaced when the cluster's description changes.
	news       atomic.Pointer[news]
	recovering chan struct{}
	// adding lets in one new server at a time.
	adding sync.Mutex

	// Only tend uses these: when there last was a leader, and no learner that did not answer.
	led, learnerHeard time.Time
}

type news struct {
	tag      string
	outdated chan struct{}
}

func (s *seat) attach(r *registry.Registry) server.Cluster {
	s.registry = r
	s.news.Store(&news{outdated: make(chan struct{})})
	return s
}

// Listens implements [server.Cluster].
func (s *seat) Listens(local net.Addr) bool {
	tcp, ok := local.(*net.TCPAddr)
	if !ok {
		return false
	}
	at := api.ServerAddress{Host: s.address.Host, Port: tcp.AddrPort().Port()}
	if s.address.IP().IsValid() {
		at.Host = tcp.AddrPort().Addr().Unmap().String()
	}
	return at == s.address || at == xdsOf(s.address)
}

// XDS implements [server.Cluster].
func (s *seat) XDS() string { return xdsOf(s.address).String() }

// Self implements [server.Cluster].
func (s *seat) Self() api.Member {
	return api.Member{Address: s.address, CA: s.authority.Load().Serial, OldestCA: s.trusted}
}

func describe(a pki.Authority, servers []api.ServerAddress) api.Cluster {
	slices.SortFunc(servers, api.ServerAddress.Compare)
	sum := sha256.Sum256(fmt.Append(a.Bundle(), servers))
	return api.Cluster{ID: a.ID, First: a.First, Servers: servers, CA: string(a.Bundle()), Tag: fmt.Sprintf("%x", sum[:8])}
}

func (s *seat) description() api.Cluster {
	var voters []api.ServerAddress
	for _, m := range s.store.Members() {
		if !m.Learner {
			voters = append(voters, apiOf(m.Address))
		}
	}
	a, _ := s.latest()
	return describe(a, voters)
}

// Describe implements [server.Cluster]. It needs a quorum, so a server that was left behind tells nobody.
func (s *seat) Describe(ctx context.Context, tag string) (api.Cluster, error) {
	if n := s.news.Load(); tag != "" && tag == s.description().Tag {
		select {
		case <-n.outdated:
		case <-time.After(describeWait):
		case <-ctx.Done():
		}
	}
	if err := s.registry.Sync(ctx); err != nil {
		return api.Cluster{}, err
	}
	return s.description(), nil
}

// tend does the server's own duties, and returns why it must stop.
func (s *seat) tend(ctx context.Context, failed <-chan error, works func()) error {
	s.led, s.learnerHeard = time.Now(), time.Now()
	for pause := 10 * time.Millisecond; ; pause = min(pause+pause/4, 250*time.Millisecond) {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case err := <-failed:
			return err
		case <-s.store.Removed():
			return errRemoved
		case <-s.recovering:
			return errAlone
		case <-time.After(pause):
		}
		members := s.store.Members()
		if err := s.store.CheckDisk(); err != nil && len(members) > 1 {
			return err
		}
		switch err := s.step(ctx, members); {
		case errors.Is(err, errRemoved), errors.Is(err, errRestart):
			return err
		case err == nil:
			works()
		}
	}
}

// step does what is due. What fails is tried at the next.
func (s *seat) step(ctx context.Context, members []store.Member) error {
	ctx, cancel := context.WithTimeout(ctx, askAfter)
	defer cancel()
	if slices.ContainsFunc(members, func(m store.Member) bool { return m.Leader }) {
		s.led = time.Now()
	} else if time.Since(s.led) > askAfter {
		s.led = time.Now()
		return s.checkMembership(ctx)
	}
	if err := s.registry.Ready(); err != nil {
		return err
	}
	if n, tag := s.news.Load(), s.description().Tag; tag != n.tag {
		s.news.Store(&news{tag, make(chan struct{})})
		close(n.outdated)
	}
	if !self(members).Self {
		return errors.New("it is being added or removed")
	}
	if s.Host.Record().Joining {
		return s.finishJoining(ctx, members)
	}
	if err := cmp.Or(s.keepCredential(ctx), s.dropLostLearner(ctx, members)); err != nil {
		return err
	}
	return s.tendAuthority(ctx, members)
}

// checkMembership is for a server that has no leader. One that was removed while it was
// down learns that from etcd, unless the others no longer trust its certificate.
func (s *seat) checkMembership(ctx context.Context) error {
	berth, err := s.others()
	if err != nil {
		return err
	}
	defer berth.Close()
	now, err := berth.Cluster(ctx, "")
	if err == nil && !slices.Contains(now.Servers, s.address) && !s.Host.Record().Joining {
		return errRemoved
	}
	return errors.New("there is no leader")
}

func (s *seat) finishJoining(ctx context.Context, members []store.Member) error {
	if self(members).Learner {
		if err := s.store.Promote(ctx); err != nil {
			return err
		}
	}
	s.Log.Info("this host is now one of the servers", "servers", len(members))
	if warning := api.QuorumWarning(len(members)); warning != "" {
		s.Log.Warn(warning)
	}
	return s.Host.Update(func(r *membership.Record) { r.Joining = false })
}

// keepCredential stores the host's token if the store lacks it, as on the first server and after a restore,
// unless another host is taking this one's place. A member needs no right to become a server, and
// must not keep one in case it is removed.
func (s *seat) keepCredential(ctx context.Context) (err error) {
	own := api.Token{Name: api.HostToken(s.node), Role: api.RoleHost, Nodes: []string{s.node}, Secret: s.Host.Record().Secret}
	var stored api.Token
	var known bool
	s.registry.View(func(state *ledger.State) {
		stored, _ = state.Token(own.Name)
		_, known = state.Authenticate(own.Secret)
	})
	if !known && !stored.Server {
		_, _, err = s.registry.PutToken(ctx, own, true)
	} else if known && stored.Server {
		err = s.registry.SetServer(ctx, s.node, false)
	}
	return err
}
