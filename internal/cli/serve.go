package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/serve"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/discovery/dns"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/loopback"
	"github.com/berth/berth/internal/pki"
)

// serverFlags are the flags that "berth up" and "berth server" share.
type serverFlags struct {
	apiAddress, xdsAddress, dnsAddress string
	tokenFile, certFile, keyFile       string
	history                            api.Duration
	// config has what the flags set directly. A command may add to it, and start completes it.
	config serve.Config
	// listeners are closed if the server does not start.
	listeners []io.Closer
}

func addServerFlags(cmd *cobra.Command) *serverFlags {
	f := &serverFlags{}
	flags := cmd.Flags()
	flags.StringVar(&f.apiAddress, "listen", "127.0.0.1:4780", "`ADDRESS` of the HTTP API; off loopback it needs a token and TLS")
	flags.StringVar(&f.xdsAddress, "xds-listen", defaultXDSAddress, "`ADDRESS` for xDS, with the API's tokens and TLS, or off")
	flags.StringVar(&f.dnsAddress, "dns-listen", "127.0.0.1:4753", "`ADDRESS` for DNS over UDP and TCP, which needs no token, or off")
	flags.StringVar(&f.tokenFile, "token-file", "", "`FILE` with the admin token; made if missing")
	flags.StringVar(&f.certFile, "tls-cert", "", "`FILE` with the server's certificate; reloaded when it changes")
	flags.StringVar(&f.keyFile, "tls-key", "", "`FILE` with the certificate's key")
	durationVar(flags, &f.config.Registry.SilentAfter, "silent-after", registry.DefaultSilentAfter, "how long an agent may be away before its node's claims leave discovery")
	flags.TextVar(&f.history, "history", api.Duration(registry.DefaultHistory), "the `DURATION` for which berth history keeps what has ended; 0s keeps nothing")
	flags.IntVar(&f.config.Registry.MaxWatchers, "max-watchers", registry.DefaultMaxWatchers, "most watches that may be open")
	flags.IntVar(&f.config.MaxStreams, "max-streams", 0, "most xDS streams that may be open; a relay takes further ones to another server (default no limit)")
	return f
}

func turnedOn(address string) bool { return address != "" && address != "off" }

// start opens what the flags name, and starts a server on it. The store is
// opened last, so that a mistake in a flag leaves no data directory behind.
// Ctx bounds the start only: call stop to end the server and close the store.
func (f *serverFlags) start(ctx context.Context, log *slog.Logger, openStore func(context.Context, *slog.Logger) (*store.Store, error)) (s *serve.Server, stop func(), err error) {
	defer func() {
		for i := 0; err != nil && i < len(f.listeners); i++ {
			_ = f.listeners[i].Close() // the error that stopped the start matters more
		}
	}()
	f.config.Log, f.listeners = log, nil
	f.config.Registry.History = cmp.Or(time.Duration(f.history), registry.NoHistory)
	for _, step := range []func() error{f.check, f.loadTLS, f.listenAPI, f.listenXDS, f.listenDNS} {
		if err := step(); err != nil {
			return nil, nil, err
		}
	}
	f.config.AdminSecret, err = adminSecret(f.tokenFile, log)
	if err != nil {
		return nil, nil, err
	}
	data, err := openStore(ctx, log)
	if err != nil {
		return nil, nil, err
	}
	f.config.Store = data
	s, err = serve.Start(f.config)
	if err != nil {
		data.Close()
		return nil, nil, err
	}
	return s, func() {
		s.Stop()
		data.Close()
	}, nil
}

func (f *serverFlags) check() error {
	switch {
	case f.config.Registry.SilentAfter < time.Second || f.config.Registry.MaxWatchers < 1:
		return usagef("--silent-after must be at least 1s, and --max-watchers at least 1")
	case f.history < 0 || f.history > api.MaxAccessFor:
		return usagef("--history is not between 0s and %s", api.MaxAccessFor)
	case f.config.MaxStreams < 0:
		return usagef("--max-streams cannot be negative")
	case (f.certFile == "") != (f.keyFile == ""):
		return usagef("--tls-cert and --tls-key go together")
	}
	return nil
}

func (f *serverFlags) loadTLS() error {
	if f.certFile == "" {
		return nil
	}
	files, err := pki.LoadFiles(f.certFile, f.keyFile, f.config.Log)
	if err == nil {
		f.config.TLS, f.config.CertificateExpires = files.ServerConfig(), files.Expires
	}
	return err
}

func (f *serverFlags) listenAPI() (err error) {
	f.config.API, err = f.listen("--listen", f.apiAddress)
	if err == nil {
		host, _ := os.Hostname() // without one, the address tells servers apart
		f.config.Name = fmt.Sprintf("%s (%s)", host, f.config.API.Addr())
	}
	return err
}

func (f *serverFlags) listenXDS() (err error) {
	if turnedOn(f.xdsAddress) {
		f.config.XDS, err = f.listen("--xds-listen", f.xdsAddress)
	}
	return err
}

func (f *serverFlags) listenDNS() error {
	if !turnedOn(f.dnsAddress) {
		return nil
	}
	host, _, err := net.SplitHostPort(f.dnsAddress)
	if err != nil {
		return usagef("--dns-listen %s: write HOST:PORT, such as 127.0.0.1:4753, or off", f.dnsAddress)
	}
	f.config.DNS, err = dns.Listen(f.dnsAddress)
	if err != nil {
		return fmt.Errorf("%w; stop what listens there, or give another --dns-listen", err)
	}
	f.listeners = append(f.listeners, f.config.DNS)
	if !loopback.Is(host) {
		f.config.Log.Warn("DNS needs no token, so whoever reaches it can look up any service's endpoints", "address", f.config.DNS.Addr().String())
	}
	return nil
}

// listen opens a TCP listener for callers who show a token. Off loopback that takes both a token and TLS.
func (f *serverFlags) listen(flag, address string) (net.Listener, error) {
	host, _, err := net.SplitHostPort(address)
	switch {
	case err != nil:
		return nil, usagef("%s %s: write HOST:PORT, such as 127.0.0.1:4780", flag, address)
	case loopback.Is(host):
	case f.tokenFile == "":
		return nil, usagef("%s %s is not loopback, and without a token the server knows only the users of this host; add --token-file, --tls-cert and --tls-key", flag, address)
	case f.config.TLS == nil:
		return nil, usagef("%s %s is not loopback, so TLS is required; make a certificate with berth tls init, and add --tls-cert and --tls-key", flag, address)
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w; stop what listens there, or give another %s", err, flag)
	}
	f.listeners = append(f.listeners, listener)
	return listener, nil
}

// adminSecret follows the token file, which it makes if need be. No file means no token.
func adminSecret(file string, log *slog.Logger) (func() string, error) {
	if file == "" {
		return nil, nil
	}
	if _, err := os.Stat(file); errors.Is(err, fs.ErrNotExist) {
		if err = os.MkdirAll(filepath.Dir(file), 0o700); err == nil {
			err = disk.Create(file, 0o600, []byte(api.NewSecret()+"\n"))
		}
		if err == nil {
			log.Info("made a new admin token", "file", file)
		} else if !errors.Is(err, fs.ErrExist) { // another server may have been quicker
			return nil, fmt.Errorf("the token file: %w", err)
		}
	}
	secret, err := disk.Follow(log, func(contents [][]byte) (string, error) {
		secret := strings.TrimSpace(strings.TrimPrefix(string(contents[0]), "\ufeff"))
		if secret == "" || strings.ContainsFunc(secret, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return "", fmt.Errorf("%s must hold one token, without spaces; remove the file to have one made", file)
		}
		return secret, nil
	}, file)
	if err != nil {
		return nil, fmt.Errorf("the token file: %w", err)
	}
	return secret, nil
}
