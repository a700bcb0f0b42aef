package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// Certificates finds the servers whose certificate has ended, or soon will.
func Certificates(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	servers, err := berth.RunningServers(ctx)
	if err != nil {
		return nil, []string{fmt.Sprintf("the servers' certificates: %v", err)}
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
	return findings, nil
}
