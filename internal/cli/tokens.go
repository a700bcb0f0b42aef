package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func tokensCommand() *cobra.Command {
	cmd := noun("tokens", tokensListCommand, tokensAddCommand(), tokensRemoveCommand())
	cmd.Aliases = []string{"token"}
	return cmd
}

func tokensListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List tokens, without their secrets", Example: "  berth tokens list"}
	return listWith(cmd, addConnection(cmd), (*client.Client).Tokens, func(t *table, tokens []api.Token) {
		t.row("TOKEN", "ROLE", "NODES", "RANGES", "SERVICES", "AGE", "FORWARD TO", "QUOTA", "HOSTS", "MANAGED BY", "ENDS", "BY")
		for _, token := range tokens {
			t.row(token.Name, token.Role, strings.Join(token.Nodes, ","), strings.Join(token.Ranges, ","), strings.Join(token.Services, ","), age(token.Created), (*networksFlag)(&token.ForwardTo), quota(token), strings.Join(token.Hosts, ","), token.ManagedBy, ends(token), token.CreatedBy)
		}
	})
}

func tokensRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "remove NAME...",
		Aliases: []string{"revoke"},
		Short:   "End tokens",
		Long:    "End tokens. Their claims stay, and belong to the next token of the same name.\nTheir grants last until their end, unless --grants is given.",
		Example: "  berth tokens remove ci\n  berth tokens remove dev --grants",
	}
	grantsToo := cmd.Flags().Bool("grants", false, "also end the grants that the tokens have made")
	stored := namesOf((*client.Client).Tokens, func(t api.Token) string { return t.Name })
	stored = orGrantOwners(stored, func(owner string) bool { return *grantsToo && !strings.Contains(owner, "@") })
	names := func(ctx context.Context, berth *client.Client) ([]string, error) {
		names, err := stored(ctx, berth)
		return append(names, api.AdminToken), err // the server says why that one cannot be revoked
	}
	conn := addConnection(cmd)
	removeWith(cmd, conn, names, "revoked", "token", func(berth *client.Client, ctx context.Context, name string) error {
		if *grantsToo {
			return berth.RevokeTokenAndGrants(ctx, name)
		}
		return berth.RevokeToken(ctx, name)
	})
	return awaitEndOfGrants(cmd, conn, grantsToo)
}

func ends(token api.Token) string {
	if token.Expires.IsZero() {
		return ""
	}
	left := max(0, time.Until(token.Expires))
	if hours := int(left.Hours()); hours >= 48 {
		return fmt.Sprintf("in %dd%dh", hours/24, hours%24)
	}
	return "in " + api.Duration(left.Round(time.Second)).String()
}

func quota(token api.Token) string {
	if !token.Has(api.RoleWorkload) {
		return ""
	}
	return fmt.Sprintf("%dMiB", cmp.Or(token.QuotaMiB, api.DefaultQuotaMiB))
}

func tokensAddCommand() *cobra.Command {
	var token api.Token
	cmd := &cobra.Command{
		Use:     "add NAME --role ROLE",
		Aliases: []string{"create"},
		Short:   "Create a token, and print its secret",
		Long: `Create a token, and print its secret. Only a hash is stored, so the secret
cannot be shown again. With --secret-file the secret is yours, and is not
printed; repeating the command then changes nothing, or replaces the token.

  admin     everything
  adapter   nodes, and its own claims, observed ones too
  workload  its own claims; --node, --range, --service, --host, --forward-to
            and --quota-mib limit it; with --managed-by docker and one --node,
            it is for that node's containers
  node      one node, for that node's agent; --node '*' lets agents share it
  host      one node, with its workloads and containers; --join makes this one
  access    grants in grantable ranges; --range and --service limit it
  reader    reading, for proxies and dashboards`,
		Example: `  berth tokens add arena --role workload --range game --range tools > arena.token
  berth tokens add dev --role access --range tools --for 30d
  berth tokens add edge-1 --role node --node edge-1
  berth tokens add docker-edge-1 --role workload --node edge-1 --managed-by docker`,
		Args: cobra.ExactArgs(1),
	}
	cmd.Flags().StringVar((*string)(&token.Role), "role", "", "`ROLE`: admin, adapter, workload, node, host, access or reader")
	cmd.Flags().StringSliceVar(&token.Nodes, "node", nil, "limit the token to these `NODE`s")
	cmd.Flags().StringSliceVar(&token.Ranges, "range", nil, "limit the token to these `RANGE`s")
	cmd.Flags().StringSliceVar(&token.Services, "service", nil, "limit the token to these `SERVICE`s")
	cmd.Flags().StringSliceVar(&token.Hosts, "host", nil, "let a workload token route only these `NAME`s through Traefik, such as shop.example.com or *.example.com; needs --service")
	cmd.Flags().StringVar((*string)(&token.ManagedBy), "managed-by", "", "let a workload token of one node make only the observed claims of this `SYSTEM`, which must be docker")
	cmd.Flags().Var((*networksFlag)(&token.ForwardTo), "forward-to", "let a workload token forward only into these `CIDR`s")
	cmd.Flags().IntVar(&token.QuotaMiB, "quota-mib", 0, fmt.Sprintf("how many `MiB` a workload token's claims may take (default %d)", api.DefaultQuotaMiB))
	cmd.Flags().TextVar(&token.For, "for", api.Duration(0), "end the token after this `DURATION`, such as 30d")
	secretFile := cmd.Flags().String("secret-file", "", "take the secret, of at least 32 random characters, from a `FILE`")
	_ = cmd.MarkFlagRequired("role") // the flag exists
	_ = cmd.RegisterFlagCompletionFunc("role", cobra.FixedCompletions([]string{"admin", "adapter", "workload", "node", "host", "access", "reader"}, cobra.ShellCompDirectiveNoFileComp))
	conn := addConnection(cmd)
	conn.completeFlag(cmd, "node", nodeNames())
	conn.completeFlag(cmd, "range", rangeNames())
	out := addOutput(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		token.Name = args[0]
		// An unset shell variable must not make a token without limits.
		for flag, count := range map[string]int{
			"node": len(token.Nodes), "range": len(token.Ranges), "service": len(token.Services), "host": len(token.Hosts), "forward-to": len(token.ForwardTo),
		} {
			if cmd.Flags().Changed(flag) && count == 0 {
				return usagef("--%s is empty; name one, or leave the flag out to allow any", flag)
			}
		}
		if cmd.Flags().Changed("quota-mib") && token.QuotaMiB < 1 {
			return usagef("--quota-mib must be at least 1; leave it out for %d", api.DefaultQuotaMiB)
		}
		if cmd.Flags().Changed("for") && token.For <= 0 {
			return usagef("--for must be above zero; leave it out for a token that does not end")
		}
		if err := token.Validate(); err != nil {
			return usageError{err}
		}
		if *secretFile != "" {
			return putToken(cmd, berth, token, *secretFile, out)
		}
		made, err := berth.CreateToken(cmd.Context(), token)
		if err != nil {
			return err
		}
		if out.isJSON() {
			return printJSON(cmd.OutOrStdout(), made)
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), made.Secret)
		return err
	})
	return cmd
}

func putToken(cmd *cobra.Command, berth *client.Client, token api.Token, secretFile string, out output) error {
	secret, err := os.ReadFile(secretFile)
	if err != nil {
		return fmt.Errorf("reading the secret: %w", err)
	}
	token.Secret = strings.TrimSpace(string(secret))
	stored, err := berth.PutToken(cmd.Context(), token)
	if err != nil {
		return fmt.Errorf("token %s from %s: %w", token.Name, secretFile, err)
	}
	return out.print(cmd, stored, func(t *table) { t.row(fmt.Sprintf("token %s has the secret in %s", stored.Name, secretFile)) })
}
