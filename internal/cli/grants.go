package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/kube"
)

func grantsAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add {CLAIM[:PORT] | --service NAME[:PORT]} --from CIDR --for DURATION",
		Short: "Open a port of a claim or a service to one source, for a time",
		Long: `Make a grant. It opens that port of that claim to that source, and nothing
else. The kernel ends it on time, with its flows. It also ends with the claim.
Without PORT it opens all of the claim's ports. Repeating it starts its time anew.

With --service it covers every claim of the service, and those that its present
owners make later. In Kubernetes, CLAIM may be NAMESPACE/NAME of a Pod or a
GameServer.`,
		Example: `  berth grants add arena-1:debug --from 198.51.100.7 --for 2h --reason "crash in round 3"
  berth grants add --service arena:ssh --from me --for 5m --keep-open 3h
  berth grants add games/arena-x7k2p:debug --from 2001:db8:7::/64 --for 30m --wait`,
	}
	var request api.Grant
	service := cmd.Flags().String("service", "", "grant to every claim of the service `NAME[:PORT]`, present and future")
	from := cmd.Flags().StringSlice("from", nil, "the caller's address or `CIDR`, as the node sees it, or me for yours as the server sees it; repeatable")
	cmd.Flags().TextVar(&request.For, "for", api.Duration(0), "how long the grant lasts, as a `DURATION` such as 2h")
	cmd.Flags().TextVar(&request.KeepOpen, "keep-open", api.Duration(0), "let the TCP connections that are open at its end go on for this `DURATION`")
	cmd.Flags().StringVar(&request.Reason, "reason", "", "why, as `TEXT` for the log and the listings")
	cmd.Flags().StringVar(&request.Name, "name", "", "the grant's `NAME` (default: made from the claim, the port and the sources)")
	_ = errors.Join(cmd.MarkFlagRequired("from"), cmd.MarkFlagRequired("for")) // the flags exist
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if *service == "" {
			return cobra.ExactArgs(1)(cmd, args)
		} else if len(args) > 0 {
			return fmt.Errorf("give the claim %q or --service, not both", args[0])
		}
		return nil
	}
	out, conn, change := addOutput(cmd), addConnection(cmd), addChange(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		subject := cmp.Or(*service, strings.Join(args, ""))
		holder, port, hasPort := strings.Cut(subject, ":")
		if hasPort && port == "" {
			return usagef("%q has no port after its colon; name one, or leave the colon out to open all", subject)
		}
		request.Port, request.From = port, asSources(*from)
		var claim api.Claim
		var err error
		if *service != "" {
			request.Service = holder
		} else if claim, err = findClaim(cmd.Context(), berth, holder, port); err != nil {
			return err
		}
		request.Claim, request.UID = claim.Name, claim.UID
		var me api.Info
		if slices.ContainsFunc(request.From, api.Source.IsMe) {
			if me, err = berth.Info(cmd.Context()); err != nil {
				return err
			}
		}
		request.Name = cmp.Or(request.Name, request.DefaultName(me.Token, me.Address))
		grant, err := berth.PutGrant(cmd.Context(), request)
		if err != nil {
			return err
		}
		if warn(cmd, grant.Warnings); grant.Service != "" {
			change.predict("%s would be open to %s until %s", grant.Subject(), someSources(grant.From), api.Until(grant.Expires))
			claim = coveredClaim(cmd.Context(), berth, grant)
		} else {
			for _, p := range grant.Ports(claim) {
				change.predict("%s/%s on %s would be open to %s until %s", p.Span(), p.Protocol, claim.Node, someSources(grant.From), api.Until(grant.Expires))
			}
		}
		warnIfBanned(cmd, berth, grant, claim)
		waitErr := change.untilOrWarn(berth, api.Wait{Claim: grant.Claim, Service: grant.Service, Port: port, Grant: grant.Name})
		return cmp.Or(out.print(cmd, grant, func(t *table) { grantTable(t, []api.Grant{grant}) }), waitErr)
	})
	return cmd
}

// coveredClaim returns a claim that a grant for a service opens, or the zero claim if it finds none.
func coveredClaim(ctx context.Context, berth *client.Client, g api.Grant) api.Claim {
	claims, _ := berth.FirstClaims(ctx, api.ClaimFilter{Service: g.Service}, 20) // it serves only for a warning
	for _, c := range claims {
		if len(g.Ports(c)) > 0 {
			return c
		}
	}
	return api.Claim{}
}

// warnIfBanned asks about the first address of each source. The grant stands whatever comes of that.
func warnIfBanned(cmd *cobra.Command, berth *client.Client, g api.Grant, c api.Claim) {
	ports := g.Ports(c)
	if len(ports) == 0 {
		return
	}
	port := ports[0]
	for _, network := range api.Networks(g.From) {
		q := api.Question{Node: c.Node, Port: port.HostPort, Protocol: port.Protocol.Each()[0], From: network.Addr()}
		if e, err := berth.Explain(cmd.Context(), q); err == nil && e.Ban != nil {
			cmd.PrintErrf("warning: a ban beats this grant, so %s is still %s\n", q.From, printable(e.Why))
		}
	}
}

// findClaim takes a claim's name, or the NAMESPACE/NAME of its Kubernetes object.
func findClaim(ctx context.Context, berth *client.Client, holder, port string) (api.Claim, error) {
	namespace, name, isObject := strings.Cut(holder, "/")
	if !isObject {
		return berth.Claim(ctx, holder)
	}
	claims, err := berth.Claims(ctx, api.ClaimFilter{Search: kube.ClaimPrefix(namespace, name)})
	claims = slices.DeleteFunc(claims, func(c api.Claim) bool { return !kube.IsClaimOf(c, namespace, name) })
	// A port that none has is left to the server, whose refusal lists the names.
	if i := slices.IndexFunc(claims, func(c api.Claim) bool {
		_, hasPort := c.Port(port)
		return hasPort
	}); i >= 0 {
		claims = claims[i : i+1]
	}
	switch {
	case err != nil:
		return api.Claim{}, err
	case len(claims) == 0:
		return api.Claim{}, fmt.Errorf("no Pod or GameServer %s has a claim that this token sees; list them with: berth claims", holder)
	case len(claims) > 1:
		return api.Claim{}, fmt.Errorf("%s has the claims %s and %s; name a port, or one of them", holder, claims[0].Name, claims[1].Name)
	}
	return claims[0], nil
}

func asSources(texts []string) (sources []api.Source) {
	for _, text := range texts {
		sources = append(sources, api.Source(text))
	}
	return sources
}

// someSources gives the first few of a list.
func someSources(sources []api.Source) string {
	return api.Range{Allow: sources}.Audience()
}

func grantTable(t *table, grants []api.Grant) {
	t.row("GRANT", "CLAIM", "PORT", "NODE", "FROM", "UNTIL", "BY", "REASON")
	for _, g := range grants {
		t.row(g.Name, g.Subject(), cmp.Or(g.Port, "all")+g.InRanges(), g.Node, someSources(g.From), grantEnd(g), g.Owner, g.Reason)
	}
}

func grantEnd(g api.Grant) string {
	if g.KeepOpen > 0 {
		return fmt.Sprintf("%s, open connections %s more", api.Until(g.Expires), g.KeepOpen)
	}
	return api.Until(g.Expires)
}

func grantsCommand() *cobra.Command {
	return noun("grants", grantsListCommand, grantsAddCommand(), grantsRemoveCommand())
}

func grantsListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the grants in force", Example: "  berth grants list\n  berth grants list --claim arena-1"}
	conn := addConnection(cmd)
	claim := cmd.Flags().String("claim", "", "only those of this `CLAIM`")
	list := func(berth *client.Client, ctx context.Context) ([]api.Grant, error) { return berth.Grants(ctx, *claim) }
	return listWith(cmd, conn, list, withStatus(grantTable, func(g api.Grant) *api.AccessStatus { return g.Status }))
}

func grantsRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "remove GRANT...", Short: "End grants now, with their flows", Example: "  berth grants remove arena-1.debug.4f09c2", Args: cobra.MinimumNArgs(1)}
	conn := addConnection(cmd)
	list := func(berth *client.Client, ctx context.Context) ([]api.Grant, error) { return berth.Grants(ctx, "") }
	cmd.ValidArgsFunction = conn.complete(namesOf(list, func(g api.Grant) string { return g.Name }))
	change := addChange(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, names []string) error {
		grants, err := berth.Grants(cmd.Context(), "")
		if err != nil {
			return err
		}
		var failures []error
		for _, name := range names {
			i := slices.IndexFunc(grants, func(g api.Grant) bool { return g.Name == name })
			if i < 0 {
				failures = append(failures, fmt.Errorf("there is no grant %q, or it has ended; list them with: berth grants", name))
				continue
			}
			err := berth.RemoveGrant(cmd.Context(), name)
			if err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), change.verb("removed", "remove"), "grant", name)
				err = change.untilOrWarn(berth, api.Wait{Node: grants[i].Node, Service: grants[i].Service, Grant: name})
			}
			failures = append(failures, err)
		}
		return errors.Join(failures...)
	})
	return cmd
}
