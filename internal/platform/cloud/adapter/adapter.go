package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/wait"
)

// DefaultPoll is how often the cloud is read for what others have changed.
const DefaultPoll = 15 * time.Second

const (
	// writePatience bounds one write, until the cloud has finished it, and listPatience the wait until the cloud lists it.
	writePatience = 90 * time.Second
	listPatience  = 30 * time.Second
	// refusalPolls is how many polls pass before what was refused is tried again.
	refusalPolls = 4
)

// Config says which firewall follows which servers.
type Config struct {
	Berth    *client.Client
	Cloud    api.Cloud
	Firewall Firewall
	// Name is the adapter's. Title and NoteName say in words what the firewall is, and where it keeps its note.
	Name, Title, NoteName string
	// Labels and AllRanges are as in [api.CloudStatus].
	Labels    api.Labels
	AllRanges bool
	Poll      time.Duration
	Log       *slog.Logger
}

// Check refuses a name or labels that the servers would not take in a report.
func (c Config) Check() error {
	return api.Adapter{Name: c.Name, Within: api.Duration(c.Poll), Cloud: c.status()}.Validate()
}

// status returns one that vouches for nothing.
func (c Config) status() *api.CloudStatus {
	return &api.CloudStatus{Cloud: c.Cloud, Firewall: c.Title, Labels: c.Labels, AllRanges: c.AllRanges}
}

// Adapter keeps one firewall in step.
type Adapter struct {
	cfg      Config
	follower *follower
	pulse    reconcile.Pulse

	// unnoted is the position of the last write, until the cloud's note has it. Closed is set if one of those writes closed something.
	unnoted api.Position
	closed  bool
	// refusals are not tried again until there may be room, or until retryAt.
	refusals []refusal
	retryAt  time.Time
	// logged are the warnings of the last pass.
	logged []string
}

// New returns an adapter that has not called anything yet.
func New(cfg Config) *Adapter {
	a := &Adapter{cfg: cfg, follower: newFollower(cfg)}
	// One slow write must not look like silence.
	a.pulse = reconcile.Pulse{Berth: cfg.Berth, Name: cfg.Name, Within: max(8*cfg.Poll, writePatience+listPatience), Cloud: a.cfg.status()}
	return a
}

// Run goes on until ctx ends, and leaves the rules as they are. It fails only if the token has the wrong role.
func (a *Adapter) Run(ctx context.Context) error {
	if _, err := reconcile.CheckToken(ctx, a.cfg.Berth, "cloud"); api.CodeOf(err) == api.CodeForbidden {
		return err
	}
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() { a.follower.run(ctx) })

	// A grant may have been renewed meanwhile, so the first pass waits for the servers' first word.
	pause, changed := a.cfg.Poll, a.follower.changed
	for failures, last := 0, "starting"; ; {
		select {
		case <-time.After(pause):
		case <-changed:
		case <-ctx.Done():
			return nil
		}
		result := a.pass(ctx)
		if ctx.Err() != nil {
			return nil
		}
		problem := cmp.Or(result.failure, result.problem)
		a.report(ctx, problem)
		if now := fmt.Sprint(problem); now != last && problem != nil {
			a.cfg.Log.Warn("out of step with "+a.cfg.Title, "error", problem)
		} else if now != last {
			a.cfg.Log.Info("in step with " + a.cfg.Title)
		}
		last, pause, changed = fmt.Sprint(problem), time.Until(result.again), a.follower.changed
		if failures++; result.failure == nil {
			failures = 0
		} else {
			// The cloud may be throttling, so no change cuts this pause short.
			pause, changed = wait.Backoff(failures, a.cfg.Poll/64, a.cfg.Poll), nil
		}
	}
}

// outcome is that of a pass.
type outcome struct {
	// failure is the cloud's, and problem any other reason why the pass fell short.
	failure, problem error
	// again is when the next is due.
	again time.Time
}

// pass writes until nothing is left to do. It plans anew after each write, so
// that a change which closes something does not wait behind others.
func (a *Adapter) pass(ctx context.Context) outcome {
	if time.Now().After(a.retryAt) {
		a.refusals, a.retryAt = nil, time.Now().Add(refusalPolls*a.cfg.Poll)
	}
	var noteRefused error
	l, err := a.read(ctx)
	for first := true; err == nil; first = false {
		d := a.follower.desire()
		next, distrust := a.decide(d, l, noteRefused == nil)
		if next.empty() {
			return outcome{problem: cmp.Or(distrust, noteRefused), again: a.nextPass(d, l)}
		}
		if !first {
			a.report(ctx, cmp.Or(distrust, noteRefused))
		}
		l, err = a.write(ctx, next)
		switch {
		case isRefusal(err) && next.note != "":
			a.closed, noteRefused = false, fmt.Errorf("cannot write %s: %w", a.cfg.NoteName, err)
			l, err = a.read(ctx)
		case isRefusal(err) && len(next.put) > 0:
			a.refusals = append(a.refusals, refusal{next, err.Error()})
			l, err = a.read(ctx)
		case err == nil && next.note != "":
			a.closed, a.unnoted = false, api.Position{}
		case err == nil && len(next.remove) > 0:
			a.refusals = nil
		}
	}
	return outcome{failure: err}
}

// decide returns the next write, and why the servers are not followed if they are not. It also prepares the next report.
func (a *Adapter) decide(d desire, l Listing, mayNote bool) (next step, distrust error) {
	p := newPlan(a.cfg.Cloud, d.Wanted, l, a.refusals)
	if distrust = a.distrust(d, l, p); distrust != nil {
		a.pulse.Cloud = a.cfg.status()
		return endedGrants(l, d.now), distrust
	}
	// What has closed is confirmed only once the note has it, so that older data cannot open it again.
	if !a.closed || !mayNote {
		a.pulse.Cloud = a.statusOf(d, l, p)
		a.warn(d, a.pulse.Cloud)
	}
	next = p.next()
	if mayNote && (next.empty() || a.closed && !next.closes) {
		return a.noteDue(d, l), nil
	}
	if !next.empty() {
		a.closed, a.unnoted = a.closed || next.closes, d.at
	}
	return next, nil
}

// nextPass returns the time of the next poll, or of the first end of a grant's rule.
func (a *Adapter) nextPass(d desire, l Listing) time.Time {
	pause := a.cfg.Poll
	for _, r := range l.Own {
		if r.Until.After(d.now) {
			pause = min(pause, r.Until.Sub(d.now))
		}
	}
	return d.asked.Add(pause)
}

func (a *Adapter) read(ctx context.Context) (Listing, error) {
	ctx, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	l, err := a.cfg.Firewall.Read(ctx)
	if err != nil {
		return l, fmt.Errorf("reading %s: %w", a.cfg.Title, err)
	}
	return l, nil
}

// write returns the first listing that shows the step. A cloud may list a change some time after it has taken it.
func (a *Adapter) write(ctx context.Context, s step) (Listing, error) {
	if err := a.send(ctx, s); err != nil {
		return Listing{}, err
	}
	for _, r := range s.remove {
		a.cfg.Log.Info("removed a rule", "for", r.For.String(), "rule", r.String())
	}
	for _, r := range s.put {
		a.cfg.Log.Info("wrote a rule", "for", r.For.String(), "rule", r.String())
	}
	for tries, began := 0, time.Now(); ; tries++ {
		l, err := a.read(ctx)
		if err == nil && s.shownBy(l) {
			return l, nil
		}
		if err != nil {
			a.report(ctx, err)
		}
		if time.Since(began) > listPatience || !wait.For(ctx, wait.Backoff(tries, 20*time.Millisecond, 2*time.Second)) {
			return l, cmp.Or(err, errors.New("the cloud has taken a change, but does not list it"))
		}
	}
}

func (a *Adapter) send(ctx context.Context, s step) error {
	ctx, cancel := context.WithTimeout(ctx, writePatience)
	defer cancel()
	switch {
	case s.note != "":
		return a.cfg.Firewall.SetNote(ctx, s.note)
	case len(s.put) > 0:
		return a.cfg.Firewall.Put(ctx, s.put)
	}
	var names []string
	for _, r := range s.remove {
		names = append(names, r.Name)
	}
	return a.cfg.Firewall.Remove(ctx, names)
}

func (a *Adapter) statusOf(d desire, l Listing, p *plan) *api.CloudStatus {
	status := a.cfg.status()
	gaps, wider := append(p.gaps(), deniedGrants(d.Wanted, l.Others)...), widerRules(d.Wanted, l.Others)
	status.Position, status.Gaps, status.Wider = d.at, gaps[:min(len(gaps), api.MaxCloudGaps)], wider[:min(len(wider), api.MaxWiderRules)]
	for i, gap := range status.Gaps {
		status.Gaps[i].Refused = fmt.Sprintf("%.400s", gap.Refused)
	}
	return status
}

// report tells the servers, unless they are away: that would hold up the end of a grant.
func (a *Adapter) report(ctx context.Context, problem error) {
	if a.follower.connected() {
		a.pulse.Beat(ctx, problem)
	}
}

// warnings says what the cloud's rules leave out, and what makes them pointless.
func warnings(d desire, status *api.CloudStatus) []string {
	texts := slices.Clone(d.Warnings)
	for _, w := range status.Wider {
		texts = append(texts, w.String())
	}
	for _, gap := range status.Gaps {
		if gap.Refused != "" {
			texts = append(texts, gap.Refusal())
		}
	}
	return texts
}

// warn logs each warning once, for as long as it lasts.
func (a *Adapter) warn(d desire, status *api.CloudStatus) {
	now := warnings(d, status)
	for _, text := range now {
		if !slices.Contains(a.logged, text) {
			a.cfg.Log.Warn(text)
		}
	}
	a.logged = now
}
