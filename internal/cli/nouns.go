package cli

import (
	"strings"

	"github.com/spf13/cobra"
)

// shortForKey is the annotation in which a short form names its long form.
const shortForKey = "short for"

// noun makes berth NAME, with list and the other actions below it. By itself it is short for list.
func noun(name string, list func() *cobra.Command, actions ...*cobra.Command) *cobra.Command {
	cmd := shortForm(name, name, list())
	cmd.AddCommand(list())
	cmd.AddCommand(actions...)
	return cmd
}

// shortForm renames a new copy of one of a noun's actions, so that it can stand directly below berth.
func shortForm(name, noun string, action *cobra.Command) *cobra.Command {
	long := "berth " + noun + " " + action.Name()
	action.Use = name + strings.TrimPrefix(action.Use, action.Name())
	action.Example = strings.ReplaceAll(action.Example, long, "berth "+name)
	action.Annotations = map[string]string{shortForKey: long}
	if name != noun {
		action.Short += " (" + strings.TrimPrefix(long, "berth ") + ")"
	}
	return action
}
