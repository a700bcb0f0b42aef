package cli

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/verify"
)

// verifyFlags holds the flags of berth verify.
type verifyFlags struct {
	from                     string
	addresses, nodes, ranges []string
	print                    bool
	timeout                  time.Duration
	options                  verify.Options
	out                      output
}

func verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify (--from IP | FILE)",
		Short: "Compare real connections from this machine with what it should find",
		Long: `Verify makes TCP connections to the ports of Berth's ranges on Berth's nodes,
and compares each with what the rules should do with that source. It exits 1 on
a difference, or if it could test nothing. UDP is never tested.

For a machine that has no token, write the expectations with --print, and give
that FILE there; - is standard input.`,
		Example: `  berth verify --from 203.0.113.9
  berth verify --from 2001:db8::7 --node edge-1 --address edge-1=2001:db8:1::1
  berth verify --from 203.0.113.9 --print > outside.json
  berth verify outside.json`,
		Args: cobra.MaximumNArgs(1),
	}
	f, conn, flags := &verifyFlags{out: addOutput(cmd)}, addConnection(cmd), cmd.Flags()
	flags.StringVar(&f.from, "from", "", "this machine's `IP` as the nodes see it, after any NAT")
	flags.StringSliceVar(&f.addresses, "address", nil, "dial a node here, as `NODE=IP`; repeatable (default its public address for a public source, else its own)")
	flags.StringSliceVar(&f.nodes, "node", nil, "only the node with this `NAME`; repeatable")
	flags.StringSliceVar(&f.ranges, "range", nil, "only the range with this `NAME`; repeatable")
	flags.BoolVar(&f.print, "print", false, "write the expectations, and dial nothing")
	flags.IntVar(&f.options.Rate, "rate", 200, "the most connections a second")
	flags.IntVar(&f.options.Sample, "sample", 1024, "the most ports to dial of one block, or of a range's unclaimed ports, on a node; 0 for all")
	durationVar(flags, &f.timeout, "timeout", 2*time.Second, "how long without an answer counts as dropped")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if f.options.Rate < 1 || f.options.Rate > verify.MaxRate || f.options.Sample < 0 || f.timeout <= 0 {
			return usagef("--rate must be from 1 to %d, --sample at least 0, and --timeout above zero", verify.MaxRate)
		}
		if len(args) == 1 {
			return f.fromFile(cmd, args[0])
		}
		return conn.withClient(f.fromServers)(cmd, args)
	}
	return cmd
}

func (f *verifyFlags) scope() (scope verify.Scope, err error) {
	if f.from == "" {
		return scope, usagef("give --from with this machine's address as the nodes see it, or a file that --print wrote")
	}
	scope = verify.Scope{Nodes: f.nodes, Ranges: f.ranges, Addresses: map[string][]netip.Addr{}}
	scope.From, err = verify.ParseAddress(f.from)
	if err != nil {
		return scope, usagef("--from: %w", err)
	}
	for _, pair := range f.addresses {
		node, text, isPair := strings.Cut(pair, "=")
		address, err := verify.ParseAddress(text)
		switch {
		case !isPair:
			return scope, usagef("--address %q is not NODE=IP", pair)
		case err != nil:
			return scope, usagef("--address %s: %w", node, err)
		case address.Is4() != scope.From.Is4():
			return scope, usagef("--address %s is not of the IP family of --from; verify each family in a run of its own", pair)
		case !slices.Contains(scope.Addresses[node], address):
			scope.Addresses[node] = append(scope.Addresses[node], address)
		}
	}
	return scope, nil
}

func (f *verifyFlags) fromServers(cmd *cobra.Command, berth *client.Client, _ []string) error {
	scope, err := f.scope()
	if err != nil {
		return err
	}
	expect := func(ctx context.Context) (verify.Expectations, error) { return verify.Expect(ctx, berth, scope) }
	var e verify.Expectations
	err = withProgress(cmd.ErrOrStderr(), "reading the nodes' claims", func(func(string)) (err error) {
		e, err = expect(cmd.Context())
		return err
	})
	if err != nil {
		return err
	}
	if f.print {
		return printJSON(cmd.OutOrStdout(), e)
	}
	f.options.Again = expect
	return f.dial(cmd, e)
}

func (f *verifyFlags) fromFile(cmd *cobra.Command, name string) error {
	for _, flag := range []string{"from", "address", "node", "range", "print"} {
		if cmd.Flags().Changed(flag) {
			return usagef("the file says what to dial, and from where; give --%s when you write it", flag)
		}
	}
	input := cmd.InOrStdin()
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		input = file
	}
	e, err := verify.Read(name, input)
	if err != nil {
		return err
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "The expectations are from %s. A claim made or released since then shows as a difference.\n", e.Made.UTC().Format(time.RFC3339))
	return f.dial(cmd, e)
}

func (f *verifyFlags) dial(cmd *cobra.Command, e verify.Expectations) error {
	machine, err := verify.ThisMachine(e.From, f.timeout)
	if err != nil {
		return err
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	var report verify.Report
	err = withProgress(cmd.ErrOrStderr(), "dialling", func(tell func(string)) (err error) {
		f.options.Progress = func(done, total int) { tell(fmt.Sprintf("%d of %d ports", done, total)) }
		report, err = verify.Run(ctx, e, machine, f.options)
		return err
	})
	if err != nil {
		return err
	}
	if !f.out.isJSON() {
		printVerified(cmd.OutOrStdout(), report)
	} else if err := printJSON(cmd.OutOrStdout(), report); err != nil {
		return err
	}
	return report.Err()
}
