package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/explain"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
)

func firewallDropsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drops",
		Short: "List who was dropped lately, at which port, how often and why",
		Long: `Drops reads the kernel's record of the last ten minutes, so it needs no agent.
It ends with the commands that would let the latest sources in. Their claims'
names come from a server, if one answers.`,
		Example: "  sudo berth firewall drops\n  sudo berth firewall drops --from 198.51.100.0/24 --port 7100",
		Args:    cobra.NoArgs,
	}
	from := cmd.Flags().String("from", string(api.AnySource), "only this address or `CIDR`")
	port := cmd.Flags().Int("port", 0, "only this `NUMBER`")
	out, conn := addOutput(cmd), addConnection(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if _, err := api.Source(*from).Prefixes(); err != nil {
			return usagef("--from: %v", err)
		}
		recent, err := nft.ShowDrops()
		if err != nil {
			return err
		}
		recent.Items = slices.DeleteFunc(recent.Items, func(d firewall.Drop) bool {
			return !api.Among([]api.Source{api.Source(*from)}, d.Source) || *port != 0 && int(d.Port) != *port
		})
		if recent.Full {
			cmd.PrintErrln("warning: the kernel's record is full, so it lacks some sources")
		}
		return out.print(cmd, recent, func(t *table) { listDrops(t, recent, func() []api.Claim { return localClaims(cmd.Context(), conn) }) })
	}
	return cmd
}

// localClaims returns those of this host's node, or none if no server tells of them promptly.
func localClaims(ctx context.Context, conn *connection) []api.Claim {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	berth, err := conn.client()
	if err != nil {
		return nil
	}
	defer berth.Close()
	node, err := defaultNode(ctx, berth, "")
	if err != nil {
		return nil
	}
	claims, _ := berth.Claims(ctx, api.ClaimFilter{Node: node})
	return claims
}

func listDrops(t *table, recent firewall.RecentDrops, fetch func() []api.Claim) {
	switch {
	case !recent.Installed:
		t.row(noRules)
		return
	case len(recent.Items) == 0:
		t.row(fmt.Sprintf("Berth's rules have dropped no such packet in the last %s.", api.Duration(firewall.DropsKept)))
		return
	}
	t.row("SOURCE", "PORT", "PACKETS", "AGO", "WHY")
	for _, d := range recent.Items {
		t.row(d.Source, fmt.Sprintf("%d/%s", d.Port, d.Protocol), d.Packets, d.Ago, d.Cause.Words())
	}
	if commands := allowCommands(recent.Items, fetch()); len(commands) > 0 {
		t.row()
		t.row("To let a source in, if you know whose it is:")
		for _, command := range commands {
			t.row("  " + command)
		}
	}
}

// allowCommands returns those for the latest few drops that a grant would have spared.
func allowCommands(drops []firewall.Drop, claims []api.Claim) (commands []string) {
	const most = 5
	for _, d := range drops {
		if d.Cause != firewall.DropSource || len(commands) == most {
			continue
		}
		command := ""
		if claims == nil {
			command = explain.AllowCommand("CLAIM", "PORT", d.Source) + fmt.Sprintf("   # see: berth claims --port %d", d.Port)
		}
		for _, c := range claims {
			if i := slices.IndexFunc(c.Ports, func(p api.Port) bool { return p.Has(d.Port) && p.Protocol.Overlaps(d.Protocol) }); i >= 0 {
				command = explain.AllowCommand(c.Name, c.Ports[i].Name, d.Source)
			}
		}
		if command != "" && !slices.Contains(commands, command) {
			commands = append(commands, command)
		}
	}
	return commands
}
