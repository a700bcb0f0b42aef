package client

import (
	"crypto/tls"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"
)

// Settings are the part of a [Config] that may change while a client is in use.
type Settings struct {
	Servers []string
	Token   string
	TLS     *tls.Config
}

// Settings returns those that the configuration gives now.
func (cfg Config) Settings() Settings {
	if cfg.Follow != nil {
		return cfg.Follow()
	}
	return Settings{cfg.Servers, cfg.Token, cfg.TLS}
}

// route is the way to the servers under one version of the settings.
type route struct {
	from    Settings
	servers rotation
	token   string
	// transport is used directly, so no redirect is followed: Berth sends none,
	// and one would be somebody else asking for the token.
	transport http.RoundTripper
}

func (c *Client) newRoute(s Settings) (*route, error) {
	r := &route{from: s, servers: rotation{hungAt: map[string]time.Time{}}, token: strings.TrimSpace(s.Token), transport: c.transport}
	if strings.ContainsFunc(r.token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("the token contains a space or a character that no token has")
	}
	if len(s.Servers) == 0 {
		s.Servers = []string{DefaultServer}
	}
	for _, server := range s.Servers {
		base, err := baseURL(strings.TrimSpace(server), r.token != "")
		if err != nil {
			return nil, err
		}
		r.servers.urls = append(r.servers.urls, base.String())
	}
	if r.transport == nil {
		r.transport = newTransport(s.TLS)
	}
	return r, nil
}

// current returns the route, and first makes it anew if the settings have changed.
func (c *Client) current() *route {
	old := c.route.Load()
	if c.follow == nil {
		return old
	}
	s := c.follow()
	if s.Token == old.from.Token && s.TLS == old.from.TLS && slices.Equal(s.Servers, old.from.Servers) {
		return old
	}
	if next, err := c.newRoute(s); err == nil && c.route.CompareAndSwap(old, next) {
		old.close()
	}
	return c.route.Load()
}

func (r *route) close() { (&http.Client{Transport: r.transport}).CloseIdleConnections() }
