package cli

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// changeFlags are --dry-run and --wait[=DURATION], which every command has that can open a port.
type changeFlags struct {
	cmd    *cobra.Command
	dryRun bool
	wait   time.Duration
	// deadline is shared by all the waits of one command.
	deadline time.Time
}

// addWait adds only --wait.
func addWait(cmd *cobra.Command) *changeFlags {
	f := &changeFlags{cmd: cmd}
	durationVar(cmd.Flags(), &f.wait, "wait", 0, "return once the change is in the kernel of every node concerned; exit 1 if that takes longer than this `DURATION`")
	cmd.Flags().Lookup("wait").NoOptDefVal = "30s"
	return f
}

// addChange adds the flags. In a dry run, no call with the command's context changes anything on the servers.
func addChange(cmd *cobra.Command) *changeFlags {
	f := addWait(cmd)
	cmd.Flags().BoolVar(&f.dryRun, "dry-run", false, "make every check and say what would open, but change nothing")
	cmd.MarkFlagsMutuallyExclusive("dry-run", "wait")
	cmd.PreRun = func(*cobra.Command, []string) {
		if f.dryRun {
			cmd.SetContext(client.DryRun(cmd.Context()))
		}
	}
	cmd.PersistentPostRun = func(*cobra.Command, []string) { f.predict("This was a dry run: nothing was changed.") }
	return f
}

// verb picks the words for what was done, or would be.
func (f *changeFlags) verb(did, wouldDo string) string {
	if f.dryRun {
		return "would " + wouldDo
	}
	return did
}

// predict prints a line in a dry run. It stays out of output that a program reads.
func (f *changeFlags) predict(format string, args ...any) {
	w := f.cmd.OutOrStdout()
	switch output := f.cmd.Flags().Lookup("output"); {
	case !f.dryRun:
		w = io.Discard
	case output != nil && output.Value.String() != "table":
		w = f.cmd.ErrOrStderr()
	}
	fmt.Fprintf(w, format+"\n", args...)
}

func (f *changeFlags) waits() bool { return f.cmd.Flags().Changed("wait") }

// until waits if the flag was given, and fails if any node still lags. With
// w.UntilSettled, a node on which somebody has to act first does not count.
func (f *changeFlags) until(berth *client.Client, w api.Wait) error {
	if !f.waits() {
		return nil
	}
	if f.deadline.IsZero() {
		f.deadline = time.Now().Add(f.wait)
	}
	w.For = api.Duration(time.Until(f.deadline))
	waited, err := berth.Wait(f.cmd.Context(), w)
	if err != nil {
		return fmt.Errorf("the change is stored, but waiting for it failed: %w", err)
	}
	warn(f.cmd, waited.Caveats)
	waited.Lagging = slices.DeleteFunc(waited.Lagging, func(n api.NodeEnforcement) bool { return n.Settled && w.UntilSettled })
	if err := waited.Err(); err != nil {
		return fmt.Errorf("the change is stored, but after %s it is %w", api.Duration(f.wait), err)
	}
	return nil
}

// untilOrWarn is until, but without the flag it warns of the nodes that cannot enforce the change.
func (f *changeFlags) untilOrWarn(berth *client.Client, w api.Wait) error {
	if f.waits() {
		return f.until(berth, w)
	}
	waited, err := berth.Wait(f.cmd.Context(), w)
	if err != nil {
		f.cmd.PrintErrf("warning: cannot tell which nodes enforce this: %v\n", err)
	}
	warn(f.cmd, append(waited.Warnings(), waited.Caveats...))
	return nil
}

// untilNodes waits for each of the nodes that a command has been given.
func (f *changeFlags) untilNodes(_ *cobra.Command, berth *client.Client, nodes []string) error {
	var lagging []error
	for _, node := range nodes {
		lagging = append(lagging, f.until(berth, api.Wait{Node: node}))
	}
	return errors.Join(lagging...)
}
