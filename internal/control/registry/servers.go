package registry

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/wait"
)

// announceEvery is how often a server repeats itself. It is forgotten after
// three such silences.
const announceEvery = 5 * time.Second

func serverKey() ledger.Key { return ledger.Key{Kind: ledger.KindMeta, Name: "server"} }

// broadcast tells every running server something, by overwriting a key that
// they all watch. What the key holds afterwards does not matter.
func (r *Registry) broadcast(ctx context.Context, key ledger.Key, message any) error {
	value, err := json.Marshal(message)
	if err != nil {
		return err
	}
	txn := ledger.Txn{Writes: []ledger.Record{{Key: key, Value: value}}}
	return r.transact(ctx, func(*ledger.State) ledger.Step { return ledger.Step{Txn: txn} })
}

// servers is what this server has heard of all of them.
type servers struct {
	mu    sync.Mutex
	known []heardServer
}

type heardServer struct {
	api.Server
	at time.Time
}

func (s heardServer) gone(now time.Time) bool { return now.Sub(s.at) > 3*announceEvery }

func (s *servers) observe(commit []ledger.Record, now time.Time) {
	for _, record := range commit {
		if record.Key != serverKey() {
			continue
		}
		var server api.Server
		if json.Unmarshal(record.Value, &server) == nil {
			s.mu.Lock()
			s.known = slices.DeleteFunc(s.known, func(old heardServer) bool { return old.Name == server.Name || now.Sub(old.at) > hungFor })
			s.known = append(s.known, heardServer{server, now})
			s.mu.Unlock()
		}
	}
}

// hungFor is how long after a server's last announcement its clients may still
// be waiting for it, or finding their way to another.
const hungFor = 3 * announceEvery

// anyJustStopped reports whether a server has lately missed its announcement.
func (s *servers) anyJustStopped(now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.known, func(server heardServer) bool {
		quiet := now.Sub(server.at)
		return quiet > announceEvery+2*time.Second && quiet < hungFor
	})
}

// Announce tells all servers of this one until ctx ends: within a second of a
// change, and now and then without one.
func (r *Registry) Announce(ctx context.Context, self func() api.Server) {
	var last heardServer
	for live := true; live; live = wait.For(ctx, time.Second) {
		if now := self(); (now != last.Server || time.Since(last.at) > announceEvery) && r.broadcast(ctx, serverKey(), now) == nil {
			last = heardServer{now, time.Now()}
		}
	}
}

// Servers returns, by name, the servers that have announced themselves lately.
func (r *Registry) Servers() []api.Server {
	r.servers.mu.Lock()
	defer r.servers.mu.Unlock()
	list := []api.Server{}
	for _, s := range r.servers.known {
		if !s.gone(time.Now()) {
			list = append(list, s.Server)
		}
	}
	slices.SortFunc(list, func(a, b api.Server) int { return cmp.Compare(a.Name, b.Name) })
	return list
}
