// Command berth-cloud keeps an AWS security group, or a set of Google Cloud's
// firewall rules, equal to Berth's ranges and grants. It is a module of its own,
// so that nothing else needs the clouds' SDKs.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/connect"
	"github.com/berth/berth/internal/platform/cloud/adapter"
	"github.com/berth/berth/internal/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the program at once
	cmd, err := newCommand().ExecuteContextC(ctx)
	if err == nil {
		return
	}
	fmt.Fprintf(os.Stderr, "berth-cloud: %v\n", err)
	if _, failed := errors.AsType[failure](err); failed {
		os.Exit(1)
	}
	fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
	os.Exit(2)
}

// failure is an error that is not wrong usage.
type failure struct{ error }

// options are those of every cloud.
type options struct {
	connection  connect.Flags
	cluster     string
	labels      map[string]string
	all, dryRun bool
	poll        api.Duration
	logFormat   string
	logLevel    slog.Level
}

func newCommand() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "berth-cloud",
		Short: "Keep a cloud's firewall in step with Berth",
		Long: `berth-cloud keeps a cloud's firewall equal to Berth's ranges, their present
sources and the grants in force. It touches only the rules that it made, and
leaves them in place when it stops. It needs a token of role adapter, and finds
the cloud's credentials as that cloud's own tools do.`,
		Version:       version.String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	cmd.CompletionOptions.DisableDefaultCmd = true
	cmd.AddCommand(awsCommand(&o), gcpCommand(&o))
	flags := cmd.PersistentFlags()
	flags.StringVar(&o.connection.Server, "server", "", "Berth's server `URL`s, separated by commas (default $BERTH_SERVER, else that of this host's unit, else "+client.DefaultServer+")")
	flags.StringVar(&o.connection.CAFile, "ca-file", "", "`FILE` with the CA that signed the servers' certificate (default $BERTH_CA_FILE)")
	flags.StringVar(&o.connection.TokenFile, "token-file", "", "`FILE` with an adapter token (default $BERTH_TOKEN, else $BERTH_TOKEN_FILE)")
	flags.StringVar(&o.cluster, "cluster", "default", "`NAME` with which the rules are marked; each berth-cloud of one group or project needs its own, and gcp takes no default")
	flags.StringToStringVar(&o.labels, "label", nil, "a label of the nodes behind this firewall, as `KEY=VALUE`; repeatable")
	flags.Lookup("label").DefValue = "all nodes"
	flags.BoolVar(&o.all, "all", false, "take every range, whichever nodes it is on")
	flags.BoolVar(&o.dryRun, "dry-run", false, "print how the rules would change, and exit")
	flags.TextVar(&o.poll, "poll", api.Duration(adapter.DefaultPoll), "read the cloud for what others have changed once in this `DURATION`")
	flags.StringVar(&o.logFormat, "log-format", "text", "`FORMAT` of the log: text or json")
	flags.TextVar(&o.logLevel, "log-level", slog.LevelInfo, "least `LEVEL` to log: debug, info, warn or error")
	return cmd
}

// run checks the options, has open fill in what concerns one cloud, and runs the adapter.
func (o *options) run(cmd *cobra.Command, open func(context.Context, adapter.Mark) (adapter.Config, error)) error {
	ctx, mark := cmd.Context(), adapter.Mark(o.cluster)
	if err := mark.Check(); err != nil {
		return fmt.Errorf("--cluster: %w", err)
	}
	if time.Duration(o.poll) < 100*time.Millisecond {
		return fmt.Errorf("--poll %s is under 100ms", o.poll)
	}
	log, err := o.logger()
	if err != nil {
		return err
	}
	cfg, err := open(ctx, mark)
	if err != nil {
		return failure{err}
	}
	cfg.Labels, cfg.AllRanges, cfg.Poll, cfg.Log = o.labels, o.all, time.Duration(o.poll), log
	if err := cfg.Check(); err != nil {
		return err
	}
	berth, err := o.connection.FindUnit(ctx).Config(o.connection)
	if err != nil {
		return failure{err}
	}
	// Ended grants are removed without the servers, so no call waits long for them.
	berth.RetryFor = 2 * time.Second
	if cfg.Berth, err = client.New(berth); err != nil {
		return err
	}
	defer cfg.Berth.Close()
	if o.dryRun {
		var warnings []string
		warnings, err = adapter.New(cfg).DryRun(ctx, cmd.OutOrStdout())
		for _, warning := range warnings {
			cmd.PrintErrln("berth-cloud: warning:", warning)
		}
	} else {
		err = adapter.New(cfg).Run(ctx)
	}
	if err != nil {
		return failure{err}
	}
	return nil
}

func (o *options) logger() (*slog.Logger, error) {
	switch settings := (&slog.HandlerOptions{Level: o.logLevel}); o.logFormat {
	case "text":
		return slog.New(slog.NewTextHandler(os.Stderr, settings)), nil
	case "json":
		return slog.New(slog.NewJSONHandler(os.Stderr, settings)), nil
	}
	return nil, fmt.Errorf("--log-format %s is not text or json", o.logFormat)
}
