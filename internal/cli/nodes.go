package cli

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/ports"
)

func nodeNames() nameSource {
	return namesOf((*client.Client).Nodes, func(n api.Node) string { return n.Name })
}

func nodesCommand() *cobra.Command {
	return noun("nodes", nodesListCommand, nodesAddCommand(), nodesDrainCommand(), nodesRemoveCommand(), nodesRecoverCommand())
}

func nodesListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List nodes and their condition", Example: "  berth nodes list"}
	return listWith(cmd, addConnection(cmd), (*client.Client).Nodes, func(t *table, nodes []api.Node) {
		t.row("NODE", "ADDRESS", "PUBLIC ADDRESS", "STATE", "FIREWALL", "HEARD", "LABELS", "STATUS")
		for _, n := range nodes {
			t.row(n.Name, n.Address, addressText(n.PublicAddress), nodeState(n.Status), firewallSetting(n.Status), age(n.Status.LastHeard), n.Labels.Text(),
				statusText(n.Status.Enforcement.Firewall, n.Status.Enforcement.Reason))
		}
	})
}

func addressText(a netip.Addr) string {
	if !a.IsValid() {
		return ""
	}
	return a.String()
}

func nodeState(s api.NodeStatus) string {
	var states []string
	for _, state := range []struct {
		is   bool
		name string
	}{{s.Recovering, "recovering"}, {s.Silent, "silent"}, {s.Draining, "draining"}} {
		if state.is {
			states = append(states, state.name)
		}
	}
	for _, r := range s.KeptRanges {
		states = append(states, "keeps:"+r.Name)
	}
	if len(states) == 0 {
		return "ready"
	}
	return strings.Join(states, ",")
}

// firewallSetting says how the agent last described its firewall. Whether that is in force is the status.
func firewallSetting(s api.NodeStatus) string {
	switch {
	case !s.Agent:
		return "no agent"
	case s.Problem != "":
		return "failing"
	case !s.Firewall:
		return "off"
	case len(s.HeldBack) > 0:
		return "held back: " + strings.Join(s.HeldBack, ",")
	}
	return "on"
}

func statusText(state api.FirewallState, reason string) string {
	if reason == "" {
		return string(state)
	}
	return fmt.Sprintf("%s (%s)", state, reason)
}

func nodesAddCommand() *cobra.Command {
	var n api.Node
	cmd := &cobra.Command{
		Use:     "add NODE --address IP",
		Short:   "Register a node that has no agent, or replace a node's settings",
		Example: "  berth nodes add edge-1 --address 10.0.0.5 --public-address 203.0.113.5 --label pool=edge",
		Args:    cobra.ExactArgs(1),
	}
	cmd.Flags().TextVar(&n.Address, "address", netip.Addr{}, "`IP` at which proxies reach the node")
	cmd.Flags().TextVar(&n.SecondAddress, "second-address", netip.Addr{}, "`IP` of a dual-stack node in the other family")
	cmd.Flags().TextVar(&n.PublicAddress, "public-address", netip.Addr{}, "`IP` of the node outside its NAT")
	cmd.Flags().Var((*labelsFlag)(&n.Labels), "label", "label that ranges can select; repeatable")
	cmd.Flags().Var((*networksFlag)(&n.ForwardTo), "forward-to", "`CIDR`s into which workload tokens may forward")
	force := cmd.Flags().Bool("force", false, "go ahead even if the labels take a range from the node, which opens its ports there")
	_ = cmd.MarkFlagRequired("address") // the flag exists
	change := addChange(cmd)
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		n.Name = args[0]
		put := berth.PutNode
		if *force {
			put = berth.ForcePutNode
		}
		if _, err := put(cmd.Context(), n); err != nil {
			return err
		}
		fmt.Fprintf(cmd.OutOrStdout(), "%s node %s at %s\n", change.verb("registered", "register"), n.Name, n.Address)
		if change.dryRun {
			return predictLabels(cmd.Context(), berth, n, change)
		}
		return change.until(berth, api.Wait{Node: n.Name})
	})
	return cmd
}

// predictLabels says what the ranges that a node would gain and lose by its labels open and close there.
func predictLabels(ctx context.Context, berth *client.Client, next api.Node, change *changeFlags) error {
	ranges, err := berth.Ranges(ctx)
	if err != nil {
		return err
	}
	var before ports.Ranges
	if old, err := berth.Node(ctx, next.Name); err == nil {
		before = ports.Ranges(ranges).On(old.Labels)
	} else if api.CodeOf(err) != api.CodeNotFound {
		return err
	}
	for _, effect := range ports.Effects(before.ChangesTo(ports.Ranges(ranges).On(next.Labels))) {
		change.predict("  range %s: %s", effect.Range, effect.Text)
	}
	return nil
}

// givenUp says what opens when a node gives up the ranges that only its agent still knows.
func givenUp(n api.Node) (lines string) {
	for _, r := range n.Status.KeptRanges {
		lines += fmt.Sprintf("\n  gives up its own range %s: opens %s as far as the servers' ranges do, or to anyone where there is none", r.Name, r.Ports)
	}
	return lines
}

// alsoGivenUp says what else goes when a node is recovered by force.
func alsoGivenUp(s api.NodeStatus) (lines string) {
	if s.KeptBans != "" && s.Protocol < api.ProtocolVersion {
		lines = "\n  keeps its bans, since its agent is older; upgrade that, and run this again: " + s.KeptBans
	} else if s.KeptBans != "" {
		lines = "\n  lifts the bans that only it knows: " + s.KeptBans
	}
	for _, n := range s.Notices {
		if n.Cause == api.CauseTableUnknown || n.Cause == api.CauseKeptSources {
			lines += "\n  gives up what this is about: " + n.Text
		}
	}
	return lines
}

func nodesDrainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "drain NODE...",
		Short:   "Take no new claims on nodes, and withdraw their endpoints; their ports stay open",
		Example: "  berth nodes drain edge-1\n  berth nodes drain --undo edge-1",
	}
	undo := cmd.Flags().Bool("undo", false, "end the draining")
	return forEachName(cmd, addConnection(cmd), nodeNames(), func(ctx context.Context, berth *client.Client, name string) (string, error) {
		n, err := berth.Drain(ctx, name, !*undo)
		return fmt.Sprintf("node %s is %s", name, nodeState(n.Status)), err
	})
}

func nodesRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove NODE...",
		Short: "Remove nodes, and free all their claims",
		Long: `Remove nodes, and free all their claims. Stop a node's agent first: one that
still runs closes the freed ports and registers the node again. --wait waits
for that, if the node has an agent.`,
		Example: "  berth nodes remove edge-1",
	}
	force := cmd.Flags().Bool("force", false, "go ahead even if a node keeps ranges that the servers have lost, which opens their ports")
	conn, change := addConnection(cmd), addChange(cmd)
	var withAgents []string
	cmd.PostRunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		return change.untilNodes(cmd, berth, withAgents)
	})
	return forEachName(cmd, conn, nodeNames(), func(ctx context.Context, berth *client.Client, name string) (string, error) {
		n, err := berth.Node(ctx, name)
		if err != nil {
			return "", err
		}
		if n.Status.Agent {
			withAgents = append(withAgents, name)
		}
		claims, err := berth.Claims(ctx, api.ClaimFilter{Node: name})
		if err != nil {
			return "", err
		}
		remove := berth.DeleteNode
		if *force {
			remove = berth.ForceDeleteNode
		}
		return fmt.Sprintf("%s node %s; claims freed: %d%s", change.verb("removed", "remove"), name, len(claims), givenUp(n)), remove(ctx, name)
	})
}

func nodesRecoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover NODE...",
		Short: "Let recovering nodes take claims again, without waiting for what was lost",
		Long: `After data was lost or restored, a node takes no new claims until its agent or
adapter has reported what it holds, and the servers' ranges are no looser than
those that it had. This ends that wait:

  - A node that has not reported takes claims. Numbers that were granted there
    after the backup may then be granted again.
  - With --force, an agent gives up the ranges and bans that only it still knows.
  - A report that came too late to be believed is accepted.`,
		Example: "  berth nodes recover edge-1",
	}
	force := cmd.Flags().Bool("force", false, "give up the ranges and bans that a node keeps, which opens ports")
	conn, change := addConnection(cmd), addChange(cmd)
	cmd.PostRunE = conn.withClient(change.untilNodes)
	return forEachName(cmd, conn, nodeNames(), func(ctx context.Context, berth *client.Client, name string) (string, error) {
		before, err := berth.Node(ctx, name)
		if err != nil {
			return "", err
		}
		n, err := berth.RecoverNode(ctx, name, *force)
		lifted := ""
		if *force {
			lifted = alsoGivenUp(before.Status)
		}
		return fmt.Sprintf("node %s %s %s%s%s", name, change.verb("is", "be"), nodeState(n.Status), givenUp(before), lifted), err
	})
}
