package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/yamldoc"
)

func rangesAddCommand() *cobra.Command {
	var file string
	var req api.Apply
	cmd := &cobra.Command{
		Use:   "add -f berth.yaml",
		Short: "Set the sources, ranges and service policies of a file",
		Long: `Set the sources, ranges and service policies of a file, and say what that opens
and closes. If any is refused, none is changed. Those that the file does not
list stay, unless --prune is given. A file's workloads are for berth up only.`,
		Example: "  berth ranges add -f berth.yaml --dry-run\n  berth ranges add -f berth.yaml --prune",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().StringVarP(&file, "file", "f", "", "berth.yaml `FILE`, or - for standard input")
	cmd.Flags().BoolVar(&req.Prune, "prune", false, "remove the sources, ranges, policies and settings that the file does not list")
	cmd.Flags().BoolVar(&req.Force, "force", false, "even if a deny, or a banned source, shuts out all of a private range's sources")
	_ = cmd.MarkFlagRequired("file") // the flag exists
	out, change := addOutput(cmd), addChange(cmd)
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		cfg, err := readConfig(cmd, file)
		if err != nil {
			return err
		}
		if req.Prune && len(cfg.Ranges) == 0 {
			return fmt.Errorf("%s has no ranges, so --prune would stop all filtering; if that is meant, use: berth ranges remove", file)
		}
		if len(cfg.Workloads) > 0 {
			fmt.Fprintf(cmd.ErrOrStderr(), "berth: the workloads in %s are for berth up; apply does not run them\n", file)
		}
		req.Sources, req.Ranges, req.Services, req.Settings = cfg.Sources, cfg.Ranges, cfg.Services, cfg.Settings
		return apply(cmd, berth, req, change, out)
	})
	return cmd
}

func rangesRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "remove RANGE...", Short: "Remove ranges that nothing uses; their ports are no longer filtered", Args: cobra.MinimumNArgs(1),
		Example: "  berth ranges remove tools --dry-run\n  berth ranges remove tools --wait",
	}
	out, conn, change := addOutput(cmd), addConnection(cmd), addChange(cmd)
	cmd.ValidArgsFunction = conn.complete(rangeNames())
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, names []string) error {
		for _, name := range names {
			if _, err := berth.Range(cmd.Context(), name); err != nil {
				return err
			}
		}
		return apply(cmd, berth, api.Apply{Remove: names}, change, out)
	})
	return cmd
}

func apply(cmd *cobra.Command, berth *client.Client, req api.Apply, change *changeFlags, out output) error {
	applied, err := berth.Apply(cmd.Context(), req)
	if err != nil {
		return err
	}
	if out.isJSON() {
		err = printJSON(cmd.OutOrStdout(), applied)
	} else {
		printApplied(cmd.OutOrStdout(), applied, change.dryRun)
	}
	if warn(cmd, applied.SignInWarnings); !change.waits() {
		warn(cmd, applied.Warnings)
	}
	if err != nil || len(req.Ranges)+len(req.Sources)+len(applied.Ranges)+len(applied.Sources) == 0 {
		return err
	}
	concerned := req.Concerned(applied)
	concerned.Cloud = true
	return change.until(berth, concerned)
}

func readConfig(cmd *cobra.Command, file string) (config.File, error) {
	if file != "-" {
		return config.Load(file)
	}
	data, err := yamldoc.ReadAll(cmd.InOrStdin())
	if err != nil {
		return config.File{}, fmt.Errorf("reading standard input: %w", err)
	}
	return config.ParseIn(".", "standard input", data)
}

func printApplied(w io.Writer, applied api.Applied, dryRun bool) {
	for _, change := range applied.Sources {
		fmt.Fprintf(w, "source %s: %s\n", change.Name, changeVerb(change, dryRun))
		for _, effect := range applied.Effects {
			if effect.Source == change.Name {
				fmt.Fprintf(w, "  %s\n", effect.Text)
			}
		}
	}
	for _, change := range applied.Ranges {
		fmt.Fprintf(w, "range %s: %s\n", change.Name, changeVerb(change, dryRun))
		for _, effect := range applied.Effects {
			if effect.Range == change.Name && effect.Source == "" {
				fmt.Fprintf(w, "  %s\n", effect.Text)
			}
		}
		for _, moved := range applied.Bans {
			if moved.To == change.Name {
				fmt.Fprintf(w, "  gets the bans of range %s, whose numbers it has: %d\n", moved.From, moved.Count)
			}
		}
	}
	for _, change := range applied.Services {
		callers := "every service"
		if change.After != nil {
			if callers = strings.Join(change.After.AllowFrom, ", "); callers == "" {
				callers = "no service"
			}
		}
		fmt.Fprintf(w, "service %s: policy %s\n  may be called by %s\n", change.Name, changeVerb(change, dryRun), callers)
	}
	for _, change := range applied.Settings {
		fmt.Fprintf(w, "%s: %s\n", change.Name, changeVerb(change, dryRun))
		if change.After != nil {
			fmt.Fprintf(w, "  %s\n", *change.After)
		}
	}
	if len(applied.Sources)+len(applied.Ranges)+len(applied.Services)+len(applied.Settings) == 0 {
		fmt.Fprintln(w, "nothing to change")
	}
}

func changeVerb[T any](change api.Change[T], dryRun bool) string {
	if dryRun {
		return "would be " + change.Verb()
	}
	return change.Verb()
}
