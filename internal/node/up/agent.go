package up

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/berth/berth/internal/node/agent"
)

type runningAgent struct {
	// ready is false if the servers had not answered at the start, and the saved rules are in force.
	ready bool
	// failed gets the error of an agent that has ended by itself.
	failed <-chan error
	stop   func()
}

// startAgent returns once the agent's rules are in force. One with a window waits
// only briefly for the servers, if it has saved rules. Ctx bounds only that wait:
// the agent must outlast the workloads.
func startAgent(ctx context.Context, cfg agent.Config) (a *runningAgent, err error) {
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	ready, guarding, failed, refused := make(chan struct{}), make(chan struct{}), make(chan error, 1), make(chan error, 1)
	cfg.Ready, cfg.Guarding = func() { close(ready) }, func() { close(guarding) }
	cfg.Refused = func(err error) {
		select {
		case refused <- err:
		default: // once the agent is ready, the log and the node's status tell
		}
	}
	var ended sync.WaitGroup
	ended.Go(func() { failed <- agent.Run(running, cfg) })
	a = &runningAgent{failed: failed, stop: func() {
		cancel()
		ended.Wait()
	}}
	var impatient <-chan time.Time
	for unguarded := guarding; err == nil; {
		select {
		case <-ready:
			a.ready = true
			return a, nil
		case <-unguarded:
			if unguarded = nil; cfg.Window != nil {
				impatient = time.Tick(serversWithin)
			}
		case <-impatient:
			if cfg.Window.Knows() {
				return a, nil
			}
		case err = <-failed:
		case err = <-refused:
			err = cannotEnforce(fmt.Errorf("the kernel keeps refusing the firewall rules: %w", err))
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	a.stop()
	return nil, err
}
