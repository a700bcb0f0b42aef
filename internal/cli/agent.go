package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/firewall/nft"
)

func agentCommand() *cobra.Command {
	var cfg agent.Config
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Keep this node's firewall and forwarding",
		Long: `The agent registers this node, opens each claimed port to the sources of its
range, and forwards the ports of claims that have a target address. It reports
other programs' ports, and frees the claims of processes that are gone. Its
relay spreads the xDS streams of this node's proxies over all servers. With
--consul, a second one does that for Consul's, at /run/berth/consul.sock.

The rules stay when the agent or the servers stop. What the flags leave out of
the node's description stays as it is registered.`,
		Example: `  berth agent --join berth_invite_...
  berth agent --node n1 --address 10.0.0.5 --server https://10.0.0.2:4780 --token-file n1.token
  berth agent --label pool=edge --public-address 203.0.113.5 --forward-to 10.244.0.0/24`,
		Args: cobra.NoArgs,
	}
	conn, logs, flags := addConnection(cmd), addLogging(cmd), cmd.Flags()
	flags.StringVar(&cfg.Node, "node", "", "the node's `NAME` (default the host's name)")
	flags.TextVar(&cfg.Address, "address", netip.Addr{}, "the `IP` at which proxies reach the node (default the registered one, else that of the default route)")
	flags.TextVar(&cfg.SecondAddress, "second-address", netip.Addr{}, "a dual-stack node's `IP` in the other family")
	flags.TextVar(&cfg.PublicAddress, "public-address", netip.Addr{}, "the `IP` at which a node behind NAT is reached from outside")
	flags.Var((*labelsFlag)(&cfg.Labels), "label", "label that ranges can select; repeatable")
	flags.Var((*networksFlag)(&cfg.ForwardTo), "forward-to", "a network, as a `CIDR`, into which workload tokens may forward; repeatable")
	flags.StringVar(&cfg.DataDir, "data", "", "`DIR` for the last state (default /var/lib/berth/agent/NAME for root, else in the user's cache)")
	flags.BoolVar(&cfg.Firewall, "firewall", nft.Supported, "keep the kernel's rules; needs Linux, and root or CAP_NET_ADMIN")
	flags.BoolVar(&cfg.GuardStrangers, "guard-strangers", false, "close every number of the ranges, even where another program, such as sshd, listens")
	flags.StringVar(&cfg.CNIResults, "cni-results", agent.DefaultCNIResults, "`DIR` of the container runtime's CNI results; the ports of a Pod or a Nomad allocation are forwarded only while these give it its address; empty turns the check off")
	relays := addAgentRelays(flags)
	docker := addDocker(cmd)
	dockerToken := flags.String("docker-token-file", "", "`FILE` with a token that was made with --managed-by docker, for the claims of --docker (default the agent's own token)")

	join := addJoinFlags(cmd)

	run := conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		cfg.Client, cfg.CAFile = berth, cmp.Or(conn.CAFile, os.Getenv("BERTH_CA_FILE"))
		cfg.Ready = func() { cfg.Log.Info("agent ready", "node", cfg.Node, "firewall", cfg.Firewall) }
		cfg.Guarding = func() { notifyReady(cfg.Log) }
		if err := docker.attachAs(&cfg, *conn, *dockerToken); err != nil {
			return err
		}

		if left, _ := nft.Installed(); left && !cfg.Firewall { // only root can tell
			cfg.Log.Warn("the firewall is off, but the rules of another run are in force, and may keep ports closed; remove them with: berth firewall remove")
		}

		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		stopRelay, err := relays.start(ctx, &cfg, conn)
		if err != nil {
			return err
		}
		defer stopRelay()
		err = agent.Run(ctx, cfg)
		if errors.Is(err, os.ErrPermission) && cfg.Firewall && os.Geteuid() != 0 {
			return fmt.Errorf("%w; run the agent as root, or with --firewall=false", err)
		}
		return err
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		cfg.Node = cmp.Or(cfg.Node, agent.DefaultNodeName())
		if err := cfg.Validate(); err != nil {
			return usageError{err}
		}
		cfg.DataDir, cfg.Log = cmp.Or(cfg.DataDir, defaultAgentDir(cfg.Node)), logs.logger(cmd)
		host, err := join.joinAgent(cmd, cfg, conn)
		if err != nil {
			return err
		}
		defer followCluster(host, cfg.Log)()
		if host.Joined() {
			conn.host = host
		}
		return run(cmd, args)
	}
	cmd.AddCommand(agentReadyCommand(), agentForgetCommand(), agentRetireCommand())
	return cmd
}

func defaultAgentDir(node string) string {
	base := agent.SystemDir
	if cache, err := os.UserCacheDir(); err == nil && os.Geteuid() != 0 {
		base = filepath.Join(cache, "berth")
	}
	return filepath.Join(base, "agent", node)
}
