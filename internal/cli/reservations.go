package cli

import (
	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func reservationsCommand() *cobra.Command {
	return noun("reservations", reservationsListCommand, reservationsAddCommand(), reservationsRemoveCommand())
}

func reservationsListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List numbers that are kept on every node", Example: "  berth reservations list"}
	return listWith(cmd, addConnection(cmd), (*client.Client).Reservations, reservationTable)
}

func reservationTable(t *table, all []api.Reservation) {
	t.row("RESERVATION", "PORT", "RANGE", "OWNER", "AGE")
	for _, r := range all {
		t.row(r.Name, r.HostPort, r.Range, r.Owner, age(r.Created))
	}
}

func reservationsAddCommand() *cobra.Command {
	var request api.Reservation
	cmd := &cobra.Command{
		Use: "add NAME", Short: "Keep a number on every node", Args: cobra.ExactArgs(1),
		Example: "  berth reservations add shop.api --range sidecar\n  berth reservations add shop.db --port 21111",
	}
	cmd.Flags().StringVar(&request.Range, "range", "", "take a free number of this `RANGE`")
	cmd.Flags().IntVar((*int)(&request.HostPort), "port", 0, "take this `NUMBER`")
	cmd.MarkFlagsOneRequired("range", "port")
	out, conn := addOutput(cmd), addConnection(cmd)
	conn.completeFlag(cmd, "range", rangeNames())
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		request.Name = args[0]
		made, err := berth.Reserve(cmd.Context(), request)
		if err != nil {
			return err
		}
		return out.print(cmd, made, func(t *table) { reservationTable(t, []api.Reservation{made}) })
	})
	return cmd
}

func reservationsRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "remove NAME...", Short: "Free reservations", Example: "  berth reservations remove nomad.default.shop.api"}
	names := namesOf((*client.Client).Reservations, func(r api.Reservation) string { return r.Name })
	return removeWith(cmd, addConnection(cmd), names, "freed", "reservation", (*client.Client).Unreserve)
}
