package runner

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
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
	berth *client.Client
	log   *slog.Logger
	stop  context.CancelFunc
	done  chan struct{} // closed when the background has ended
	wake  chan struct{}

	// Only the background uses these until done is closed.
	claim   api.Claim
	renewed time.Time

	mu    sync.Mutex
	ready bool
	// waiting are closed once the servers have the present value of ready.
	waiting []chan struct{}
}

// keep begins a lease. Unsure says that the servers may have the claim otherwise.
func keep(berth *client.Client, claim api.Claim, unsure bool, log *slog.Logger) *lease {
	ctx, stop := context.WithCancel(context.Background())
	l := &lease{
		berth: berth, log: log, stop: stop, done: make(chan struct{}), wake: make(chan struct{}, 1),
		claim: claim, renewed: time.Now(), ready: claim.IsReady(),
	}
	if unsure {
		wait.Wake(l.wake)
	}
	go l.maintain(ctx, unsure)
	return l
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
	select {
	case <-l.setReady(false):
	case <-l.done:
	case <-time.After(withdrawWithin):
		l.log.Warn("the servers have not confirmed that the endpoints are withdrawn; going on")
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
	failing := false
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
		case <-ctx.Done():
			return
		}
		err := l.update(ctx, unsure)
		switch code := api.CodeOf(err); {
		case ctx.Err() != nil:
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
		claim, err := l.berth.PutClaim(ctx, req)
		if api.CodeOf(err) == api.CodeClaimConflict && req.TTL != 0 && time.Since(l.renewed) >= time.Duration(req.TTL) {
			// It ran out, which nobody chose, and the program still has the sockets.
			claim, err = l.berth.PutClaim(ctx, sameNumbers(req))
		}
		if err != nil {
			return err
		}
		l.claim, l.renewed = claim, began
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, known := range l.waiting[:told] {
		close(known)
	}
	l.waiting = slices.Delete(l.waiting, 0, told)
	return nil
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
	ctx, cancel := context.WithTimeout(context.Background(), releaseWithin)
	defer cancel()
	if err := l.berth.Release(ctx, l.claim.Name, l.claim.UID); err != nil {
		l.log.Warn("cannot release the claim; the node's agent frees it once this process is gone", "error", err)
	}
}
