package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/platform/nomad"
)

// Claims finds claims that are unguarded on a node that is not, labels that
// are not served, and public ports that two nodes share. It also says what it could not check.
func Claims(ctx context.Context, berth *client.Client, nodes []api.Node) (findings []Finding, skipped []string) {
	for _, n := range nodes {
		if n.Status.OutsideRanges == 0 || !n.Status.Firewall {
			continue
		}
		claims, err := berth.Claims(ctx, api.ClaimFilter{Node: n.Name})
		if err != nil {
			skipped = append(skipped, fmt.Sprintf("the claims of node %s: %v", n.Name, err))
		}
		claims = slices.DeleteFunc(claims, func(c api.Claim) bool { return c.Status.Cause != api.CauseNoRange })
		if len(claims) > 0 {
			findings = append(findings, Finding{Warning, string(api.CauseNoRange),
				fmt.Sprintf("node %s has claims with a port that is open to anyone (%d in all), such as %q: %s", n.Name, len(claims), claims[0].Name, claims[0].Status.Reason),
				"add a range that has those numbers; berth claims --node " + n.Name + " lists them"})
		}
	}
	services, err := berth.Services(ctx, client.ServiceOptions{OnlyProblems: true})
	if api.CodeOf(err) == api.CodeUnavailable {
		findings = append(findings, Finding{Warning, "discovery_unavailable", fmt.Sprintf("proxies get no endpoints: %v", err), "if data was lost, see \"Lost data\" in docs/failures.md"})
	} else if err != nil {
		skipped = append(skipped, fmt.Sprintf("the services: %v", err))
	}
	var clashes []string
	for _, s := range services {
		clashes = append(clashes, s.Clashes...)
		if len(s.Problems) > 0 {
			findings = append(findings, Finding{Warning, "service_labels", fmt.Sprintf("service %s: %s", s.Name, s.Problems[0]), "correct its labels; berth services " + s.Name + " lists every problem"})
		}
	}
	slices.Sort(clashes)
	for _, clash := range slices.Compact(clashes) {
		findings = append(findings, Finding{Warning, "public_port_shared", clash, "give each node a public address of its own, or ranges of its own by labels"})
	}
	return findings, skipped
}

// Adapters finds those whose claims or rules may be stale, and the rules of others that undo a cloud's.
func Adapters(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	all, err := berth.Adapters(ctx)
	if err != nil {
		return nil, []string{fmt.Sprintf("the adapters: %v", err)}
	}
	for _, a := range all {
		if trouble := a.Trouble(); trouble != "" {
			findings = append(findings, Finding{Error, "adapter_out_of_step", fmt.Sprintf("adapter %s %s", a.Name, trouble),
				"mend that cause, or start the adapter if it is down; until then its claims, endpoints, ranges or rules may be stale. If the adapter is gone for good: berth adapters remove " + a.Name})
		}
		if a.Cloud != nil {
			for _, wider := range a.Cloud.Wider {
				findings = append(findings, Finding{Warning, "cloud_rule_wider", fmt.Sprintf("in %s, %s", a.Cloud.Firewall, wider),
					"narrow or remove that rule; until then the cloud does not keep those callers out"})
			}
		}
	}
	return findings, nil
}

// NomadJobs finds the jobs that lack something that they ask for, such as those
// that reached Nomad without Berth. Sync has noted that on their claims.
func NomadJobs(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	claims, err := berth.Claims(ctx, api.ClaimFilter{Search: nomad.NamePrefix})
	if err != nil {
		return nil, []string{fmt.Sprintf("Nomad's jobs: %v", err)}
	}
	var problems []string
	for _, c := range claims {
		if problem := c.Labels[nomad.ProblemLabel]; problem != "" {
			problems = append(problems, fmt.Sprintf("Nomad job %q in namespace %s: %s", c.Labels[nomad.JobLabel], c.Labels[nomad.NamespaceLabel], problem))
		}
	}
	slices.Sort(problems)
	for _, problem := range slices.Compact(problems) {
		findings = append(findings, Finding{Warning, "nomad_job", problem, "correct the job if need be, and run it again with NOMAD_ADDR set to berth nomad proxy"})
	}
	return findings, nil
}

// ContainerLabels finds the containers with a label for own sources that cannot be honoured.
func ContainerLabels(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	claims, err := berth.Claims(ctx, api.ClaimFilter{Search: "docker.", ManagedBy: api.ManagedByDocker})
	if err != nil {
		return nil, []string{fmt.Sprintf("the containers' labels: %v", err)}
	}
	for _, c := range claims {
		if problem := c.Labels[api.ContainerProblemLabel]; problem != "" {
			findings = append(findings, Finding{Error, string(api.CauseNotPermitted), fmt.Sprintf("the container of claim %q: %s", c.Name, problem),
				"correct its label " + docker.AllowLabel + " and make the container anew, or change the sources or the range in berth.yaml"})
		}
	}
	return findings, nil
}

// Programs finds the workloads that this host could not start, as checkProgram tells, or stop.
func Programs(workloads []config.Workload, checkProgram func(config.Workload) error) (findings []Finding) {
	for _, w := range workloads {
		if err := checkProgram(w); err != nil {
			findings = append(findings, Finding{Error, "program_missing", err.Error(), "install the program, or correct the workload's command, dir or user"})
		}
		if err := w.CheckContainer(); err != nil {
			findings = append(findings, Finding{Warning, "container_workload", err.Error(), "start the container with Docker or Podman itself, and give berth up --docker"})
		}
	}
	return findings
}
