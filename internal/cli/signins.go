package cli

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func signInsCommand() *cobra.Command {
	return noun("sign-ins", signInsListCommand, signInsRemoveCommand())
}

func signInsListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the people who are signed in", Example: "  berth sign-ins list"}
	return listWith(cmd, addConnection(cmd), (*client.Client).SignIns, func(t *table, all []api.SignIn) {
		t.row("PERSON", "GROUPS", "AGE", "UNTIL", "ROLE")
		for _, in := range all {
			t.row(in.Person, strings.Join(in.Groups, ","), age(in.Created), api.Until(in.Expires), cmp.Or(string(in.Role), "none: "+in.Problem))
		}
	})
}

func signInsRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "remove PERSON...",
		Short:   "End all of a person's sign-ins and grants",
		Long:    "End all of a person's sign-ins and grants. To keep them from signing in again,\ntake them out of their groups at the provider first.",
		Example: "  berth sign-ins remove dev@example.com",
	}
	signedIn := namesOf((*client.Client).SignIns, func(in api.SignIn) string { return in.Person })
	names := orGrantOwners(signedIn, func(owner string) bool { return strings.Contains(owner, "@") })
	conn := addConnection(cmd)
	return awaitEndOfGrants(removeWith(cmd, conn, names, "ended the sign-ins and grants of", "person", (*client.Client).EndSignIns), conn, new(true))
}

// orGrantOwners adds some owners of grants to names, since a grant may outlast its maker's token or sign-in.
func orGrantOwners(names nameSource, wanted func(owner string) bool) nameSource {
	return func(ctx context.Context, berth *client.Client) ([]string, error) {
		found, err := names(ctx, berth)
		if err != nil {
			return nil, err
		}
		grants, err := berth.Grants(ctx, "")
		for _, g := range grants {
			if wanted(g.Owner) {
				found = append(found, g.Owner)
			}
		}
		slices.Sort(found)
		return slices.Compact(found), err
	}
}
