package cli

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/node/agent"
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

func firewallRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove",
		Short: "Take Berth's rules out of the kernel",
		Long: `Remove deletes Berth's table, and keeps the next boot from loading it. The ports
of all ranges are then no longer filtered or forwarded. Stop the agent first.`,
		Example: "  sudo berth firewall remove",
		Args:    cobra.NoArgs,
	}
	data := addSavedData(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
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
