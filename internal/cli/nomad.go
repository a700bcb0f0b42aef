package cli

import (
	"cmp"
	"context"
	"fmt"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	nomad "github.com/berth/berth/internal/platform/nomad/adapter"
)

// nomadFlags are the flags that the "berth nomad" commands share.
type nomadFlags struct {
	conn                       *connection
	address, region, namespace string
	cluster, file              string
}

func nomadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "nomad",
		Short: "Give Nomad jobs named ranges, their sidecar ports and a firewall",
		Long: `These commands work with an unmodified Nomad. They reach it as its own program
does: through NOMAD_ADDR, NOMAD_TOKEN, NOMAD_NAMESPACE, NOMAD_REGION and the TLS
variables. Give them all one and the same adapter token of Berth's.`,
		Example: `  berth nomad serve --token-file nomad.token &
  NOMAD_ADDR=http://127.0.0.1:4656 nomad job run job.nomad.hcl`,
	}
	f := &nomadFlags{conn: addConnection(cmd)}
	flags := cmd.PersistentFlags()
	flags.StringVar(&f.address, "nomad-addr", "", "`URL` of Nomad (default $NOMAD_ADDR, else http://127.0.0.1:4646)")
	flags.StringVar(&f.region, "region", "", "Nomad's `REGION` (default $NOMAD_REGION)")
	flags.StringVar(&f.cluster, "cluster", nomad.DefaultCluster, "`NAME` that tells this Nomad from others in the same Berth")
	cmd.AddCommand(f.serveCommand(), f.proxyCommand(), f.rewriteCommand(), f.runCommand(), f.configCommand(), f.syncCommand())
	return cmd
}

// nomadCall is one run of a command, with its ways to Berth and to Nomad.
type nomadCall struct {
	*cobra.Command
	berth *client.Client
	nomad *nomad.Cluster
}

func (f *nomadFlags) connected(run func(call nomadCall, args []string) error) func(*cobra.Command, []string) error {
	return f.conn.withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		if err := api.CheckShortName("cluster", f.cluster); err != nil {
			return usageError{err}
		}
		cluster, err := nomad.Connect(f.nomadConfig())
		if err != nil {
			return err
		}
		return run(nomadCall{cmd, berth, cluster}, args)
	})
}

// nomadConfig returns Nomad's own settings from the environment, overridden by the flags.
func (f *nomadFlags) nomadConfig() *nomadapi.Config {
	cfg := nomadapi.DefaultConfig()
	cfg.Address, cfg.Region, cfg.Namespace = cmp.Or(f.address, cfg.Address), cmp.Or(f.region, cfg.Region), cmp.Or(f.namespace, cfg.Namespace)
	return cfg
}

func (c nomadCall) warn(warnings ...string) {
	for _, text := range warnings {
		c.PrintErrln("warning:", text)
	}
}

func (f *nomadFlags) addFile(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&f.file, "file", "f", "", "berth.yaml with the ranges (default those of the server)")
}

func (f *nomadFlags) ranges(call nomadCall) ([]api.Range, error) {
	if f.file != "" {
		file, err := config.Load(f.file)
		return file.Ranges, err
	}
	ranges, err := call.berth.Ranges(call.Context())
	if err != nil {
		return nil, fmt.Errorf("asking Berth's server for the ranges, since no -f berth.yaml is given: %w", err)
	}
	return ranges, nil
}

func (f *nomadFlags) configCommand() *cobra.Command {
	var offline bool
	cmd := &cobra.Command{
		Use:   "config [-f berth.yaml]",
		Short: "Print the Nomad client's configuration for the ranges",
		Long: `Config prints a host_network for each range with an address of its own, and
dynamic port bounds that stay clear of the ranges that Berth allocates. It asks
Nomad whether that would strand a live allocation, and warns if so.`,
		Example: "  berth nomad config -f berth.yaml > /etc/nomad.d/berth.hcl",
		Args:    cobra.NoArgs,
	}
	f.addFile(cmd)
	cmd.Flags().BoolVar(&offline, "offline", false, "do not ask Nomad about live allocations")
	cmd.RunE = f.connected(func(call nomadCall, _ []string) error {
		ranges, err := f.ranges(call)
		if err != nil {
			return err
		}
		cfg, err := nomad.NewClientConfig(ranges)
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(call.Context(), 10*time.Second)
		defer cancel()
		if !offline {
			if err := cfg.Check(ctx, call.nomad); err != nil {
				call.warn("Nomad could not be asked whether this strands live allocations: " + err.Error())
			}
		}
		call.warn(cfg.Warnings...)
		_, err = fmt.Fprint(call.OutOrStdout(), cfg.String())
		return err
	})
	return cmd
}
