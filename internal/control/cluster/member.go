// Package cluster runs a server as one of several on the embedded etcd: it
// joins and leaves them, and keeps the cluster's CA.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/serve"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/wait"
)

// DefaultPort is the first of a server's three ports for other hosts.
const DefaultPort = 4782

// A server's API is at its own address, and etcd and xDS are at the next two ports.
func peerOf(a api.ServerAddress) api.ServerAddress {
	return api.ServerAddress{Host: a.Host, Port: a.Port + 1}
}
func xdsOf(a api.ServerAddress) api.ServerAddress {
	return api.ServerAddress{Host: a.Host, Port: a.Port + 2}
}
func apiOf(peer api.ServerAddress) api.ServerAddress {
	return api.ServerAddress{Host: peer.Host, Port: peer.Port - 1}
}

// listenAt returns where a server listens. One with a host name does at every address, since the name may not lead to it yet.
func listenAt(a api.ServerAddress) api.ServerAddress {
	if !a.IP().IsValid() {
		a.Host = netip.IPv4Unspecified().String() // to Go, that is both families
	}
	return a
}

// OpenStore opens a server's store.
type OpenStore func(context.Context, *slog.Logger) (*store.Store, error)

// Member keeps a host's server running for as long as it is one. The host's
// workloads do not depend on it, so its failures are only logged.
type Member struct {
	// Dir is the data directory.
	Dir  string
	Host *membership.Host
	// Quota is as in [store.Embedded].
	Quota int64
	// Public, if valid, is in the certificate too.
	Public netip.Addr
	// Start starts a server. Stop ends it, and closes the store.
	Start func(context.Context, *serve.Cluster, OpenStore) (s *serve.Server, stop func(), err error)
	Log   *slog.Logger

	running atomic.Pointer[serve.Server]
	// alone makes the next start remove the other members.
	alone bool
}

// Why a server stops by itself.
var (
	errRemoved = errors.New("it is no longer one of the servers")
	errRestart = errors.New("it restarts")
	errAlone   = errors.New("it restarts as the only server")
)

// Run serves until ctx ends, or the host is a server no more. It calls started once: when
// the server first works, or with the error if its first start fails.
func (m *Member) Run(ctx context.Context, started func(error)) {
	var once sync.Once
	tell := func(err error) { once.Do(func() { started(err) }) }
	var complained time.Time
	for failures := 0; m.IsServer(); {
		err := m.serve(ctx, func() {
			failures, complained = 0, time.Time{}
			m.Host.SetServerDown(false)
			tell(nil)
		})
		if tell(cmp.Or(ctx.Err(), err)); ctx.Err() != nil {
			return
		}
		switch {
		case errors.Is(err, errRestart), errors.Is(err, errAlone):
			m.alone = errors.Is(err, errAlone)
			continue
		case errors.Is(err, errRemoved):
			if err = m.leave(); err == nil {
				continue
			}
		}
		if m.Host.SetServerDown(true); time.Since(complained) > 30*time.Second {
			complained = time.Now()
			m.Log.Error("this host's server does not run, and is tried again; its workloads are not affected", "error", err)
		}
		failures++
		if !wait.For(ctx, wait.Backoff(failures, 100*time.Millisecond, 3*time.Second)) {
			return
		}
	}
}

// leave makes the host a plain node. One that was still joining begins again instead.
func (m *Member) leave() error {
	if m.Host.Record().Joining {
		return store.SetAside(m.Dir)
	}
	m.Log.Warn("this host is no longer one of the servers, and goes on as a node")
	err := m.Host.Update(func(r *membership.Record) { r.Seat = api.ServerAddress{} })
	return errors.Join(err, store.SetAside(m.Dir), m.forgetAuthority())
}

// serve runs the server once, and says why it has stopped.
func (m *Member) serve(ctx context.Context, works func()) error {
	record := m.Host.Record()
	s := &seat{Member: m, node: record.Node, address: record.Seat, recovering: make(chan struct{}, 1)}
	listeners, err := listen(s.address, xdsOf(s.address))
	if err != nil {
		return err
	}
	defer closeAll(listeners)
	peers := m.peers()
	if !store.HasData(m.Dir) && !record.IsOnlyServer() {
		if peers.Join, err = m.askForSeat(ctx); err != nil {
			return err
		}
	}
	authority, err := m.loadAuthority()
	if err == nil {
		err = s.adopt(authority)
	}
	if err != nil {
		return err
	}
	s.trusted = authority.Oldest()
	shared := &serve.Cluster{API: listeners[0], XDS: listeners[1], TLS: pki.Certificate(s.certificate.Load).ServerConfig(), Name: s.node, Seat: s.attach}
	server, stop, err := m.Start(ctx, shared, func(ctx context.Context, log *slog.Logger) (_ *store.Store, err error) {
		s.store, err = store.Open(ctx, store.Embedded{Dir: m.Dir, Quota: m.Quota, Peers: peers, Log: log})
		return s.store, err
	})
	if err != nil {
		if peers.Join != nil { // or it would start from half of what etcd writes for a new member
			err = errors.Join(err, store.SetAside(m.Dir))
		}
		return err
	}
	defer stop()
	m.alone = false
	m.running.Store(server)
	return s.tend(ctx, server.Failed(), works)
}

func (m *Member) peers() *store.Peers {
	record := m.Host.Record()
	return &store.Peers{Name: record.Node, Address: peerOf(record.Seat), Listen: listenAt(peerOf(record.Seat)), CertFile: m.file(certFile), CAFile: m.file(caFile), Alone: m.alone}
}

// askForSeat has the servers add this one as a learner, and returns where they all are.
func (m *Member) askForSeat(ctx context.Context) (peers []api.ServerAddress, err error) {
	address := m.Host.Record().Seat
	// The servers check that they reach it, before etcd listens there.
	placeholder, err := listen(peerOf(address))
	if err != nil {
		return nil, err
	}
	defer closeAll(placeholder)
	berth, err := m.others()
	if err != nil {
		return nil, err
	}
	defer berth.Close()
	if err := m.Host.Update(func(r *membership.Record) { r.Joining = true }); err != nil {
		return nil, err
	}
	granted, err := berth.AddServer(ctx, api.SeatRequest{Address: address})
	if api.CodeOf(err) == api.CodeForbidden {
		m.Log.Error("this host may not become a server", "reason", err)
		return nil, cmp.Or(m.Host.Update(func(r *membership.Record) { r.Joining = false }), errRemoved)
	} else if err != nil {
		return nil, fmt.Errorf("joining the servers: %w", err)
	}
	for _, member := range granted.Members {
		peers = append(peers, peerOf(member))
	}
	return peers, disk.Replace(m.file(authorityFile), 0o600, granted.Authority)
}

// others returns a client of the other servers, which tries each once.
func (m *Member) others() (*client.Client, error) {
	own, settings := membership.URL(m.Host.Record().Seat), m.Host.Config().Settings()
	servers := slices.DeleteFunc(slices.Clone(settings.Servers), func(url string) bool { return url == own })
	if len(servers) == 0 {
		return nil, errors.New("there is no other server")
	}
	return client.New(client.Config{Servers: servers, Token: settings.Token, TLS: settings.TLS, RetryFor: -1})
}

// Admin returns an admin's client of this host's server, which outlasts its restarts.
func (m *Member) Admin() *client.Client {
	berth, _ := client.New(client.Config{Transport: m}) // it has no setting that could be wrong
	return berth
}

// IsServer reports whether the host is one of the servers, or is to become one.
func (m *Member) IsServer() bool { return m.Host.Record().Seat.IsValid() }

// RoundTrip implements [http.RoundTripper].
func (m *Member) RoundTrip(r *http.Request) (*http.Response, error) {
	if s := m.running.Load(); s != nil {
		return s.Transport.RoundTrip(r)
	}
	return nil, &net.OpError{Op: "dial", Net: "pipe", Err: errors.New("this host's server has not started")}
}

func listen(addresses ...api.ServerAddress) (listeners []net.Listener, err error) {
	for _, address := range addresses {
		l, err := net.Listen("tcp", listenAt(address).String())
		if err != nil {
			closeAll(listeners)
			return nil, fmt.Errorf("%w; a server needs three ports in a row at its --cluster-address", err)
		}
		listeners = append(listeners, l)
	}
	return listeners, nil
}

func closeAll(listeners []net.Listener) {
	for _, l := range listeners {
		_ = l.Close() // the server may have
	}
}

// CheckSeat returns an error unless this host can listen as a server at an address.
func CheckSeat(address api.ServerAddress) error {
	listeners, err := listen(address, peerOf(address), xdsOf(address))
	closeAll(listeners)
	return err
}

// PeersOf returns how the etcd in a data directory meets the other members, or nil if there are none.
func PeersOf(dir string) (*store.Peers, error) {
	host, err := membership.Open(dir)
	if err != nil || !host.Record().Seat.IsValid() || host.Record().IsOnlyServer() || !store.HasData(dir) {
		return nil, err
	}
	return (&Member{Dir: dir, Host: host}).peers(), nil
}
