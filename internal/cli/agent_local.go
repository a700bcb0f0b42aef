package cli

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/node/agent"
)

func agentReadyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "ready",
		Short: "Tell whether this host's agent does its whole job",
		Long: `Ready exits with 1, and says why, unless an agent runs here that has reached a
server, has its rules in the kernel, takes claims, and finds its Pods in the CNI
results. It needs no server or token, and is meant for a readiness probe.`,
		Example: "  berth agent ready",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			local, running := agent.ReadLocal()
			if !running {
				return errors.New("no agent runs on this host")
			}
			if local.Unready != "" {
				return fmt.Errorf("the agent of node %s is not ready: %s", local.Node, local.Unready)
			}
			_, err := fmt.Fprintf(cmd.OutOrStdout(), "the agent of node %s is ready\n", local.Node)
			return err
		},
	}
}

// addStoppedAgent adds the flags by which a command finds an agent's files.
func addStoppedAgent(cmd *cobra.Command) func() (node, dataDir string) {
	name := cmd.Flags().String("node", "", "the node's `NAME` (default the host's name)")
	dir := cmd.Flags().String("data", "", "the agent's `DIR`, if it was given one")
	return func() (string, string) {
		node := cmp.Or(*name, agent.DefaultNodeName())
		return node, cmp.Or(*dir, defaultAgentDir(node))
	}
}

func agentForgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget",
		Short: "Let this node's stopped agent move to another cluster",
		Long: `An agent takes another cluster's data for a loss: it keeps its rules, and
reports its claims there. After this command it follows the next servers that
it reaches, and drops the ranges and claims that they do not have. Stop the
agent and the node's workloads first. The rules stay until it starts again.`,
		Example: "  berth agent forget --node edge-1",
		Args:    cobra.NoArgs,
	}
	stopped := addStoppedAgent(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		node, dataDir := stopped()
		if err := agent.Forget(node, dataDir); err != nil {
			return err
		}
		fmt.Fprintf(cmd.OutOrStdout(), "the agent of node %s will follow the next cluster that it reaches\n", node)
		return nil
	}
	return cmd
}

func agentRetireCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "retire",
		Short: "Leave this node safe without its agent",
		Long: `Without an agent, a forward would lead to whatever gets its target's address
next. Retire ends the node's forwards and grants, and keeps its ranges guarded.
It then does what forget does. It waits 30 s for an agent that is stopping.
The Helm chart runs it on every node at an uninstall.`,
		Example: "  sudo berth agent retire",
		Args:    cobra.NoArgs,
	}
	stopped := addStoppedAgent(cmd)
	unguarded := cmd.Flags().Bool("unguarded", false, "remove the ranges' rules too, which opens their ports to anyone")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		node, dataDir := stopped()
		if err := agent.Retire(cmd.Context(), node, dataDir, *unguarded); err != nil {
			return err
		}
		_, err := fmt.Fprintf(cmd.OutOrStdout(), "node %s forwards nothing; berth firewall show lists what it still guards\n", node)
		return err
	}
	return cmd
}
