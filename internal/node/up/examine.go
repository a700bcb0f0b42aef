package up

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/version"
)

// workloads is what berth up tells of its programs and ranges.
type workloads struct {
	Node     string           `json:"node"`
	Troubles []runner.Trouble `json:"troubles"`
	Kept     []Kept           `json:"kept"`
	// Untaken says why the file's ranges, sources and services are not in force, and MovedOn that they no longer are.
	Untaken string   `json:"untaken,omitempty"`
	MovedOn []string `json:"movedOn,omitempty"`
	// Replaced is the path of the program, if the file there is not the one that runs. Version is that of the latter.
	Replaced string `json:"replaced,omitempty"`
	Version  string `json:"version,omitempty"`
}

func (h Host) describe(group *runner.Group) workloads {
	all := workloads{Node: h.Agent.Node, Troubles: group.Troubles(), Kept: *h.kept.Load(), Version: version.String()}
	if why := h.untaken.Load(); why != nil {
		all.Untaken = *why
	} else {
		all.MovedOn = h.movedOn()
	}
	if h.Self != nil && isReplaced(h.Self.path) {
		all.Replaced = h.Self.path
	}
	return all
}

// Examine finds the workloads that the berth up of a node cannot keep running, the
// ranges that are not as its file has them, and a program that is out of date.
// Only its user on its host can ask;
// others are told what was not checked.
func Examine(ctx context.Context, node string) (findings []doctor.Finding, skipped []string) {
	all, err := askWorkloads(ctx)
	if err == nil && all.Node != node {
		err = fmt.Errorf("the one at %s runs node %s, not %s", socketPath(), all.Node, node)
	}
	if err != nil {
		return nil, []string{fmt.Sprintf("the workloads of berth up: %v", err)}
	}
	for _, t := range all.Troubles {
		findings = append(findings, finding(t))
	}
	for _, k := range all.Kept {
		f := doctor.Finding{Severity: doctor.Warning, Code: "file_not_applied", Message: k.Message, Fix: "once the number is free, run berth reload"}
		if k.Unmet {
			f.Severity = doctor.Error
		}
		findings = append(findings, f)
	}
	if all.Untaken != "" {
		findings = append(findings, doctor.Finding{Severity: doctor.Error, Code: "file_not_applied", Message: all.Untaken, Fix: "mend that cause, and run berth reload"})
	}
	for _, message := range all.MovedOn {
		findings = append(findings, doctor.Finding{Severity: doctor.Warning, Code: "file_outdated", Message: message,
			Fix: "write the cluster's into the file or take them out of it, and run berth reload; to go back to the file's, give it to berth apply"})
	}
	switch {
	case all.Version == "":
		findings = append(findings, doctor.Finding{Severity: doctor.Warning, Code: "program_replaced",
			Message: "berth up runs an older program than this one, and too old to hand its workloads over",
			Fix:     "restart it, which restarts its workloads: systemctl restart berth"})
	case all.Replaced != "":
		findings = append(findings, doctor.Finding{Severity: doctor.Warning, Code: "program_replaced",
			Message: fmt.Sprintf("berth up still runs berth %s, which is no longer the program at %s", all.Version, all.Replaced),
			Fix:     "run berth reload --upgrade, which restarts no workload"})
	}
	return findings, nil
}

func askWorkloads(ctx context.Context) (all workloads, err error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://up/workloads", nil)
	if err != nil {
		return all, err
	}
	resp, err := newTransport().RoundTrip(req)
	if err != nil {
		return all, fmt.Errorf("no berth up answers at %s: %w; run this on its host, as its user and with its BERTH_RUN_DIR", socketPath(), err)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		return all, fmt.Errorf("it answers %s; restart it with this release", resp.Status)
	}
	err = json.NewDecoder(resp.Body).Decode(&all)
	return all, err
}

func finding(t runner.Trouble) doctor.Finding {
	if t.StartError != "" {
		return doctor.Finding{Severity: doctor.Error, Code: "workload_not_started",
			Message: fmt.Sprintf("workload %s is not running: %s", t.Claim, t.StartError),
			Fix:     "mend that cause, and run berth reload"}
	}
	f := doctor.Finding{Severity: doctor.Error, Code: "workload_crashing",
		Message: fmt.Sprintf("workload %s keeps ending: %d times lately, last with status %d", t.Claim, t.Ends, t.Status),
		Fix:     "read its lines in the output of berth up (journalctl -u berth); after a change to the file, run berth reload"}
	if t.Steady {
		f.Severity, f.Message = doctor.Warning, f.Message+"; it runs now"
	}
	return f
}
