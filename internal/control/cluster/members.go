package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/wait"
)

const (
	answerWithin = 1500 * time.Millisecond
	// learnerPatience is how long a joining server may not answer before it is removed.
	learnerPatience = 10 * time.Second
	// settleFor outlasts the five seconds for which etcd wants its members to have been connected.
	settleFor = 7 * time.Second
)

// self returns the zero Member while this one is not among them.
func self(members []store.Member) store.Member {
	if i := slices.IndexFunc(members, func(m store.Member) bool { return m.Self }); i >= 0 {
		return members[i]
	}
	return store.Member{}
}

func nameOf(m store.Member) string { return cmp.Or(m.Name, m.Address.Host) }

func reach(ctx context.Context, address api.ServerAddress) error {
	conn, err := (&net.Dialer{Timeout: answerWithin}).DialContext(ctx, "tcp", address.String())
	if err == nil {
		_ = conn.Close() // nothing was sent
	}
	return err
}

// away says for each member whether its API fails to answer. A frozen process would still take a bare connection.
func (s *seat) away(ctx context.Context, members []store.Member) []bool {
	list := make([]bool, len(members))
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: answerWithin}, Config: s.Host.Config().Settings().TLS}
	var asking sync.WaitGroup
	for i, m := range members {
		if m.Self {
			continue
		}
		asking.Go(func() {
			conn, err := dialer.DialContext(ctx, "tcp", apiOf(m.Address).String())
			if err == nil {
				_ = conn.Close() // nothing was sent
			}
			_, otherCA := errors.AsType[*tls.CertificateVerificationError](err) // it answers, and has yet to get the new one
			list[i] = err != nil && !otherCA
		})
	}
	asking.Wait()
	return list
}

// absent names the members that are away.
func (s *seat) absent(ctx context.Context, members []store.Member) (names []string) {
	for i, away := range s.away(ctx, members) {
		if away {
			names = append(names, nameOf(members[i]))
		}
	}
	return names
}

func (s *seat) voters() []store.Member {
	return slices.DeleteFunc(s.store.Members(), func(m store.Member) bool { return m.Learner })
}

// announced returns what a member has lately said of itself, if anything.
func (s *seat) announced(m store.Member) api.Server {
	for _, server := range s.registry.Servers() {
		if server.Member.Address == apiOf(m.Address) {
			return server
		}
	}
	return api.Server{}
}

// Servers implements [server.Cluster].
func (s *seat) Servers(ctx context.Context) (list []api.Server) {
	members := s.store.Members()
	for i, away := range s.away(ctx, members) {
		m := members[i]
		server := s.announced(m)
		server.Name, server.Member.Address, server.Member.Role, server.Member.Away = nameOf(m), apiOf(m.Address), api.Follower, away
		if m.Leader {
			server.Member.Role = api.Leader
		} else if m.Learner {
			server.Member.Role = api.Learner
		}
		list = append(list, server)
	}
	slices.SortFunc(list, func(a, b api.Server) int { return strings.Compare(a.Name, b.Name) })
	return list
}

// Has implements [server.Cluster].
func (s *seat) Has(node string) bool {
	return slices.ContainsFunc(s.store.Members(), func(m store.Member) bool { return m.Name == node })
}

// Add implements [server.Cluster]. It may be repeated at any point.
func (s *seat) Add(ctx context.Context, host api.Token, req api.SeatRequest) (granted api.Seat, err error) {
	s.adding.Lock()
	defer s.adding.Unlock()
	node := host.Nodes[0]
	if err := s.registry.Read(ctx, func(state *ledger.State) { host, _ = state.Token(host.Name) }); err != nil {
		return granted, err
	}
	if !host.Server && !s.Has(node) {
		return granted, api.Errorf(api.CodeForbidden, "node %s was not invited as a server, or has been removed; ask for: berth invite --as server --node %[1]s", node)
	}
	for _, address := range []api.ServerAddress{req.Address, peerOf(req.Address)} {
		if err := reach(ctx, address); err != nil {
			return granted, api.Errorf(api.CodeInvalid, "server %s cannot reach the new one: %v; let the servers reach each other's ports %d to %d, or give another --cluster-address", s.node, err, req.Address.Port, xdsOf(req.Address).Port)
		}
	}
	// A member whose data is lost needs the right until it is a member again.
	if err := cmp.Or(s.registry.SetServer(ctx, node, true), s.makeRoom(ctx, node, peerOf(req.Address))); err != nil {
		return granted, err
	}
	// etcd asks for a quorum of as many as there will be.
	if voters := s.voters(); len(voters) > 1 {
		if absent := s.absent(ctx, voters); len(voters)-len(absent) <= (len(voters)+1)/2 {
			return granted, api.Errorf(api.CodeInvalid, "server %s is away, so no other can be added; bring it back, or run: berth servers remove %[1]s", absent[0])
		}
	}
	if err := settled(ctx, func() error { return s.store.AddLearner(ctx, peerOf(req.Address)) }); err != nil {
		return granted, err
	}
	for _, m := range s.store.Members() {
		granted.Members = append(granted.Members, apiOf(m.Address))
	}
	authority, _ := s.latest()
	granted.Authority = encode(authority)
	return granted, nil
}

// makeRoom removes what is left of a node's earlier membership.
func (s *seat) makeRoom(ctx context.Context, node string, peer api.ServerAddress) error {
	for _, m := range s.store.Members() {
		switch {
		case m.Name == node, m.Learner && m.Address == peer:
			if err := s.remove(ctx, m); err != nil {
				return err
			}
		case m.Address == peer:
			return api.Errorf(api.CodeExists, "server %s has the address %s; give another --cluster-address, or first run: berth servers remove %[1]s", nameOf(m), apiOf(peer))
		case m.Learner:
			return api.Errorf(api.CodeUnavailable, "%s is joining, and one server joins at a time", nameOf(m))
		}
	}
	return nil
}

// Remove implements [server.Cluster].
func (s *seat) Remove(ctx context.Context, name string) error {
	members := s.store.Members()
	if !slices.ContainsFunc(members, func(m store.Member) bool { return m.Leader }) {
		return api.Errorf(api.CodeUnavailable, "the servers have no leader, so none can be removed; bring most back, or run berth servers recover on one")
	}
	if err := s.registry.Sync(ctx); err != nil {
		return err
	}
	members = s.store.Members()
	i := slices.IndexFunc(members, func(m store.Member) bool { return nameOf(m) == name })
	if i < 0 {
		return nil
	}
	if err := s.registry.SetServer(ctx, name, false); err != nil {
		return err
	}
	return s.remove(ctx, members[i])
}

// remove refuses to leave the others without a quorum.
func (s *seat) remove(ctx context.Context, gone store.Member) error {
	left := slices.DeleteFunc(s.voters(), func(m store.Member) bool { return m.ID == gone.ID })
	if answering := len(left) - len(s.absent(ctx, left)); answering <= len(left)/2 && !gone.Learner {
		return api.Errorf(api.CodeInvalid, "without %s, %d of %d servers would answer, which is no quorum; first bring back or remove those that are away, or add another; see berth servers", nameOf(gone), answering, len(left))
	}
	return settled(ctx, func() error { return s.store.RemoveMember(ctx, gone.ID) })
}

// settled repeats a change that etcd refuses while a member is new.
func settled(ctx context.Context, change func() error) error {
	for began := time.Now(); ; {
		if err := change(); !errors.Is(err, store.ErrQuorum) || time.Since(began) > settleFor || !wait.For(ctx, 50*time.Millisecond) {
			return err
		}
	}
}

// dropLostLearner has the leader remove a server whose join was cut off.
func (s *seat) dropLostLearner(ctx context.Context, members []store.Member) error {
	i := slices.IndexFunc(members, func(m store.Member) bool { return m.Learner })
	if i < 0 || !self(members).Leader || reach(ctx, apiOf(members[i].Address)) == nil {
		s.learnerHeard = time.Now()
	} else if time.Since(s.learnerHeard) > learnerPatience {
		s.Log.Warn("removing a server that did not finish joining", "address", apiOf(members[i].Address))
		return s.store.RemoveMember(ctx, members[i].ID)
	}
	return nil
}

// Recover implements [server.Cluster].
func (s *seat) Recover(ctx context.Context) error {
	voters := s.voters()
	switch answering := len(voters) - len(s.absent(ctx, voters)); {
	case !self(voters).Self:
		return api.Errorf(api.CodeInvalid, "this server has not finished joining, so its data may not be whole; recover another")
	case answering > len(voters)/2:
		return api.Errorf(api.CodeInvalid, "%d of %d servers answer, so the quorum is not lost; to drop one that is gone, run: berth servers remove NAME", answering, len(voters))
	}
	wait.Wake(s.recovering)
	return nil
}
