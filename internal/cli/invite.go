package cli

import (
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/pki"
)

func inviteCommand() *cobra.Command {
	token := api.Token{Role: api.RoleInvite}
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
	cmd.Flags().TextVar(&token.For, "for", api.Duration(15*time.Minute), "how long the invite lasts, as a `DURATION` of up to 24h")
	node := cmd.Flags().String("node", "", "the only `NAME` under which the host may join; it replaces that node's credential and server")
	conn := addConnection(cmd)
	conn.completeFlag(cmd, "node", nodeNames())
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		token.Name, token.Server = "invite-"+strings.ToLower(rand.Text()[:6]), as.value == "server"
		if cmd.Flags().Changed("node") {
			token.Nodes = []string{*node}
		}
		if err := token.Validate(); err != nil {
			return usageError{err}
		}
		cluster, err := berth.Cluster(cmd.Context(), "")
		if err != nil {
			return err
		}
		ca, err := pki.FirstCertificate("the cluster's CA", []byte(cluster.CA))
		if err != nil {
			return err
		}
		made, err := berth.CreateToken(cmd.Context(), token)
		if err != nil {
			return err
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "This line is good once, for %s. To end it sooner: berth tokens revoke %s\n", token.For, token.Name)
		if warning := api.QuorumWarning(len(cluster.Servers) + 1); warning != "" && token.Server && *node == "" {
			warn(cmd, []string{warning})
		}
		invite := membership.Invite{Cluster: cluster.ID, Servers: cluster.Servers, Pin: pki.Pin(ca), Secret: made.Secret, Server: token.Server, Node: *node}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), invite.Line())
		return err
	})
	return cmd
}
