package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/up"
)

func reloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Have the running berth up read its file again, or run a new program",
		Long: `Reload has berth up read its file again, set its ranges, and start, stop or
restart only the copies of workloads that differ. It returns when that is done.
A bad file, or a program that cannot be run, changes nothing. A reload that has
not begun when this command gives up is not made later.

With --upgrade it leaves the file aside, and has berth up run the program that
is now at the path that it was started from. The workloads run on, with their
output and their rules. If the new program cannot start, the old one goes on.

Run it as the user of berth up.`,
		Example: "  berth reload --dry-run\n  sudo berth reload\n  sudo berth reload --upgrade",
		Args:    cobra.NoArgs,
	}
	timeout := new(time.Duration)
	durationVar(cmd.Flags(), timeout, "timeout", time.Minute, "give up after this long; 0 waits for ever")
	upgrade := cmd.Flags().Bool("upgrade", false, "run the installed program in place of the running one, and restart no workload")
	out, change := addOutput(cmd), addChange(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *timeout < 0 {
			return usagef("--timeout %s is negative; give 0 to wait for ever", *timeout)
		}
		ctx := cmd.Context()
		if *timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeoutCause(ctx, *timeout, fmt.Errorf("no answer within %s (--timeout)", api.Duration(*timeout)))
			defer cancel()
		}
		opts := up.ReloadOptions{DryRun: change.dryRun, Upgrade: *upgrade}
		if change.waits() {
			opts.Wait = max(change.wait, time.Millisecond)
		}
		done, err := up.Reload(ctx, opts)
		if err != nil {
			return err
		}
		warn(cmd, done.Warnings)
		if out.isJSON() {
			err = printJSON(cmd.OutOrStdout(), done)
		} else {
			printReloaded(cmd.OutOrStdout(), done, change.dryRun)
		}
		if done.Error != "" {
			return errors.New(done.Error)
		}
		return err
	}
	return cmd
}

func printReloaded(w io.Writer, done up.Reloaded, dryRun bool) {
	for _, step := range done.Steps {
		if step.Reason == "" {
			fmt.Fprintf(w, "%s %s\n", step.Action, step.Claim)
		} else {
			fmt.Fprintf(w, "%s %s: %s\n", step.Action, step.Claim, step.Reason)
		}
	}
	switch u := done.Upgrade; {
	case u != nil && dryRun:
		fmt.Fprintf(w, "would upgrade berth up from %s to %s (%s)\n", u.From, u.To, u.Program)
	case u != nil:
		fmt.Fprintf(w, "upgraded berth up from %s to %s (%s)\n", u.From, u.To, u.Program)
	case len(done.Applied.Sources)+len(done.Applied.Ranges)+len(done.Applied.Services)+len(done.Applied.Settings) > 0:
		printApplied(w, done.Applied, dryRun)
	case done.Error != "":
	case len(done.Steps) == 0 && len(done.Kept) > 0:
		fmt.Fprintf(w, "Nothing else differs from %s.\n", done.File)
	case len(done.Steps) == 0:
		fmt.Fprintf(w, "Nothing differs from %s.\n", done.File)
	}
}
