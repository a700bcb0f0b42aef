package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/plan"
)

func bansAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add CIDR... | -f FILE",
		Short: "Shut sources out of one range or all",
		Long: `Shut addresses out on every node, and cut their flows. A ban beats a
range's allow list and any grant. It never touches a port outside the ranges.

FILE has an address or a CIDR on each line, and comments after # or ;. A bad
line changes nothing. Loading a list again under its name replaces it.`,
		Example: `  berth bans add 203.0.113.0/24 --for 24h --reason "floods the lobby"
  berth bans add -f blocklist.txt --range game --wait`,
		Args: cobra.ArbitraryArgs,
	}
	var request api.Ban
	file := cmd.Flags().StringP("file", "f", "", "read the sources from a `FILE`, or - for the standard input")
	cmd.Flags().StringVar(&request.Range, "range", "", "ban from this `RANGE` only")
	cmd.Flags().TextVar(&request.For, "for", api.Duration(0), "how long the ban lasts, as a `DURATION` such as 24h; left out, until it is removed")
	cmd.Flags().StringVar(&request.Reason, "reason", "", "why, as `TEXT` for the log and the listings")
	cmd.Flags().StringVar(&request.Name, "name", "", "the ban's `NAME` (default: made from the source or the file's name, and the range)")
	out, conn, change := addOutput(cmd), addConnection(cmd), addChange(cmd)
	conn.completeFlag(cmd, "range", rangeNames())
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		switch {
		case (len(args) == 0) == (*file == ""):
			return usagef("name the addresses to ban, or a file with -f")
		case cmd.Flags().Changed("range") && request.Range == "":
			return usagef("--range is empty; name one, or leave the flag out to ban from all")
		case cmd.Flags().Changed("for") && request.For == 0:
			return usagef("--for is zero; give a time, or leave the flag out to ban until removed")
		}
		lists, err := banLists(cmd, request, args, *file)
		if err != nil {
			return err
		}
		before, err := berth.Bans(cmd.Context())
		if api.CodeOf(err) == api.CodeForbidden {
			return errors.New("only an admin token may ban")
		} else if err != nil {
			return err
		}
		var made []api.Ban
		err = withProgress(cmd.ErrOrStderr(), "banning", func(tell func(string)) (err error) {
			made, err = putLists(cmd.Context(), berth, lists, before, tell)
			return err
		})
		if err != nil {
			return err
		}
		warnOfLoosening(cmd, wholeLists(before), wholeLists(made))
		waitErr := change.untilOrWarn(berth, api.Wait{Ranges: slices.DeleteFunc([]string{request.Range}, func(name string) bool { return name == "" })})
		return cmp.Or(out.print(cmd, api.List[api.Ban]{Items: made}, func(t *table) { banTable(t, made) }), waitErr)
	})
	return cmd
}

// banLists returns checked requests, of which each may have more sources than one ban takes.
func banLists(cmd *cobra.Command, request api.Ban, args []string, file string) (lists []api.Ban, err error) {
	add := func(subject string, sources []api.Source) {
		list := request
		list.Name, list.From = cmp.Or(request.Name, banName(subject, request.Range)), sources
		lists = append(lists, list)
	}
	switch {
	case file != "":
		name, data, err := plan.ReadInput(file, cmd.InOrStdin())
		if err != nil {
			return nil, err
		}
		sources, err := config.ReadSourceList(name, data)
		if err != nil {
			return nil, err
		}
		add(filepath.Base(name), sources)
	case request.Name != "":
		add("", asSources(args))
	default:
		for _, source := range args {
			add(source, asSources([]string{source}))
		}
	}
	for _, list := range lists {
		if list.List() != list.Name {
			return nil, usagef("the name %s would be taken for a part of list %s; give another with --name", list.Name, list.List())
		}
		for _, part := range partsOf(list, nil) {
			if _, err := part.Normalize(); err != nil {
				return nil, usageError{err}
			}
		}
	}
	return lists, nil
}

var notInName = regexp.MustCompile(`[^A-Za-z0-9._-]`)

func banName(subject, rangeName string) string {
	return strings.TrimSuffix(notInName.ReplaceAllString(subject, "_")+"-"+rangeName, "-")
}

// putLists stores the lists, and removes what is left of longer ones of their names.
func putLists(ctx context.Context, berth *client.Client, lists, before []api.Ban, tell func(string)) (made []api.Ban, err error) {
	for _, list := range lists {
		// The first part goes last, since it ends the parts that agents have kept after lost data.
		parts := partsOf(list, before)
		for i, part := range slices.Backward(parts) {
			tell(fmt.Sprintf("part %d of %s", len(parts)-i, list.Name))
			if parts[i], err = berth.PutBan(ctx, part); err != nil {
				return nil, fmt.Errorf("ban %s: %w", part.Name, err)
			}
		}
		made = append(made, parts...)
		for _, old := range before {
			if old.List() == list.Name && !slices.ContainsFunc(made, func(b api.Ban) bool { return b.Name == old.Name }) {
				if err := berth.RemoveBan(ctx, old.Name); err != nil {
					return nil, err
				}
			}
		}
	}
	return made, nil
}

// partsOf divides a list so that a source stays in the part that has it.
// Parts are replaced one by one, and one that moved would be let in meanwhile.
func partsOf(list api.Ban, before []api.Ban) []api.Ban {
	unplaced := map[api.Source]bool{}
	for _, source := range list.From {
		unplaced[source] = true
	}
	parts := map[string][]api.Source{}
	for _, old := range before {
		if old.List() != list.Name {
			continue
		}
		for _, source := range old.From {
			if unplaced[source] {
				parts[old.Name], unplaced[source] = append(parts[old.Name], source), false
			}
		}
	}
	name, number := list.Name, 1
	for _, source := range list.From {
		for unplaced[source] && len(parts[name]) == api.MaxSources {
			number++
			name = fmt.Sprintf("%s.part%d", list.Name, number)
		}
		if unplaced[source] {
			parts[name], unplaced[source] = append(parts[name], source), false
		}
	}
	var bans []api.Ban
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		list.Name, list.From = name, parts[name]
		bans = append(bans, list)
	}
	return bans
}

// warnOfLoosening says what a ban no longer does, now that another has taken its name.
func warnOfLoosening(cmd *cobra.Command, before, after map[string]api.Ban) {
	for _, name := range slices.Sorted(maps.Keys(after)) {
		old, replaced := before[name]
		b := after[name]
		kept := slices.Sorted(slices.Values(b.From))
		lifted := slices.DeleteFunc(old.From, func(s api.Source) bool {
			_, found := slices.BinarySearch(kept, s)
			return found
		})
		sooner := !b.Expires.IsZero() && (old.Expires.IsZero() || b.Expires.Before(old.Expires))
		if replaced && (len(lifted) > 0 || sooner || old.Range != b.Range) {
			cmd.PrintErrf("warning: this replaces ban %s, which held in %s until %s, and lifts %d of its sources; to keep both, give each a --name\n",
				name, cmp.Or(old.Range, "all ranges"), api.Until(old.Expires), len(lifted))
		}
	}
}

// wholeLists joins the parts of each list.
func wholeLists(bans []api.Ban) map[string]api.Ban {
	lists := map[string]api.Ban{}
	for _, b := range bans {
		b.From = slices.Concat(lists[b.List()].From, b.From)
		lists[b.List()] = b
	}
	return lists
}

func banTable(t *table, bans []api.Ban) {
	t.row("BAN", "FROM", "RANGE", "UNTIL", "BY", "REASON")
	lists := wholeLists(bans)
	for _, name := range slices.Sorted(maps.Keys(lists)) {
		b, until := lists[name], "no end"
		if !b.Expires.IsZero() {
			until = api.Until(b.Expires)
		}
		t.row(name, someSources(b.From), cmp.Or(b.Range, "all"), until, b.Owner, b.Reason)
	}
}

func bansCommand() *cobra.Command {
	return noun("bans", bansListCommand, bansAddCommand(), bansRemoveCommand())
}

func bansListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the bans in force", Example: "  berth bans list"}
	return listWith(cmd, addConnection(cmd), (*client.Client).Bans, banTable)
}

func bansRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "remove BAN...", Short: "End bans, by name or by their one source", Args: cobra.MinimumNArgs(1),
		Example: "  berth bans remove 203.0.113.0/24\n  berth bans remove blocklist.txt-game",
	}
	conn := addConnection(cmd)
	cmd.ValidArgsFunction = conn.complete(namesOf((*client.Client).Bans, api.Ban.List))
	change := addChange(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, names []string) error {
		bans, err := berth.Bans(cmd.Context())
		if err != nil {
			return err
		}
		for _, name := range names {
			meant, err := bansMeant(bans, name)
			if err != nil {
				return err
			}
			for _, b := range meant {
				if err := berth.RemoveBan(cmd.Context(), b.Name); err != nil {
					return err
				}
			}
			fmt.Fprintln(cmd.OutOrStdout(), change.verb("removed", "remove"), "ban", meant[0].List())
			list := wholeLists(meant)[meant[0].List()]
			change.predict("  lets %s into %s again, as far as they are allowed there and in no other ban", someSources(list.From), cmp.Or(list.Range, "all ranges"))
		}
		return change.until(berth, api.Wait{})
	})
	return cmd
}

// bansMeant returns the parts of the list with a name, or else the one ban that has only that source.
func bansMeant(bans []api.Ban, text string) ([]api.Ban, error) {
	where := func(is func(api.Ban) bool) []api.Ban {
		return slices.DeleteFunc(slices.Clone(bans), func(b api.Ban) bool { return !is(b) })
	}
	if named := where(func(b api.Ban) bool { return b.Name == text || b.List() == text }); len(named) > 0 {
		return named, nil
	}
	switch holders := where(func(b api.Ban) bool { return slices.Contains(b.From, api.Source(strings.ToLower(text))) }); {
	case len(holders) == 0:
		return nil, fmt.Errorf("no ban has the name or the source %q; list them with: berth bans. One that only agents keep must be made again first", text)
	case len(holders) > 1:
		return nil, fmt.Errorf("%s is in the bans %s and %s; name one", text, holders[0].List(), holders[1].List())
	case len(holders[0].From) > 1 || len(where(func(b api.Ban) bool { return b.List() == holders[0].List() })) > 1:
		return nil, fmt.Errorf("%s is one of several sources of ban %s; make that again without it", text, holders[0].List())
	default:
		return holders, nil
	}
}
