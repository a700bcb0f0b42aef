package cli

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func historyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history",
		Short: "Show who held a port, and who was let in or banned",
		Long: `List the claims, grants, bans and ranges that were in force at any moment of a
period, also those that began before it or still hold. The latest come first.
With --node or --port, bans are listed only for a --source.`,
		Example: "  berth history --node edge-1 --port 7105\n  berth history --source 198.51.100.7 --since 48h",
		Args:    cobra.NoArgs,
	}
	var f api.HistoryFilter
	cmd.Flags().StringVar(&f.Node, "node", "", "only on this `NODE`")
	port := cmd.Flags().String("port", "", "only at this `NUMBER`")
	cmd.Flags().StringVar((*string)(&f.Source), "source", "", "only what let in or shut out this `IP` or CIDR")
	cmd.Flags().StringVar(&f.Since, "since", "24h", "when the period begins: a `DURATION` ago, or a time such as 2026-03-01T22:00:00Z")
	out, conn := addOutput(cmd), addConnection(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		if cmd.Flags().Changed("port") {
			number, err := strconv.ParseUint(*port, 10, 16)
			if err != nil || number == 0 {
				return usagef("--port %q is not a number from 1 to %d; give it without a protocol", *port, api.MaxPort)
			}
			f.Port = api.HostPort(number)
		}
		history, err := berth.History(cmd.Context(), f)
		if err != nil {
			return err
		}
		if history.Incomplete != "" {
			warn(cmd, []string{history.Incomplete})
		}
		return out.print(cmd, history, func(t *table) { historyTable(t, history.Items) })
	})
	return cmd
}

func historyTable(t *table, entries []api.HistoryEntry) {
	when := func(at time.Time, otherwise string) string {
		if at.IsZero() {
			return otherwise
		}
		return api.Until(at)
	}
	t.row("BEGAN", "ENDED", "KIND", "NAME", "WHERE", "BY", "WHOM", "END", "REASON")
	for _, e := range entries {
		reason := cmp.Or(cmp.Or(e.Grant, &api.Grant{}).Reason, cmp.Or(e.Ban, &api.Ban{}).Reason)
		lasting := "holds now"
		if !e.Closed.IsZero() {
			lasting = "open connections only"
		}
		t.row(when(e.Began, "earlier"), when(e.Ended, lasting), e.Kind, e.Name, e.Where(), e.By, e.Whom(), strings.TrimSuffix(e.How+", by "+e.EndedBy, ", by "), reason)
	}
}
