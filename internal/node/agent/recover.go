package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/replica"
)

// errReported ends a watch whose snapshot a report has made obsolete.
var errReported = errors.New("reported to a recovering cluster")

// A page of a report ends after this many claims or bytes.
const (
	pageClaims = 500
	pageBytes  = 2 << 20
)

// reportLoss returns nil if the snapshot may be applied. Otherwise it first tells the servers what the node holds.
func (a *agent) reportLoss(ctx context.Context, snapshot api.Event) error {
	a.mu.Lock()
	report, due := a.known.Report(snapshot, a.describe(a.known.Node))
	lost := a.known.Lost(snapshot)
	if due && lost {
		a.live, a.lossReport = false, report.ID
	}
	a.mu.Unlock()
	if !due {
		return nil
	}
	report.Agent = a.identity.ID
	if err := a.send(ctx, report); api.CodeOf(err) == api.CodeExists {
		// The agent that the servers have just heard may be the one that this one succeeds.
		return cmp.Or(a.challenge(ctx, replica.NodeOf(snapshot)), errNotJoined)
	} else if err != nil {
		return fmt.Errorf("the servers have lost data, and have not taken this node's report: %w", err)
	}
	if lost {
		a.Log.Warn("the servers have other or older data than this node has seen; reported what it holds", "claims", len(report.Claims), "keptRanges", len(report.KeptRanges))
	}
	return errReported
}

// send sends a report in pages, with the claims' spooled parts put back.
func (a *agent) send(ctx context.Context, report api.Report) error {
	rest, kept := report.Claims, report.KeptRanges
	for {
		page := report
		page.Claims, page.KeptRanges, page.Grants = nil, nil, nil
		for size := 0; len(rest) > 0 && len(page.Claims) < pageClaims && size < pageBytes; rest = rest[1:] {
			c, err := a.spool.whole(rest[0])
			if err != nil {
				a.Log.Warn("reporting a claim without its labels, whose file is lost", "claim", c.Name, "error", err)
			}
			if len(c.Ports) > 0 {
				text, _ := json.Marshal(c) // it came as JSON
				page.Claims, size = append(page.Claims, c), size+len(text)
			}
		}
		page.More = len(rest) > 0
		if !page.More {
			page.KeptRanges, page.Grants = kept, report.Grants
		}
		if _, err := a.Client.Report(ctx, a.Node, page); err != nil || !page.More {
			return err
		}
		report.After = page.Claims[len(page.Claims)-1].Name
	}
}

// explainRecovery says in the log why the node takes no claims. The caller holds a.mu.
func (a *agent) explainRecovery() {
	frozen, status := a.known.Frozen.Ranges.Names(), a.known.Node.Status
	var err error
	switch {
	case a.known.Inherited:
		err = fmt.Errorf("neither this agent nor the servers know the rules that are in the kernel, for ranges %v, which stay guarded as they are; see them with berth firewall show, and define the ranges with berth apply. If the node then still takes no claims, give its rules up, which closes its ports until they are claimed again: berth nodes recover %s --force", frozen, a.Node)
	case len(frozen) > 0:
		err = fmt.Errorf("the servers have lost or loosened ranges %v, which stay guarded as they were; define them as they were with berth apply, or give them up: berth nodes recover %s --force", frozen, a.Node)
	case status.Recovering && status.LastReport == "" && len(status.KeptRanges) == 0:
		err = fmt.Errorf("the data was restored, and this agent has no record of what the node held; stop the workloads that \"berth claims --node %s\" does not list, then run: berth nodes recover %[1]s", a.Node)
	}
	a.warn("this node takes no new claims", err)
}
