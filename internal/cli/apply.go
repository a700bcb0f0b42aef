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
		Short: "Set the ranges and service policies of a file, all or nothing",
		Long: `Set the ranges and service policies of a file, all or nothing, and say what
that opens and closes. Those that the file does not list stay, unless --prune
is given. A file's workloads are for berth up only.`,
		Example: "  berth ranges add -f berth.yaml --dry-run\n  berth ranges add -f berth.yaml --prune",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().StringVarP(&file, "file", "f", "", "berth.yaml `FILE`, or - for standard input")
	cmd.Flags().BoolVar(&req.Prune, "prune", false, "remove the ranges and policies that the file does not list")
	cmd.Flags().BoolVar(&req.DryRun, "dry-run", false, "show what would open and close, and change nothing")
	_ = cmd.MarkFlagRequired("file") // the flag exists
	out, wait := addOutput(cmd), addWait(cmd)
	cmd.MarkFlagsMutuallyExclusive("dry-run", "wait")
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
		req.Ranges, req.Services = cfg.Ranges, cfg.Services
		applied, err := berth.Apply(cmd.Context(), req)
		if err != nil {
			return err
		}
		if out.isJSON() {
			err = printJSON(cmd.OutOrStdout(), applied)
		} else {
			printApplied(cmd.OutOrStdout(), applied, req.DryRun)
		}
		if err != nil || len(req.Ranges) == 0 {
			return err
		}
		if wait.given() {
			return wait.until(berth, req.Concerned(applied))
		}
		warn(cmd, applied.Warnings)
		return nil
	})
	return cmd
}

func readConfig(cmd *cobra.Command, file string) (config.File, error) {
	if file != "-" {
		return config.Load(file)
	}
	data, err := yamldoc.ReadAll(cmd.InOrStdin())
	if err != nil {
		return config.File{}, fmt.Errorf("reading standard input: %w", err)
	}
	return config.Parse("standard input", data)
}

func printApplied(w io.Writer, applied api.Applied, dryRun bool) {
	for _, change := range applied.Ranges {
		fmt.Fprintf(w, "range %s: %s\n", change.Name, changeVerb(change, dryRun))
		for _, effect := range applied.Effects {
			if effect.Range == change.Name {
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
	if len(applied.Ranges)+len(applied.Services) == 0 {
		fmt.Fprintln(w, "nothing to change")
	} else if dryRun {
		fmt.Fprintln(w, "This was a dry run: nothing was changed.")
	}
}

func changeVerb[T any](change api.Change[T], dryRun bool) string {
	if dryRun {
		return "would be " + change.Verb()
	}
	return change.Verb()
}
