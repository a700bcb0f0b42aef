package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/wait"
)

func claimsCommand() *cobra.Command {
	return noun("claims", claimsListCommand, claimsAddCommand(), claimsRemoveCommand())
}

func claimsListCommand() *cobra.Command {
	var filter api.ClaimFilter
	cmd := &cobra.Command{Use: "list", Short: "List claims and their ports", Example: "  berth claims list\n  berth claims list --range tools --node edge-1"}
	cmd.Flags().StringVar(&filter.Node, "node", "", "only claims on this `NODE`")
	cmd.Flags().StringVar(&filter.Service, "service", "", "only claims of this `SERVICE`")
	cmd.Flags().StringVar(&filter.Range, "range", "", "only claims with a port in this `RANGE`")
	cmd.Flags().StringVar(&filter.Search, "search", "", "only claims with this `TEXT` in their name, service or node")
	cmd.Flags().IntVar((*int)(&filter.Port), "port", 0, "only claims that hold this `NUMBER`")
	conn := addConnection(cmd)
	conn.completeFlag(cmd, "node", nodeNames())
	conn.completeFlag(cmd, "range", rangeNames())
	var others overlapping
	fetch := func(berth *client.Client, ctx context.Context) ([]api.Claim, error) {
		claims, err := berth.Claims(ctx, filter)
		others = overlappingWith(ctx, berth, claims)
		return claims, err
	}
	return listWith(cmd, conn, fetch, func(t *table, claims []api.Claim) { claimTable(t, claims, others) })
}

func claimTable(t *table, claims []api.Claim, others overlapping) {
	t.row("CLAIM", "NODE", "SERVICE", "PORT", "HOST PORT", "RANGE", "TARGET", "NOTES", "STATUS")
	for _, c := range claims {
		for i, p := range c.Ports {
			host, target, status := "", "", ""
			if c.Status != nil {
				own := c.Status.OfPort(i)
				status = statusText(own.Firewall, own.Reason)
			}
			if p.HostPort != 0 {
				host = fmt.Sprintf("%s/%s", p.Span(), p.Protocol)
			}
			for _, a := range c.Targets() {
				target = strings.TrimPrefix(target+","+netip.AddrPortFrom(a, uint16(p.Target())).String(), ",")
			}
			if target == "" && p.TargetPort != 0 {
				target = fmt.Sprint(p.TargetPort)
			}
			notes := append(claimNotes(c, p), others.clashes(c, p)...)
			t.row(c.Name, c.Node, c.Service, strings.Join(p.Names(), ","), host, p.Range, target, strings.Join(notes, "; "), status)
		}
	}
}

func claimNotes(c api.Claim, p api.Port) (notes []string) {
	note := func(applies bool, text string) {
		if applies {
			notes = append(notes, text)
		}
	}
	note(!c.IsReady(), "not ready")
	note(c.Observed(), "observed from "+string(c.ManagedBy))
	note(p.HostPort != 0 && p.Range == "" && (c.Status == nil || c.Status.Cause != api.CauseKept), "in no range, so not filtered")
	note(p.HostAddress.IsValid(), "at "+p.HostAddress.String())
	note(len(p.Allow) > 0, "open to "+api.Audience(p.Allow))
	note(p.Sticky, "sticky")
	note(c.Shut(p), "behind the sidecar")
	note(len(c.Overlaps) > 0, "overlaps "+strings.Join(c.Overlaps, ","))
	note(c.TTL != 0, "expires in "+api.Duration(max(0, time.Until(c.Expires)).Round(time.Second)).String())
	return notes
}

func claimsAddCommand() *cobra.Command {
	var claim api.Claim
	var specs []string
	cmd := &cobra.Command{
		Use:   "add NAME --port SPEC...",
		Short: "Claim ports until they are released",
		Long: `Claim ports until they are released. Repeating a claim gives the same ports,
and replaces its target address, readiness and labels.

SPEC is NAME[,key=value...], with the keys range, protocol (tcp, udp, tcp+udp),
host (a fixed number), target, count (a block), alias, allow (the port's own
sources; repeatable), expose and sticky.`,
		Example: `  berth claims add arena-1 --port game,range=game,protocol=udp --port debug,range=tools
  berth claims add web-1 --node edge-1 --service web --port http,target=80 --target-address 10.244.0.3`,
		Args: cobra.ExactArgs(1),
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&specs, "port", nil, "a port, as a `SPEC`; repeatable")
	flags.StringVar(&claim.Node, "node", "", "`NODE` to claim on (default: the local agent's, else the server's own)")
	flags.StringVar(&claim.Service, "service", "", "`SERVICE` to publish the ports under")
	targets := flags.StringSlice("target-address", nil, "`IP` to forward the ports to; give one of each family for dual stack")
	flags.Var((*labelsFlag)(&claim.Labels), "label", "label of the claim; repeatable")
	durationVar(flags, (*time.Duration)(&claim.TTL), "ttl", 0, "free the claim unless it is repeated within this time")
	claim.Ready = flags.Bool("ready", true, "publish the claim's ports")
	patient := flags.Bool("keep-trying", false, "wait for as long as the servers are away, or do not know the node or the token")
	_ = cmd.MarkFlagRequired("port") // the flag exists
	out := output{addChoice(cmd, "output", "o", "output format; env is the variables that berth run would set", "table", "json", "env")}
	conn, change := addConnection(cmd), addChange(cmd)
	conn.completeFlag(cmd, "node", nodeNames())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		claim.Name = args[0]
		for _, spec := range specs {
			p, err := api.ParsePort(spec)
			if err != nil {
				return usagef("--port: %v", err)
			}
			claim.Ports = append(claim.Ports, p)
		}
		for _, text := range *targets {
			address, err := netip.ParseAddr(text)
			if err != nil {
				return usagef("--target-address %q is not an IP address", text)
			}
			claim.TargetAddresses = append(claim.TargetAddresses, address)
		}
		try := conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
			return makeClaim(cmd, berth, claim, change, out)
		})
		if *patient {
			return keepTrying(cmd, func() error { return try(cmd, args) })
		}
		return try(cmd, args)
	}
	return cmd
}

// nodeNotFound is a failure to tell which node this host is.
type nodeNotFound struct{ error }

func (e nodeNotFound) Unwrap() error { return e.error }

// keepTrying repeats a claim until the servers have decided it. Each try reads
// its settings anew, since at boot the units that they come from start late too.
func keepTrying(cmd *cobra.Command, try func() error) error {
	// Servers that have lost their data know neither the node nor the token, until those are made again.
	passing := []api.Code{api.CodeUnavailable, api.CodeOutcomeUnknown, api.CodeNodeUnknown, api.CodeUnauthenticated}
	for said := ""; ; {
		err := try()
		if _, noNode := errors.AsType[nodeNotFound](err); !noNode && !slices.Contains(passing, api.CodeOf(err)) {
			return err
		}
		if err.Error() != said {
			said = err.Error()
			cmd.PrintErrln("waiting:", said)
		}
		if !wait.For(cmd.Context(), 2*time.Second) {
			return err
		}
	}
}

func makeClaim(cmd *cobra.Command, berth *client.Client, claim api.Claim, change *changeFlags, out output) (err error) {
	if claim.Node, err = defaultNode(cmd.Context(), berth, claim.Node); err != nil {
		return nodeNotFound{err}
	}
	granted, err := berth.PutClaim(cmd.Context(), claim)
	if err != nil {
		return err
	}
	waitErr := change.until(berth, api.Wait{Claim: granted.Name})
	if change.dryRun {
		if err := predictOpen(cmd.Context(), berth, granted, change); err != nil {
			return err
		}
	} else if now, err := berth.Claim(cmd.Context(), granted.Name); err == nil && now.UID == granted.UID {
		granted = now // only a GET has the status; the ports must be printed even if it fails
	}
	if out.format.value == "env" {
		if status := granted.Status; status != nil && status.Firewall == api.Unguarded && waitErr == nil {
			cmd.PrintErrln("warning: the claim is unguarded:", printable(status.Reason))
		}
		return cmp.Or(printClaimEnv(cmd, berth, granted), waitErr)
	}
	one := []api.Claim{granted}
	return cmp.Or(out.print(cmd, granted, func(t *table) { claimTable(t, one, overlappingWith(cmd.Context(), berth, one)) }), waitErr)
}

// predictOpen says to whom each of a claim's ports would be open.
func predictOpen(ctx context.Context, berth *client.Client, c api.Claim, change *changeFlags) error {
	ranges, err := berth.Ranges(ctx)
	if err != nil {
		return err
	}
	for _, p := range c.Ports {
		if p.HostPort != 0 {
			change.predict("%s/%s on %s would be open to %s", p.Span(), p.Protocol, c.Node, audienceOf(ranges, p))
		}
	}
	return nil
}

func audienceOf(ranges ports.Ranges, p api.Port) string {
	if r, ok := ranges.Named(p.Range); ok {
		return api.Audience(ports.Admitted(p, r))
	}
	return "anyone (in no range, so not filtered)"
}

func printClaimEnv(cmd *cobra.Command, berth *client.Client, c api.Claim) error {
	node, err := berth.Node(cmd.Context(), c.Node)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), strings.Join(runner.ClaimEnv(c, node), "\n"))
	return err
}

func claimsRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "remove CLAIM...", Short: "Release claims, and close their ports", Example: "  berth claims remove arena-1"}
	uid := cmd.Flags().String("uid", "", "release the claim only if it still has this `UID`")
	change := addChange(cmd)
	names := namesOf(func(berth *client.Client, ctx context.Context) ([]api.Claim, error) {
		return berth.Claims(ctx, api.ClaimFilter{})
	},
		func(c api.Claim) string { return c.Name })
	conn := addConnection(cmd)
	closing := map[string][]string{} // the ranges of the released ports, by node
	goneAlready := false
	forEachName(cmd, conn, names, func(ctx context.Context, berth *client.Client, name string) (string, error) {
		claim, err := berth.Claim(ctx, name)
		switch {
		case api.CodeOf(err) == api.CodeNotFound:
			goneAlready = true
			// With a uid, the release also holds if the claim is only lost, and is reported later.
			return fmt.Sprintf("there is no claim %s; nothing to release", name), berth.Release(ctx, name, *uid)
		case err != nil:
			return "", err
		case *uid != "" && *uid != claim.UID:
			goneAlready = true
			return fmt.Sprintf("claim %s has another uid now; nothing to release", name), nil
		}
		for _, p := range claim.Ports {
			closing[claim.Node] = append(closing[claim.Node], p.Range)
		}
		done := change.verb("released ", "release ") + name
		if change.dryRun && len(claim.Targets()) > 0 {
			done += fmt.Sprintf("\n  its ports at %v are then no longer forwarded, nor filtered", claim.Targets())
		}
		return done, berth.Release(ctx, name, claim.UID)
	})
	// Every claim is released before any node is waited for.
	cmd.PostRunE = conn.withClient(func(_ *cobra.Command, berth *client.Client, _ []string) error {
		var lagging []error
		for _, node := range slices.Sorted(maps.Keys(closing)) {
			ranges := slices.Compact(slices.Sorted(slices.Values(closing[node])))
			ranges = slices.DeleteFunc(ranges, func(name string) bool { return name == "" }) // of a port in no range
			lagging = append(lagging, change.until(berth, api.Wait{Node: node, Ranges: ranges}))
		}
		if goneAlready {
			// Its port may still be open, and nothing says on which node.
			lagging = append(lagging, change.until(berth, api.Wait{UntilSettled: true}))
		}
		return errors.Join(lagging...)
	})
	return cmd
}
