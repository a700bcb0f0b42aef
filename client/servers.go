package client

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/wait"
)

const (
	// probeAfter is how long a call waits before it asks whether its server is
	// alive, and then how long the server has to say so.
	probeAfter = 500 * time.Millisecond
	// leastProbeAfter takes its place for a call whose deadline is very near.
	leastProbeAfter = 50 * time.Millisecond
	// avoidFor is how long a server that hung is tried only after all the others.
	avoidFor = time.Minute
)

var errHung = errors.New("it answers neither the request nor a health check")

// rotation remembers in which order to try the servers.
type rotation struct {
	urls []string

	mu     sync.Mutex
	first  int
	hungAt map[string]time.Time
}

// order returns the servers for one round of attempts.
func (r *rotation) order() []string {
	if len(r.urls) == 1 {
		return r.urls
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var healthy, hung []string
	for _, url := range slices.Concat(r.urls[r.first:], r.urls[:r.first]) {
		if time.Since(r.hungAt[url]) < avoidFor {
			hung = append(hung, url)
		} else {
			healthy = append(healthy, url)
		}
	}
	return append(healthy, hung...)
}

// failed moves on from a server, unless another call already has.
func (r *rotation) failed(url string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if errors.Is(cause, errHung) {
		r.hungAt[url] = time.Now()
	}
	if r.urls[r.first] == url {
		r.first = (r.first + 1) % len(r.urls)
	}
}

// answered makes later calls start with a server that works.
func (r *rotation) answered(url string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.hungAt, url)
	r.first = max(0, slices.Index(r.urls, url)) // it may have left the list meanwhile
}

// patience returns the probeAfter of a round of attempts, counted from zero. It
// leaves a call with a deadline the time to try every server. It doubles with
// each round, so that a call also gets through where every server is slow.
func (c *Client) patience(ctx context.Context, round int) time.Duration {
	patience := probeAfter
	if deadline, ok := ctx.Deadline(); ok {
		share := time.Until(deadline) / time.Duration(len(c.route.Load().servers.urls))
		patience = max(leastProbeAfter, min(patience, share/2))
	}
	return patience << min(round, 5)
}

// leaveIfHung calls leave once the server fails a health check. The first check
// comes after the delay. So a slow request may go on while its server is alive.
// With one server there is nowhere else to go, and it checks nothing.
func (c *Client) leaveIfHung(ctx context.Context, server string, delay, patience time.Duration, leave context.CancelCauseFunc) (stop func()) {
	if len(c.route.Load().servers.urls) == 1 {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	timer := time.AfterFunc(delay, func() {
		for c.alive(ctx, server, patience) {
			if !wait.For(ctx, 2*patience) {
				return
			}
		}
		if ctx.Err() == nil {
			leave(errHung)
		}
	})
	return func() {
		timer.Stop()
		cancel()
	}
}

// alive reports false if a health check gets no answer in time. A refused
// connection is an answer: a server that is stopping still finishes its requests.
func (c *Client) alive(ctx context.Context, server string, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, server+"/healthz", nil)
	if err != nil {
		return true
	}
	resp, err := c.route.Load().transport.RoundTrip(req)
	if err != nil {
		return ctx.Err() == nil
	}
	_, _ = io.Copy(io.Discard, resp.Body) // so that the connection can be used again
	_ = resp.Body.Close()
	return true
}
