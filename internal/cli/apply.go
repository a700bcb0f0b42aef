package cli

import (
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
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
			return wait.until(berth, concernedBy(req, applied))
		}
		warnOfNodes(cmd, berth, concernedBy(req, applied))
		return nil
	})
	return cmd
}

// concernedBy says which agents must take in a change: those that have the
// file's ranges, or all if a range may have left some, or is not stored yet.
func concernedBy(req api.Apply, applied api.Applied) (w api.Wait) {
	for _, change := range applied.Ranges {
		left := change.Before != nil && (change.After == nil || !maps.Equal(change.Before.Nodes, change.After.Nodes))
		if left || req.DryRun && change.Before == nil {
			return w
		}
	}
	for _, r := range req.Ranges {
		w.Ranges = append(w.Ranges, r.Name)
	}
	return w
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
		for _, effect := range rangeEffects(change, applied.Ranges) {
			fmt.Fprintf(w, "  %s\n", effect)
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

// rangeEffects says what a change opens and closes. It needs the other
// changes, since numbers may move from one range to another.
func rangeEffects(change api.Change[api.Range], all []api.Change[api.Range]) (effects []string) {
	var before, after api.Range
	if change.Before != nil {
		before = *change.Before
	}
	if change.After != nil {
		after = *change.After
	}
	gained, lost := after.Ports.Without(before.Ports), before.Ports.Without(after.Ports)
	for _, other := range all {
		if other.Before != nil && other.Name != change.Name {
			if moved := gained.Intersect(other.Before.Ports); len(moved) > 0 {
				effects = append(effects, fmt.Sprintf("takes %s from range %s", moved, other.Name))
				effects, gained = append(effects, sourceEffects(moved, *other.Before, after)...), gained.Without(moved)
			}
		}
		if other.After != nil {
			lost = lost.Without(other.After.Ports)
		}
	}
	if len(gained) > 0 {
		effects = append(effects, fmt.Sprintf("guards %s, in no range until now: %s open to %s", gained, openPorts(after), after.Audience()))
		effects = append(effects, holdBackNotes(after)...)
	}
	if len(lost) > 0 {
		effects = append(effects, fmt.Sprintf("opens %s to anyone: no longer filtered", lost))
	}
	if after.TargetGuard() > before.TargetGuard() {
		effects = append(effects, "guards forwarded targets at their own addresses: open to "+after.Audience())
	}
	if change.Before != nil && change.After != nil {
		effects = append(effects, sourceEffects(before.Ports.Intersect(after.Ports), before, after)...)
		effects = append(effects, settingEffects(before, after)...)
	}
	return effects
}

// holdBackNotes say where an agent's lock-out guard makes an exception, which
// only that agent can know.
func holdBackNotes(r api.Range) []string {
	if r.ManagedBy.Foreign() || r.Open == api.OpenAlways {
		return []string{"except where SSH, a tunnel, the kubelet or a scheduler listens; berth doctor lists such nodes"}
	}
	return []string{"except a number on which another program already listens; berth doctor lists such nodes"}
}

func openPorts(r api.Range) string {
	if r.Open == api.OpenAlways {
		return "all ports are"
	}
	return "claimed ports are"
}

func sourceEffects(ports api.Spans, before, after api.Range) (effects []string) {
	if len(ports) == 0 {
		return nil
	}
	if added := uncovered(after, before); added != "" {
		effects = append(effects, fmt.Sprintf("opens %s to %s", ports, added))
	}
	if removed := uncovered(before, after); removed != "" {
		effects = append(effects, fmt.Sprintf("closes %s to %s; still allowed: %s", ports, removed, after.Audience()))
	}
	if before.Open != after.Open && after.Open == api.OpenAlways {
		effects = append(effects, fmt.Sprintf("opens the unclaimed ports of %s to %s", ports, after.Audience()))
	} else if before.Open != after.Open {
		effects = append(effects, fmt.Sprintf("closes the unclaimed ports of %s", ports))
	}
	return effects
}

// uncovered lists the sources of a that are not wholly among those of b.
func uncovered(a, b api.Range) string {
	others := b.Sources()
	outside := func(p netip.Prefix) bool {
		return !slices.ContainsFunc(others, func(o netip.Prefix) bool { return o.Bits() <= p.Bits() && o.Contains(p.Addr()) })
	}
	var names []string
	for _, source := range a.Allow {
		if prefixes, _ := source.Prefixes(); slices.ContainsFunc(prefixes, outside) {
			if source == api.AnySource {
				return "anyone"
			}
			names = append(names, string(source))
		}
	}
	return strings.Join(names, ", ")
}

func settingEffects(before, after api.Range) (effects []string) {
	nodes := func(r api.Range) string {
		if len(r.Nodes) == 0 {
			return "all nodes"
		}
		return "nodes with " + r.Nodes.Text()
	}
	addresses := func(r api.Range) string {
		if !r.Network.IsValid() {
			return "all addresses"
		}
		return "addresses in " + r.Network.String()
	}
	if !maps.Equal(before.Nodes, after.Nodes) {
		effects = append(effects, fmt.Sprintf("guards %s, and no others (before: %s)", nodes(after), nodes(before)))
	}
	if before.Network != after.Network {
		effects = append(effects, fmt.Sprintf("guards %s, and no others (before: %s)", addresses(after), addresses(before)))
	}
	if after.TargetGuard() < before.TargetGuard() {
		effects = append(effects, "opens forwarded targets at their own addresses to anyone with a route: no longer filtered")
	}
	for _, setting := range [][3]string{
		{"cooldown", before.Cooldown.String(), after.Cooldown.String()},
		{"managedBy", string(before.ManagedBy), string(after.ManagedBy)},
		{"grantable", before.Grantable.String(), after.Grantable.String()},
		{"perSource", before.PerSource.String(), after.PerSource.String()},
		{"blockSize", fmt.Sprint(max(before.BlockSize, 1)), fmt.Sprint(max(after.BlockSize, 1))},
		{"namespaces", fmt.Sprint(before.Namespaces), fmt.Sprint(after.Namespaces)},
	} {
		if setting[1] != setting[2] {
			effects = append(effects, fmt.Sprintf("%s: %s (before: %s)", setting[0], setting[2], setting[1]))
		}
	}
	return effects
}
