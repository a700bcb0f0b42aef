package cli

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func servicesCommand() *cobra.Command { return noun("services", servicesListCommand) }

func servicesListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list [NAME]",
		Short: "List the endpoints that proxies are told to dial",
		Long: `List the ready endpoints of one service or of all, with a row for each
name and alias of a port, and report Traefik labels that are wrong or unsupported.`,
		Example: `  berth services list
  berth services list arena --public -o json`,
		Args: cobra.MaximumNArgs(1),
	}
	var opts client.ServiceOptions
	cmd.Flags().BoolVar(&opts.Public, "public", false, "give a node's public address, where it has one")
	out := addOutput(cmd)
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		if len(args) == 1 {
			service, err := berth.Service(cmd.Context(), args[0], opts)
			if err != nil {
				return err
			}
			return printServices(cmd, out, service, service)
		}
		services, err := berth.Services(cmd.Context(), opts)
		if err != nil {
			return err
		}
		return printServices(cmd, out, api.List[api.Service]{Items: services}, services...)
	})
	return cmd
}

func printServices(cmd *cobra.Command, out output, value any, services ...api.Service) error {
	err := out.print(cmd, value, func(t *table) {
		t.row("SERVICE", "PORT", "PROTOCOL", "ENDPOINT", "CLAIM")
		for _, s := range services {
			if len(s.Endpoints) == 0 {
				t.row(s.Name, "", "", "none ready", "")
			}
			for _, e := range s.Endpoints {
				t.row(s.Name, e.Name, e.Protocol, endpointText(e.Address, e.Port, e.Count), e.Claim)
			}
		}
	})
	for _, s := range services {
		for _, m := range s.Missing {
			cmd.PrintErrf("note: service %s: claim %s is not published: %s\n", s.Name, m.Claim, m.Reason)
		}
		for _, problem := range slices.Concat(s.Clashes, s.Problems) {
			cmd.PrintErrf("warning: service %s: %s\n", s.Name, problem)
		}
	}
	return err
}

// endpointText writes an address with a port, or with a block of count ports.
func endpointText(address netip.Addr, port, count int) string {
	text := netip.AddrPortFrom(address, uint16(port)).String()
	if count > 1 {
		text += fmt.Sprintf("-%d", port+count-1)
	}
	return text
}
