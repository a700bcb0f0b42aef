package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/test/bufconn"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/mesh/relay"
	"github.com/berth/berth/internal/mesh/sidecar"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/runner"
)

// sidecarFlags are the mesh's flags of "berth run".
type sidecarFlags struct {
	given          func(flag string) bool
	on             bool
	port           int
	from, envoyDir string
	upstreams      []string
}

func addSidecarFlags(cmd *cobra.Command) *sidecarFlags {
	flags := cmd.Flags()
	f := &sidecarFlags{given: flags.Changed}
	flags.BoolVar(&f.on, "sidecar", false, "put a mesh sidecar in front of the first TCP port, which then stays shut to other hosts")
	flags.IntVar(&f.port, "sidecar-port", 0, "exactly this `NUMBER` for the sidecar's port (default any of its range)")
	flags.StringVar(&f.from, "sidecar-range", "", "`RANGE` of the sidecar's port (default "+api.SidecarRange+")")
	flags.StringArrayVar(&f.upstreams, "upstream", nil, "have the sidecar offer a service on loopback, as `SERVICE:LOCALPORT`; repeatable")
	flags.StringVar(&f.envoyDir, "envoy-dir", "", "leave the sidecar's work to your Envoy, started with the envoy.json that appears in `DIR`")
	return f
}

// apply lays the flags over the claim, whose manifest may have asked for a sidecar.
func (f *sidecarFlags) apply(spec *runner.Spec) error {
	switch {
	case spec.Claim.Mesh != nil && f.given("sidecar") && !f.on:
		return usagef("--sidecar=false, but the manifest asks for a sidecar; remove it there")
	case f.given("sidecar-port") && (f.port < 1 || f.port > api.MaxPort):
		return usagef("--sidecar-port %d is not between 1 and %d", f.port, api.MaxPort)
	case spec.Claim.Mesh != nil || f.on:
	case f.port != 0 || f.from+f.envoyDir != "" || len(f.upstreams) > 0:
		return usagef("--sidecar-port, --sidecar-range, --upstream and --envoy-dir go with --sidecar")
	default:
		return nil
	}
	s := config.Sidecar{Port: api.HostPort(f.port), Range: f.from}
	for _, text := range f.upstreams {
		service, number, _ := strings.Cut(text, ":")
		port, err := strconv.Atoi(number)
		if err != nil {
			return usagef("--upstream %.80q is not SERVICE:LOCALPORT, such as counting:5000", text)
		}
		s.Upstreams = append(s.Upstreams, api.Upstream{Service: service, LocalPort: api.TargetPort(port)})
	}
	if err := spec.SetSidecar(s); err != nil {
		return usageError{err}
	}
	return nil
}

// attach gives a claim with a sidecar its proxy. That gets its configuration
// through a relay of its own, which prefers the agent's and otherwise goes to
// the servers, so that a change of policy does not depend on the agent.
func (f *sidecarFlags) attach(spec *runner.Spec, conn *connection, berth *client.Client, log *slog.Logger) error {
	if spec.Claim.Mesh == nil {
		return nil
	}
	servers, err := conn.config()
	if err != nil {
		return err
	}
	var prefer *relay.Address
	if local, _ := agent.ReadLocal(); sharesServer(berth, local) {
		if address, err := relay.ParseUpstream(local.Relay); err == nil {
			address.Scheme, prefer = "http", &address
		}
	}
	start := startBuiltIn
	if f.envoyDir != "" {
		start = f.prepareEnvoy
	}
	spec.Companions = append(spec.Companions, relayedSidecar(servers, prefer, berth, log, start))
	return nil
}

// relayedSidecar gives each sidecar a relay of its own to the servers. Prefer may be nil.
func relayedSidecar(servers client.Config, prefer *relay.Address, berth *client.Client, log *slog.Logger, start func(context.Context, sidecar.Config, *relay.Relay) (func(), error)) runner.Companion {
	cfg := sidecar.Config{Issue: berth.IssueIdentity, Token: func() string { return servers.Settings().Token }, Log: log}
	return sidecarCompanion(cfg, func(ctx context.Context, cfg sidecar.Config) (func(), error) {
		upstream := relay.ForBerth(servers, log)
		upstream.Prefer = prefer
		return start(ctx, cfg, relay.New(upstream))
	})
}

func sidecarCompanion(shared sidecar.Config, start func(context.Context, sidecar.Config) (stop func(), err error)) runner.Companion {
	return func(ctx context.Context, claim api.Claim, node api.Node) ([]string, func(), error) {
		cfg := shared
		cfg.Sidecar, cfg.Log = xds.SidecarOf(claim, node.Address), cfg.Log.With("claim", claim.Name)
		stop, err := start(ctx, cfg)
		return nil, stop, err
	}
}

func startBuiltIn(ctx context.Context, cfg sidecar.Config, r *relay.Relay) (stop func(), err error) {
	inProcess := bufconn.Listen(64 << 10)
	cfg.Dial = inProcess.DialContext
	stopRelay := serveRelay(r, inProcess, cfg.Log)
	stopProxy, err := sidecar.Start(ctx, cfg)
	if err != nil {
		stopRelay()
		return nil, err
	}
	return func() {
		stopProxy()
		stopRelay()
	}, nil
}

// prepareEnvoy fills the directory with all that an Envoy needs to be the
// sidecar: a bootstrap, a socket for xDS and one for certificates.
func (f *sidecarFlags) prepareEnvoy(ctx context.Context, cfg sidecar.Config, r *relay.Relay) (stop func(), err error) {
	dir, err := privateDir(f.envoyDir)
	if err != nil {
		return nil, fmt.Errorf("--envoy-dir: %w", err)
	}
	ads, sds, file := relay.Address{Path: filepath.Join(dir, "xds.sock")}, relay.Address{Path: filepath.Join(dir, "sds.sock")}, filepath.Join(dir, "envoy.json")
	bootstrap, err := xds.Bootstrap{Server: ads.String(), Secrets: sds.String(), Token: cfg.Token(), Sidecar: &cfg.Sidecar}.Envoy()
	if err != nil {
		return nil, err
	}
	listener, err := relay.Listen(sds)
	if err != nil {
		return nil, fmt.Errorf("--envoy-dir: %w", err)
	}
	stopSecrets, err := sidecar.ServeSecrets(ctx, cfg, listener)
	if err != nil {
		return nil, err
	}
	if err = disk.Replace(file, 0o640, append(bootstrap, '\n')); err == nil {
		listener, err = relay.Listen(ads)
	}
	stopRest := func() {
		stopSecrets()
		_ = os.Remove(file) // it may not have been written
	}
	if err != nil {
		stopRest()
		return nil, fmt.Errorf("--envoy-dir: %w", err)
	}
	stopRelay := serveRelay(r, listener, cfg.Log)
	cfg.Log.Info("the sidecar is left to Envoy", "start", "envoy -c "+file)
	return func() {
		stopRelay()
		stopRest()
	}, nil
}

// privateDir makes a directory, or checks that only its owner and group can enter it.
func privateDir(dir string) (string, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	info, err := os.Stat(dir)
	if err != nil {
		return "", err
	}
	if info.Mode().Perm()&0o007 != 0 {
		return "", errors.New(dir + " is open to all users, and will hand out the service's key; name a new directory, or run: chmod o= " + dir)
	}
	return filepath.Abs(dir)
}
