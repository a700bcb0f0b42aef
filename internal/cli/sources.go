package cli

import (
	"cmp"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func sourcesCommand() *cobra.Command {
	return noun("sources", sourcesListCommand, sourcesRemoveCommand())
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

func sourcesRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "remove SOURCE...", Short: "Remove named sources that no range or ban uses", Args: cobra.MinimumNArgs(1),
		Long: `Remove named sources that no range or ban uses. A port whose own sources
name one is then closed to its networks.`,
		Example: "  berth sources remove cdn",
	}
	names := namesOf((*client.Client).Sources, func(s api.NamedSource) string { return s.Name })
	return removeWith(cmd, names, "removed", "source", (*client.Client).RemoveSource)
}
