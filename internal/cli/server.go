package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/control/cluster"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/version"
)

// storeFlags say where the state is: in an embedded etcd, or an external one.
type storeFlags struct {
	dir, endpoints, prefix    string
	caFile, certFile, keyFile string
	user                      string
	quotaMiB                  int64
}

func addStoreFlags(cmd *cobra.Command) *storeFlags {
	f := &storeFlags{}
	flags := cmd.Flags()
	flags.StringVar(&f.dir, "data", "", "`DIR` of the embedded etcd")
	flags.Int64Var(&f.quotaMiB, "quota-mib", 0, fmt.Sprintf("size of the embedded etcd's data at which new claims are refused (default %d); with --etcd, the quota of an etcd before 3.6 (default 2048)", store.DefaultQuota>>20))
	flags.StringVar(&f.endpoints, "etcd", "", "`URL`s of an external etcd, separated by commas")
	flags.StringVar(&f.prefix, "etcd-prefix", store.DefaultPrefix, "`PREFIX` of Berth's keys in the external etcd")
	flags.StringVar(&f.caFile, "etcd-ca-file", "", "`FILE` with the CA of etcd's certificates")
	flags.StringVar(&f.certFile, "etcd-cert-file", "", "`FILE` with a client certificate for etcd")
	flags.StringVar(&f.keyFile, "etcd-key-file", "", "`FILE` with that certificate's key")
	flags.StringVar(&f.user, "etcd-user", "", "`NAME` to log in to etcd with; the password is $BERTH_ETCD_PASSWORD")
	for _, external := range []string{"etcd", "etcd-prefix", "etcd-ca-file", "etcd-cert-file", "etcd-key-file", "etcd-user"} {
		cmd.MarkFlagsMutuallyExclusive("data", external)
	}
	return f
}

func (f *storeFlags) given() bool { return f.dir != "" || len(splitList(f.endpoints)) > 0 }

func (f *storeFlags) open(ctx context.Context, log *slog.Logger) (_ *store.Store, err error) {
	switch {
	case !f.given():
		return nil, usagef("say where the state is: --data DIR, or --etcd URL")
	case f.quotaMiB < 0:
		return nil, usagef("--quota-mib cannot be negative")
	case f.dir != "":
		peers, err := cluster.PeersOf(f.dir)
		if err != nil {
			return nil, err
		}
		return store.Open(ctx, store.Embedded{Dir: f.dir, Quota: f.quotaMiB << 20, Peers: peers, Log: log})
	}
	cfg := store.External{Endpoints: splitList(f.endpoints), Prefix: f.prefix, Username: f.user, Password: os.Getenv("BERTH_ETCD_PASSWORD"), Quota: f.quotaMiB << 20}
	hasFiles := f.caFile != "" || f.certFile != "" || f.keyFile != ""
	for _, endpoint := range cfg.Endpoints {
		if hasFiles && strings.HasPrefix(endpoint, "http://") {
			return nil, usagef("--etcd %s would not use the TLS files that were given; write https://", endpoint)
		}
	}
	if hasFiles || strings.HasPrefix(f.endpoints, "https://") {
		if cfg.TLS, err = pki.FollowClient(f.caFile, f.certFile, f.keyFile, log); err != nil {
			return nil, err
		}
	}
	return store.Connect(cfg)
}

func serverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "server (--data DIR | --etcd URL,...) --token-file FILE",
		Short: "Run a server",
		Long: `Run a server, on an embedded etcd or an external one. Any number of servers
may share an external etcd, and all are active. A server starts with no range;
add them with berth apply. With --cluster or --join it is a server as under
berth up, on a host that is no node.`,
		Example: `  berth server --data /var/lib/berth --token-file /etc/berth/admin.token
  berth server --etcd https://etcd-1:2379,https://etcd-2:2379 --etcd-ca-file etcd-ca.pem \
    --listen :4780 --tls-cert server.pem --tls-key server-key.pem --token-file admin.token`,
		Args: cobra.NoArgs,
	}
	serverFlags, storeFlags, logging := addServerFlags(cmd), addStoreFlags(cmd), addLogging(cmd)
	clusterFlags := addClusterFlags(cmd)
	name := cmd.Flags().String("name", "", "this server's `NAME` in a cluster (default server- and the host's name)")
	peers := cmd.Flags().StringSlice("peers", nil, "the host `NAMES` of all servers, which share one token and certificate, and need no invite; the chart uses this")
	for _, flag := range []string{"cluster", "join", "join-file", "cluster-address", "name"} {
		cmd.MarkFlagsMutuallyExclusive("etcd", "peers", flag)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !storeFlags.given() {
			return usagef("say where the state is: --data DIR, or --etcd URL")
		}
		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		log := logging.logger(cmd)
		if storeFlags.dir != "" {
			member, err := serverFlags.memberOf(storeFlags.dir, log)
			if err != nil {
				return err
			}
			if member.Quota = max(0, storeFlags.quotaMiB<<20); len(*peers) > 0 {
				err = serverFlags.gather(ctx, member, *peers)
			} else {
				err = clusterFlags.enterAsServer(ctx, cmd, member, *name)
			}
			if err != nil {
				return err
			}
			if member.Host.Joined() {
				return runMember(ctx, member, len(*peers) > 1)
			}
		}
		s, stopServer, err := serverFlags.start(ctx, log, storeFlags.open)
		if err != nil {
			return err
		}
		defer stopServer()
		log.Info("listening", "url", s.URL, "version", version.String())
		if err := s.AwaitReady(ctx); err == nil {
			if expires := serverFlags.config.CertificateExpires; expires == nil || time.Now().Before(expires()) {
				log.Info("ready")
			}
			notifyReady(log)
		} else if ctx.Err() == nil {
			return err
		}
		select {
		case err := <-s.Failed():
			return err
		case <-ctx.Done():
			log.Info("stopping")
			return nil
		}
	}
	return cmd
}

func (f *clusterFlags) enterAsServer(ctx context.Context, cmd *cobra.Command, m *cluster.Member, name string) (err error) {
	e := arrival{asServer: true}
	if e.invite, err = f.unused(cmd, m.Host); err != nil {
		return err
	}
	if e.node, err = nameIn(m.Host, "--name", name, cmp.Or(e.invitedName(), "server-"+agent.DefaultNodeName())); err != nil {
		return err
	}
	return f.enter(ctx, m, e)
}

// runMember runs a cluster's server until ctx ends. One of several that start together is
// patient: its first start may fail because another is joining, or its name does not lead to it yet.
func runMember(signalled context.Context, m *cluster.Member, patient bool) error {
	ctx, fail := context.WithCancelCause(signalled)
	defer fail(nil)
	defer inBackground(func(ctx context.Context) { m.Host.Follow(ctx, m.Log) })()
	m.Run(ctx, func(err error) {
		if err == nil {
			m.Log.Info("ready", "address", m.Host.Record().Seat, "version", version.String())
			notifyReady(m.Log)
		} else if !patient {
			fail(err)
		}
	})
	if signalled.Err() != nil {
		return nil
	}
	return cmp.Or(context.Cause(ctx), errors.New("this host is no longer one of the servers; to be one again, it needs: berth invite --as server"))
}
