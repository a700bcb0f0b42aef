package cli

import (
	"context"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// nodeFacts is all that decides a node's rules.
type nodeFacts struct {
	Node   api.Node
	Ranges []api.Range
	Claims []api.Claim
}

func nodeView(ctx context.Context, berth *client.Client, name string) (f nodeFacts, err error) {
	if f.Node, err = berth.Node(ctx, name); err != nil {
		return f, err
	}
	if f.Ranges, err = berth.Ranges(ctx); err != nil {
		return f, err
	}
	f.Claims, err = berth.Claims(ctx, api.ClaimFilter{Node: name})
	return f, err
}

func explainCommand() *cobra.Command {
	var q api.Question
	cmd := &cobra.Command{
		Use:   "explain NODE:PORT[/udp] --from IP",
		Short: "Say who holds a port, and whether a source gets in and why",
		Long: `Explain works out what a node's rules do with a new connection, from the
servers' state and with the code that makes the rules. It sends no packet to
the node. NODE is a node's name or address.`,
		Example: "  berth explain edge-1:7100 --from 10.1.0.7\n  berth explain edge-1:7000/udp --from 2001:db8::7 -o json",
		Args:    cobra.ExactArgs(1),
	}
	cmd.Flags().TextVar(&q.From, "from", netip.Addr{}, "the caller's `IP`")
	cmd.Flags().TextVar(&q.To, "to", netip.Addr{}, "the node's `IP` that is called, if it has several, or a forwarded target's (default: the registered one)")
	cmd.Flags().StringVar(&q.Interface, "interface", "", "the node's interface on which the packet arrives, such as tailscale0, by `NAME`")
	_ = cmd.MarkFlagRequired("from") // the flag exists
	out, conn := addOutput(cmd), addConnection(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, args []string) error {
		if err := parsePlace(args[0], &q); err != nil {
			return err
		}
		e, err := berth.Explain(cmd.Context(), q)
		if err != nil {
			return err
		}
		return out.print(cmd, e, func(t *table) { explanationTable(t, e) })
	})
	return cmd
}

// parsePlace reads NODE:PORT[/PROTOCOL] into the question.
func parsePlace(text string, q *api.Question) (err error) {
	place, protocol, _ := strings.Cut(text, "/")
	colon := strings.LastIndex(place, ":")
	port, portErr := strconv.Atoi(place[colon+1:])
	q.Protocol, err = api.ParseProtocol(protocol)
	if err != nil || q.Protocol == api.TCPUDP || colon < 1 || portErr != nil || port < 1 || port > api.MaxPort {
		return usagef("%q is not NODE:PORT or NODE:PORT/udp", text)
	}
	if !q.From.IsValid() || q.To.IsValid() && q.To.Unmap().Is4() != q.From.Unmap().Is4() {
		return usagef("--from needs an address, of the same family as --to")
	}
	q.Node, q.Port = strings.Trim(place[:colon], "[]"), api.HostPort(port)
	return nil
}

func explanationTable(t *table, e api.Explanation) {
	t.row("Packet:", fmt.Sprintf("%s to %s:%d/%s", e.From, e.Node, e.Port, e.Protocol))
	switch {
	case e.Range == nil:
		t.row("Range:", "none")
	case e.Status.Firewall == api.Enforced:
		t.row("Range:", fmt.Sprintf("%s (%s), open to %s", e.Range.Name, e.Range.Ports, e.Range.Audience()))
	default:
		t.row("Range:", fmt.Sprintf("%s (%s), meant to be open to %s; not enforced", e.Range.Name, e.Range.Ports, e.Range.Audience()))
	}
	if len(e.Holders) == 0 {
		t.row("Holder:", "none")
	}
	for _, h := range e.Holders {
		t.row("Holder:", fmt.Sprintf("claim %s, port %s, made by token %s", h.Claim, h.Port, h.Owner))
	}
	t.row("Verdict:", e.Why)
	t.row("Firewall:", e.Status.Firewall)
	for _, caveat := range e.Caveats {
		t.row("Note:", caveat)
	}
	if e.Fix != "" {
		t.row("To let it in:", e.Fix)
	}
}
