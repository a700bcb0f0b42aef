package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
)

const noRules = "This host has no rules of Berth's."

func firewallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "firewall",
		Short:   "Show this host's rules and drops, restore or remove the rules, or export the ranges",
		Example: "  sudo berth firewall show",
	}
	cmd.AddCommand(firewallShowCommand(), firewallDropsCommand(), firewallOpenCommand(), firewallRestoreCommand(), firewallFollowDockerCommand(), firewallRemoveCommand(), firewallExportCommand())
	return cmd
}

func firewallShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show",
		Short: "Print the rules that are in force",
		Long:  "Show reads the rules from the kernel, so it needs neither an agent nor a server.",
		Example: `  sudo berth firewall show
  sudo berth firewall show -o json`,
		Args: cobra.NoArgs,
	}
	out := addOutput(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		listing, err := nft.Show()
		if err != nil {
			return err
		}
		return out.print(cmd, listing, func(t *table) { listRules(t, listing) })
	}
	return cmd
}

func listRules(t *table, listing firewall.Listing) {
	if !listing.Installed {
		t.row(noRules)
		return
	}
	unclaimed := map[firewall.Mode]string{firewall.ModeClaimed: "closed", firewall.ModeAlways: "open", firewall.ModeHeldBack: "NOT FILTERED"}
	t.row("RANGE", "PORTS", "AT", "UNCLAIMED", "DROPS", "SOURCES")
	for _, r := range listing.Ranges {
		at := "any"
		if r.Network.IsValid() {
			at = r.Network.String()
		}
		if r.Targets() == api.GuardsAllTargets {
			at += " and targets"
		}
		sources := sourcesText(r.Allowed())
		for _, list := range []struct {
			key string
			firewall.Callers
		}{{"deny", r.Deny}, {"exempt", r.Exempt}, {"permit", r.Permit}} {
			if !list.IsZero() {
				sources += fmt.Sprintf("; %s %s", list.key, sourcesText(list.Callers))
			}
		}
		if r.PerSource != (api.PerSource{}) {
			sources += "; each up to " + r.PerSource.String()
		}
		t.row(r.Name, strings.TrimSuffix(fmt.Sprint(r.Ports, "/", r.Protocol), "/"), at, unclaimed[r.Mode], r.Drops, sources)
	}
	if len(listing.Opened) > 0 {
		t.row("(by hand)", listing.Opened, "any", "NOT FILTERED", "", "anyone")
	}
	defer listAccess(t, listing.Access)
	if len(listing.Ports) == 0 {
		return
	}
	t.row()
	t.row("PORTS", "PROTOCOL", "AT", "RANGE", "RULE")
	own := slices.DeleteFunc(slices.Clone(listing.Ports), func(p firewall.ListedPort) bool { return p.Action != firewall.ActionOwn })
	allowsNobody := map[string]bool{}
	for _, r := range listing.Ranges {
		allowsNobody[r.Name] = r.Allowed().IsZero()
	}
	for _, p := range listing.Ports {
		action := p.Action
		if p.Action == firewall.ActionOpen {
			if p.Ports = withoutOwnSources(p, own); len(p.Ports) == 0 {
				continue
			}
		}
		if p.To.IsValid() {
			action += " to " + p.To.String()
		}
		if p.Action == firewall.ActionOwn || p.Action == firewall.ActionOpen && allowsNobody[p.Range] {
			action = "only from " + cmp.Or(p.Allow, "this host")
		}
		t.row(p.Ports, p.Protocol, ruleAddressText(p.Address), p.Range, action)
	}
}

// withoutOwnSources returns the claimed numbers that go by their range's sources.
// The others have rows of their own.
func withoutOwnSources(open firewall.ListedPort, own []firewall.ListedPort) api.Spans {
	var taken []api.Span
	for _, p := range own {
		if p.Protocol == open.Protocol && (!p.Address.IsValid() || p.Address == open.Address) && open.Ports.Overlaps(p.Ports[0]) {
			taken = append(taken, p.Ports...)
		}
	}
	return open.Ports.Without(api.MergeSpans(taken...))
}

// listAccess gives a ban one row, however many networks it has.
func listAccess(t *table, all []firewall.ListedAccess) {
	if len(all) > 0 {
		t.row()
		t.row("RULE", "FROM", "RANGE", "PORTS", "AT", "LEFT", "WHO AND WHY")
	}
	for len(all) > 0 {
		a, from := all[0], []api.Source{api.Source(all[0].Source.String())}
		for len(from) < len(all) && len(a.Ports) == 0 && all[len(from)].Note == a.Note {
			from = append(from, api.Source(all[len(from)].Source.String()))
		}
		all = all[len(from):]
		if a.List != "" {
			from = []api.Source{api.Source("source " + a.List)}
		}
		ports, left := "all", ""
		if len(a.Ports) > 0 {
			ports = fmt.Sprintf("%s/%s", a.Ports, a.Protocol)
		}
		if a.Left > 0 {
			left = api.Duration(time.Duration(a.Left).Round(time.Second)).String()
		}
		t.row(a.Action, someSources(from), cmp.Or(a.Range, "all"), ports, ruleAddressText(a.Address), left, a.Note)
	}
}

func sourcesText(c firewall.Callers) string {
	if c.Anyone() {
		return "anyone"
	}
	var texts []string
	for _, source := range c.List() {
		texts = append(texts, string(source))
	}
	return cmp.Or(strings.Join(texts, ", "), "this host only")
}

func ruleAddressText(a netip.Addr) string {
	switch a {
	case netip.Addr{}:
		return "any"
	case netip.IPv4Unspecified():
		return "any IPv4"
	case netip.IPv6Unspecified():
		return "any IPv6"
	}
	return a.String()
}
