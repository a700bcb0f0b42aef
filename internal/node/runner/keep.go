package runner

import (
	"context"
	"time"

	"github.com/berth/berth/internal/wait"
)

// A program that dies is started again after a pause that doubles between
// these. One that has run for the longest pause starts over at the shortest.
const (
	shortestPause = 250 * time.Millisecond
	longestPause  = 30 * time.Second
)

// keepRunning attends a program and restarts it, until ctx ends. P is nil if its first start failed.
func (g *Group) keepRunning(ctx context.Context, in *instance, p *piped) {
	pause := shortestPause
	for {
		if p != nil {
			began := time.Now()
			g.records.started(in.Claim.Name, began)
			status := g.attend(ctx, in, p)
			if ctx.Err() != nil {
				return
			}
			g.records.ended(in.Claim.Name, status, time.Now())
			if time.Since(began) > longestPause {
				pause = shortestPause
			}
			in.log.Warn("the program ended; restarting it on the same ports", "status", status, "in", pause)
		} else if in.lease != nil {
			in.lease.setReady(false) // a claim without checks begins as ready
		}
		if !wait.For(ctx, pause) {
			return
		}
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
	if err := r.awaitEnforced(ctx, in, r.enforceBy()); err != nil {
		if ctx.Err() == nil { // after a halt, Stop decides whether the claim is kept
			in.close()
		}
		return nil, err
	}
	if err := r.prepareAgain(ctx, in); err != nil {
		return nil, err
	}
	return lines.start(in)
}

// attend waits until the program ends, or stops it when ctx does.
func (r *Runner) attend(ctx context.Context, in *instance, p *piped) (status int) {
	withdraw := in.publish()
	wait.Until(ctx, p.exited)
	withdraw()
	select {
	case <-p.exited:
	case <-time.After(r.Drain):
	}
	status = p.finish(false, r.StopTimeout)
	select {
	case <-p.copied:
	case <-time.After(time.Second): // a daemon that it started still has the pipe
	}
	return status
}
