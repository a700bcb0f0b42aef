package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"github.com/berth/berth/internal/mesh/relay"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/wait"
)

// agentRelays are the flags of an agent's relays and their metrics.
type agentRelays struct {
	listen, metrics string
	consul          relayFlags
}

func addAgentRelays(flags *pflag.FlagSet) *agentRelays {
	f := &agentRelays{}
	flags.StringVar(&f.listen, "relay-listen", "", "`ADDR` of the xDS relay: unix:///PATH, a loopback HOST:PORT, or off (default xds.sock in /run/berth for root)")
	flags.StringVar(&f.metrics, "metrics-listen", "", "`ADDRESS` on which to serve /metrics (default none)")
	f.consul.addConsul(flags, "consul-")
	f.consul.cfg.Timing.Patience = relay.DefaultPatience
	return f
}

// start runs the relays and the metrics, and notes in cfg the address of the relay for Berth's servers.
func (f *agentRelays) start(ctx context.Context, cfg *agent.Config, conn *connection) (stop func(), err error) {
	var stops []func()
	stopAll := func() {
		for _, stop := range slices.Backward(stops) {
			stop()
		}
	}
	var collectors []prometheus.Collector
	for _, one := range []struct {
		servers string
		open    func() (*relay.Relay, net.Listener, error)
	}{
		{"berth", func() (*relay.Relay, net.Listener, error) { return f.forBerth(cfg, conn) }},
		{"consul", func() (*relay.Relay, net.Listener, error) { return f.forConsul(cfg.Log) }},
	} {
		r, listener, err := one.open()
		if err != nil {
			stopAll()
			return nil, err
		}
		if r == nil {
			continue
		}
		var metrics prometheus.Collector = r
		if f.consul.hasServers() { // the two relays' metrics have the same names
			metrics = prometheus.WrapCollectorWith(prometheus.Labels{"servers": one.servers}, r)
		}
		stops, collectors = append(stops, serveRelay(r, listener, cfg.Log)), append(collectors, metrics)
	}
	stopMetrics, err := serveMetricsOnceUp(ctx, f.metrics, cfg.Log, collectors)
	if err != nil {
		stopAll()
		return nil, err
	}
	stops = append(stops, stopMetrics)
	return stopAll, nil
}

// inRunDir returns the address of a socket in the agent's run directory.
func inRunDir(name string) string {
	dir, _ := filepath.Abs(agent.RunDir()) // without it the address is refused
	return "unix://" + filepath.Join(dir, name)
}

// forBerth may return no relay. The firewall matters more than a relay that
// nobody asked for, so trouble with the default address is only logged.
func (f *agentRelays) forBerth(cfg *agent.Config, conn *connection) (*relay.Relay, net.Listener, error) {
	if f.listen == "off" {
		return nil, nil, nil
	}
	address, err := relayAddress("--relay-listen", cmp.Or(f.listen, inRunDir("xds.sock")))
	if err != nil {
		return nil, nil, err
	}
	servers, err := conn.config()
	if err != nil {
		return nil, nil, err
	}
	listener, err := relay.Listen(address)
	if err != nil && f.listen != "" {
		return nil, nil, fmt.Errorf("--relay-listen: %w", err)
	} else if err != nil {
		cfg.Log.Warn("running without an xDS relay; give another --relay-listen, or off", "error", err)
		return nil, nil, nil
	}
	if cfg.Relay = address.String(); address.Path == "" {
		cfg.Relay = listener.Addr().String()
	}
	cfg.Log.Info("relay ready", "listen", cfg.Relay)
	return relay.New(relay.ForBerth(servers, cfg.Log)), listener, nil
}

// forConsul returns no relay without --consul.
func (f *agentRelays) forConsul(log *slog.Logger) (*relay.Relay, net.Listener, error) {
	if c := f.consul; !c.hasServers() {
		if c.consulTokenFile+c.caFile+c.certFile+c.keyFile != "" {
			return nil, nil, usagef("the flags that start with --consul- are for the agent of --consul; give that too")
		}
		return nil, nil, nil
	}
	cfg, err := f.consul.config(log.With("servers", "consul"))
	if err != nil {
		return nil, nil, err
	}
	address, err := relayAddress("--consul", inRunDir("consul.sock"))
	if err != nil {
		return nil, nil, err
	}
	listener, err := relay.Listen(address)
	if err != nil {
		return nil, nil, fmt.Errorf("the relay for --consul: %w", err)
	}
	cfg.Log.Info("relay ready", "listen", address.String())
	return relay.New(cfg), listener, nil
}

// serveMetricsOnceUp is serveMetrics for an agent, which starts before the
// network: it waits in the background for an address or a name that is not there yet.
func serveMetricsOnceUp(ctx context.Context, address string, log *slog.Logger, collectors []prometheus.Collector) (stop func(), err error) {
	stop, err = serveMetrics(ctx, address, log, collectors...)
	if _, unresolved := errors.AsType[*net.DNSError](err); !unresolved && !errors.Is(err, syscall.EADDRNOTAVAIL) {
		return stop, err
	}
	log.Warn("serving no metrics until this host has their address", "error", err)
	ctx, cancel := context.WithCancel(ctx)
	var trying sync.WaitGroup
	trying.Go(func() {
		for wait.For(ctx, time.Second) {
			if stop, err := serveMetrics(ctx, address, log, collectors...); err == nil {
				<-ctx.Done()
				stop()
			}
		}
	})
	return func() {
		cancel()
		trying.Wait()
	}, nil
}

// serveRelay runs a relay until stop, which waits for it.
func serveRelay(r *relay.Relay, l net.Listener, log *slog.Logger) (stop func()) {
	return inBackground(func(ctx context.Context) {
		if err := r.Serve(ctx, l); err != nil {
			log.Error("the xDS relay has stopped", "error", err)
		}
	})
}
