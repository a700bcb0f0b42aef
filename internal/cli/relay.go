package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/internal/mesh/relay"
	"github.com/berth/berth/internal/pki"
)

// relayFlags say where the servers are, for the relay and its check.
type relayFlags struct {
	prefer, consul, consulTokenFile       string
	upstreams                             []string
	caFile, certFile, keyFile, serverName string
	cfg                                   relay.Config
	// prefix starts the names of the flags for the TLS files.
	prefix string
}

func addRelayFlags(cmd *cobra.Command) *relayFlags {
	f, flags := &relayFlags{}, cmd.Flags()
	f.addConsul(flags, "")
	flags.StringSliceVar(&f.upstreams, "upstream", nil, "the servers' `ADDR`s, separated by commas (repeatable)")
	flags.StringVar(&f.prefer, "prefer", "", "`ADDR` of a local agent that is tried first")
	flags.StringVar(&f.cfg.ConsulNode, "consul-node", "", "this node's `NAME` in Consul's catalog, added to each proxy's metadata as node_name")
	flags.StringVar(&f.serverName, "server-name", "", "`NAME` that the servers' certificates must have (default the host as listed, or server.DATACENTER.consul with --consul)")
	durationVar(flags, &f.cfg.Timing.Patience, "silent-after", relay.DefaultPatience, "how long to wait for a server's first response before trying another")
	return f
}

// addConsul adds the flags that an agent has too. There, the names of the TLS files have a prefix.
func (f *relayFlags) addConsul(flags *pflag.FlagSet, prefix string) {
	f.prefix = prefix
	flags.StringVar(&f.consul, "consul", "", "`URL` of this node's Consul agent, which tells the relay the node's name and Consul's servers, and is tried first")
	flags.StringVar(&f.consulTokenFile, "consul-token-file", "", "`FILE` with a token for that agent, with agent:read and node:read (default $CONSUL_HTTP_TOKEN)")
	flags.StringVar(&f.caFile, prefix+"ca-file", "", "`FILE` with the CA that signed those servers' certificates (default the system's)")
	flags.StringVar(&f.certFile, prefix+"cert-file", "", "`FILE` with a certificate to show those servers; reloaded when it changes")
	flags.StringVar(&f.keyFile, prefix+"key-file", "", "`FILE` with that certificate's key")
}

func (f *relayFlags) hasServers() bool { return len(f.upstreams) > 0 || f.consul != "" }

func relayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "relay --listen ADDR (--upstream ADDR,... | --consul URL)",
		Short: "Spread this node's xDS streams over all servers",
		Long: `The relay takes the ADS streams of this node's proxies and places each on a
server of its own choosing: Berth's or Consul's. When a server is full, down or
silent it tries another. When one of Berth's returns it evens the streams out.

ADDR is HOST:PORT or unix:///PATH. A name stands for all its addresses. Servers
off loopback are spoken to over TLS; those on loopback too once a TLS flag is
given, unless they are written as http://HOST:PORT.`,
		Example: `  berth relay --listen 127.0.0.1:4782 --upstream 10.0.0.2:4781,10.0.0.3:4781 --ca-file ca.pem
  berth relay --listen unix:///run/berth/consul.sock --consul http://127.0.0.1:8500 \
    --consul-token-file relay.token --ca-file consul-agent-ca.pem`,
		Args: cobra.NoArgs,
	}
	cmd.AddCommand(relayCheckCommand())
	var listen, metrics string
	logs, f := addLogging(cmd), addRelayFlags(cmd)
	cmd.Flags().StringVar(&listen, "listen", "", "`ADDR` for the proxies: a unix socket or loopback")
	cmd.Flags().StringVar(&metrics, "metrics-listen", "", "`ADDRESS` on which to serve /metrics (default none)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if listen == "" || !f.hasServers() {
			return usagef("give --listen and --upstream, or --listen and --consul")
		}
		address, err := relayAddress("--listen", listen)
		if err != nil {
			return err
		}
		cfg, err := f.config(logs.logger(cmd))
		if err != nil {
			return err
		}
		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		listener, err := relay.Listen(address)
		if err != nil {
			return fmt.Errorf("--listen: %w", err)
		}
		r := relay.New(cfg)
		stopMetrics, err := serveMetrics(ctx, metrics, cfg.Log, r)
		if err != nil {
			return errors.Join(err, listener.Close())
		}
		defer stopMetrics()
		cfg.Log.Info("relay ready", "listen", listener.Addr())
		return r.Serve(ctx, listener)
	}
	return cmd
}

// relayAddress reads the flag that says where a relay listens.
func relayAddress(flag, text string) (relay.Address, error) {
	address, err := relay.ParseAddress(text)
	if err == nil {
		err = address.CheckListen()
	}
	if err != nil {
		return address, usagef("%s: %w", flag, err)
	}
	return address, nil
}

func (f *relayFlags) config(log *slog.Logger) (cfg relay.Config, err error) {
	cfg = f.cfg
	if cfg.Log = log; cfg.Timing.Patience <= 0 {
		return cfg, usagef("--silent-after must be above zero")
	}
	for _, text := range f.upstreams {
		address, err := relay.ParseUpstream(text)
		if err != nil {
			return cfg, usagef("--upstream: %w", err)
		}
		cfg.Upstreams = append(cfg.Upstreams, address)
	}
	if f.prefer != "" {
		address, err := relay.ParseUpstream(f.prefer)
		if err != nil {
			return cfg, usagef("--prefer: %w", err)
		}
		cfg.Prefer = &address
	}
	if (f.certFile == "") != (f.keyFile == "") {
		return cfg, usagef("--%scert-file and --%[1]skey-file go together", f.prefix)
	}
	if f.caFile+f.certFile+f.serverName != "" {
		if cfg.FollowTLS, err = pki.FollowClient(f.caFile, f.certFile, f.keyFile, log); err != nil {
			return cfg, err
		}
		cfg.TLS = cfg.FollowTLS().Clone()
		cfg.TLS.ServerName = f.serverName
	}
	cfg.Consul, err = f.consulAgent(cfg.TLS)
	return cfg, err
}

// consulAgent returns nil without --consul.
func (f *relayFlags) consulAgent(config *tls.Config) (*relay.ConsulAgent, error) {
	switch {
	case f.consul == "" && f.consulTokenFile != "":
		return nil, usagef("--consul-token-file is for the agent of --consul; give that too")
	case f.consul == "":
		return nil, nil
	case f.cfg.ConsulNode != "":
		return nil, usagef("--consul takes the node's name from the agent; leave --consul-node out")
	}
	address, err := relay.ParseConsulURL(f.consul)
	if err != nil {
		return nil, usagef("--consul: %w", err)
	}
	return relay.NewConsulAgent(address, f.consulTokenFile, config)
}

// serveMetrics serves /metrics on the address of --metrics-listen, unless that is empty.
func serveMetrics(ctx context.Context, address string, log *slog.Logger, own ...prometheus.Collector) (stop func(), err error) {
	if address == "" {
		return func() {}, nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--metrics-listen: %w", err)
	}
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(append(own, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))...)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("metrics are no longer served", "error", err)
		}
	}()
	log.Info("serving metrics", "listen", listener.Addr())
	return func() { _ = server.Close() }, nil
}
