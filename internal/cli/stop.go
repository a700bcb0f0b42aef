package cli

import (
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/runner"
)

// stopFlags say how programs are stopped.
type stopFlags struct{ drain, timeout time.Duration }

func addStopFlags(cmd *cobra.Command) *stopFlags {
	f := &stopFlags{}
	durationVar(cmd.Flags(), &f.drain, "drain", 0, "time between withdrawing a program's endpoints and telling it to stop")
	durationVar(cmd.Flags(), &f.timeout, "stop-timeout", 10*time.Second, "time between SIGTERM and SIGKILL for the processes that Berth itself stops")
	return f
}

func (f *stopFlags) runner(berth *client.Client, log *slog.Logger) (*runner.Runner, error) {
	if f.drain < 0 || f.timeout < 0 {
		return nil, usagef("--drain and --stop-timeout cannot be negative")
	}
	return &runner.Runner{Client: berth, Log: log, Environ: os.Environ(), Drain: f.drain, StopTimeout: f.timeout}, nil
}
