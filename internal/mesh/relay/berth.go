package relay

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/client"
)

// ForBerth returns the configuration of a relay to the servers of an API
// client. It asks each of them where it serves xDS.
func ForBerth(servers client.Config, log *slog.Logger) Config {
	cfg := Config{TLS: servers.Settings().TLS, Log: log}
	if cfg.TLS != nil {
		cfg.FollowTLS = func() *tls.Config { return servers.Settings().TLS }
	}
	finders := map[string]*finder{}
	cfg.Discover = func(ctx context.Context) (all []Address) {
		urls := servers.Settings().Servers
		if len(urls) == 0 {
			urls = []string{client.DefaultServer}
		}
		maps.DeleteFunc(finders, func(url string, _ *finder) bool { return !slices.Contains(urls, url) })
		var asking sync.WaitGroup
		for _, url := range urls {
			if finders[url] == nil {
				finders[url] = newFinder(servers, url, log)
			}
		}
		for _, f := range finders {
			asking.Go(func() { f.refresh(ctx) })
		}
		asking.Wait()
		for _, url := range urls {
			if found := finders[url].found; found.Port != 0 {
				all = append(all, found)
			}
		}
		return all
	}
	return cfg
}

func newFinder(servers client.Config, url string, log *slog.Logger) *finder {
	one := servers
	one.RetryFor, one.Timeout = -1, 2*time.Second
	one.Follow = func() client.Settings {
		s := servers.Settings()
		s.Servers = []string{url}
		return s
	}
	berth, _ := client.New(one) // the caller's own client has said what is wrong
	return &finder{berth: berth, log: log}
}

// finder knows where one server serves xDS. It keeps the answer while the server is down.
type finder struct {
	berth *client.Client
	log   *slog.Logger
	// found is the zero Address if the server has never told, or cannot be reached.
	found    Address
	answered time.Time
	problem  string
}

func (f *finder) refresh(ctx context.Context) {
	if f.berth == nil || time.Since(f.answered) < time.Minute {
		return
	}
	defer f.berth.Close()
	info, err := f.berth.Info(ctx)
	if err != nil {
		f.log.Debug("cannot ask a server where it serves xDS", "error", err)
		return
	}
	f.answered = time.Now()
	if f.found, err = xdsAddress(f.berth.Servers()[0], info.XDS); err != nil && err.Error() != f.problem {
		f.problem = err.Error()
		f.log.Warn("proxies on this host cannot get their configuration from a server", "reason", err)
	}
}

// xdsAddress works out how those who reach a server's API at base reach its xDS listener.
func xdsAddress(base, listening string) (Address, error) {
	api, err := url.Parse(base)
	if err != nil {
		return Address{}, err
	}
	bound, err := netip.ParseAddrPort(listening)
	if err != nil {
		return Address{}, fmt.Errorf("%s serves no xDS; start it with --xds-listen", base)
	}
	a := Address{Scheme: api.Scheme, Host: api.Hostname(), Port: bound.Port()}
	if bound.Addr().IsLoopback() && !a.local() {
		return Address{}, fmt.Errorf("%s serves xDS on its own loopback only; start it with --xds-listen 0.0.0.0:%d", base, bound.Port())
	}
	// A name stays, since it is what the certificate holds.
	if _, err := netip.ParseAddr(a.Host); err == nil && !bound.Addr().IsUnspecified() {
		a.Host = bound.Addr().String()
	}
	return a, nil
}
