package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/wait"
)

func serversCommand() *cobra.Command {
	return noun("servers", serversListCommand, serversRemoveCommand(), serversRecoverCommand())
}

func serversListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the servers, and their leader", Example: "  berth servers list"}
	fetch := func(berth *client.Client, ctx context.Context) ([]api.Server, error) {
		servers, err := berth.RunningServers(ctx)
		for _, f := range doctor.Members(servers) {
			warn(cmd, []string{f.Message + "; " + f.Fix})
		}
		return servers, err
	}
	return listWith(cmd, addConnection(cmd), fetch, func(t *table, servers []api.Server) {
		t.row("SERVER", "ADDRESS", "ROLE", "STATUS", "VERSION", "XDS STREAMS")
		for _, s := range servers {
			address, status := "", "up"
			if s.Member.Address.IsValid() {
				address = s.Member.Address.String()
			}
			if s.Member.Away {
				status = "away"
			}
			t.row(s.Name, address, s.Member.Role, status, s.Version, s.XDSStreams)
		}
	})
}

func serversRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove NAME...",
		Short: "Take hosts out of the servers",
		Long: `Take hosts out of the servers. Each stays a node, and its workloads run on. A
removal that would lose the quorum is refused. The host has had the CA's key, so
if you no longer trust it, also run berth nodes remove and berth tls replace-ca.`,
		Example: "  berth servers remove edge-3",
	}
	remove := func(berth *client.Client, ctx context.Context, name string) error {
		before, _ := berth.RunningServers(ctx) // they serve only the warning
		err := berth.RemoveServer(ctx, name)
		if warning := api.QuorumWarning(len(before) - 1); warning != "" && err == nil {
			warn(cmd, []string{warning})
		}
		return err
	}
	return removeWith(cmd, addConnection(cmd), namesOf((*client.Client).RunningServers, func(s api.Server) string { return s.Name }), "removed", "server", remove)
}

func serversRecoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Make this host the only server, after the quorum is lost for good",
		Long: `Make this host's server the only one, with the data that it has. Its workloads
run on, and the other nodes find it. Run it on one survivor, and only if the
other servers are gone for good: if they are merely cut off, there would be two
clusters. One that returns and reaches this host becomes a plain node.`,
		Example: "  sudo berth servers recover",
		Args:    cobra.NoArgs,
	}
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		if _, plain := membership.Published(); plain && !cmd.Flags().Changed("server") {
			return errors.New("no server runs on this host; run this on one that has survived, while Berth runs there")
		}
		if err := berth.RecoverCluster(cmd.Context()); err != nil {
			return err
		}
		return awaitServers(cmd, berth, "the server has not come back", func(servers []api.Server) bool {
			return len(servers) == 1 && servers[0].Version != "" && servers[0].Member.Role == api.Leader
		}, "This host is now the only server. Add others with: berth invite --as server")
	})
	return cmd
}

func replaceCACommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replace-ca",
		Short: "Give a cluster that was begun with --cluster a new CA",
		Long: `Give the cluster a new CA, and wait until no server trusts the old one. All
servers must be up. Other hosts fetch it by themselves, also those that are off
now. The servers restart in turn, without their workloads. Berth does this by
itself every seven years.`,
		Example: "  sudo berth tls replace-ca",
		Args:    cobra.NoArgs,
	}
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		serial, err := berth.ReplaceCA(cmd.Context())
		if err != nil {
			return err
		}
		return awaitServers(cmd, berth, "the new CA is stored, but the old one is trusted until every server has it", func(servers []api.Server) bool {
			return !slices.ContainsFunc(servers, func(s api.Server) bool { return s.Member.OldestCA < serial })
		}, "Every server has the new CA, and no longer trusts the old one.")
	})
	return cmd
}

// awaitServers prints done once the servers are as wanted. They may restart meanwhile.
func awaitServers(cmd *cobra.Command, berth *client.Client, otherwise string, wanted func([]api.Server) bool, done string) error {
	ctx, cancel := context.WithTimeout(cmd.Context(), time.Minute)
	defer cancel()
	for wait.For(ctx, 100*time.Millisecond) {
		if servers, err := berth.RunningServers(ctx); err == nil && wanted(servers) {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), done)
			return err
		}
	}
	return fmt.Errorf("%s; see berth servers, and the servers' logs", otherwise)
}
