package runner

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/berth/berth/internal/wait"
)

// A program that dies is started again after a pause that doubles between
// these. One that has run for the longest pause starts over at the shortest.
const (
	shortestPause = 250 * time.Millisecond
	longestPause  = 30 * time.Second
)

// keepRunning attends a program and restarts it, until ctx ends. P is nil if its
// first start failed. It returns the program if that is detached, and not stopped.
func (g *Group) keepRunning(ctx context.Context, in *instance, p *piped) *piped {
	pause, reconnected := shortestPause, g.Agent.Reconnected()
	for {
		if p != nil {
			began := g.records.started(in.Claim.Name, time.Now())
			if in.attend(ctx, p); errors.Is(context.Cause(ctx), errDetached) {
				return p
			}
			status := g.end(in, p)
			reconnected = g.Agent.Reconnected()
			if ctx.Err() != nil {
				return nil
			}
			g.records.ended(in.Claim.Name, status, time.Now())
			if time.Since(began) > longestPause {
				pause = shortestPause
			}
			if !in.lease.isDisplaced() {
				in.log.Warn("the program ended; restarting it on the same ports", "status", status, "in", pause)
			}
		} else if in.lease != nil {
			in.lease.setReady(false) // a claim without checks begins as ready
		}
		select {
		case <-time.After(pause):
		case <-reconnected: // the last try may have failed for want of the servers
		case <-ctx.Done():
			return nil
		}
		reconnected = g.Agent.Reconnected()
		pause = min(2*pause, longestPause)
		var err error
		if p, err = g.restart(ctx, in, g.lines); err != nil && ctx.Err() == nil {
			g.records.failed(in.Claim.Name, err)
			in.log.Error("cannot restart the program; trying again", "error", err, "in", pause)
		}
	}
}

// restart claims the ports if they are not held, and checks all that a first start does.
func (r *Runner) restart(ctx context.Context, in *instance, lines *console) (*piped, error) {
	if in.lease == nil || in.lease.lost() {
		in.close()
		in.Claim.Ready = new(false) // or each try that is refused would publish it for a moment
		if err := r.claim(ctx, in); err != nil {
			in.close()
			return nil, err
		}
		in.log.Info("claimed again", "ports", describe(in.granted.Ports))
	}
	if err := r.accompanyHeld(ctx, in); err != nil {
		return nil, err
	}
	if err := r.awaitEnforced(ctx, in, r.enforceBy()); err != nil {
		in.refused(ctx)
		return nil, err
	}
	if err := r.prepareAgain(ctx, in); err != nil {
		return nil, err
	}
	return lines.start(in)
}

// refused gives up the claim of a program that may not start. A host of a cluster keeps
// it, since it might not get it back. After a halt, Stop decides whether it is kept.
func (in *instance) refused(ctx context.Context) {
	if ctx.Err() == nil && in.lease.Holdings == nil {
		in.close()
	}
}

// attend has the claim follow the checks until the program or ctx ends, or the program
// must move. It starts the companions of a program that was running before them.
func (in *instance) attend(ctx context.Context, p *piped) {
	defer in.followChecks()()
	ctx, cancel := context.WithCancel(ctx)
	var starting sync.WaitGroup
	starting.Go(func() {
		for err := in.accompany(ctx); err != nil && ctx.Err() == nil; err = in.accompany(ctx) {
			in.log.Error("the program runs without its sidecar; trying again", "error", err)
			wait.For(ctx, time.Second)
		}
	})
	select {
	case <-p.exited:
	case <-in.lease.displaced:
	case <-ctx.Done():
	}
	cancel()
	starting.Wait()
}

// end withdraws a program's endpoints, and stops what is left of it.
func (r *Runner) end(in *instance, p *piped) int {
	in.lease.withdraw()
	select {
	case <-p.exited:
	case <-time.After(r.Drain):
	}
	return p.stop(r.StopTimeout)
}

// stop ends what is left of a program, and returns its status once its last lines are copied.
func (p *piped) stop(timeout time.Duration) int {
	status := p.finish(false, timeout)
	select {
	case <-p.copied:
	case <-time.After(time.Second): // a daemon that it started still has the pipe
	}
	return status
}
