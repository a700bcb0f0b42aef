package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/internal/mesh/relay"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/wait"
)

// startAgentRelay runs the agent's relay and metrics, and notes the relay's
// address in cfg. The firewall matters more than a relay that nobody asked for,
// so trouble with the default address is only logged.
func startAgentRelay(ctx context.Context, cfg *agent.Config, conn *connection, listen, metrics string) (stop func(), err error) {
	var collectors []prometheus.Collector
	stopRelay := func() {}
	if listen != "off" {
		dir, _ := filepath.Abs(agent.RunDir()) // without it the address is refused below
		address, err := relayAddress("--relay-listen", cmp.Or(listen, "unix://"+filepath.Join(dir, "xds.sock")))
		if err != nil {
			return nil, err
		}
		servers, err := conn.config()
		if err != nil {
			return nil, err
		}
		if listener, err := relay.Listen(address); err == nil {
			r := relay.New(relay.ForBerth(servers, cfg.Log))
			if stopRelay, cfg.Relay = serveRelay(r, listener, cfg.Log), address.String(); address.Path == "" {
				cfg.Relay = listener.Addr().String()
			}
			collectors = append(collectors, r)
			cfg.Log.Info("relay ready", "listen", cfg.Relay)
		} else if listen != "" {
			return nil, fmt.Errorf("--relay-listen: %w", err)
		} else {
			cfg.Log.Warn("running without an xDS relay; give another --relay-listen, or off", "error", err)
		}
	}
	stopMetrics, err := serveMetricsOnceUp(ctx, metrics, cfg.Log, collectors)
	if err != nil {
		stopRelay()
		return nil, err
	}
	return func() {
		stopMetrics()
		stopRelay()
	}, nil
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
