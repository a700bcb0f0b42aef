// Package client calls Berth's HTTP API. It retries what is safe to retry,
// and fails over between servers.
//
// A refusal is an *[api.Error]; ask for its kind with [api.CodeOf].
package client

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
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
	// RetryFor is how long a call keeps trying while no server can answer.
	// Zero means 15 seconds; a negative value tries each server once.
	RetryFor time.Duration
	// Timeout bounds one attempt at one server. Zero means 12 seconds, which
	// is longer than a server takes to give up on etcd.
	Timeout time.Duration
	// Transport, if set, replaces the client's own, and TLS is not used.
	Transport http.RoundTripper
}

// Client is safe for concurrent use.
type Client struct {
	servers  []server
	token    string
	retryFor time.Duration
	timeout  time.Duration
	// transport is used directly, so no redirect is followed: Berth sends none,
	// and one would be somebody else asking for the token.
	transport http.RoundTripper
	current   atomic.Int32 // index of the server to try first
}

type server struct {
	url string
	// direct is nil if all calls to this server go through the transport.
	direct *direct
}

const (
	handshakeTimeout = 5 * time.Second
	maxIdle          = 128 // connections to one server
	idleTimeout      = time.Minute
)

func dialer() *net.Dialer { return &net.Dialer{Timeout: 3 * time.Second, KeepAlive: 15 * time.Second} }

// New checks the configuration. It does not connect.
func New(cfg Config) (*Client, error) {
	c := &Client{
		token:    strings.TrimSpace(cfg.Token),
		retryFor: cmp.Or(cfg.RetryFor, 15*time.Second),
		timeout:  cmp.Or(cfg.Timeout, 12*time.Second),
	}
	if !plain(c.token) {
		return nil, errors.New("the token contains a space or a character that no token has")
	}
	servers := cfg.Servers
	if len(servers) == 0 {
		servers = []string{DefaultServer}
	}
	for _, s := range servers {
		base, err := baseURL(strings.TrimSpace(s), c.token != "")
		if err != nil {
			return nil, err
		}
		to := server{url: base.String()}
		if cfg.Transport == nil && canTellQuiet {
			to.direct = newDirect(base, c.token, cfg.TLS)
		}
		c.servers = append(c.servers, to)
	}
	if c.transport = cfg.Transport; c.transport == nil {
		c.transport = &http.Transport{
			DialContext:         dialer().DialContext,
			TLSClientConfig:     cfg.TLS,
			TLSHandshakeTimeout: handshakeTimeout,
			MaxIdleConnsPerHost: maxIdle,
			IdleConnTimeout:     idleTimeout,
			DisableCompression:  true,
		}
	}
	return c, nil
}

// Servers returns the base URLs of the servers.
func (c *Client) Servers() []string {
	urls := make([]string, len(c.servers))
	for i, s := range c.servers {
		urls[i] = s.url
	}
	return urls
}

// Close closes idle connections. The client stays usable.
func (c *Client) Close() {
	(&http.Client{Transport: c.transport}).CloseIdleConnections()
	for _, s := range c.servers {
		if s.direct != nil {
			s.direct.closeIdle(time.Now())
		}
	}
}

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
