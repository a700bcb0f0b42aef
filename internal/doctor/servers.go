package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// Servers finds those whose certificate has ended or soon will, and what endangers their quorum.
func Servers(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	servers, err := berth.RunningServers(ctx)
	if err != nil {
		return nil, []string{fmt.Sprintf("the servers: %v", err)}
	}
	for _, s := range servers {
		left := time.Until(s.CertificateExpires)
		if s.CertificateExpires.IsZero() || left > api.CertificateNotice {
			continue
		}
		severity, verb := Warning, "expires"
		if left < 0 {
			severity, verb = Error, "expired"
		}
		findings = append(findings, Finding{severity, "certificate_expiring",
			fmt.Sprintf("the certificate of server %s %s at %s, after which no agent or command can reach it", s.Name, verb, s.CertificateExpires.UTC().Format(time.RFC3339)),
			"renew it, as with berth tls init; the server notices the new files"})
	}
	return append(findings, Members(servers)...), nil
}

// Members finds what is wrong among the servers of an embedded etcd.
func Members(servers []api.Server) (findings []Finding) {
	voters, leader := 0, false
	for _, s := range servers {
		m := s.Member
		if m.Role == api.Leader || m.Role == api.Follower {
			voters, leader = voters+1, leader || m.Role == api.Leader
		}
		if m.Away {
			findings = append(findings, Finding{Warning, "server_away", fmt.Sprintf("server %s does not answer at %s", s.Name, m.Address),
				fmt.Sprintf("start Berth there, or read in its log why its server does not run; if it is gone for good, and the others have a leader, run berth servers remove %s", s.Name)})
		}
	}
	if voters > 0 && !leader {
		findings = append(findings, Finding{Error, "no_quorum", "the servers have no leader, so nothing can change",
			"bring back those that are away; if most are gone for good, run berth servers recover on one survivor"})
	}
	if warning := api.QuorumWarning(voters); warning != "" {
		findings = append(findings, Finding{Warning, "two_servers", warning, "run berth invite --as server"})
	}
	return findings
}
