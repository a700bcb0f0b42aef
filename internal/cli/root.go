// Package cli wires Berth's packages into the commands of the berth program.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/version"
)

// Main runs the command in os.Args and returns the exit status.
func Main() int {
	root := newRoot()
	started := false
	markStart(root, &started)
	cmd, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if advice := detachedValue(cmd, os.Args[1:]); advice != "" && !started {
		err = errors.New(advice)
	}
	fmt.Fprintf(os.Stderr, "berth: %v\n", err)
	if _, wrong := errors.AsType[usageError](err); wrong || !started {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
		return 2
	}
	return 1
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "berth",
		Short: "Host ports from named ranges, with a firewall and discovery",
		Long: `Berth gives workloads host ports from named ranges, opens each port only to
the sources that its range allows, and tells proxies where to connect.`,
		Example: `  sudo berth up -f berth.yaml
  berth run --port game,range=game,protocol=udp -- ./arena
  berth plan job.nomad.hcl`,
		Version:       version.String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	for _, group := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"Workloads", []*cobra.Command{initCommand(), upCommand(), reloadCommand(), runCommand(), planCommand(), foldCommand()}},
		{"List, add and remove", []*cobra.Command{
			rangesCommand(), sourcesCommand(), claimsCommand(), grantsCommand(), bansCommand(), nodesCommand(),
			servicesCommand(), reservationsCommand(), tokensCommand(), signInsCommand(), adaptersCommand(), serversCommand(),
		}},
		{"Short forms", []*cobra.Command{
			shortForm("apply", "ranges", rangesAddCommand()),
			shortForm("claim", "claims", claimsAddCommand()),
			shortForm("release", "claims", claimsRemoveCommand()),
			shortForm("allow", "grants", grantsAddCommand()),
			shortForm("ban", "bans", bansAddCommand()),
		}},
		{"People", []*cobra.Command{loginCommand(), logoutCommand()}},
		{"Checks", []*cobra.Command{doctorCommand(), explainCommand(), historyCommand(), verifyCommand()}},
		{"Servers", []*cobra.Command{inviteCommand(), serverCommand(), tlsCommand(), backupCommand(), restoreCommand()}},
		{"On a node", []*cobra.Command{agentCommand(), firewallCommand(), relayCommand()}},
		{"Other systems", []*cobra.Command{nomadCommand(), marathonCommand(), xdsCommand()}},
	} {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title + ":"})
		for _, cmd := range group.commands {
			cmd.GroupID = group.title
			root.AddCommand(cmd)
		}
	}
	root.AddCommand(versionCommand(), manCommand())
	return root
}

// markStart notes when a command's own code begins: every error before that
// is wrong usage. It also makes a bare group refuse unknown subcommands.
func markStart(cmd *cobra.Command, started *bool) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return run(cmd, args)
		}
	} else if cmd.HasParent() && cmd.Run == nil {
		cmd.Args = cobra.NoArgs
		cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	}
	for _, sub := range cmd.Commands() {
		markStart(sub, started)
	}
}

// usageError is a mistake in the command line. It exits with status 2.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitStatus ends the program with a status and no further message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// untilSignal returns a context that ends on Ctrl-C or SIGTERM. A second
// signal ends the program at once.
func untilSignal(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// splitList splits a list that is separated by commas, dropping empty items.
func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
}
