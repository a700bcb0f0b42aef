// Package doctor finds what is wrong with a cluster and with one of its hosts,
// and says how to mend it.
package doctor

import (
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/docker"
)

// The severities: something is broken now, or may break.
const (
	Error   = model.Error
	Warning = model.Warning
)

// Finding is one thing that is wrong.
type Finding struct {
	Severity model.Severity `json:"severity"`
	Code     string         `json:"code"`
	Message  string         `json:"message"`
	Fix      string         `json:"fix"`
}

const (
	// nearlyFull is the share of a range, in percent, that is worth a warning.
	nearlyFull = 90
	// Lagging is how long a change may wait for an agent; it should take milliseconds.
	Lagging = 2 * time.Second
)

// Cluster examines what the servers know. Unmanaged listeners on the node that
// is named local are left to Host, which knows more of them.
func Cluster(nodes []api.Node, ranges []api.Range, usage []api.Usage, local string) (findings []Finding) {
	for _, u := range usage {
		if u.Size <= 1 || u.FullestUsed*100 < u.Size*nearlyFull { // a range of one number is meant to be full, and ports: other has no size
			continue
		}
		f := Finding{Warning, "range_nearly_full", fmt.Sprintf("range %q has %d of its %d numbers in use on node %s", u.Range, u.FullestUsed, u.Size, u.Fullest),
			fmt.Sprintf("add a span to the range, or see who holds it: berth claims --range %s --node %s", u.Range, u.Fullest)}
		findings = append(findings, f)
	}
	for _, n := range nodes {
		if n.Name == local {
			n.Status.Strangers = api.PortSet{}
		}
		for _, r := range ranges {
			if r.AppliesTo(n.Labels) && expectsUnmanaged(r) {
				found := n.Status.Strangers
				n.Status.Strangers = api.PortSet{TCP: found.TCP.Without(r.Ports), UDP: found.UDP.Without(r.Ports)}
			}
		}
		for _, c := range n.Status.Enforcement.Conditions {
			findings = append(findings, condition(n, c)...)
		}
		findings = append(findings, node(n.Name, n.Status)...)
	}
	return findings
}

const readAgentLog = "read its agent's log (journalctl -u berth-agent, or that of its Pod), and check that it reaches a server"

// condition turns one of a node's into a finding.
func condition(n api.Node, e api.Condition) []Finding {
	f := Finding{Severity: Error, Code: string(e.Cause), Message: e.Reason}
	switch e.Cause {
	case api.CauseNoAgent:
		if n.Status.InRanges == 0 {
			return nil
		}
		f.Severity, f.Fix = Warning, "run berth agent --node "+n.Name+" on it"
		f.Message += fmt.Sprintf(", so nothing guards the numbers that its claims hold in ranges (%d in all)", n.Status.InRanges)
	case api.CauseFirewallOff:
		f.Severity, f.Fix = Warning, "run its agent, or berth up, as root and without --firewall=false"
		f.Message += ", so its ranges' sources are not enforced"
	case api.CauseSilent:
		f.Fix = readAgentLog + "; if the node is gone: berth nodes remove " + n.Name
	case api.CauseNotHeardYet:
		f.Severity, f.Fix = Warning, "the server has just started; run berth doctor again in a few seconds"
	case api.CauseFailing:
		f.Fix = "mend that cause; the agent keeps trying"
	case api.CauseBypass:
		f.Fix = "turn that data path's handling of host ports off, or guard the ranges in its own policies; in a cloud, berth-cloud keeps out callers from outside"
	case api.CauseHeldBack:
		f.Fix = "the agent's log names the listener: claim its port, or move it or the range. To cut it off instead, restart the agent with --guard-strangers"
	case api.CauseMachinery:
		f.Severity, f.Fix = Warning, "take those numbers out of the range; to guard one all the same, claim it"
	case api.CauseCutOff:
		f.Fix = "take those numbers out of the range, or allow their callers; the agent then closes them again"
	case api.CauseOpenedByHand:
		f.Fix = "mend the range; they close by themselves, or at once with: berth firewall open --for 0"
	case api.CauseForwardStopped:
		f.Fix = "run berth doctor on that node; remove NOTRACK rules on those ports, and let translated flows through its other firewalls. For Docker's nftables backend, see docs/firewall.md"
	case api.CausePodsUnseen:
		f.Fix = "point the agent's --cni-results, or agent.cniResults in the chart, at the container runtime's CNI results"
	case api.CauseLimitFull:
		f.Severity, f.Fix = Warning, "sources are probably forged; filter the flood ahead of the node"
	case api.CauseKernelLacks:
		f.Severity, f.Fix = Warning, "load that module with modprobe and restart the agent, or run a kernel that has it"
	case api.CauseOtherPortsLate:
		f.Severity, f.Fix = Warning, `run Docker as docker.service with the drop-in berth-docker.conf, under cgroup v2 on a kernel that has nft_socket. Where that cannot be, set "userland-proxy": false in Docker's daemon.json and begin the names of its bridges with br-; that closes the gap, though this warning stays`
		if strings.Contains(f.Message, docker.RootlessGap) {
			f.Fix = "publish that engine's ports in a range with numbers, which is closed from the start; this warning stays while a range has ports: other"
		}
	case api.CauseKeptBans:
		f.Severity, f.Fix = Warning, "make each again with berth ban --name NAME, or lift them all with berth nodes recover "+n.Name+" --force"
	case api.CauseKeptSources:
		f.Severity, f.Fix = Warning, "run berth apply, and mend what berth sources reports; or give them up with berth nodes recover "+n.Name+" --force"
	case api.CauseTableUnknown:
		f.Fix = "apply the ranges and make the bans again; if the node then still recovers: berth nodes recover " + n.Name + " --force"
	case api.CauseDoubt:
		f.Severity, f.Fix = Warning, "test the node from outside with berth verify"
	default:
		return nil // a change is on its way, or the node is recovering
	}
	return []Finding{f}
}

func node(name string, s api.NodeStatus) (findings []Finding) {
	add := func(applies bool, severity model.Severity, code, message, fix string) {
		if applies {
			findings = append(findings, Finding{severity, code, "node " + name + " " + message, fix})
		}
	}
	add(time.Duration(s.Lag) > Lagging, Error, "agent_lagging", fmt.Sprintf("has left a change unapplied for %s", s.Lag), readAgentLog)
	add(s.Recovering && len(s.KeptRanges) == 0, Error, "node_recovering", "takes no claims, since it has not reported what it holds after data was lost",
		"start its agent or adapter; if it has none: berth nodes recover "+name)
	add(len(s.KeptRanges) > 0, Error, "node_recovering", "takes no claims, since it guards ranges that the servers have lost or loosened",
		"define them as they were with berth apply, and give the node the labels that those ranges ask for; to give the ranges up instead: berth nodes recover "+name+" --force")
	add(s.ContainerProblem != "", Error, "containers_not_followed", "does not follow its containers, so their claims are missing or stale: "+s.ContainerProblem,
		"mend that cause, or check that each engine of --docker runs, for Podman with: systemctl enable --now podman.socket. A new token for --docker-token-file needs the name of the old. Release the claims of containers that are gone for good")
	add(len(s.Strangers.TCP)+len(s.Strangers.UDP) > 0, Warning, "stranger", "has programs without a claim listening in its ranges, on "+s.Strangers.String(),
		"run berth doctor on that node")
	return findings
}

// expectsUnmanaged reports whether a range is there for programs that hold no claim.
func expectsUnmanaged(r api.Range) bool { return r.ManagedBy.Foreign() || r.Open == api.OpenAlways }
