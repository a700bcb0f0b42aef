// Package servertest runs a real Berth server inside a test.
package servertest

import (
	"log/slog"
	"net"
	"net/netip"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/serve"
	"github.com/berth/berth/internal/control/server"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/lab"
)

// Options change what StartWith runs. The zero Options have no token.
type Options struct {
	// AdminSecret turns tokens on.
	AdminSecret string
	// Store, if set, is used in place of a new embedded etcd. Servers that
	// share one form a cluster.
	Store registry.Store
	// Listen is the address to listen on. Empty means a free loopback port.
	Listen string
	// Resolver is asked for named sources. Without it every lookup fails, and none reaches the host's.
	Resolver string
	// Node is reported as the server's own.
	Node     string
	Registry registry.Config
	Log      *slog.Logger
}

// Server is a running server. It stops when the test ends.
type Server struct {
	URL string
	// Client has the admin token.
	Client   *client.Client
	Registry *registry.Registry
	API      *server.Server
	Store    registry.Store
	// Stop ends the server but not its store, so that another can take over.
	Stop func()
}

// OpenStore starts an embedded etcd that lasts until the test ends.
func OpenStore(t testing.TB) *store.Store {
	t.Helper()
	s, err := store.Open(t.Context(), store.Embedded{Dir: t.TempDir()})
	check(t, err)
	t.Cleanup(s.Close)
	return s
}

// Start runs a server on an embedded etcd, without a token, ranges or nodes.
func Start(t testing.TB) *Server {
	t.Helper()
	return StartWith(t, Options{})
}

// StartWith runs a server, and waits until it is ready.
func StartWith(t testing.TB, opts Options) *Server {
	t.Helper()
	if opts.Store == nil {
		opts.Store = OpenStore(t)
	}
	if opts.Listen == "" {
		opts.Listen = lab.FreeAddress(t).String()
	}
	listener, err := net.Listen("tcp", opts.Listen)
	check(t, err)
	cfg := serve.Config{Store: opts.Store, Registry: opts.Registry, API: listener, Node: opts.Node, Resolvers: []string{opts.Resolver}, Log: opts.Log}
	if opts.AdminSecret != "" {
		cfg.AdminSecret = func() string { return opts.AdminSecret }
	}
	running, err := serve.Start(cfg)
	check(t, err)
	s := &Server{URL: running.URL, Store: opts.Store, Registry: running.Registry, API: running.API, Stop: running.Stop}
	s.Client = s.ClientFor(t, opts.AdminSecret)
	t.Cleanup(func() {
		s.Stop()
		select {
		case err := <-running.Failed():
			t.Errorf("the server failed: %v", err)
		default:
		}
	})
	check(t, running.AwaitReady(t.Context()))
	return s
}

// ClientFor returns a client that has this secret.
func (s *Server) ClientFor(t testing.TB, secret string) *client.Client {
	t.Helper()
	c, err := client.New(client.Config{Servers: []string{s.URL}, Token: secret})
	check(t, err)
	t.Cleanup(c.Close)
	return c
}

// AddRange creates a range, with ports written as in berth.yaml.
func (s *Server) AddRange(t testing.TB, name, ports string, allow ...api.Source) {
	t.Helper()
	spans, err := api.ParseSpans(ports)
	check(t, err)
	_, err = s.Client.PutRange(t.Context(), api.Range{Name: name, Ports: spans, Allow: allow})
	check(t, err)
}

// AddNode registers a node.
func (s *Server) AddNode(t testing.TB, name, address string) {
	t.Helper()
	_, err := s.Client.PutNode(t.Context(), api.Node{Name: name, Address: netip.MustParseAddr(address)})
	check(t, err)
}

// Heartbeat sends one for a registered node, after joining as its agent "agent" if it has none.
func (s *Server) Heartbeat(t testing.TB, node string, h api.Heartbeat) {
	t.Helper()
	n, err := s.Client.Node(t.Context(), node)
	check(t, err)
	if h.Agent = ledger.AgentID(n.Status); h.Agent == "" {
		h.Agent = "agent"
		_, err = s.Client.Join(t.Context(), api.Join{Node: n, Agent: api.AgentIdentity{ID: h.Agent}})
		check(t, err)
	}
	_, err = s.Client.Heartbeat(t.Context(), node, h)
	check(t, err)
}

// Position returns that of an agent which has all that is stored.
func (s *Server) Position(t testing.TB) (at api.Position) {
	t.Helper()
	head, err := s.Store.Head(t.Context())
	check(t, err)
	check(t, s.Registry.Read(t.Context(), func(state *ledger.State) { at = state.Position(head) }))
	return at
}

// Token creates a token and returns its secret.
func (s *Server) Token(t testing.TB, token api.Token) string {
	t.Helper()
	made, err := s.Client.CreateToken(t.Context(), token)
	check(t, err)
	return made.Secret
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
