package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/discovery/xds"
)

const defaultXDSAddress = "127.0.0.1:4781"

func xdsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "xds",
		Short:   "Set up Envoy and proxyless gRPC clients",
		Example: "  berth xds bootstrap grpc > xds.json",
	}
	cmd.AddCommand(bootstrapCommand())
	return cmd
}

// bootstrapFlags are the flags of "berth xds bootstrap".
type bootstrapFlags struct {
	xds.Bootstrap
	credentials connection
	listeners   []string
}

func bootstrapCommand() *cobra.Command {
	f := &bootstrapFlags{}
	cmd := &cobra.Command{
		Use:   "bootstrap envoy|grpc",
		Short: "Print the file that points an xDS client at Berth",
		Long: `Bootstrap prints the configuration that Envoy or a proxyless gRPC client starts
from. It needs no server. The file holds the token, so use one with the role reader.`,
		Example: `  berth xds bootstrap grpc > xds.json
  berth xds bootstrap envoy --listener tcp://127.0.0.1:5432=db:postgres > envoy.json
  berth xds bootstrap envoy --xds-server berth.example.com:4781 --ca-file ca.pem --token-file reader.token`,
		ValidArgs: []string{"envoy", "grpc"},
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 || cobra.OnlyValidArgs(cmd, args) != nil {
				return usagef("say which client it is for: envoy or grpc")
			}
			return nil
		},
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.Server, "xds-server", defaultXDSAddress, "`ADDRESS` of a server's --xds-listen or of a relay: HOST:PORT or unix:///PATH")
	flags.StringVar(&f.NodeID, "id", "", "`NAME` of the client in the server's log (default envoy or grpc)")
	flags.StringVar(&f.CAFile, "ca-file", "", "use TLS, with the CA in `FILE` on the client's host (default $BERTH_CA_FILE)")
	flags.StringVar(&f.credentials.TokenFile, "token-file", "", "`FILE` with the client's token (default $BERTH_TOKEN, else $BERTH_TOKEN_FILE)")
	flags.StringArrayVar(&f.listeners, "listener", nil, "a `LISTENER` for Envoy: http://IP:PORT, tcp://IP:PORT=SERVICE:PORT or udp://IP:PORT=SERVICE:PORT; repeatable (default "+xds.DefaultListener+")")
	flags.BoolVar(&f.StateOfTheWorld, "state-of-the-world", false, "have Envoy use that protocol instead of delta")
	return cmd
}

func (f *bootstrapFlags) run(cmd *cobra.Command, args []string) error {
	render := xds.Bootstrap.Envoy
	if args[0] == "grpc" {
		if render = xds.Bootstrap.GRPC; len(f.listeners) > 0 {
			return usagef("--listener is for Envoy; a gRPC client dials xds:///SERVICE:PORT")
		}
	}
	for _, text := range f.listeners {
		l, err := xds.ParseListener(text)
		if err != nil {
			return usageError{err}
		}
		f.Listeners = append(f.Listeners, l)
	}
	cfg, err := f.credentials.config()
	if err != nil {
		return err
	}
	f.Token = cfg.Settings().Token
	if f.CAFile = cmp.Or(f.CAFile, os.Getenv("BERTH_CA_FILE")); f.CAFile != "" {
		if f.CAFile, err = filepath.Abs(f.CAFile); err != nil {
			return err
		}
	}
	text, err := render(f.Bootstrap)
	if err != nil {
		return usageError{err}
	}
	if f.Token != "" {
		cmd.PrintErrln("warning: the bootstrap holds the token; keep the file private, and use a token with the role reader")
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s\n", text)
	return err
}
