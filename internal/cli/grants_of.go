package cli

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// awaitEndOfGrants is for a command that ends the owners which it is given, and their grants if
// withGrants says so. It adds --wait, and without that the warning of nodes that may still let somebody in.
func awaitEndOfGrants(cmd *cobra.Command, conn *connection, withGrants *bool) *cobra.Command {
	change, end := addWait(cmd), cmd.RunE
	endWithGrants := conn.withClient(func(cmd *cobra.Command, berth *client.Client, owners []string) error {
		grants, err := berth.Grants(cmd.Context(), "")
		if err == nil {
			err = end(cmd, owners)
		}
		if err != nil {
			return err
		}
		var failures []error
		asked := map[[2]string]bool{}
		for _, g := range grants {
			if place := [2]string{g.Node, g.Service}; slices.Contains(owners, g.Owner) && !asked[place] {
				asked[place] = true
				failures = append(failures, change.untilOrWarn(berth, api.Wait{Node: g.Node, Service: g.Service, Cloud: true}))
			}
		}
		return errors.Join(failures...)
	})
	cmd.RunE = func(cmd *cobra.Command, owners []string) error {
		switch {
		case *withGrants:
			return endWithGrants(cmd, owners)
		case change.waits():
			return usagef("--wait is for the end of grants; give --grants too")
		}
		return end(cmd, owners)
	}
	return cmd
}
