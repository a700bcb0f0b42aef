// Package runner runs programs on claimed ports: it claims, starts the program
// with its numbers, says when it is ready, and releases when it has ended.
package runner

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/discovery/traefik"
	"github.com/berth/berth/internal/node/agent"
)

// Runner holds what all the programs of one command share.
type Runner struct {
	Client *client.Client
	Log    *slog.Logger
	// Environ is the environment that programs inherit, less Berth's token.
	Environ []string
	// Drain is the time between withdrawing a program's endpoints and telling
	// it to stop, for proxies that learn of it late.
	Drain time.Duration
	// StopTimeout is how long processes get between SIGTERM and SIGKILL.
	StopTimeout time.Duration
	// FirewallOff says that the user has been told that no port is enforced.
	FirewallOff bool
	// Unguarded starts a program even if its ports' sources are not enforced.
	Unguarded bool

	// Agent and Holdings are set on a host of a cluster. Its programs then start
	// on the claims that it holds, whether or not the servers answer.
	Agent    *agent.Window
	Holdings *Holdings

	// patience replaces enforceWithin, if it is set.
	patience time.Duration
}

// Spec is one copy of a program.
type Spec struct {
	// Claim is the request. The runner sets its Process, Avoid and Ready.
	Claim api.Claim
	// Command and the values of Env may hold ${BERTH_...}.
	Command []string
	Env     map[string]string
	Dir     string
	Checks  []config.Check
	// User is nil for a program that runs as Berth does.
	User *User
	// NomadEnv adds the variables in which Nomad gives a task its ports.
	NomadEnv bool
	// Companions start in order after the claim and before the program. They
	// outlast its restarts, and stop in reverse order before the release.
	Companions []Companion
}

// Companion starts something that runs beside a program, such as a sidecar,
// and returns variables for the program, as NAME=value. Ctx covers only the start.
type Companion func(ctx context.Context, claim api.Claim, node api.Node) (env []string, stop func(), err error)

// instance is a Spec that holds its claim and is ready to be started.
type instance struct {
	Spec
	// asked is the claim as the Spec first had it.
	asked api.Claim
	log   *slog.Logger
	node  api.Node
	lease *lease
	// granted is the claim as the program knows it.
	granted api.Claim
	// offered are the companions' variables.
	offered, env, args []string
	stops              []func()
	// sockets are those that socket activation passed to this process.
	sockets []*os.File
	// started is set once a program has run on the claim's ports.
	started bool
}

// request returns the claim as it is first asked for.
func (s Spec) request() (api.Claim, error) {
	s.Claim.Ready = new(len(s.Checks)+len(s.Companions) == 0)
	return s.Claim.Normalize()
}

// newInstance holds nothing yet. Its dynamic ports will keep clear of the spoken ones.
func (r *Runner) newInstance(ctx context.Context, spec Spec, spoken []api.Port) (*instance, error) {
	in := &instance{Spec: spec, asked: spec.Claim, log: r.Log.With("claim", spec.Claim.Name)}
	var err error
	if in.Claim, err = spec.request(); err != nil {
		return nil, err
	}
	in.Claim.Avoid = keepClear(in.Claim, spoken)
	if in.node, err = r.Node(ctx, in.Claim.Node); api.CodeOf(err) == api.CodeNotFound {
		return nil, api.Errorf(api.CodeNodeUnknown, "node %q is not registered; start berth agent on this host, or choose one from: berth nodes", in.Claim.Node)
	} else if err != nil {
		return nil, err
	}
	return in, nil
}

// open claims the ports and prepares the command. After an error nothing is held.
func (r *Runner) open(ctx context.Context, in *instance) error {
	if err := r.claim(ctx, in); err != nil {
		in.close()
		return err
	}
	for _, problem := range traefik.Check(in.granted) {
		in.log.Warn("Traefik labels need attention", "problem", problem)
	}
	return nil
}

// claim gets the ports, starts the companions and works out the command.
func (r *Runner) claim(ctx context.Context, in *instance) (err error) {
	listenerLog := in.log
	if len(in.sockets) > 0 { // they are the listeners that it would warn of
		listenerLog = slog.New(slog.DiscardHandler)
	}
	if err := r.mayAsk(); err != nil {
		return err
	}
	if err := r.releaseUnused(ctx, in.Claim.Name); err != nil {
		return err
	}
	if in.granted, err = acquire(ctx, r.Client, in.Claim, listenerLog); err != nil {
		return err
	}
	in.lease = r.keep(in, false)
	if err := in.accompany(ctx); err != nil {
		return err
	}
	return r.prepare(in)
}

// accompany starts the companions that do not run.
func (in *instance) accompany(ctx context.Context) error {
	for _, start := range in.Companions[len(in.stops):] {
		env, stop, err := start(ctx, in.granted, in.node)
		if err != nil {
			return err
		}
		in.offered, in.stops = append(in.offered, env...), append(in.stops, stop)
	}
	return nil
}

// prepare works out the program's environment and arguments.
func (r *Runner) prepare(in *instance) (err error) {
	if in.User, err = in.User.resolve(); err != nil {
		return err
	}
	in.env = append(in.User.environment(inherited(r.Environ)), ClaimEnv(in.granted, in.node)...)
	if in.NomadEnv {
		in.env = append(in.env, nomadEnv(in.granted, in.node)...)
	}
	in.env = append(in.env, in.offered...)
	known := in.env
	for _, name := range slices.Sorted(maps.Keys(in.Env)) {
		value, err := expand(in.Env[name], known)
		if err != nil {
			return fmt.Errorf("env %s: %w", name, err)
		}
		in.env = append(in.env, name+"="+value)
	}
	in.args = make([]string, len(in.Command))
	for i, arg := range in.Command {
		if in.args[i], err = expand(arg, in.env); err != nil {
			return err
		}
	}
	return nil
}

// prepareAgain is prepare for a later start, at which the node may have another address.
func (r *Runner) prepareAgain(ctx context.Context, in *instance) error {
	node, err := r.Node(ctx, in.Claim.Node)
	if err != nil {
		return err
	}
	in.node = node
	return r.prepare(in)
}

// Check finds a ${BERTH_...} that would not be set, whichever numbers the claim gets.
func (r *Runner) Check(spec Spec, node api.Node) error {
	sample, err := spec.Claim.Normalize()
	if err != nil {
		return err
	}
	for i, p := range sample.Ports {
		if p.Policy == api.PolicyDynamic {
			sample.Ports[i].HostPort = 1
		}
	}
	return r.prepare(&instance{Spec: spec, granted: sample, node: node})
}

func (in *instance) command() *exec.Cmd {
	cmd := exec.Command(in.args[0], in.args[1:]...)
	cmd.Env, cmd.Dir = in.env, in.Dir
	return cmd
}

// close stops the companions and releases the claim. It may be called again.
func (in *instance) close() {
	for _, stop := range slices.Backward(in.stops) {
		stop()
	}
	if in.started && len(in.sockets) == 0 {
		in.reportSurvivors()
	}
	if in.lease != nil {
		in.lease.release()
	}
	in.stops, in.offered, in.lease, in.started = nil, nil, nil, false
}

// publish has the claim follow the checks, until the returned function is
// called. That withdraws the endpoints, and waits a moment for the servers to
// confirm it.
func (in *instance) publish() (withdraw func()) {
	stop := in.followChecks()
	return func() {
		stop()
		in.lease.withdraw()
	}
}

// followChecks is publish, but leaves the claim as it is at the stop.
func (in *instance) followChecks() (stop func()) {
	in.started = true
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		in.watchChecks(ctx)
	}()
	return func() {
		cancel()
		<-done
	}
}
