package cli

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/internal/testkit/lab"
)

var record = flag.Bool("record", false, "rewrite docs/commands.md")

const recordCommand = "go test ./internal/cli -run Reference -record"

func TestTheReferenceOfCommandsIsUpToDate(t *testing.T) {
	path, want := filepath.Join(lab.Root(t), "docs/commands.md"), reference(newRoot())
	if *record {
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("docs/commands.md is stale (%v); rewrite it with: %s", err, recordCommand)
	}
}

// flagGroup is flags that many commands share, and that the reference lists once.
type flagGroup struct {
	name string
	rows []string
}

func sharedFlags() (groups []flagGroup) {
	group := func(name string, add func(*cobra.Command)) {
		cmd := &cobra.Command{}
		add(cmd)
		groups = append(groups, flagGroup{name, flagRows(cmd)})
	}
	group("connection flags", func(cmd *cobra.Command) { addConnection(cmd) })
	group("log flags", func(cmd *cobra.Command) { addLogging(cmd) })
	group("change flags", func(cmd *cobra.Command) { addChange(cmd) })
	group("`-o`", func(cmd *cobra.Command) { addOutput(cmd) })
	return groups
}

const flagHeader = "\n| Flag | Meaning |\n|---|---|\n"

func reference(root *cobra.Command) string {
	var page strings.Builder
	fmt.Fprintf(&page, "# Commands\n\n<!-- Generated. Rewrite it with: %s -->\n\n", recordCommand)
	page.WriteString("`berth COMMAND --help` says more, and has examples. The exit status is 0, or 1 for a refusal or an error finding, " +
		"or 2 for wrong usage; `berth run` passes on its program's.\n\n| Short form | For |\n|---|---|\n| `berth NOUNS` | `berth NOUNS list` |\n")
	for _, cmd := range visible(root) {
		if long := cmd.Annotations[shortForKey]; long != "" && !cmd.HasSubCommands() {
			fmt.Fprintf(&page, "| `%s` | `%s` |\n", cmd.CommandPath(), long)
		}
		for _, alias := range cmd.Aliases {
			fmt.Fprintf(&page, "| `%s %s` | `%s` |\n", cmd.Parent().CommandPath(), alias, cmd.CommandPath())
		}
	}
	page.WriteString("\n## Shared flags\n\n| Called below | Flag | Meaning |\n|---|---|---|\n")
	for _, group := range sharedFlags() {
		for _, row := range group.rows {
			fmt.Fprintf(&page, "| %s %s", group.name, row)
		}
	}
	for _, group := range append(root.Groups(), &cobra.Group{Title: "Other commands"}) {
		var section strings.Builder
		for _, top := range root.Commands() {
			if top.GroupID == group.ID && !top.Hidden {
				for _, cmd := range visible(top) {
					section.WriteString(entry(cmd))
				}
			}
		}
		if section.Len() > 0 {
			fmt.Fprintf(&page, "\n## %s\n%s", strings.TrimSuffix(group.Title, ":"), &section)
		}
	}
	return page.String()
}

// entry describes one command. A short form has none, nor has a command that only holds others.
func entry(cmd *cobra.Command) string {
	if cmd.Annotations[shortForKey] != "" || !cmd.Runnable() {
		return ""
	}
	text := fmt.Sprintf("\n### %s\n\n", cmd.CommandPath())
	if cmd.Use != cmd.Name() {
		text += fmt.Sprintf("`%s %s`: ", cmd.Parent().CommandPath(), cmd.Use)
	}
	text += cmd.Short + "."
	rows := flagRows(cmd)
	var shared []string
	for _, group := range sharedFlags() {
		own := slices.DeleteFunc(slices.Clone(rows), func(row string) bool { return slices.Contains(group.rows, row) })
		if len(own)+len(group.rows) == len(rows) {
			rows, shared = own, append(shared, group.name)
		}
	}
	if len(shared) > 0 {
		text += " Takes " + strings.Join(shared, ", ") + "."
	}
	if len(rows) == 0 {
		return text + "\n"
	}
	return text + "\n" + flagHeader + strings.Join(rows, "")
}

func flagRows(cmd *cobra.Command) (rows []string) {
	add := func(f *pflag.Flag) {
		if !f.Hidden {
			rows = append(rows, flagRow(f))
		}
	}
	cmd.LocalFlags().VisitAll(add)
	cmd.InheritedFlags().VisitAll(add)
	return rows
}

func flagRow(f *pflag.Flag) string {
	value, usage := pflag.UnquoteUsage(f)
	name := "--" + f.Name
	if f.Shorthand != "" {
		name = "-" + f.Shorthand + ", " + name
	}
	byDefault := f.DefValue
	switch {
	case value != "" && f.NoOptDefVal != "":
		name, byDefault = name+"[="+value+"]", f.NoOptDefVal
	case value != "":
		name += " " + value
	}
	if !slices.Contains([]string{"false", "0", "0s", "[]"}, cmp.Or(byDefault, "0")) {
		usage += " (default " + byDefault + ")"
	}
	cell := strings.NewReplacer("|", `\|`, "*", `\*`, "<", `\<`, "\n", " ")
	return fmt.Sprintf("| `%s` | %s |\n", strings.ReplaceAll(name, "|", `\|`), cell.Replace(usage))
}
