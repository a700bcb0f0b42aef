package client

import (
	"context"
	"net/http"
	"strings"
)

type dryRunKey struct{}

// DryRun returns a context in which the servers decide each change and answer as
// usual, but store nothing. A call that has no dry run fails with api.CodeInvalid.
// Ranges, sources, claims, grants, bans and the settings, removal and recovery of nodes have one.
func DryRun(ctx context.Context) context.Context { return context.WithValue(ctx, dryRunKey{}, true) }

// markDryRun returns the request's path, with the parameter dryRun if ctx asks for that.
func markDryRun(ctx context.Context, r request) string {
	switch {
	case r.method == http.MethodGet || ctx.Value(dryRunKey{}) == nil:
		return r.path
	case strings.Contains(r.path, "?"):
		return r.path + "&dryRun=true"
	}
	return r.path + "?dryRun=true"
}
