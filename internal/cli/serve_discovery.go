package cli

import (
	"context"
	"fmt"
	"net"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/dns"
	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/server"
)

// discoveryFlags are the listeners of a server beside its HTTP API.
type discoveryFlags struct {
	xdsAddress, dnsAddress string
	// These are nil until listen, and where they are turned off.
	xds net.Listener
	dns *dns.Listener
}

func addDiscoveryFlags(cmd *cobra.Command) *discoveryFlags {
	f := &discoveryFlags{}
	cmd.Flags().StringVar(&f.xdsAddress, "xds-listen", defaultXDSAddress, "`ADDRESS` for xDS, with the API's tokens and TLS, or off")
	cmd.Flags().StringVar(&f.dnsAddress, "dns-listen", "127.0.0.1:4753", "`ADDRESS` for DNS over UDP and TCP, which needs no token, or off")
	return f
}

func turnedOn(address string) bool { return address != "" && address != "off" }

// listen opens the listeners, before the store is opened.
func (f *discoveryFlags) listen(s *serving) (xdsAddress string, err error) {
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
	if !server.IsLoopback(host) {
		s.log.Warn("DNS needs no token, so whoever reaches it can look up any service's endpoints", "address", f.dns.Addr().String())
	}
	return xdsAddress, nil
}

// serve answers on them, once the registry and the API exist.
func (f *discoveryFlags) serve(s *serving) error {
	if f.xds != nil {
		s.spawn(func(ctx context.Context) error {
			authenticate := func(secret string) (api.Token, error) { return s.api.Authenticate(ctx, secret) }
			return xds.NewServer(xds.Config{Source: s.registry, Authenticate: authenticate, TLS: s.tls, Log: s.log}).Serve(ctx, f.xds)
		})
	}
	if f.dns != nil {
		s.spawn(func(ctx context.Context) error { return dns.Serve(ctx, f.dns, s.registry) })
	}
	return nil
}
