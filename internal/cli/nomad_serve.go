package cli

import (
	"context"
	"log/slog"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
)

func (f *nomadFlags) serveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run sync and the proxy in one process",
		Long: `Serve does the work of "berth nomad sync" and "berth nomad proxy". Only sync uses
NOMAD_TOKEN: a request through the proxy keeps its caller's. The package's
berth-nomad.service runs this command.`,
		Example: `  berth nomad serve --token-file nomad.token
  NOMAD_ADDR=http://127.0.0.1:4656 nomad job run job.nomad.hcl`,
		Args: cobra.NoArgs,
	}
	f.runParts(cmd, f.addSync(cmd).prepare, f.addProxy(cmd).prepare)
	return cmd
}

// nomadPart checks the flags of sync or of the proxy, and returns the function that runs it.
type nomadPart func(nomadCall, *slog.Logger) (run func(context.Context) error, err error)

// runParts has the command run the parts until a signal comes, or one of them fails.
func (f *nomadFlags) runParts(cmd *cobra.Command, parts ...nomadPart) {
	logs := addLogging(cmd)
	cmd.RunE = f.connected(func(call nomadCall, _ []string) (err error) {
		log, runs := logs.logger(cmd), make([]func(context.Context) error, len(parts))
		for i, prepare := range parts {
			if runs[i], err = prepare(call, log); err != nil {
				return err
			}
		}
		ctx, stop := untilSignal(call.Context())
		defer stop()
		running, ctx := errgroup.WithContext(ctx)
		for _, run := range runs {
			running.Go(func() error { return run(ctx) })
		}
		return running.Wait()
	})
}
