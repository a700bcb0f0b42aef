package cli

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/cluster"
	"github.com/berth/berth/internal/control/serve"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/mesh/sidecar"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/node/up"
)

// upFlags are the flags of "berth up".
type upFlags struct {
	server               *serverFlags
	logging              logging
	stopping             *stopFlags
	docker               *dockerFlag
	cluster              *clusterFlags
	as                   *choice
	agent                agent.Config
	file, data           string
	keepGoing, unguarded bool
	// trial only asks whether this program could take over from the running one.
	trial bool
	// hosting is set once the ranges and the node exist, and the rules are in force.
	hosting atomic.Bool
}

func upCommand() *cobra.Command {
	f := &upFlags{}
	cmd := &cobra.Command{
		Use:   "up [-f berth.yaml]",
		Short: "Run a server, an agent and a file's workloads on this host",
		Long: `Up runs all of Berth in one process: a server on an embedded etcd, this host's
agent, and the workloads of the file. It restarts a workload that dies, on the
same ports, and stops them all on Ctrl-C. To change the file while it runs, use
berth reload.

The file's ranges replace those that are stored. With no file and nothing
stored, it creates the ranges default and sidecar.

With --cluster it also listens for other hosts, which join with the line of berth
invite. If berth up runs here already, that one becomes the cluster's first
server, and its workloads run on. A joined host's file has only workloads.

It opens each port only to its range's sources, which needs Linux and root.
Where it cannot, it starts nothing, unless it is given --firewall=false.`,
		Example: `  sudo berth up -f berth.yaml --data /var/lib/berth
  sudo berth up -f berth.yaml --cluster
  sudo berth up --join berth_invite_... -f games.yaml
  berth up --firewall=false -f examples/arena/berth.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return up.Live(cmd.OutOrStdout(), func(self *up.Self) error { return f.run(cmd, self) })
		},
	}
	f.server, f.logging, f.stopping = addServerFlags(cmd), addLogging(cmd), addStopFlags(cmd)
	f.docker, f.cluster = addDocker(cmd), addClusterFlags(cmd)
	f.as = addChoice(cmd, "as", "", "what to join as", "invited", "node", "server")
	flags := cmd.Flags()
	flags.StringVarP(&f.file, "file", "f", "", "the berth.yaml `FILE` with the ranges and workloads")
	flags.StringVar(&f.data, "data", "", "`DIR` for the state (default $XDG_STATE_HOME/berth, else ~/.local/state/berth)")
	flags.BoolVar(&f.keepGoing, "keep-going", false, "if a workload gets no ports, is not enforced or cannot be started, run the others and keep trying")
	flags.StringVar(&f.agent.Node, "node", "", "the node's `NAME` (default the host's name)")
	flags.TextVar(&f.agent.Address, "address", netip.Addr{}, "the `IP` at which others reach this host (default that of the default route, which it follows)")
	flags.TextVar(&f.agent.SecondAddress, "second-address", netip.Addr{}, "a dual-stack host's `IP` in the other family")
	flags.TextVar(&f.agent.PublicAddress, "public-address", netip.Addr{}, "the `IP` at which a host behind NAT is reached from outside")
	flags.Var((*labelsFlag)(&f.agent.Labels), "label", "a label of the node; repeatable")
	flags.BoolVar(&f.agent.Firewall, "firewall", true, "open each port only to its range's sources; needs Linux, and root or CAP_NET_ADMIN")
	flags.BoolVar(&f.unguarded, "unguarded", false, "keep the firewall, but start a workload even though its ports' sources are not enforced")
	flags.BoolVar(&f.agent.GuardStrangers, "guard-strangers", false, "close every number of the ranges, even where another program, such as sshd, listens")
	flags.BoolVar(&f.trial, up.TrialFlag, false, "make the checks of a start, say whether this program could take over, and exit")
	flags.Lookup(up.TrialFlag).Hidden = true
	return cmd
}

func defaultDataDir() (string, error) {
	if state := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(state) {
		return filepath.Join(state, "berth"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", usagef("%v, so say where the state goes: --data DIR", err)
	}
	return filepath.Join(home, ".local", "state", "berth"), nil
}

// complete fills in the defaults, and checks all that can be before anything starts.
func (f *upFlags) complete(cmd *cobra.Command, log *slog.Logger) (m *cluster.Member, a arrival, err error) {
	if f.agent.GuardStrangers && !f.agent.Firewall {
		return m, a, usagef("--guard-strangers needs the firewall; leave it out, or --firewall=false")
	}
	if f.data == "" {
		if f.data, err = defaultDataDir(); err != nil {
			return m, a, err
		}
	}
	if m, err = f.server.memberOf(f.data, log); err != nil {
		return m, a, err
	}
	if a, err = f.arrival(cmd, m.Host); err != nil {
		return m, a, err
	}
	m.Public = f.agent.PublicAddress
	f.agent.Node, f.agent.DataDir, f.agent.CNIResults, f.agent.Log = a.node, filepath.Join(f.data, "agent"), agent.DefaultCNIResults, log
	if err := f.agent.Validate(); err != nil {
		return m, a, usageError{err}
	}
	return m, a, f.server.check()
}

// load reads the file, if there is one. A program that takes over gets its workloads from the last one.
func (f *upFlags) load(cmd *cobra.Command, self *up.Self) (up.Plan, error) {
	if f.file == "" || self.TakesOver() || f.trial && f.file == "-" {
		return up.Plan{}, nil
	}
	file, err := readConfig(cmd, f.file)
	if err != nil {
		return up.Plan{}, err
	}
	plan, err := up.NewPlan(file, f.file, f.agent.Node)
	if err == nil && !f.keepGoing {
		err = plan.CheckPrograms(f.file)
	}
	return plan, err
}

func (f *upFlags) run(cmd *cobra.Command, self *up.Self) error {
	log, showLog := upLogger(cmd, f.logging)
	defer showLog()
	member, arrival, err := f.complete(cmd, log)
	if err != nil {
		return err
	}
	r, err := f.stopping.runner(nil, log)
	if err != nil {
		return err
	}
	r.Unguarded = f.unguarded
	// A workload that speaks to systemd would do so in Berth's name.
	r.Environ = slices.DeleteFunc(r.Environ, func(pair string) bool {
		return strings.HasPrefix(pair, "NOTIFY_SOCKET=") || strings.HasPrefix(pair, joinVariable+"=")
	})
	plan, err := f.load(cmd, self)
	if err != nil {
		return err
	}
	if f.trial { // the running program still has the firewall, the listeners and the data
		return up.PassTrial(cmd.OutOrStdout())
	}
	if f.cluster.begin && !self.TakesOver() {
		if err := f.passOnCluster(cmd); !errors.Is(err, up.ErrNotRunning) {
			return err
		}
	}
	if f.agent.Firewall {
		if err := up.CheckFirewall(); err != nil {
			return err
		}
	}
	signalled, stop := untilSignalOrHangup(cmd.Context())
	defer stop()
	if err := f.cluster.enter(signalled, member, arrival); err != nil {
		return err
	}
	defer followCluster(member.Host, log)()

	f.server.config.Node, f.server.config.Starting = f.agent.Node, f.starting
	report := &upReport{out: cmd.OutOrStdout(), firewall: f.agent.Firewall}
	host := up.Host{Self: self, Path: f.file, Plan: plan, KeepGoing: f.keepGoing, DataDir: f.data, Runner: r, Agent: f.agent, Out: report.out}
	host.Ready = func(node api.Node, ranges []api.Range) {
		report.node, report.ranges = node, ranges
		f.hosting.Store(true)
		notifyReady(log)
	}
	host.Claimed = func(claims []api.Claim) {
		report.print(claims)
		showLog()
	}
	if member.Host.Joined() {
		err = f.runInCluster(signalled, host, member, report)
	} else {
		err = f.runAlone(signalled, host, report)
	}
	if signalled.Err() != nil {
		return nil
	}
	return err
}

// runAlone runs the host on a server of its own, and fails if that does.
func (f *upFlags) runAlone(ctx context.Context, host up.Host, report *upReport) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	s, stopServer, err := f.server.start(ctx, host.Runner.Log, f.openStore)
	if err != nil {
		return err
	}
	defer stopServer()
	if err := s.AwaitReady(ctx); err != nil {
		return err
	}
	go func() {
		select {
		case err := <-s.Failed():
			fail(err)
		case <-ctx.Done():
		}
	}()
	host.Runner.Client, host.Companions, report.url = s.Client, f.sidecars(s), s.URL
	f.docker.attach(&host.Agent, s.Client)
	err = host.Run(ctx)
	return cmp.Or(context.Cause(ctx), err)
}

func (f *upFlags) starting() error {
	if f.hosting.Load() {
		return nil
	}
	return api.Errorf(api.CodeUnavailable, "berth up has yet to store its ranges, register node %s and put its rules in force", f.agent.Node)
}

func (f *upFlags) openStore(ctx context.Context, log *slog.Logger) (*store.Store, error) {
	return store.Open(ctx, store.Embedded{Dir: f.data, Log: log})
}

// sidecars runs the workloads' sidecars in this process, on its own server.
func (f *upFlags) sidecars(s *serve.Server) []runner.Companion {
	cfg := sidecar.Config{Issue: s.Client.IssueIdentity, Dial: s.DialXDS, Token: func() string { return "" }, Log: f.server.config.Log}
	return []runner.Companion{sidecarCompanion(cfg, sidecar.Start)}
}

// untilSignalOrHangup is untilSignal for a command that has programs to stop
// when its terminal goes, and that must not die of a closed pipe before them.
func untilSignalOrHangup(ctx context.Context) (context.Context, context.CancelFunc) {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, stop := untilSignal(ctx)
	if signal.Ignored(syscall.SIGHUP) {
		return ctx, stop
	}
	ctx, stopHangup := signal.NotifyContext(ctx, syscall.SIGHUP)
	return ctx, func() {
		stopHangup()
		stop()
	}
}
