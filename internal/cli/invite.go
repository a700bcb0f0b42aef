package cli

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/membership"
)

func inviteCommand() *cobra.Command {
	var lasts api.Duration
	cmd := &cobra.Command{
		Use:   "invite",
		Short: "Print a line with which one host can join the cluster",
		Long: `Print a line for berth up --join or berth agent --join. It names the servers and
their CA, and is good once. Until it is used, keep it as secret as a token.
berth tokens lists the open invites, and revokes them.

An invite takes the place of a node that the cluster has only with --node.`,
		Example: "  berth invite\n  berth invite --as server\n  berth invite --as server --node edge-2   # after its disk was lost",
		Args:    cobra.NoArgs,
	}
	as := addChoice(cmd, "as", "", "what the host may become", "node", "server")
	cmd.Flags().TextVar(&lasts, "for", api.Duration(15*time.Minute), "how long the invite lasts, as a `DURATION` of up to 24h")
	node := cmd.Flags().String("node", "", "the only `NAME` under which the host may join; it replaces that node's credential and server")
	conn := addConnection(cmd)
	conn.completeFlag(cmd, "node", nodeNames())
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		token := membership.InviteToken(lasts, as.value == "server")
		if cmd.Flags().Changed("node") {
			token.Nodes = []string{*node}
		}
		if err := token.Validate(); err != nil {
			return usageError{err}
		}
		invite, err := membership.NewInvite(cmd.Context(), berth, token)
		if err != nil {
			return err
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "This line is good once, for %s. To end it sooner: berth tokens revoke %s\n", token.For, token.Name)
		if warning := api.QuorumWarning(len(invite.Servers) + 1); warning != "" && token.Server && *node == "" {
			warn(cmd, []string{warning})
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), invite.Line())
		return err
	})
	return cmd
}
