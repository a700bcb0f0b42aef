package cli

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"google.golang.org/grpc/test/bufconn"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/dns"
	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/loopback"
)

// xdsDrain is the longest that a stopping server takes to hand its streams on.
const xdsDrain = 5 * time.Second

// discoveryFlags are the listeners of a server beside its HTTP API.
type discoveryFlags struct {
	xdsAddress, dnsAddress string
	maxStreams             int
	// inProcess leads sidecars within this process to xDS, whatever the flags say.
	inProcess *bufconn.Listener
	// These are nil until listen, and where they are turned off.
	xds net.Listener
	dns *dns.Listener
}

func addDiscoveryFlags(cmd *cobra.Command) *discoveryFlags {
	f := &discoveryFlags{inProcess: bufconn.Listen(64 << 10)}
	cmd.Flags().StringVar(&f.xdsAddress, "xds-listen", defaultXDSAddress, "`ADDRESS` for xDS, with the API's tokens and TLS, or off")
	cmd.Flags().StringVar(&f.dnsAddress, "dns-listen", "127.0.0.1:4753", "`ADDRESS` for DNS over UDP and TCP, which needs no token, or off")
	cmd.Flags().IntVar(&f.maxStreams, "max-streams", 0, "most xDS streams that may be open; a relay takes further ones to another server (default no limit)")
	return f
}

func turnedOn(address string) bool { return address != "" && address != "off" }

// listen opens the listeners, before the store is opened.
func (f *discoveryFlags) listen(s *serving) (xdsAddress string, err error) {
	if f.maxStreams < 0 {
		return "", usagef("--max-streams cannot be negative")
	}
	if turnedOn(f.xdsAddress) {
		if f.xds, err = s.listen("--xds-listen", f.xdsAddress); err != nil {
			return "", err
		}
		xdsAddress = f.xds.Addr().String()
	}
	if !turnedOn(f.dnsAddress) {
		return xdsAddress, nil
	}
	host, _, err := net.SplitHostPort(f.dnsAddress)
	if err != nil {
		return "", usagef("--dns-listen %s: write HOST:PORT, such as 127.0.0.1:4753, or off", f.dnsAddress)
	}
	if f.dns, err = dns.Listen(f.dnsAddress); err != nil {
		return "", fmt.Errorf("%w; stop what listens there, or give another --dns-listen", err)
	}
	s.stops = append(s.stops, func() { _ = f.dns.Close() }) // its server may have closed it
	if !loopback.Is(host) {
		s.log.Warn("DNS needs no token, so whoever reaches it can look up any service's endpoints", "address", f.dns.Addr().String())
	}
	return xdsAddress, nil
}

// serve answers on them, once the registry and the API exist.
func (f *discoveryFlags) serve(s *serving) error {
	ads := xds.NewServer(xds.Config{
		Source: s.registry, Catalog: xds.Mesh{}, TLS: s.tls, Log: s.log, MaxStreams: f.maxStreams, Drain: xdsDrain,
		Authenticate: func(secret string) (api.Token, error) {
			ctx, cancel := context.WithTimeout(context.Background(), xdsDrain) // so that a lookup holds no stop up
			defer cancel()
			return s.api.Authenticate(ctx, secret)
		},
	})
	s.metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "berth_xds_streams", Help: "Open xDS streams on this server."},
		func() float64 { return float64(ads.Streams()) }))
	s.xdsStreams.Store(new(ads.Streams))
	s.spawn(func(ctx context.Context) error { return ads.Serve(ctx, f.xds, f.inProcess) })
	if f.dns != nil {
		s.spawn(func(ctx context.Context) error { return dns.Serve(ctx, f.dns, s.registry) })
	}
	return nil
}
