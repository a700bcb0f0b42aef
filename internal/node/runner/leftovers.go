package runner

import (
	"context"
	"encoding/json"
	"os"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/proc"
)

// Succeed releases what dead processes left behind, and notes this process in
// file for its own successor. The caller must be the only user of file, which
// proves that the process noted there is gone, also where the system cannot
// tell: a restarted container has a new PID namespace.
//
// The names get their numbers back when they are claimed again. A host of a
// cluster gives its node, and keeps the claims that it remembers.
func (r *Runner) Succeed(ctx context.Context, file, node string) error {
	var predecessor api.Process
	if text, err := os.ReadFile(file); err == nil {
		_ = json.Unmarshal(text, &predecessor) // a torn note leaves only the system's evidence
	}
	claims, err := r.Client.Claims(ctx, api.ClaimFilter{Node: node, ManagedBy: api.ManagedByBerth})
	if err != nil {
		return err
	}
	for _, c := range claims {
		if c.Process != nil && !r.Holdings.Has(c.Name, c.UID) && (*c.Process == predecessor || proc.Gone(*c.Process)) {
			if err := r.Client.Release(ctx, c.Name, c.UID); err != nil {
				return err
			}
			r.Log.Info("released the claim of a process that is gone", "claim", c.Name)
		}
	}
	self, err := proc.Identify(os.Getpid())
	if err != nil {
		return err
	}
	text, err := json.Marshal(self)
	if err != nil {
		return err
	}
	return os.WriteFile(file, text, 0o600)
}
