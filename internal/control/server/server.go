// Package server is Berth's HTTP API: routes, authorisation and limits.
package server

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/signin"
)

// Config describes a server.
type Config struct {
	Registry *registry.Registry
	// AdminSecret gives the admin token. If it is nil, root and this process's user are
	// admins, other users are readers, and the server must listen on loopback only.
	AdminSecret func() string
	// Cluster is nil unless the server takes other hosts by invite.
	Cluster Cluster
	// Node and XDS are reported in api.Info.
	Node, XDS string
	// NotReady, if set, says what else keeps the process from serving. /readyz
	// fails unless it returns nil.
	NotReady func() error
	// Metrics is served at /metrics. Nil means a registry of the server's own.
	Metrics *prometheus.Registry
	// MaxInFlight is how many requests may be under way, not counting those
	// that stay open on purpose. Those that close a port have as many again. Zero means 8,192.
	MaxInFlight int
	Log         *slog.Logger
}

// Server is the API's http.Handler.
type Server struct {
	cfg      Config
	registry *registry.Registry
	log      *slog.Logger
	table    []route
	mux      *http.ServeMux
	refusals *prometheus.CounterVec
	provider *signin.Provider
	// providerLogged is the Unix second in which trouble with the provider was last logged.
	providerLogged atomic.Int64
	inFlight       atomic.Int64
	tenants        sync.Map // of *tenant, by the name of a workload token

	// stopping ends when the server begins to shut down.
	stopping context.Context
	stop     context.CancelFunc
}

// New returns a server on a registry.
func New(cfg Config) *Server {
	cfg.Metrics = cmp.Or(cfg.Metrics, prometheus.NewRegistry())
	cfg.MaxInFlight = cmp.Or(cfg.MaxInFlight, 8192)
	s := &Server{
		cfg: cfg, provider: signin.New(), registry: cfg.Registry, mux: http.NewServeMux(), log: cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)),
		refusals: prometheus.NewCounterVec(prometheus.CounterOpts{Name: "berth_refusals_total", Help: "Requests that were refused."}, []string{"code"}),
	}
	s.stopping, s.stop = context.WithCancel(context.Background())
	// A counter that first shows at 1 has no increase for an alert to see.
	s.refusals.WithLabelValues(string(api.CodeRangeExhausted))
	cfg.Metrics.MustRegister(s.refusals, s.registry)
	s.table = s.routes()
	for _, rt := range s.table {
		s.mux.HandleFunc(rt.method+" "+rt.path, func(w http.ResponseWriter, r *http.Request) { s.serve(rt, w, r) })
	}
	s.mux.HandleFunc("/", s.noRoute)
	return s
}

// routes is the one table behind the mux, authorisation and OpenAPI.
func (s *Server) routes() []route {
	var all []route
	for _, group := range [][]route{s.systemRoutes(), s.rangeRoutes(), s.nodeRoutes(), s.claimRoutes(), s.accessRoutes(), s.sourceRoutes(), s.adapterRoutes(), s.statusRoutes(), s.pageRoutes(), s.historyRoutes(), s.tokenRoutes(), s.signInRoutes(), s.discoveryRoutes(), s.meshRoutes(), s.clusterRoutes()} {
		all = append(all, group...)
	}
	return all
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if s.goesByUser(localAddress(r)) {
		if err := checkLocal(r); err != nil {
			s.refuse(w, err)
			return
		}
	}
	s.mux.ServeHTTP(w, r)
}

func (s *Server) serve(rt route, w http.ResponseWriter, r *http.Request) {
	c := &call{w: w, r: r}
	if err := s.run(rt, c); err != nil {
		s.refuse(w, err)
	}
}

// run checks a call, lets it wait its turn, and hands it to its route.
func (s *Server) run(rt route, c *call) error {
	if err := c.exchangeProtocol(); err != nil {
		return err
	}
	if rt.public {
		return rt.handle(c)
	}
	caller := s.trackCaller(rt, c)
	if err := s.admit(rt, c); err != nil {
		return err
	}
	caller.Name = c.caller.Name
	if err := rt.checkQuery(c.r); err != nil {
		return err
	}
	dryRun, err := c.flag("dryRun", false)
	if err != nil {
		return err
	}
	c.dryRun, caller.DryRun = dryRun, dryRun
	if rt.longLived {
		defer s.holdOpen(c)()
		return rt.handle(c)
	}
	leave, err := s.enter(rt, c)
	if err != nil {
		return err
	}
	defer leave()
	// A reader has made no change that it could have given up on.
	if c.r.Header.Get(api.GaveUpHeader) != "" && (c.caller.Role != api.RoleReader || c.caller.Has(api.RoleAccess)) {
		if err := s.registry.Fence(c.r.Context(), c.caller.Name); err != nil {
			return err
		}
	}
	return rt.handle(c)
}

// holdOpen lifts the time limits of a request, and ends it at shutdown instead.
func (s *Server) holdOpen(c *call) (release func()) {
	control := http.NewResponseController(c.w)
	_ = control.SetReadDeadline(time.Time{}) // a writer without deadlines has none to lift
	_ = control.SetWriteDeadline(time.Now().Add(10 * time.Minute))
	ctx, cancel := context.WithCancel(c.r.Context())
	stop := context.AfterFunc(s.stopping, cancel)
	c.r = c.r.WithContext(ctx)
	return func() {
		stop()
		cancel()
	}
}

// Serve answers on the listeners until ctx ends. It then ends the watches, and
// lets the other requests finish.
func (s *Server) Serve(ctx context.Context, listeners ...net.Listener) error {
	srv := &http.Server{
		Handler:           s,
		ConnContext:       withConnection,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      time.Minute,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
	}
	failed := make(chan error, len(listeners))
	for _, l := range listeners {
		go func() { failed <- srv.Serve(l) }()
	}
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	s.stop()
	// Shutdown also waits for connections that have sent nothing yet, so it
	// gets only as long as real requests are under way.
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	go func() {
		for idle := 0; idle < 2 && grace.Err() == nil; time.Sleep(50 * time.Millisecond) {
			if idle++; s.inFlight.Load() > 0 {
				idle = 0
			}
		}
		cancel()
	}()
	if srv.Shutdown(grace) != nil {
		err = errors.Join(err, srv.Close())
	}
	return err
}
