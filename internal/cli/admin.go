package cli

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// listWith makes cmd print a listing, as a table or in the API's JSON shape.
func listWith[T any](cmd *cobra.Command, conn *connection, fetch func(*client.Client, context.Context) ([]T, error), fill func(*table, []T)) *cobra.Command {
	out := addOutput(cmd)
	cmd.Args = cobra.NoArgs
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		items, err := fetch(berth, cmd.Context())
		if err != nil {
			return err
		}
		return out.print(cmd, api.List[T]{Items: items}, func(t *table) { fill(t, items) })
	})
	return cmd
}

// forEachName makes cmd act on each name that it is given, and say so. Names
// are completed from the server.
func forEachName(cmd *cobra.Command, conn *connection, names nameSource, act func(context.Context, *client.Client, string) (string, error)) *cobra.Command {
	cmd.Args = cobra.MinimumNArgs(1)
	cmd.ValidArgsFunction = conn.complete(names)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		for _, name := range args {
			done, err := act(cmd.Context(), berth, name)
			if err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), done)
		}
		return nil
	})
	return cmd
}

// nameSource lists the names of one kind of object.
type nameSource func(context.Context, *client.Client) ([]string, error)

func namesOf[T any](fetch func(*client.Client, context.Context) ([]T, error), name func(T) string) nameSource {
	return func(ctx context.Context, berth *client.Client) ([]string, error) {
		items, err := fetch(berth, ctx)
		names := make([]string, len(items))
		for i, item := range items {
			names[i] = name(item)
		}
		return names, err
	}
}

// removeWith makes cmd remove each name that it is given, and refuse one that is not
// listed. The API's removals succeed for anything absent, which would hide a typing mistake.
func removeWith(cmd *cobra.Command, conn *connection, names nameSource, verb, kind string, remove func(*client.Client, context.Context, string) error) *cobra.Command {
	return forEachName(cmd, conn, names, func(ctx context.Context, berth *client.Client, name string) (string, error) {
		all, err := names(ctx, berth)
		if err != nil {
			return "", err
		}
		if !slices.Contains(all, name) {
			return "", fmt.Errorf("there is no %s %q", kind, name)
		}
		return verb + " " + kind + " " + name, remove(berth, ctx, name)
	})
}

// complete offers names to the shell, if a server answers promptly.
func (c *connection) complete(names nameSource) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), time.Second)
		defer cancel()
		var found []string
		if berth, err := c.client(); err == nil {
			found, _ = names(ctx, berth)
		}
		return found, cobra.ShellCompDirectiveNoFileComp
	}
}

func (c *connection) completeFlag(cmd *cobra.Command, flag string, names nameSource) {
	_ = cmd.RegisterFlagCompletionFunc(flag, c.complete(names)) // fails only for a flag that does not exist
}

// labelsFlag is a repeatable KEY=VALUE flag. A value may hold commas.
type labelsFlag api.Labels

func (l *labelsFlag) String() string { return api.Labels(*l).Text() }
func (l *labelsFlag) Type() string   { return "KEY=VALUE" }

func (l *labelsFlag) Set(pair string) error {
	key, value, ok := strings.Cut(pair, "=")
	if !ok || key == "" {
		return fmt.Errorf("write KEY=VALUE")
	}
	if *l == nil {
		*l = labelsFlag{}
	}
	(*l)[key] = value
	return nil
}

// networksFlag is a repeatable flag of CIDRs, which may be separated by commas.
type networksFlag []netip.Prefix

func (n *networksFlag) Type() string { return "CIDR" }

func (n *networksFlag) String() string {
	var texts []string
	for _, network := range *n {
		texts = append(texts, network.String())
	}
	return strings.Join(texts, ",")
}

func (n *networksFlag) Set(list string) error {
	for _, text := range splitList(list) {
		network, err := netip.ParsePrefix(text)
		if err != nil {
			return fmt.Errorf("%q is not a CIDR such as 10.244.0.0/24", text)
		}
		*n = append(*n, network)
	}
	return nil
}

// age says how long ago something was, in its largest unit.
func age(t time.Time) string {
	d := time.Since(t)
	switch {
	case t.IsZero():
		return ""
	case d < 2*time.Minute:
		return fmt.Sprintf("%ds", max(0, int(d.Seconds())))
	case d < 2*time.Hour:
		return fmt.Sprintf("%dm", int(d.Minutes()))
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh", int(d.Hours()))
	}
	return fmt.Sprintf("%dd", int(d.Hours()/24))
}
