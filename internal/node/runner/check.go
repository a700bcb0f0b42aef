package runner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/discovery"
	"github.com/berth/berth/internal/wait"
)

// ParseCheck reads a check on one line: tcp or http, then any of port, path,
// interval and timeout as ",key=value". Ports are those of the claim.
func ParseCheck(text string, ports []api.Port) (config.Check, error) {
	options := strings.Split(text, ",")
	c := config.Check{Type: config.CheckType(strings.ToLower(options[0]))}
	var err error
	for _, option := range options[1:] {
		err = cmp.Or(err, setCheckOption(&c, option))
	}
	if err == nil {
		c, err = completeCheck(c, ports)
	}
	if err != nil {
		return c, fmt.Errorf("check %.100q: %w", text, err)
	}
	return c, nil
}

func setCheckOption(c *config.Check, option string) error {
	key, value, _ := strings.Cut(option, "=")
	durations := map[string]*time.Duration{"interval": &c.Interval, "timeout": &c.Timeout}
	switch {
	case key == "port" && value != "":
		c.Port = value
	case key == "path" && value != "":
		c.Path = value
	case durations[key] != nil:
		if *durations[key], _ = api.ParseDuration(value); *durations[key] <= 0 {
			return fmt.Errorf("%s=%.40s is not a duration above zero, such as 2s", key, value)
		}
	default:
		return fmt.Errorf("%.40q is not port=NAME, path=/PATH, interval=DURATION or timeout=DURATION", option)
	}
	return nil
}

// completeCheck checks c and fills in its defaults.
func completeCheck(c config.Check, ports []api.Port) (config.Check, error) {
	c.Interval, c.Timeout = cmp.Or(c.Interval, config.DefaultCheckInterval), cmp.Or(c.Timeout, config.DefaultCheckTimeout)
	switch c.Type {
	case config.CheckHTTP:
		c.Path = cmp.Or(c.Path, "/")
		if _, err := url.ParseRequestURI(c.Path); err != nil || c.Path[0] != '/' {
			return c, fmt.Errorf("%.80q is not a path such as /healthz", c.Path)
		}
	case config.CheckTCP:
		if c.Path != "" {
			return c, errors.New("a tcp check has no path")
		}
	default:
		return c, errors.New("it must start with tcp or http, as in http,port=debug,path=/healthz")
	}
	claim := api.Claim{Ports: ports}
	p, ok := claim.Port(c.Port)
	if c.Port == "" {
		p, ok = discovery.FirstPort(claim, api.TCP)
	}
	if !ok || !p.Protocol.Overlaps(api.TCP) {
		return c, errors.New(strings.TrimSpace("there is no TCP port " + c.Port))
	}
	c.Port = p.Name
	return c, nil
}

// watchChecks keeps the claim ready while every check passes, until ctx ends.
func (in *instance) watchChecks(ctx context.Context) {
	if len(in.Checks) == 0 {
		in.lease.setReady(true)
		return
	}
	var (
		probes sync.WaitGroup
		mu     sync.Mutex
		// Only a program that was handed over is ready before its first check.
		passed  = in.lease.isReady()
		passing = slices.Repeat([]bool{passed}, len(in.Checks))
	)
	for i, check := range in.Checks {
		probes.Go(func() {
			repeat(ctx, check, passed, func() netip.AddrPort { return in.probeAddress(check.Port) }, func(err error) {
				mu.Lock()
				defer mu.Unlock()
				passing[i] = err == nil
				ready := !slices.Contains(passing, false)
				if in.lease.setReady(ready); ready {
					in.log.Info("ready")
				} else if err != nil {
					in.log.Warn("not ready", "check", check.Type, "port", check.Port, "error", err)
				}
			})
		})
	}
	probes.Wait()
}

// probeAddress is where a proxy would dial the port, so that a program which
// listens on loopback alone is not published. A port that no proxy dials, or a
// node's address that belongs to a NAT or is no longer the host's, is probed on loopback.
func (in *instance) probeAddress(port string) netip.AddrPort {
	p, _ := in.granted.Port(port)
	address := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	if at := p.AddressOn(in.node); p.HostPort != 0 && !in.granted.Shut(p) && isLocal(at) {
		address = at
	}
	return netip.AddrPortFrom(address, uint16(p.Target()))
}

func isLocal(a netip.Addr) bool {
	own, _ := net.InterfaceAddrs() // without the list, loopback serves
	return a.IsLoopback() || slices.ContainsFunc(own, func(o net.Addr) bool {
		network, ok := o.(*net.IPNet)
		return ok && network.IP.Equal(a.AsSlice())
	})
}

// repeat probes until ctx ends, and reports each change. It tries often at
// first, so that a program is published as soon as it is up; and it confirms a
// failure with a second try, so that one lost probe withdraws nothing.
func repeat(ctx context.Context, c config.Check, passing bool, to func() netip.AddrPort, changed func(error)) {
	const quick, slowStart = 25 * time.Millisecond, 10 * time.Second
	began, reported, failures := time.Now(), passing, 0
	for {
		err := probe(ctx, c, to())
		if ctx.Err() != nil {
			return
		}
		if failures++; err == nil {
			failures = 0
		}
		// A program that is starting fails as a matter of course, but not for ever.
		overdue := !reported && time.Since(began) > slowStart
		if err == nil && !passing || passing && failures == 2 || overdue {
			passing, reported = err == nil, true
			changed(err)
		}
		pause := c.Interval
		if !reported || passing && failures == 1 {
			pause = min(pause, quick*time.Duration(min(failures, 10)))
		}
		if !wait.For(ctx, pause) {
			return
		}
	}
}

func probe(ctx context.Context, c config.Check, to netip.AddrPort) error {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	if c.Type == config.CheckTCP {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", to.String())
		if err != nil {
			return err
		}
		return conn.Close()
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+to.String()+c.Path, nil)
	if err != nil {
		return err
	}
	req.Header.Set("User-Agent", "berth-check")
	// A bare transport uses no proxy and follows no redirect.
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return err
	}
	_ = resp.Body.Close()
	if resp.StatusCode >= http.StatusBadRequest {
		return fmt.Errorf("%s answered %s", req.URL, resp.Status)
	}
	return nil
}
