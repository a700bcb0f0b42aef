package doctor

import (
	"context"
	"fmt"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// Groups finds those of signIn that name a range in which they can open nothing. Only an admin is told.
func Groups(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	// The settings are in no reply, but a dry run that changes nothing warns of them as they are.
	applied, err := berth.Apply(ctx, api.Apply{DryRun: true})
	if api.CodeOf(err) == api.CodeForbidden {
		return nil, nil
	}
	if err != nil {
		return nil, []string{fmt.Sprintf("the groups of signIn: %v", err)}
	}
	for _, warning := range applied.SignInWarnings {
		findings = append(findings, Finding{Warning, "group_range_unusable", warning, "in berth.yaml, mend the group's ranges or make the range grantable, and apply it"})
	}
	return findings, nil
}
