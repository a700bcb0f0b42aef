package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/runner"
)

// runFlags are the flags of "berth run".
type runFlags struct {
	connection          *connection
	logging             logging
	stopping            *stopFlags
	sidecar             *sidecarFlags
	name, service, node string
	from, workload      string
	ports, checks       []string
	labels, vars        labelsFlag
	varFiles            []string
	ttl                 time.Duration
	unguarded           bool
}

func runCommand() *cobra.Command {
	f := &runFlags{}
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARGUMENT...]",
		Short: "Claim ports, run a program on them, and release them",
		Long: `Run claims ports, runs a program that binds them, and releases them when it ends.
It refuses to start one whose ports' sources are not enforced, unless its node
runs with --firewall=false.

The program finds each number in BERTH_PORT_<NAME>, where others reach it in
BERTH_ADDR_<NAME>, and the first port in PORT. ${BERTH_...} in its arguments is
expanded without a shell. Signals and the exit status are passed on; before a
signal to stop, the endpoints are withdrawn.

With --sidecar, a proxy takes mutual TLS on a port of its own and passes it to
the program's first port, and offers each --upstream at BERTH_UPSTREAM_<SERVICE>.`,
		Example: `  berth run --port game,range=game,protocol=udp -- ./arena
  berth run --service web --port http --check http,path=/ -- python3 -m http.server '${BERTH_PORT_HTTP}'
  berth run --from gameserver.yaml -- ./arena
  berth run --service dashboard --port http --sidecar --sidecar-port 21111 --upstream counting:5000 -- ./dashboard`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 || args[0] == "" {
				return errors.New("name the program to run, after --")
			}
			return nil
		},
		RunE: f.run,
	}
	f.connection, f.logging, f.stopping = addConnection(cmd), addLogging(cmd), addStopFlags(cmd)
	f.sidecar = addSidecarFlags(cmd)
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.StringVar(&f.name, "name", "", "`NAME` of the claim, which gets its numbers back on a restart (default: the service's, with a random ending)")
	flags.StringVar(&f.service, "service", "", "`NAME` to publish the ports under (default: the manifest's, else --name, else the program's)")
	flags.StringVar(&f.node, "node", "", "`NAME` of this host's node (default: the local agent's, else that of berth up)")
	flags.StringArrayVar(&f.ports, "port", nil, "a port, as `NAME[,key=value...]` with range, protocol, host, count, alias and expose; repeatable")
	flags.StringArrayVar(&f.checks, "check", nil, "publish only while this passes: `tcp|http[,key=value...]` with port, path, interval and timeout; repeatable")
	flags.Var(&f.labels, "label", "a label of the claim; repeatable")
	flags.StringVar(&f.from, "from", "", "take the ports from this Agones, Kubernetes, Nomad or Marathon manifest `FILE`")
	flags.StringVar(&f.workload, "workload", "", "`NAME` of the workload in --from, if it has several")
	flags.Var(&f.vars, "var", "a variable of the Nomad job in --from; repeatable")
	flags.StringArrayVar(&f.varFiles, "var-file", nil, "`FILE` of variables for the Nomad job in --from; repeatable")
	durationVar(flags, &f.ttl, "ttl", 0, "have the servers free the claim once it has not been renewed for this long")
	flags.BoolVar(&f.unguarded, "unguarded", false, "start the program even though its ports' sources are not enforced")
	return cmd
}

func (f *runFlags) run(cmd *cobra.Command, args []string) error {
	ports, err := f.ownPorts()
	if err != nil {
		return usageError{err}
	}
	if local, ok := agent.ReadLocal(); ok && f.connection.Server == "" && os.Getenv("BERTH_SERVER") == "" && !f.connection.hasUnitsAgent(cmd.Context()) {
		f.connection.Server = strings.Join(local.Servers, ",")
		f.connection.CAFile = cmp.Or(f.connection.CAFile, os.Getenv("BERTH_CA_FILE"), local.CAFile)
	}
	berth, err := f.connection.client()
	if err != nil {
		return err
	}
	defer berth.Close()
	r, err := f.stopping.runner(berth, f.logging.logger(cmd))
	if err != nil {
		return err
	}
	r.Unguarded = f.unguarded
	spec, err := f.spec(cmd.Context(), r, ports, args)
	if err != nil {
		return err
	}
	if spec.Claim.Node, err = defaultNode(cmd.Context(), berth, f.node); err != nil {
		return err
	}
	if err := f.sidecar.attach(&spec, f.connection, berth, r.Log); err != nil {
		return err
	}
	status, err := r.Run(cmd.Context(), spec)
	if notStarted, ok := errors.AsType[runner.StartError](err); ok {
		cmd.PrintErrln("berth:", err)
		return exitStatus(notStarted.Status())
	}
	if err == nil && status != 0 {
		return exitStatus(status)
	}
	return err
}

// ownPorts reads the ports that the flags give.
func (f *runFlags) ownPorts() (ports []api.Port, err error) {
	switch {
	case f.from == "" && len(f.ports) == 0:
		return nil, errors.New("ask for at least one port, with --port NAME or --from FILE")
	case f.from == "" && (f.workload != "" || len(f.vars)+len(f.varFiles) > 0):
		return nil, errors.New("--workload, --var and --var-file go with --from")
	}
	for _, text := range f.ports {
		p, err := api.ParsePort(text)
		if err = cmp.Or(err, runner.CheckPort(p)); err != nil {
			return nil, err
		}
		ports = append(ports, p)
	}
	return ports, nil
}

// spec lays the flags over the manifest, if there is one.
func (f *runFlags) spec(ctx context.Context, r *runner.Runner, ports []api.Port, command []string) (spec runner.Spec, err error) {
	spec.Claim.Labels = api.Labels{}
	if f.from != "" {
		if spec, err = f.manifestSpec(ctx, r.Client, r.Log); err != nil {
			return spec, err
		}
	}
	c := &spec.Claim
	maps.Copy(c.Labels, f.labels)
	c.Service = cmp.Or(f.service, c.Service, f.name, runner.ServiceFor(command[0]))
	c.Name = cmp.Or(f.name, fmt.Sprintf("%.240s-%s", c.Service, strings.ToLower(rand.Text()[:8])))
	c.Ports, c.TTL = append(c.Ports, ports...), api.Duration(f.ttl)
	for _, text := range f.checks {
		check, err := runner.ParseCheck(text, c.Ports)
		if err != nil {
			return spec, usageError{err}
		}
		spec.Checks = append(spec.Checks, check)
	}
	spec.Command = command
	return spec, f.sidecar.apply(&spec)
}

func (f *runFlags) manifestSpec(ctx context.Context, berth *client.Client, log *slog.Logger) (runner.Spec, error) {
	set, err := manifest.Load(f.from, manifest.Options{Vars: f.vars, VarFiles: f.varFiles, Environ: os.Environ()})
	if err != nil {
		return runner.Spec{}, err
	}
	w, err := set.Pick(f.workload)
	if err != nil {
		return runner.Spec{}, fmt.Errorf("%s: %w", f.from, err)
	}
	ranges, err := berth.Ranges(ctx)
	if err != nil {
		return runner.Spec{}, err
	}
	return runner.FromManifest(w, ranges, log)
}

// defaultNode returns the node that was given, else the local agent's unless
// that is of another cluster, else the server's own.
func defaultNode(ctx context.Context, berth *client.Client, given string) (string, error) {
	if given != "" {
		return given, nil
	}
	local, _ := agent.ReadLocal()
	if sharesServer(berth, local) {
		return local.Node, nil
	}
	info, err := berth.Info(ctx)
	if err != nil {
		return "", err
	}
	if local.Node != "" {
		// The agent may know the same cluster by other addresses.
		if _, err := berth.Node(ctx, local.Node); err == nil {
			return local.Node, nil
		}
	}
	if info.Node == "" {
		err = usagef("no agent of this cluster runs on this host, and the server has no node of its own; start berth agent, or give --node")
	}
	return info.Node, err
}

func sharesServer(berth *client.Client, local agent.Local) bool {
	return slices.ContainsFunc(berth.Servers(), func(server string) bool { return slices.Contains(local.Servers, server) })
}
