package cli

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"

	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/loopback"
	"github.com/berth/berth/internal/pki"
	nomad "github.com/berth/berth/internal/platform/nomad/adapter"
)

// proxyFlags say how "berth nomad proxy" listens.
type proxyFlags struct {
	nomad                      *nomadFlags
	address, certFile, keyFile string
	verifyCallers              bool
}

func (f *nomadFlags) proxyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "proxy",
		Short: "Serve Nomad's API, and rewrite every job on its way in",
		Long: `Proxy stands in front of Nomad's HTTP API. Point NOMAD_ADDR at it, and jobs from
the nomad program, Terraform and Nomad's web UI get their ports as with
"berth nomad run". It refuses a job whose ports could not be opened now, as
while sync is down. Everything else passes through unchanged.

Each request keeps its caller's Nomad token. The proxy adds none of its own.`,
		Example: `  berth nomad proxy --listen 127.0.0.1:4656 --token-file nomad.token
  NOMAD_ADDR=http://127.0.0.1:4656 nomad job run job.nomad.hcl`,
		Args: cobra.NoArgs,
	}
	f.runParts(cmd, f.addProxy(cmd).prepare)
	return cmd
}

func (f *nomadFlags) addProxy(cmd *cobra.Command) *proxyFlags {
	p, flags := &proxyFlags{nomad: f}, cmd.Flags()
	flags.StringVar(&p.address, "listen", "127.0.0.1:4656", "`ADDRESS` to serve on; off loopback it needs TLS")
	flags.StringVar(&p.certFile, "tls-cert", "", "`FILE` with the proxy's certificate; reloaded when it changes")
	flags.StringVar(&p.keyFile, "tls-key", "", "`FILE` with the certificate's key")
	flags.BoolVar(&p.verifyCallers, "verify-callers", true, "if the proxy has NOMAD_CLIENT_CERT, ask its TLS callers for a certificate from NOMAD_CACERT too")
	return p
}

func (p *proxyFlags) prepare(call nomadCall, log *slog.Logger) (run func(context.Context) error, err error) {
	upstream := p.nomad.nomadConfig()
	proxy, err := nomad.NewProxy(nomad.ProxyConfig{Berth: call.berth, Nomad: upstream, Cluster: p.nomad.cluster, Log: log})
	if err != nil {
		return nil, err
	}
	listener, err := p.listen(upstream, log)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) error {
		defer func() { _ = listener.Close() }() // the server may have closed it
		return proxy.Serve(ctx, listener, func() {
			log.Info("proxy ready", "listen", listener.Addr().String())
			notifyReady(log)
		})
	}, nil
}

func (p *proxyFlags) listen(upstream *nomadapi.Config, log *slog.Logger) (net.Listener, error) {
	host, _, err := net.SplitHostPort(p.address)
	switch {
	case err != nil:
		return nil, usagef("--listen %s: write HOST:PORT, such as 127.0.0.1:4656", p.address)
	case (p.certFile == "") != (p.keyFile == ""):
		return nil, usagef("--tls-cert and --tls-key go together")
	case p.certFile == "" && !loopback.Is(host):
		return nil, usagef("--listen %s is not loopback, and callers send their Nomad tokens, so TLS is required; add --tls-cert and --tls-key", p.address)
	case upstream.Address == "http://"+p.address || upstream.Address == "https://"+p.address:
		return nil, usagef("the address of Nomad, %s, is the proxy's own; give Nomad's with --nomad-addr", upstream.Address)
	}
	cfg, err := p.serverTLS(upstream.TLSConfig, log)
	if err != nil {
		return nil, err
	}
	if upstream.TLSConfig.ClientCert != "" && (cfg == nil || cfg.ClientCAs == nil) {
		log.Warn("whoever reaches the proxy speaks to Nomad with the proxy's client certificate, so only Nomad's ACLs keep them out")
	}
	listener, err := net.Listen("tcp", p.address)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%w; stop what listens there, or give another --listen", err)
	case cfg != nil:
		return tls.NewListener(listener, cfg), nil
	}
	return listener, nil
}

// serverTLS returns nil without a certificate. A proxy that shows Nomad a client
// certificate asks for one too, or it would undo Nomad's verify_https_client.
func (p *proxyFlags) serverTLS(upstream *nomadapi.TLSConfig, log *slog.Logger) (*tls.Config, error) {
	if p.certFile == "" {
		return nil, nil
	}
	files, err := pki.LoadFiles(p.certFile, p.keyFile, log)
	if err != nil {
		return nil, err
	}
	cfg := files.ServerConfig()
	if upstream.ClientCert == "" || !p.verifyCallers {
		return cfg, nil
	}
	if upstream.CACert == "" {
		return nil, usagef("set NOMAD_CACERT, so that the proxy can check its callers' certificates as Nomad would; or add --verify-callers=false")
	}
	cfg.ClientAuth = tls.RequireAndVerifyClientCert
	cfg.ClientCAs, err = pki.LoadPool(upstream.CACert)
	return cfg, err
}
