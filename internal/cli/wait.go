package cli

import (
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// waitFlag is --wait[=DURATION].
type waitFlag struct {
	cmd  *cobra.Command
	time time.Duration
	// deadline is shared by all the waits of one command.
	deadline time.Time
}

func addWait(cmd *cobra.Command) *waitFlag {
	f := &waitFlag{cmd: cmd}
	cmd.Flags().DurationVar(&f.time, "wait", 0, "return once every agent concerned has the change in the kernel; exit 1 if that takes longer than this `DURATION`")
	cmd.Flags().Lookup("wait").NoOptDefVal = "30s"
	return f
}

func (f *waitFlag) given() bool { return f.cmd.Flags().Changed("wait") }

// until waits if the flag was given, and fails if any node still lags. With
// w.UntilSettled, a node on which somebody has to act first does not count.
func (f *waitFlag) until(berth *client.Client, w api.Wait) error {
	if !f.given() {
		return nil
	}
	if f.deadline.IsZero() {
		f.deadline = time.Now().Add(f.time)
	}
	w.For = api.Duration(time.Until(f.deadline))
	waited, err := berth.Wait(f.cmd.Context(), w)
	if err != nil {
		return fmt.Errorf("the change is stored, but waiting for it failed: %w", err)
	}
	waited.Lagging = slices.DeleteFunc(waited.Lagging, func(n api.NodeEnforcement) bool { return n.Settled && w.UntilSettled })
	if err := waited.Err(); err != nil {
		return fmt.Errorf("the change is stored, but after %s it is %w", api.Duration(f.time), err)
	}
	return nil
}

// untilOrWarn is until, but without the flag it warns of the nodes that cannot enforce the change.
func (f *waitFlag) untilOrWarn(berth *client.Client, w api.Wait) error {
	if !f.given() {
		warnOfNodes(f.cmd, berth, w)
	}
	return f.until(berth, w)
}

// warnOfNodes names the nodes that cannot enforce a change, without waiting for the others.
func warnOfNodes(cmd *cobra.Command, berth *client.Client, w api.Wait) {
	waited, err := berth.Wait(cmd.Context(), w)
	if err != nil {
		cmd.PrintErrf("warning: cannot tell which nodes enforce this: %v\n", err)
	}
	warn(cmd, waited.Warnings())
}
