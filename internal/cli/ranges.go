package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func rangeNames() nameSource {
	return namesOf((*client.Client).Ranges, func(r api.Range) string { return r.Name })
}

func rangesCommand() *cobra.Command {
	return noun("ranges", rangesListCommand, rangesAddCommand(), rangesRemoveCommand(), rangesImportCommand(), rangesExportCommand())
}

func rangesListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List ranges, how full they are, and who may reach them", Example: "  berth ranges list\n  berth ranges list -o json"}
	usage := map[string]api.Usage{}
	return listWith(cmd, addConnection(cmd), func(berth *client.Client, ctx context.Context) ([]api.Range, error) {
		all, err := berth.Usage(ctx, "")
		if err != nil && api.CodeOf(err) != api.CodeForbidden { // a token that is limited to some nodes gets no totals
			return nil, err
		}
		for _, u := range all {
			usage[u.Range] = u
		}
		return berth.Ranges(ctx)
	}, func(t *table, ranges []api.Range) {
		t.row("RANGE", "PORTS", "OPEN TO", "USED", "COOLDOWN", "MANAGED BY", "NODES", "ENFORCED")
		for _, r := range ranges {
			used, enforced := "", "hidden from this token"
			if u, ok := usage[r.Name]; ok {
				used, enforced = fmt.Sprintf("%d/%d", u.Used, u.Used+u.Free), fmt.Sprintf("on %d of %d nodes", u.Nodes-u.NotEnforced, u.Nodes)
				if r.IsOther() {
					used = fmt.Sprint(u.Used)
				}
			}
			t.row(r.Name, portsOfRange(r), audienceOfRange(r), used, r.Cooldown, r.ManagedBy, r.Nodes.Text(), enforced)
		}
	})
}

func portsOfRange(r api.Range) string {
	if r.Protocol != "" {
		return fmt.Sprintf("%s/%s", r.Ports, r.Protocol)
	}
	return r.Ports.String()
}

func audienceOfRange(r api.Range) string {
	text := r.Audience()
	for _, list := range []struct {
		key     string
		sources []api.Source
	}{{"deny", r.Deny}, {"exempt", r.Exempt}, {"permit", r.Permit}} {
		if len(list.sources) > 0 {
			text += fmt.Sprintf("; %s %s", list.key, api.Audience(list.sources))
		}
	}
	return text
}
