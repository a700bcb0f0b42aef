// Package serve assembles a server from its parts, for the commands and for tests.
package serve

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"google.golang.org/grpc/test/bufconn"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/gate"
	"github.com/berth/berth/internal/control/refresh"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/server"
	"github.com/berth/berth/internal/discovery/dns"
	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/version"
)

// xdsDrain is the longest that a stopping server takes to hand its streams on.
const xdsDrain = 5 * time.Second

// Config describes a server. Only Store and API are needed.
type Config struct {
	// Store stays open when the server stops.
	Store    registry.Store
	Registry registry.Config
	// API, XDS and DNS are plain listeners, which the server closes.
	API, XDS net.Listener
	DNS      *dns.Listener
	// TLS, if set, is used on API and XDS.
	TLS *tls.Config
	// CertificateExpires, if set, says when the certificate of TLS ends.
	CertificateExpires func() time.Time
	// MaxStreams limits the open xDS streams. Zero means no limit.
	MaxStreams int
	// MaxConnections limits those of API and XDS together. Zero means what the limit on open files allows.
	MaxConnections int
	// Name, if set, is how the server announces itself to the others.
	Name string
	// AdminSecret and Node are as in [server.Config].
	AdminSecret func() string
	Node        string
	// Cluster is nil unless the server takes other hosts by invite.
	Cluster *Cluster
	// Resolvers, if set, are asked for named sources in place of the host's.
	Resolvers []string
	// Starting, if set, says what the process must still do before a claim can work.
	Starting func() error
	Log      *slog.Logger
}

// Cluster is how a server meets the other hosts of its cluster.
type Cluster struct {
	// API and XDS are plain listeners, which the server closes. TLS is used on both.
	API, XDS net.Listener
	TLS      *tls.Config
	// Name replaces that of the Config.
	Name string
	// Seat is called once, before any request.
	Seat func(*registry.Registry) server.Cluster
}

// Server is a running server.
type Server struct {
	// URL is where a client on this host reaches the API.
	URL string
	// Client is an admin's. It reaches the API without the network, through Transport.
	Client    *client.Client
	Transport http.RoundTripper
	// DialXDS reaches xDS without the network, for sidecars in this process.
	DialXDS  func(context.Context) (net.Conn, error)
	Registry *registry.Registry
	API      *server.Server

	failed chan error
	stops  []func()
}

// Start starts a server. It does not wait for the state; see [Server.AwaitReady].
func Start(cfg Config) (*Server, error) {
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	cfg.Registry.Log = cfg.Log
	apiPipe, xdsPipe := server.NewPipe(), bufconn.Listen(64<<10)
	s := &Server{URL: localURL(cfg), DialXDS: xdsPipe.DialContext, Registry: registry.New(cfg.Store, cfg.Registry), failed: make(chan error, 1)}
	var err error
	s.Transport = apiPipe.Transport()
	s.Client, err = client.New(client.Config{Servers: []string{s.URL}, Transport: s.Transport})
	if err != nil {
		return nil, err
	}

	connections := gate.New(cfg.MaxConnections)
	if cfg.API = connections.Listen(cfg.API); cfg.XDS != nil {
		cfg.XDS = connections.Listen(cfg.XDS)
	}
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	apiConfig := server.Config{Registry: s.Registry, AdminSecret: cfg.AdminSecret, Node: cfg.Node, NotReady: cfg.notReady, Metrics: metrics, Log: cfg.Log}
	if cfg.XDS != nil {
		apiConfig.XDS = cfg.XDS.Addr().String()
	}
	apiListeners, xdsListeners := []net.Listener{cfg.API, apiPipe}, []net.Listener{xdsPipe}
	if cfg.TLS != nil {
		apiListeners[0] = tls.NewListener(cfg.API, cfg.TLS)
	}
	if c := cfg.Cluster; c != nil {
		apiConfig.Cluster, cfg.Name = c.Seat(s.Registry), c.Name
		forGRPC := c.TLS.Clone()
		forGRPC.NextProtos = []string{"h2"}
		apiListeners = append(apiListeners, tls.NewListener(connections.Listen(c.API), c.TLS))
		xdsListeners = append(xdsListeners, tls.NewListener(connections.Listen(c.XDS), forGRPC))
	}
	s.API = server.New(apiConfig)
	ads := xds.NewServer(xds.Config{
		Source: s.Registry, TLS: cfg.TLS, Log: cfg.Log, MaxStreams: cfg.MaxStreams, Drain: xdsDrain, Authenticate: s.authenticate,
	})
	metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "berth_xds_streams", Help: "Open xDS streams on this server."},
		func() float64 { return float64(ads.Streams()) }))

	s.spawn(s.Registry.Run)
	s.spawn(refresh.Refresher{Registry: s.Registry, Resolvers: cfg.Resolvers, Log: cfg.Log}.Run)
	if cfg.CertificateExpires != nil {
		metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "berth_certificate_expiry_timestamp_seconds", Help: "When this server's certificate ends."},
			func() float64 { return float64(cfg.CertificateExpires().Unix()) }))
		s.spawn(cfg.watchCertificate)
	}
	s.spawn(func(ctx context.Context) error { return ads.Serve(ctx, cfg.XDS, xdsListeners...) })
	if cfg.DNS != nil {
		s.spawn(func(ctx context.Context) error { return dns.Serve(ctx, cfg.DNS, s.Registry) })
	}
	if cfg.Name != "" {
		s.spawn(func(ctx context.Context) error {
			s.Registry.Announce(ctx, func() api.Server {
				self := api.Server{Name: cfg.Name, Version: version.String(), XDSStreams: ads.Streams(), CertificateExpires: cfg.certificateExpires()}
				if cfg.Cluster != nil {
					self.Member = apiConfig.Cluster.Self()
				}
				return self
			})
			return nil
		})
	}
	s.spawn(func(ctx context.Context) error { return s.API.Serve(ctx, apiListeners...) })
	return s, nil
}

func localURL(cfg Config) string {
	address := *cfg.API.Addr().(*net.TCPAddr)
	if address.IP.IsUnspecified() {
		address.IP = net.IPv4(127, 0, 0, 1)
	}
	if cfg.TLS != nil {
		return "https://" + address.String()
	}
	return "http://" + address.String()
}

func (s *Server) authenticate(secret string, local, remote net.Addr) (api.Token, error) {
	ctx, cancel := context.WithTimeout(context.Background(), xdsDrain) // so that a lookup does not hold up a stop
	defer cancel()
	return s.API.Authenticate(ctx, secret, server.PeerAt(local, remote))
}

// spawn runs a part of the server until Stop.
func (s *Server) spawn(run func(context.Context) error) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := run(ctx); err != nil && ctx.Err() == nil {
			select {
			case s.failed <- err:
			default:
			}
		}
	}()
	s.stops = append(s.stops, func() {
		cancel()
		<-done
	})
}

// Failed receives the error of the first part that stops by itself.
func (s *Server) Failed() <-chan error { return s.failed }

// AwaitReady waits until the server has the state, or has failed.
func (s *Server) AwaitReady(ctx context.Context) error {
	err := s.Registry.AwaitReady(ctx)
	if err != nil && ctx.Err() == nil {
		return <-s.failed
	}
	return err
}

// Stop ends the parts, the last one first, and waits for them. It may be called again.
func (s *Server) Stop() {
	for _, stop := range slices.Backward(s.stops) {
		stop()
	}
}
