package registry

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// The messages of the claim log.
const (
	claimMade  = "claim made"
	claimEnded = "claim ended"
)

// claimLog writes a line for each claim that this server makes or ends. It
// has a goroutine of its own, so that a slow log holds up no change.
type claimLog struct {
	lines   chan claimLine
	dropped atomic.Int64
}

type claimLine struct {
	at           time.Time
	message      string
	claim        api.Claim
	token, cause string
}

const claimLogBacklog = 16384

func (r *Registry) logClaim(message string, c api.Claim, token, cause string) {
	c.Labels = nil // a backlog must not hold on to them
	select {
	case r.claimLog.lines <- claimLine{time.Now(), message, c, token, cause}:
	default:
		r.claimLog.dropped.Add(1)
	}
}

// submitLogged is submit for a change that makes or ends one claim.
func (r *Registry) submitLogged(ctx context.Context, message, token, cause string, decide func(*ledger.Batch) ledger.Decision) ledger.Decision {
	var changed api.Claim // by the last decision
	d := r.submit(ctx, func(b *ledger.Batch) ledger.Decision {
		d := decide(b)
		changed = api.Claim{}
		if d.Created || message == claimEnded && d.Writes {
			changed = d.Claim
		}
		if changed.Name != "" && message == claimEnded && r.keepsHistory() {
			b.Remember(d, token, cause)
		}
		return d
	})
	switch {
	case changed.Name == "" || visitOf(ctx).DryRun:
	case d.Err == nil:
		r.logClaim(message, changed, token, cause)
	case api.CodeOf(d.Err) == api.CodeOutcomeUnknown:
		r.logClaim(message, changed, token, cause+"; the store did not answer, so this may not have happened")
	}
	return d
}

func (r *Registry) claimLogLoop(ctx context.Context) {
	for {
		select {
		case line := <-r.claimLog.lines:
			r.writeClaimLine(line)
		case <-ctx.Done():
			for len(r.claimLog.lines) > 0 {
				r.writeClaimLine(<-r.claimLog.lines)
			}
			return
		}
	}
}

func (r *Registry) writeClaimLine(line claimLine) {
	if dropped := r.claimLog.dropped.Swap(0); dropped > 0 {
		r.cfg.Log.Error("the log is too slow; lines about claims are missing", "lines", dropped)
	}
	ctx, handler, c := context.Background(), r.cfg.Log.Handler(), line.claim
	if !handler.Enabled(ctx, slog.LevelInfo) {
		return
	}
	record := slog.NewRecord(line.at, slog.LevelInfo, line.message, 0)
	record.AddAttrs(slog.String("claim", c.Name), slog.String("node", c.Node), slog.String("ports", numbersText(c.Ports)),
		slog.String("uid", c.UID), slog.String("owner", c.Owner), slog.String("token", line.token), slog.String("cause", line.cause))
	_ = handler.Handle(ctx, record) // a log that cannot be written has nowhere to say so
}

// numbersText lists host ports so that a search for a number finds it. A claim
// with too many for one line gets spans, and past that, only the outer bounds.
func numbersText(ports []api.Port) string {
	const most = 128
	var numbers, spans []string
	bounds := api.Span{First: api.MaxPort}
	for _, p := range ports {
		if p.HostPort == 0 {
			continue
		}
		span := p.Span()
		bounds = api.Span{First: min(bounds.First, span.First), Last: max(bounds.Last, span.Last)}
		spans = append(spans, fmt.Sprintf("%s/%s", span, p.Protocol))
		for n := span.First; n <= span.Last && len(numbers) <= most; n++ {
			numbers = append(numbers, fmt.Sprintf("%d/%s", n, p.Protocol))
		}
	}
	switch {
	case len(numbers) <= most:
		return strings.Join(numbers, ",")
	case len(spans) <= most/2:
		return strings.Join(spans, ",")
	}
	return fmt.Sprintf("%d ports within %s", len(spans), bounds)
}

// logReported logs the claims that a step of a node's report has brought back or dropped.
func (r *Registry) logReported(ctx context.Context, step ledger.Step) {
	for _, c := range step.Ended {
		r.logClaim(claimEnded, c, visitOf(ctx).Name, "its node reported that it ended in data that was lost")
	}
	for _, c := range step.Displaced {
		r.cfg.Log.Error("a lost claim's numbers were granted again before its node reported it; stop its workload", "claim", c.Name, "node", c.Node)
		r.logClaim(claimEnded, c, visitOf(ctx).Name, "it was lost, and its numbers were granted again")
	}
	for _, c := range step.Made {
		r.logClaim(claimMade, c, visitOf(ctx).Name, "its node reported it after data was lost")
	}
}
