// Package client calls Berth's HTTP API. It retries what is safe to retry,
// and fails over between servers.
//
// A refusal is an *[api.Error]; ask for its kind with [api.CodeOf].
package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/berth/berth/internal/loopback"
)

// DefaultServer is where "berth up" and "berth server" listen by default.
const DefaultServer = "http://127.0.0.1:4780"

// Config says how to reach the servers. The zero Config reaches DefaultServer.
type Config struct {
	// Servers are base URLs. Without a scheme, loopback addresses get http
	// and all others https.
	Servers []string
	// Token is sent as a bearer token. It is never sent off loopback without TLS.
	Token string
	// TLS, if set, is used for https servers.
	TLS *tls.Config
	// Follow, if set, replaces the three fields above. It is asked before each
	// call, so it must be quick. Settings that are not valid leave the last in place.
	Follow func() Settings
	// RetryFor is how long a call keeps trying while no server can answer.
	// Zero means 15 seconds; a negative value tries each server once.
	RetryFor time.Duration
	// Timeout bounds one attempt at one server. Zero means 12 seconds, which
	// is longer than a server takes to give up on etcd. Where there are other
	// servers, one that hangs is left after about a second.
	Timeout time.Duration
	// Transport, if set, replaces the client's own, and TLS is not used. The
	// client's own honours HTTPS_PROXY, HTTP_PROXY and NO_PROXY.
	Transport http.RoundTripper
}

// Client is safe for concurrent use.
type Client struct {
	follow func() Settings
	// route is made of the latest valid settings.
	route    atomic.Pointer[route]
	retryFor time.Duration
	timeout  time.Duration
	// transport, if set, replaces the route's own.
	transport http.RoundTripper
	// gaveUp counts the attempts that a server may still carry out, and told is
	// that count as of the latest api.GaveUpHeader that a server acted on.
	gaveUp, told atomic.Int64
}

func newTransport(config *tls.Config) *http.Transport {
	return &http.Transport{
		Proxy:                  http.ProxyFromEnvironment,
		OnProxyConnectResponse: checkTunnel,
		DialContext:            dial,
		TLSClientConfig:        config,
		TLSHandshakeTimeout:    5 * time.Second,
		MaxIdleConnsPerHost:    128,
		IdleConnTimeout:        time.Minute,
		DisableCompression:     true,
	}
}

// checkTunnel names the proxy that refuses a tunnel. The request was then never sent.
func checkTunnel(_ context.Context, proxy *url.URL, _ *http.Request, reply *http.Response) error {
	if reply.StatusCode == http.StatusOK {
		return nil
	}
	return &net.OpError{Op: "proxyconnect", Net: "tcp", Err: fmt.Errorf("the proxy at %s answered %s; check HTTPS_PROXY and NO_PROXY", proxy.Host, reply.Status)}
}

// dial makes a connection that drops its unsent bytes when it is closed. The
// kernel would otherwise deliver an abandoned request once a partition heals.
func dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: 3 * time.Second, KeepAlive: 15 * time.Second}
	conn, err := dialer.DialContext(ctx, network, address)
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // it fails only on a broken connection, as the first write then does
	}
	return conn, err
}

// New checks the configuration. It does not connect.
func New(cfg Config) (*Client, error) {
	c := &Client{follow: cfg.Follow, transport: cfg.Transport, retryFor: cmp.Or(cfg.RetryFor, 15*time.Second), timeout: cmp.Or(cfg.Timeout, 12*time.Second)}
	first, err := c.newRoute(cfg.Settings())
	if err != nil {
		return nil, err
	}
	c.route.Store(first)
	return c, nil
}

// Servers returns the base URLs of the servers.
func (c *Client) Servers() []string { return slices.Clone(c.current().servers.urls) }

// Close closes idle connections. The client stays usable.
func (c *Client) Close() { c.route.Load().close() }

func baseURL(server string, hasToken bool) (*url.URL, error) {
	bare := !strings.Contains(server, "://")
	if bare {
		server = "https://" + server
	}
	u, err := url.Parse(server)
	if err != nil || u.Host == "" || (u.Scheme != "http" && u.Scheme != "https") || u.User != nil || u.RawQuery != "" {
		return nil, fmt.Errorf("a server must be a URL such as %s, without a user or a query", DefaultServer)
	}
	local := loopback.Is(u.Hostname())
	if bare && local {
		u.Scheme = "http"
	}
	if u.Scheme == "http" && hasToken && !local {
		return nil, fmt.Errorf("server %s: refusing to send a token without TLS; use https", u)
	}
	return url.Parse(strings.TrimRight(u.String(), "/"))
}
