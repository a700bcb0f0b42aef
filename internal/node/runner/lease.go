package runner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// How long the servers may hold up a program's end.
const (
	withdrawWithin = 2 * time.Second
	releaseWithin  = 5 * time.Second
)

// answerWithin is how long the servers may hold up a group, while others of its programs wait.
const answerWithin = 3 * time.Second

// retryEvery is the pause after an update that failed.
const retryEvery = 250 * time.Millisecond

// lease keeps a claim as it should be: ready or not, and renewed if it has a
// ttl. It works in the background, so absent servers hold nobody up.
type lease struct {
	*Runner
	log  *slog.Logger
	stop context.CancelFunc
	done chan struct{} // closed when the background has ended
	wake chan struct{}
	// doubt asks whether the servers still have the claim.
	doubt chan struct{}
	// displaced is closed if the claim is gone, and its numbers cannot be had again.
	displaced chan struct{}
	// saved is what Holdings has beside the claim.
	saved savedMember

	// Only the background uses renewed, and changes claim.
	renewed time.Time

	mu    sync.Mutex
	claim api.Claim
	ready bool
	// waiting are closed once the servers have the present value of ready.
	waiting []chan struct{}
}

// keep begins the lease of an instance's claim. Unsure says that the servers may have that otherwise.
func (r *Runner) keep(in *instance, unsure bool) *lease {
	ctx, stop := context.WithCancel(context.Background())
	l := &lease{
		Runner: r, log: in.log, stop: stop, done: make(chan struct{}), wake: make(chan struct{}, 1), doubt: make(chan struct{}, 1), displaced: make(chan struct{}),
		saved:   savedMember{Spec: saveSpec(Spec{Claim: in.asked, Checks: in.Checks}), Avoid: in.Claim.Avoid, Node: in.node},
		renewed: time.Now(), ready: in.granted.IsReady(),
	}
	l.note(in.granted)
	if unsure {
		wait.Wake(l.doubt)
	}
	go l.maintain(ctx, unsure)
	return l
}

func (l *lease) note(claim api.Claim) {
	saved := l.saved
	saved.Claim = &claim
	l.Holdings.use(saved)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.claim = claim
}

func (l *lease) current() api.Claim {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.claim
}

// setReady returns a channel that is closed when the servers know.
func (l *lease) setReady(ready bool) <-chan struct{} {
	known := make(chan struct{})
	l.mu.Lock()
	l.ready, l.waiting = ready, append(l.waiting, known)
	l.mu.Unlock()
	wait.Wake(l.wake)
	return known
}

func (l *lease) isReady() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ready
}

// leave ends the background, and returns the claim as the servers are to have it.
func (l *lease) leave() api.Claim {
	l.stop()
	<-l.done
	claim := l.claim
	claim.Ready = new(l.isReady())
	return claim
}

func (l *lease) withdraw() {
	known := l.setReady(false)
	if l.mayAsk() != nil {
		return
	}
	select {
	case <-known:
	case <-l.done:
	case <-time.After(withdrawWithin):
		l.log.Warn("the servers have not confirmed that the endpoints are withdrawn; going on")
	}
}

func (l *lease) isDisplaced() bool {
	select {
	case <-l.displaced:
		return true
	default:
		return false
	}
}

// lost reports whether somebody else has released the claim.
func (l *lease) lost() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

func (l *lease) maintain(ctx context.Context, unsure bool) {
	defer close(l.done)
	failing, reconnected := false, l.Agent.Reconnected()
	for {
		var due <-chan time.Time
		switch renewal := time.Duration(l.claim.TTL) / 3; {
		case failing:
			due = time.After(retryEvery)
		case renewal > 0:
			due = time.After(time.Until(l.renewed.Add(renewal)))
		}
		select {
		case <-l.wake:
		case <-due:
		case <-l.doubt:
			unsure = true
		case <-reconnected:
			reconnected = l.Agent.Reconnected()
			unsure = unsure || !l.Agent.Has(l.claim)
		case <-ctx.Done():
			return
		}
		if l.mayAsk() != nil {
			continue
		}
		err := l.update(ctx, unsure)
		switch code := api.CodeOf(err); {
		case ctx.Err() != nil:
			return
		case errors.Is(err, errDisplaced):
			l.log.Warn("restarting the program on other numbers", "reason", err)
			close(l.displaced)
			return
		case code == api.CodeClaimConflict || code == api.CodePortTaken:
			l.log.Warn("the claim is gone; the program runs on, but its ports are no longer reserved, opened or published", "reason", err)
			return
		case err != nil && !failing:
			l.log.Warn("cannot update the claim; the program runs on while this is tried again", "error", err)
		case err == nil && failing:
			l.log.Info("the claim is up to date again")
		}
		failing, unsure = err != nil, err != nil
	}
}

// update puts the claim if the servers may have it otherwise, or it has a ttl.
func (l *lease) update(ctx context.Context, unsure bool) error {
	l.mu.Lock()
	req, told := l.claim, len(l.waiting)
	req.Ready = new(l.ready)
	l.mu.Unlock()
	if unsure || req.TTL != 0 || req.IsReady() != l.claim.IsReady() {
		began := time.Now()
		ctx, cancel := l.beforeExpiry(ctx)
		defer cancel()
		claim, err := l.Client.PutClaim(ctx, req)
		switch {
		case api.CodeOf(err) != api.CodeClaimConflict:
		case req.TTL != 0 && time.Since(l.renewed) >= time.Duration(req.TTL):
			// It ran out, which nobody chose, and the program still has the sockets.
			claim, err = l.Client.PutClaim(ctx, sameNumbers(req))
		case unsure && l.Agent != nil:
			claim, err = l.retake(ctx, req)
		}
		if err != nil {
			return err
		}
		l.note(claim)
		l.renewed = began
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, known := range l.waiting[:told] {
		close(known)
	}
	l.waiting = slices.Delete(l.waiting, 0, told)
	return nil
}

var errDisplaced = errors.New("its claim was released while the servers were out of reach")

// retake asks for the numbers of a claim that was released while this host was out of touch.
func (l *lease) retake(ctx context.Context, old api.Claim) (api.Claim, error) {
	claim, err := l.Client.PutClaim(ctx, sameNumbers(old))
	// These say nothing of the numbers, and would keep the program from any others too.
	passing := []api.Code{api.CodeUnauthenticated, api.CodeNodeUnknown, api.CodeNodeDraining}
	switch {
	case err == nil && describe(claim.Ports) != describe(old.Ports):
		l.note(claim) // so that it is released
		return claim, fmt.Errorf("%w, and it now has %s", errDisplaced, describe(claim.Ports))
	case err == nil:
		l.log.Info("claimed the same numbers again", "ports", describe(claim.Ports))
	case ctx.Err() == nil && !Away(err) && !slices.Contains(passing, api.CodeOf(err)):
		return claim, fmt.Errorf("%w: %w", errDisplaced, err)
	}
	return claim, err
}

// beforeExpiry ends a renewal when the claim would run out. The deadline tells
// the client how soon it must leave a server that hangs.
func (l *lease) beforeExpiry(ctx context.Context) (context.Context, context.CancelFunc) {
	expiry := l.renewed.Add(time.Duration(l.claim.TTL))
	if l.claim.TTL == 0 || time.Now().After(expiry) {
		return context.WithCancel(ctx)
	}
	return context.WithDeadline(ctx, expiry)
}

// sameNumbers returns a request for a new claim with the numbers of an old one.
func sameNumbers(c api.Claim) api.Claim {
	c.UID, c.Ports = "", slices.Clone(c.Ports)
	for i, p := range c.Ports {
		if c.Shut(p) && p.HostPort != 0 {
			// Being fixed would open it, so it relies on a name getting its numbers back.
			c.Ports[i].HostPort = 0
		} else if p.HostPort != 0 {
			c.Ports[i].Policy = api.PolicyFixed
		}
	}
	return c
}

func (l *lease) release() {
	l.stop()
	<-l.done
	patience, later := releaseWithin, "the node's agent frees it once this process is gone"
	if l.Holdings != nil {
		patience, later = answerWithin, "this host holds it until the servers answer"
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := l.Runner.release(ctx, l.claim); err != nil {
		l.log.Warn("cannot release the claim; "+later, "error", err)
	}
}
