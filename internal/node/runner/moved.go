package runner

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

// Moved restarts the programs that cannot do without their node's new address:
// those whose command or env has it, and all if others could not reach the
// former one. The rest get it at their next start, so that no caller is cut off for nothing.
func (g *Group) Moved(ctx context.Context, former netip.Addr) {
	var specs []Spec
	var steps []Step
	for _, name := range g.names() {
		spec := g.members[name].spec
		specs = append(specs, spec)
		if former.IsLoopback() || spec.usesAddress() {
			g.Log.Info("restarting the program, to give it the node's new address", "claim", name)
			steps = append(steps, Step{Claim: name, Action: Restart, KeepsClaim: true})
		}
	}
	g.Stop(steps)
	_ = g.Start(ctx, specs, true, func([]api.Claim) {}) // it logs those that fail, and tries them again
}

func (s Spec) usesAddress() bool {
	texts := slices.AppendSeq(slices.Clone(s.Command), maps.Values(s.Env))
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(text, "BERTH_ADDR_") })
}
