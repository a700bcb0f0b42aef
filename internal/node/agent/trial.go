package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// A new range can close something that the agent needs to reach its servers, and
// that no listener gives away, such as a tunnel of an unknown program. No rollback
// could then reach it. So it gives the new numbers back on trial.

const (
	// lingers is how long a flow may outlast the closing of its number: until the next sweep.
	lingers = 3 * time.Second
	// confirmWithin is how long after closing new numbers a heartbeat must get through.
	confirmWithin = 10 * time.Second
	// trialFor is how long they are open to see whether the servers come back.
	trialFor = 6 * time.Second
)

func (a *agent) tryNewNumbers(ctx context.Context) {
	for a.kernel != nil && wait.For(ctx, surveyInterval) {
		suspects, closedAt := a.overdue()
		if len(suspects) == 0 {
			continue
		}
		if !a.GuardStrangers && !a.Sole {
			a.try(ctx, suspects)
		}
		if ctx.Err() == nil {
			a.settle(closedAt)
		}
	}
}

// overdue returns the new numbers that have gone unconfirmed for too long.
func (a *agent) overdue() (api.Spans, time.Time) {
	a.mu.Lock()
	l, confirmed := a.lockout, a.reached.After(a.lockout.closedAt.Add(lingers))
	a.mu.Unlock()
	if confirmed {
		a.settle(l.closedAt)
	}
	if confirmed || time.Since(l.closedAt) < confirmWithin {
		return nil, l.closedAt
	}
	return l.Unconfirmed, l.closedAt
}

// settle ends the doubt about the new numbers, unless more have been closed since.
func (a *agent) settle(closedAt time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.lockout.closedAt.Equal(closedAt) && len(a.lockout.Unconfirmed) > 0 {
		a.lockout.Unconfirmed = nil
		a.recordHost()
	}
}

// try leaves numbers open only if the servers answer twice with them open, and
// not in between. Servers that come back by chance must not leave a range open.
func (a *agent) try(ctx context.Context, suspects api.Spans) {
	if a.reaches(ctx, 2*time.Second) {
		return
	}
	numbers := a.withDrops(suspects)
	if len(numbers) == 0 {
		return
	}
	a.Log.Warn("the servers have not answered since new numbers were closed; opening those on trial", "ports", numbers)
	for round := range 2 {
		a.giveBack(numbers, true)
		back := a.reaches(ctx, trialFor)
		if back && round == 1 {
			a.Log.Error("NOT closing numbers of a range: that cuts the agent off from its servers. Take them out of the range, or allow their callers", "ports", numbers)
			return
		}
		a.giveBack(numbers, false)
		if !back || !wait.For(ctx, lingers) || a.reaches(ctx, trialFor/2) {
			break
		}
	}
	a.Log.Info("closed the numbers again: they are not why the servers were away", "ports", numbers)
}

// withDrops returns those of the numbers at which the rules have dropped something.
func (a *agent) withDrops(numbers api.Spans) api.Spans {
	drops, err := a.kernel.RecentDrops()
	if err != nil || drops.Full {
		return numbers
	}
	var dropped []api.Span
	for _, d := range drops.Items {
		dropped = append(dropped, single(d.Port)...)
	}
	return numbers.Intersect(api.MergeSpans(dropped...))
}

func (a *agent) giveBack(numbers api.Spans, open bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.lockout.CutOff = a.lockout.CutOff.Without(numbers); open {
		a.lockout.CutOff = union(a.lockout.CutOff, numbers.Intersect(a.lockout.known))
	}
	a.installReviewed(a.known.Ranges())
	wait.Wake(a.beat)
}

// reaches reports whether some server answers within a time. It makes new
// connections, since those of the client may be waiting to retransmit.
func (a *agent) reaches(ctx context.Context, within time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	probe := &http.Client{Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}}
	var answered atomic.Bool
	var tries sync.WaitGroup
	for more := true; more; more = wait.For(ctx, 500*time.Millisecond) {
		for _, server := range a.Client.Servers() {
			tries.Go(func() {
				if answers(ctx, probe, server) {
					answered.Store(true)
					cancel()
				}
			})
		}
	}
	tries.Wait()
	return answered.Load()
}

// answers takes a certificate that it does not know for an answer too.
func answers(ctx context.Context, probe *http.Client, server string) bool {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server+"/healthz", nil)
	if err != nil {
		return false
	}
	response, err := probe.Do(request)
	if err != nil {
		_, refused := errors.AsType[*tls.CertificateVerificationError](err)
		return refused
	}
	_ = response.Body.Close()
	return true
}
