package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/netlist"
)

func sourcesCommand() *cobra.Command {
	return noun("sources", sourcesListCommand, sourcesAddCommand(), sourcesRemoveCommand())
}

func sourcesListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list", Short: "List named sources, with their size, age and last error",
		Long: `List named sources, with their size, age and last error. Define them under
sources: in berth.yaml. One that cannot be refreshed keeps its last value, and
one that never had a value has nobody.`,
		Example: "  berth sources list\n  berth sources list -o json",
	}
	return listWith(cmd, addConnection(cmd), (*client.Client).Sources, func(t *table, sources []api.NamedSource) {
		t.row("SOURCE", "FROM", "SIZE", "AGE", "ERROR")
		for _, s := range sources {
			size, age := fmt.Sprint(s.Status.Size), "no value yet"
			if s.Interface != "" {
				size = ""
			}
			if !s.Status.Refreshed.IsZero() {
				age = api.Duration(max(0, time.Since(s.Status.Refreshed)).Round(time.Second)).String()
			}
			t.row(s.Name, s.Origin(), size, age, cmp.Or(s.Status.Error, s.Overdue(time.Now())))
		}
	})
}

func sourcesAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "add NAME [CIDR...]", Short: "Define or replace a named source", Args: cobra.MinimumNArgs(1),
		Long: `Define or replace a named source, and say what that opens and closes. Berth up,
and berth apply --prune, remove a source that their file does not list.`,
		Example: "  berth sources add home --dns home.example.net\n  berth sources add office 10.1.0.0/24",
	}
	var source api.NamedSource
	cmd.Flags().StringVar(&source.DNS, "dns", "", "the addresses of this host `NAME`")
	cmd.Flags().StringVar(&source.URL, "url", "", "the list that is published at this `URL`")
	cmd.Flags().TextVar(&source.Every, "every", api.Duration(0), "read the URL again after this `DURATION`; left out, 1h")
	cmd.Flags().StringVar(&source.Interface, "interface", "", "whatever arrives on the interface of this `NAME`")
	file := cmd.Flags().StringP("file", "f", "", "the list in this `FILE`")
	force := cmd.Flags().Bool("force", false, "even if a deny or a ban then shuts out all of a private range's sources, or a range keeps the old addresses")
	out, change := addOutput(cmd), addChange(cmd)
	cmd.RunE = addConnection(cmd).withClient(func(cmd *cobra.Command, berth *client.Client, args []string) (err error) {
		if (len(args) > 1) == (source.DNS+source.URL+source.Interface+*file != "") {
			return usagef("give either addresses, or one of --dns, --url, --file and --interface")
		}
		networks := asSources(args[1:])
		for _, network := range networks {
			if _, err := network.Prefixes(); err != nil {
				return usageError{err}
			}
		}
		source.Name, source.Networks = args[0], api.NewNetworkSet(api.Networks(networks)...)
		if *file != "" {
			source.File = filepath.Base(*file)
			if source.Networks, err = netlist.ReadFile(*file); err != nil {
				return err
			}
		}
		if !*force {
			if err := checkNotCopied(cmd.Context(), berth, source); err != nil {
				return err
			}
		}
		return apply(cmd, berth, api.Apply{Sources: []api.NamedSource{source}, Force: *force}, change, out)
	})
	return cmd
}

// checkNotCopied refuses to change a plain list that a range would not follow. A
// berth.yaml gives its ranges the addresses of such a list, and not its name.
func checkNotCopied(ctx context.Context, berth *client.Client, next api.NamedSource) error {
	stored, err := berth.SourcesNamed(ctx, []string{strings.ToLower(next.Name)})
	old := stored[strings.ToLower(next.Name)]
	if err != nil || old.Refreshes() || old.File != "" {
		return err
	}
	list := slices.Collect(old.Networks.All())
	if len(list) == 0 || slices.Equal(list, slices.Collect(next.Networks.All())) {
		return nil
	}
	ranges, err := berth.Ranges(ctx)
	for _, r := range ranges {
		for _, sources := range [][]api.Source{r.Allow, r.Deny, r.Exempt, r.Permit} {
			own := api.Networks(sources)
			if !slices.ContainsFunc(list, func(p netip.Prefix) bool { return !slices.Contains(own, p) }) {
				return fmt.Errorf("range %q has the addresses of source %q, and would not follow this change; change the list in berth.yaml and apply that, or change the source alone with --force", r.Name, old.Name)
			}
		}
	}
	return err
}

func sourcesRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "remove SOURCE...", Short: "Remove named sources that no range or ban uses", Args: cobra.MinimumNArgs(1),
		Long: `Remove named sources that no range or ban uses. A port whose own sources
name one is then closed to its networks.`,
		Example: "  berth sources remove cdn",
	}
	names := namesOf((*client.Client).Sources, func(s api.NamedSource) string { return s.Name })
	return removeWith(cmd, addConnection(cmd), names, "removed", "source", (*client.Client).RemoveSource)
}
