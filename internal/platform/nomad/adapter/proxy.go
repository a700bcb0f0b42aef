package adapter

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/semaphore"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/reconcile"
)

// ProxyConfig says what a Proxy stands between.
type ProxyConfig struct {
	Berth *client.Client
	// Nomad gives the address and the TLS settings. Its token and namespace are not
	// used: each request has the caller's. Its region tells which sync follows a job that names none.
	Nomad   *nomadapi.Config
	Cluster string
	Log     *slog.Logger
}

// Proxy serves Nomad's HTTP API, and rewrites every job on its way in.
type Proxy struct {
	ProxyConfig
	nomad     *url.URL
	transport *http.Transport
	// lastRanges are for the time in which Berth is down. They are nil until it has answered once.
	lastRanges atomic.Pointer[[]api.Range]
	// decoding bounds the bytes of the jobs that are in memory as documents.
	decoding *semaphore.Weighted
}

// NewProxy makes no call yet.
func NewProxy(cfg ProxyConfig) (*Proxy, error) {
	address, err := parseAddress(cfg.Nomad.Address)
	if err != nil {
		return nil, err
	}
	p := &Proxy{ProxyConfig: cfg, nomad: address, decoding: semaphore.NewWeighted(2 * maxJobBytes)}
	p.transport = http.DefaultTransport.(*http.Transport).Clone()
	p.transport.DisableCompression, p.transport.MaxIdleConnsPerHost = true, 16
	p.transport.TLSClientConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	if address.Scheme == "unix" {
		p.nomad = &url.URL{Scheme: "http", Host: "localhost"}
		p.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return (&net.Dialer{}).DialContext(ctx, "unix", address.Path)
		}
	}
	if err := nomadapi.ConfigureTLS(&http.Client{Transport: p.transport}, cfg.Nomad.TLSConfig); err != nil {
		return nil, fmt.Errorf("setting up the connection to Nomad: %w", err)
	}
	return p, nil
}

// Serve answers on a listener until ctx ends. It fails if Berth refuses the
// token, but starts while Berth is down.
func (p *Proxy) Serve(ctx context.Context, listener net.Listener, ready func()) error {
	starting, cancel := context.WithTimeout(ctx, berthTimeout)
	defer cancel()
	_, err := reconcile.CheckToken(starting, p.Berth, "nomad")
	if code := api.CodeOf(err); code == api.CodeForbidden || code == api.CodeUnauthenticated {
		return err
	}
	if _, err := p.ranges(starting); err != nil {
		p.Log.Warn("Berth does not answer; until it does, jobs with ports are refused", "error", err)
	}
	server := &http.Server{Handler: p, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, ErrorLog: slog.NewLogLogger(p.Log.Handler(), slog.LevelDebug)}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	ready()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	// A job that is under way may finish. Streams and blocking queries would never end by themselves.
	stopping, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = server.Shutdown(stopping)
	return server.Close()
}

// ranges returns the server's. With an error, it returns those that it saw last, if any.
func (p *Proxy) ranges(ctx context.Context) ([]api.Range, error) {
	ranges, err := p.Berth.Ranges(ctx)
	if err == nil {
		p.lastRanges.Store(&ranges)
	} else if last := p.lastRanges.Load(); last != nil {
		ranges = *last
	}
	return ranges, err
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !mayCarryJob(r) {
		p.relay(w, r)
		return
	}
	body, err := readBody(w, r)
	if err != nil {
		return
	}
	if p.decoding.Acquire(r.Context(), int64(len(body))) != nil {
		return // the caller has gone
	}
	defer p.decoding.Release(int64(len(body)))
	submission := &submission{Proxy: p, request: r, body: body}
	submission.handle().writeTo(w)
}

// relay passes a request on, and streams the reply back. WebSockets work too.
func (p *Proxy) relay(w http.ResponseWriter, r *http.Request) {
	proxy := httputil.ReverseProxy{
		Transport: p.transport, FlushInterval: -1, ErrorLog: slog.NewLogLogger(p.Log.Handler(), slog.LevelDebug),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(p.nomad)
			r.SetXForwarded()
			// Nomad takes a browser's WebSocket only from its own origin, which the proxy's stands for.
			if origin, err := url.Parse(r.In.Header.Get("Origin")); err == nil && origin.Host == r.In.Host {
				r.Out.Header.Set("Origin", p.nomad.Scheme+"://"+p.nomad.Host)
			}
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if !errors.Is(err, context.Canceled) {
				p.Log.Warn("Nomad did not answer", "method", r.Method, "path", r.URL.Path, "error", err)
			}
			http.Error(w, fmt.Sprintf("berth nomad proxy: Nomad at %s did not answer: %v", p.nomad.Host, err), http.StatusBadGateway)
		},
	}
	proxy.ServeHTTP(w, r)
}
