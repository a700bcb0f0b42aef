package cli

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func adaptersCommand() *cobra.Command {
	return noun("adapters", adaptersListCommand, adaptersRemoveCommand())
}

func adaptersListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the adapters, and whether each is in step", Example: "  berth adapters list"}
	return listWith(cmd, addConnection(cmd), (*client.Client).Adapters, func(t *table, all []api.Adapter) {
		t.row("ADAPTER", "TOKEN", "STATUS")
		for _, a := range all {
			t.row(a.Name, a.Owner, adapterStatus(a))
		}
	})
}

func adapterStatus(a api.Adapter) string {
	status := cmp.Or(a.Trouble(), "is in step")
	if a.Cloud == nil {
		return status
	}
	if a.Trouble() == "" && len(a.Cloud.Gaps) > 0 {
		status = "is writing " + a.Cloud.Gaps[0].String()
	}
	if len(a.Cloud.Wider) > 0 {
		status += "; but " + a.Cloud.Wider[0].String()
	}
	return status
}

func adaptersRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "remove ADAPTER...", Short: "Forget adapters that are gone for good; their claims stay", Example: "  berth adapters remove marathon.default"}
	names := namesOf((*client.Client).Adapters, func(a api.Adapter) string { return a.Name })
	return removeWith(cmd, addConnection(cmd), names, "removed", "adapter", (*client.Client).RemoveAdapter)
}
