package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
)

func addSavedData(cmd *cobra.Command) *string {
	return cmd.Flags().String("data", "", "the `DIR` that berth up or the agent was given (default those in "+agent.SystemDir+")")
}

func firewallRestoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore",
		Short: "Load the rules that were saved last, as a boot does",
		Long: `Restore loads the rules that berth up or an agent saved last, and exits. It
needs no network, server or berth.yaml. It leaves out forwards and grants, and
changes nothing if the kernel has Berth's rules already.`,
		Example: "  sudo berth firewall restore",
		Args:    cobra.NoArgs,
	}
	data := addSavedData(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if _, err := os.Stat(*data); err != nil && *data != "" {
			return fmt.Errorf("--data: %w", err)
		}
		restored, err := agent.Restore(*data)
		if err != nil {
			return err
		}
		message := "The kernel has Berth's rules already."
		if restored.Dir == "" {
			message = "No rules are saved."
		} else if restored.Loaded {
			message = "Loaded the rules that are saved in " + restored.Dir + "."
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), message)
		return err
	}
	return cmd
}

func firewallOpenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "open [PORTS]",
		Short: "Stop filtering some ports for a while, to get out of a lock-out",
		Long: `Open stops filtering the ports on this host, or all if none are named, so that
you can mend a range that cuts off something which you need. It takes effect at
once, needs no agent and no server, and replaces what it opened before. The
ports close by themselves, or at a reboot.`,
		Example: `  sudo berth firewall open 8472
  sudo berth firewall open --for 0   # close them again`,
		Args: cobra.MaximumNArgs(1),
	}
	var duration api.Duration
	cmd.Flags().TextVar(&duration, "for", api.Duration(15*time.Minute), "the `DURATION` for which they stay open")
	change := addChange(cmd) // the change is in the kernel when the command returns, so --wait has nothing to add
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ports, err := api.ParseSpans(cmp.Or(strings.Join(args, ""), fmt.Sprint("1-", api.MaxPort)))
		if err != nil {
			return usageError{err}
		}
		if duration < 0 {
			return usagef("--for %s is negative; to close the ports again, give --for 0", duration)
		}
		if duration == 0 {
			ports = nil
		}
		if change.dryRun {
			return predictOpenByHand(change, ports)
		}
		if err := nft.OpenByHand(ports, time.Duration(duration)); err != nil {
			return err
		}
		message := fmt.Sprintf("Berth does not filter %s for %s: anyone who reaches this host reaches those ports.", ports, duration)
		if duration == 0 {
			message = "No ports are open by hand."
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), message)
		return err
	}
	return cmd
}

func predictOpenByHand(change *changeFlags, ports api.Spans) error {
	listing, err := nft.Show()
	if err != nil || !listing.Installed {
		return cmp.Or(err, errors.New("this host has no rules of Berth's, so Berth closes nothing"))
	}
	for _, r := range listing.Ranges {
		predictUnfiltered(change, r, r.Ports.Intersect(ports))
	}
	if closed := listing.Opened.Without(ports); len(closed) > 0 {
		change.predict("%s would no longer be open by hand", closed)
	}
	return nil
}

func predictRemove(change *changeFlags) error {
	if err := nft.CheckIdle(); err != nil {
		return err
	}
	listing, err := nft.Show()
	if err == nil && !listing.Installed {
		change.predict("%s", noRules)
	}
	for _, r := range listing.Ranges {
		predictUnfiltered(change, r, r.Ports)
	}
	return err
}

func predictUnfiltered(change *changeFlags, r firewall.ListedRange, ports api.Spans) {
	if len(ports) > 0 {
		change.predict("range %s: would open %s to anyone (now: %s)", r.Name, ports, sourcesText(r.Allowed()))
	}
}

func firewallRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove",
		Short: "Take Berth's rules out of the kernel",
		Long: `Remove deletes Berth's table, and keeps the next boot from loading it. The ports
of all ranges are then no longer filtered or forwarded. Stop the agent first.`,
		Example: "  sudo berth firewall remove",
		Args:    cobra.NoArgs,
	}
	data, change := addSavedData(cmd), addChange(cmd) // as for open, --wait has nothing to add
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if change.dryRun {
			return predictRemove(change)
		}
		removed, err := nft.Remove()
		if err != nil {
			return err
		}
		if err := agent.DiscardRules(*data); err != nil {
			return fmt.Errorf("the rules are out of the kernel, but the next boot will load them again: %w", err)
		}
		message := noRules
		if removed {
			message = "Removed Berth's rules. The ports of its ranges are no longer filtered or forwarded."
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), message)
		return err
	}
	return cmd
}
