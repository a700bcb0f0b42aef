package adapter

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
)

// refusal is why a container's claim is missing or stale.
type refusal struct {
	container string
	reason    error
	// open are the container's host ports that no range guards.
	open api.Spans
}

// refusals are those of one pass.
type refusals []refusal

// worst describes one refusal, since a heartbeat has room for little: one that
// leaves a port open, if there is any. It is nil without refusals.
func (r refusals) worst() error {
	if len(r) == 0 {
		return nil
	}
	first := slices.MinFunc(r, func(a, b refusal) int {
		return cmp.Or(cmp.Compare(len(b.open), len(a.open)), cmp.Compare(a.container, b.container))
	})
	text := "the claim of container " + first.container + " is refused"
	if len(r) > 1 {
		text += fmt.Sprintf(" (%d in all)", len(r))
	}
	if len(first.open) > 0 {
		text += fmt.Sprintf("; its host port %.200s is in no range, and open to anyone", first.open)
	}
	return fmt.Errorf("%s. The reason: %w", text, first.reason)
}
