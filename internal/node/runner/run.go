package runner

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/activation"

	"github.com/berth/berth/api"
)

// Run runs one program in the foreground, on this process's standard streams,
// and returns its exit status. It takes over this process's signals meanwhile.
func (r *Runner) Run(ctx context.Context, spec Spec) (int, error) {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(signals)
	opening, opened := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	sockets := activation.Files(false) // first, so that no other child inherits them
	in, err := r.newInstance(opening, spec, spokenFor(spec.Claim))
	if err == nil {
		in.sockets = sockets
		err = r.open(opening, in)
	}
	if err == nil {
		defer in.close()
		err = r.awaitEnforced(opening, in, r.enforceBy())
	}
	opened()
	select {
	case sig := <-signals:
		return 128 + int(sig.(syscall.Signal)), nil
	default:
	}
	if err != nil {
		return 0, err
	}
	in.log.Info("claimed", "node", in.granted.Node, "ports", describe(in.granted.Ports))

	// SIGPIPE is among these so that a closed log does not end the program.
	signal.Notify(signals, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGWINCH, syscall.SIGTSTP, syscall.SIGCONT, syscall.SIGPIPE)
	if !signal.Ignored(syscall.SIGHUP) { // under nohup, the program is to inherit that
		signal.Notify(signals, syscall.SIGHUP)
	}
	cmd := in.command()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	passSockets(cmd, sockets)
	c, err := startChild(cmd, in.User, false)
	if err != nil {
		return 0, err
	}
	withdraw := sync.OnceFunc(in.publish())
	terminated := r.relay(c, signals, withdraw)
	if c.signalAll(0) || len(in.Companions) > 0 {
		withdraw() // the release is not next
	}
	status := c.finish(terminated, r.StopTimeout)
	in.lease.stop() // so that the release is not held up by a withdrawal
	withdraw()
	return status, nil
}

// passSockets hands on the descriptors of socket activation. The program takes
// them only if LISTEN_PID is its own id, which is not known before the fork,
// so a shell sets that and then becomes the program.
func passSockets(cmd *exec.Cmd, sockets []*os.File) {
	if len(sockets) == 0 {
		return
	}
	cmd.ExtraFiles = sockets
	if cmd.Err == nil {
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `export LISTEN_PID=$$; exec "$@"`, "berth"}, cmd.Args...)
	}
}

// relay passes signals on until the program ends, and reports whether SIGTERM
// was among them. The first signal to stop waits for the withdrawal and the drain.
func (r *Runner) relay(c *child, signals <-chan os.Signal, withdraw func()) (terminated bool) {
	var drained <-chan time.Time
	var held syscall.Signal
	stop := func(sig syscall.Signal) {
		c.signalAll(sig)
		drained, terminated = nil, terminated || sig == syscall.SIGTERM
	}
	for {
		select {
		case <-c.exited:
			return terminated
		case <-drained:
			stop(held)
		case received := <-signals:
			switch sig := received.(syscall.Signal); {
			case sig != syscall.SIGINT && sig != syscall.SIGTERM && sig != syscall.SIGQUIT:
				c.pass(sig)
			case held != 0:
				stop(sig)
			default:
				withdraw()
				held, drained = sig, time.After(r.Drain)
			}
		}
	}
}

// pass hands on a signal that does not ask for a stop: a terminal's to the
// whole child, as the terminal would, and others to the program alone.
func (c *child) pass(sig syscall.Signal) {
	switch sig {
	case syscall.SIGPIPE:
	case syscall.SIGTSTP:
		// A session without a terminal ignores SIGTSTP.
		c.signalAll(syscall.SIGSTOP)
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	case syscall.SIGCONT, syscall.SIGWINCH:
		c.signalAll(sig)
	default:
		c.signal(sig)
	}
}

func describe(ports []api.Port) string {
	var parts []string
	for _, p := range ports {
		if p.HostPort != 0 {
			parts = append(parts, fmt.Sprintf("%s=%s/%s", p.Name, p.Span(), p.Protocol))
		}
	}
	return strings.Join(parts, " ")
}
