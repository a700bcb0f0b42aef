package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/netlist"
	"github.com/berth/berth/internal/plan"
)

func bansAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add CIDR... | SOURCE... | -f FILE",
		Short: "Shut sources out of one range or all",
		Long: `Shut addresses out on every node, and cut their flows. A ban beats a
range's allow list and any grant. It never touches a port outside the ranges.

SOURCE is a named source, such as a feed, and the ban follows its value. FILE
has an address, a CIDR or a span a-b on each line, and comments after # or ;.
A bad line changes nothing. Loading a list again under its name replaces it.`,
		Example: `  berth bans add 203.0.113.0/24 --for 24h --reason "floods the lobby"
  berth bans add -f blocklist.txt --range game --wait
  berth bans add feed`,
		Args: cobra.ArbitraryArgs,
	}
	var request api.Ban
	file := cmd.Flags().StringP("file", "f", "", "read the sources from a `FILE`, or - for the standard input")
	cmd.Flags().StringVar(&request.Range, "range", "", "ban from this `RANGE` only")
	cmd.Flags().TextVar(&request.For, "for", api.Duration(0), "how long the ban lasts, as a `DURATION` such as 24h; left out, until it is removed")
	cmd.Flags().StringVar(&request.Reason, "reason", "", "why, as `TEXT` for the log and the listings")
	cmd.Flags().StringVar(&request.Name, "name", "", "the ban's `NAME` (default: made from the source or the file's name, and the range)")
	force := cmd.Flags().Bool("force", false, "even if the ban shuts out all of a private range's sources")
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
		put := berth.PutBan
		if *force {
			put = berth.ForcePutBan
		}
		made := make([]api.Ban, len(lists))
		for i, list := range lists {
			loosens, err := loosening(cmd.Context(), berth, before, list)
			if err != nil {
				return err
			}
			if made[i], err = put(cmd.Context(), list); err != nil {
				return fmt.Errorf("ban %s: %w", list.Name, err)
			}
			warn(cmd, loosens)
		}
		waitErr := change.untilOrWarn(berth, api.Wait{Ranges: slices.DeleteFunc([]string{request.Range}, func(name string) bool { return name == "" })})
		return cmp.Or(out.print(cmd, api.List[api.Ban]{Items: made}, func(t *table) { banTable(t, made) }), waitErr)
	})
	return cmd
}

// banLists returns checked requests.
func banLists(cmd *cobra.Command, request api.Ban, args []string, file string) (lists []api.Ban, err error) {
	add := func(subject string, sources []api.Source) {
		list := request
		list.Name, list.From = cmp.Or(request.Name, banName(subject, request.Range)), sources
		if len(sources) == 1 && sources[0].IsName() {
			list.Source, list.From = strings.ToLower(string(sources[0])), nil
		}
		lists = append(lists, list)
	}
	switch {
	case file != "":
		name, sources, err := readBanFile(cmd, file)
		if err != nil {
			return nil, err
		}
		add(filepath.Base(name), sources)
	case request.Name != "" && len(args) > 1 && len(api.Names(asSources(args))) > 0:
		return nil, usagef("a named source is a ban by itself; ban it apart from the others")
	case request.Name != "":
		add("", asSources(args))
	default:
		for _, source := range args {
			add(source, asSources([]string{source}))
		}
	}
	for _, list := range lists {
		if file != "" {
			list.From = list.From[:1] // the reader has checked them all
		}
		if _, err := list.Normalize(); err != nil {
			return nil, usageError{err}
		}
	}
	return lists, nil
}

func readBanFile(cmd *cobra.Command, file string) (name string, sources []api.Source, err error) {
	var set api.NetworkSet
	if name = file; file == "-" {
		name = plan.StdinName
		set, err = netlist.Read(name, cmd.InOrStdin())
	} else {
		set, err = netlist.ReadFile(file)
	}
	networks := slices.Collect(set.All())
	if len(networks) <= api.MaxSources { // a longer list is not shown
		slices.SortFunc(networks, netip.Prefix.Compare)
	}
	for _, p := range networks {
		if p.IsSingleIP() {
			sources = append(sources, api.Source(p.Addr().String()))
		} else {
			sources = append(sources, api.Source(p.String()))
		}
	}
	return name, sources, err
}

var notInName = regexp.MustCompile(`[^A-Za-z0-9._-]`)

func banName(subject, rangeName string) string {
	return strings.TrimSuffix(notInName.ReplaceAllString(subject, "_")+"-"+rangeName, "-")
}

// bannedBy returns the networks that a ban has now.
func bannedBy(ctx context.Context, berth *client.Client, b api.Ban) (api.NetworkSet, error) {
	if b.Source == "" {
		return api.NewNetworkSet(api.Networks(b.From)...), nil
	}
	source, err := berth.Source(ctx, b.Source)
	return source.Networks, err
}

// loosening says what a stored ban will no longer do, once b has taken its name.
func loosening(ctx context.Context, berth *client.Client, stored []api.Ban, b api.Ban) (warnings []string, err error) {
	i := slices.IndexFunc(stored, func(old api.Ban) bool { return old.Name == b.Name })
	if i < 0 {
		return nil, nil
	}
	old := stored[i]
	was, err := bannedBy(ctx, berth, old)
	if err != nil {
		return nil, err
	}
	is, err := bannedBy(ctx, berth, b)
	_, lifted := was.Diff(is)
	sooner := b.For != 0 && (old.Expires.IsZero() || time.Now().Add(time.Duration(b.For)).Before(old.Expires))
	if len(lifted) > 0 || sooner || old.Range != b.Range {
		warnings = []string{fmt.Sprintf("this replaces ban %s, which held in %s until %s, and lifts %d of its sources; to keep both, give each a --name",
			b.Name, cmp.Or(old.Range, "all ranges"), api.Until(old.Expires), len(lifted))}
	}
	return warnings, err
}

// whoIsBanned says in words who a ban has.
func whoIsBanned(b api.Ban) string {
	switch {
	case b.Source == "":
		return someSources(b.From)
	case api.Source(b.Source).IsName() && b.Size == 0: // such as an interface
		return "source " + b.Source
	case api.Source(b.Source).IsName():
		return fmt.Sprintf("source %s (%s)", b.Source, countOf(b.Size, "network"))
	}
	return countOf(b.Size, "network")
}

func banTable(t *table, bans []api.Ban) {
	t.row("BAN", "FROM", "RANGE", "UNTIL", "BY", "REASON")
	for _, b := range bans {
		until := "no end"
		if !b.Expires.IsZero() {
			until = api.Until(b.Expires)
		}
		t.row(b.Name, whoIsBanned(b), cmp.Or(b.Range, "all"), until, b.Owner, b.Reason)
	}
}

func bansCommand() *cobra.Command {
	return noun("bans", bansListCommand, bansAddCommand(), bansRemoveCommand())
}

func bansListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the bans in force", Example: "  berth bans list"}
	list := func(berth *client.Client, ctx context.Context) ([]api.Ban, error) {
		bans, err := berth.Bans(ctx)
		if err != nil {
			return nil, err
		}
		waited, err := berth.Wait(ctx, api.Wait{})
		if warn(cmd, waited.Caveats); err != nil {
			cmd.PrintErrf("warning: cannot tell whether nodes keep further bans: %v\n", err)
		}
		return bans, nil
	}
	return listWith(cmd, addConnection(cmd), list, withStatus(banTable, func(b api.Ban) *api.AccessStatus { return b.Status }))
}

func bansRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "remove BAN...", Short: "End bans, by name or by their one source", Args: cobra.MinimumNArgs(1),
		Example: "  berth bans remove 203.0.113.0/24\n  berth bans remove blocklist.txt-game",
	}
	conn := addConnection(cmd)
	cmd.ValidArgsFunction = conn.complete(namesOf((*client.Client).Bans, func(b api.Ban) string { return b.Name }))
	change := addChange(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, names []string) error {
		bans, err := berth.Bans(cmd.Context())
		if err != nil {
			return err
		}
		for _, name := range names {
			b, err := banMeant(cmd.Context(), berth, bans, name)
			if err != nil {
				return err
			}
			if err := berth.RemoveBan(cmd.Context(), b.Name); err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), change.verb("removed", "remove"), "ban", b.Name)
			change.predict("  lets %s into %s again, as far as they are allowed there and in no other ban", whoIsBanned(b), cmp.Or(b.Range, "all ranges"))
		}
		return change.until(berth, api.Wait{})
	})
	return cmd
}

// banMeant returns the ban with a name, or else the one ban that has only that source.
func banMeant(ctx context.Context, berth *client.Client, bans []api.Ban, text string) (none api.Ban, err error) {
	if i := slices.IndexFunc(bans, func(b api.Ban) bool { return b.Name == text }); i >= 0 {
		return bans[i], nil
	}
	source := api.Source(strings.ToLower(text))
	networks := api.Networks([]api.Source{source})
	var holders []api.Ban
	for _, b := range bans {
		holds := b.Source == string(source) && text != ""
		if len(networks) > 0 {
			banned, err := bannedBy(ctx, berth, b)
			if err != nil {
				return none, err
			}
			entry, _ := banned.Covering(networks[0])
			holds = entry == networks[0]
		}
		if holds {
			holders = append(holders, b)
		}
	}
	switch {
	case len(holders) == 0:
		return none, fmt.Errorf("no ban has the name or the source %q; list them with: berth bans. One that only agents keep must be made again first", text)
	case len(holders) > 1:
		return none, fmt.Errorf("%s is in the bans %s and %s; name one", text, holders[0].Name, holders[1].Name)
	case len(holders[0].From) != 1 && holders[0].Source != string(source):
		return none, fmt.Errorf("%s is one of several sources of ban %s; make that again without it, or spare it with exempt: in a range", text, holders[0].Name)
	}
	return holders[0], nil
}
