package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// errReported ends a watch whose snapshot a report has made obsolete.
var errReported = errors.New("reported to a recovering cluster")

// A page of a report ends after this many claims or bytes.
const (
	pageClaims = 500
	pageBytes  = 2 << 20
)

// reportLoss returns nil if the snapshot may be applied. One that lacks what
// the agent has seen may not, since it would open ports and free numbers that
// nobody has asked to: the cluster must first learn what the node holds.
func (a *agent) reportLoss(ctx context.Context, snapshot api.Event, node api.Node) error {
	a.mu.Lock()
	report, lost, due := a.reportFor(snapshot, node)
	if due {
		a.live = a.live && !lost
		a.reportID, a.reportedLoss = report.ID, lost
	}
	a.mu.Unlock()
	if !due {
		return nil
	}
	count := len(report.Claims)
	if err := a.send(ctx, report); err != nil {
		return fmt.Errorf("the servers have lost data, and have not taken this node's report: %w", err)
	}
	if lost {
		a.Log.Warn("the servers have other or older data than this node has seen; reported what it holds", "claims", count, "keptRanges", len(report.KeptRanges))
	}
	return errReported
}

// reportFor returns the report that a snapshot calls for, if any, and whether
// the snapshot lacks something. The caller holds a.mu.
func (a *agent) reportFor(snapshot api.Event, node api.Node) (report api.Report, lost, due bool) {
	awaited := node.Status.Recovering && len(node.Status.KeptRanges) == 0
	if a.table != nil && awaited && snapshot.History.Contains(a.View.Position()) {
		// The data may be older than the table, and the saved state is older still.
		a.memory, a.node = memory{}, a.describe(api.Node{})
	}
	view := &a.View
	position := view.Position()
	switch {
	case a.forgotten || view.Epoch == "" && a.table == nil:
		return report, false, false
	case view.Epoch == "":
		// A table does not say which cluster it is from.
		lost = !node.Status.Agent || node.Status.Recovering
		report.ID = fmt.Sprint("table/", a.table.Stamp)
	default:
		lost = !snapshot.History.Contains(position)
		report.ID = fmt.Sprint(cmp.Or(position.Timeline, position.Epoch), "/", position.Revision)
		report.Epoch, report.Revision, report.History = view.Epoch, view.Revision, a.history()
	}
	// A backup may hold the ID of an earlier report from the same position.
	report.ID += "/" + snapshot.Epoch
	if node.Status.LastReport == report.ID || !lost && !awaited {
		return report, false, false
	}
	report.Node, report.Agent = new(a.describe(a.node)), a.identity.ID
	if lost {
		report.Claims = a.claimsToReport(snapshot)
	}
	if lost && a.table == nil { // else any may have been removed since it was saved
		report.Grants = slices.Collect(maps.Values(a.View.Grants))
	}
	labels := report.Node.Labels
	if node.Name != "" {
		labels = a.describe(node).Labels
		if lost { // the servers take these from the report
			maps.Copy(labels, report.Node.Labels)
		}
	}
	report.KeptRanges = a.rangesToKeep(snapshot, labels)
	return report, lost, true
}

// claimsToReport returns the node's claims by name, without those that the
// snapshot knows to have ended. The caller holds a.mu.
func (a *agent) claimsToReport(snapshot api.Event) []api.Claim {
	present := map[string]bool{}
	for _, c := range snapshot.Claims {
		present[c.UID] = true
	}
	claims := slices.DeleteFunc(slices.Collect(maps.Values(a.View.Claims)), func(c api.Claim) bool {
		seen, known := a.ClaimSeen[c.UID]
		return known && !present[c.UID] && snapshot.History.Contains(seen)
	})
	if a.table != nil {
		claims = a.agreeWithTable(claims, snapshot.Claims)
	}
	slices.SortFunc(claims, func(x, y api.Claim) int { return strings.Compare(x.Name, y.Name) })
	return claims
}

// guardedRanges returns the ranges that are in force. The caller holds a.mu.
func (a *agent) guardedRanges() []api.Range {
	if a.table != nil {
		return a.table.Ranges
	}
	return a.ranges()
}

// rangesToKeep returns the ranges that following the snapshot would loosen,
// though nobody has changed them. The caller holds a.mu.
func (a *agent) rangesToKeep(snapshot api.Event, labels api.Labels) (kept []api.KeptRange) {
	theirs := map[string]api.Range{}
	for _, r := range snapshot.Ranges {
		if r.AppliesTo(labels) {
			theirs[r.Name] = r
		}
	}
	upToDate := a.View.Epoch != "" && snapshot.History.Contains(a.View.Position())
	for _, mine := range a.guardedRanges() {
		_, wasKept := a.Kept[mine.Name]
		seen, known := a.RangeSeen[mine.Name]
		knownToThem := a.table == nil && (upToDate || known && snapshot.History.Contains(seen))
		if (wasKept || !knownToThem) && ports.Looser(theirs[mine.Name], mine) {
			kept = append(kept, api.KeptRange{Name: mine.Name, Ports: mine.Ports})
		}
	}
	return kept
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

// checkFence says in the log why the node takes no claims. The caller holds a.mu.
func (a *agent) checkFence(node api.Node) {
	var err error
	if len(a.Kept) > 0 && !a.GivesUpRanges {
		err = fmt.Errorf("the servers have lost the definitions of ranges %v, which stay guarded as they were; define them again with berth apply, or give them up: berth nodes recover %s --force", slices.Sorted(maps.Keys(a.Kept)), a.Node)
	} else if len(a.Kept) == 0 && node.Status.Recovering && a.reportID == "" {
		err = fmt.Errorf("the data was restored, and this agent has no record of what the node held; stop the workloads that \"berth claims --node %s\" does not list, then run: berth nodes recover %s", a.Node, a.Node)
	}
	a.warn("this node takes no new claims", err)
}
