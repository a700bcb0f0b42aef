package up

import (
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/internal/wait"
)

// firstValuePatience is how long workloads wait for a name or a published list.
const firstValuePatience = 5 * time.Second

// awaitSources waits briefly until each named source has had a value, or a failure.
// It logs and returns a warning for each that is left without one.
func (h Host) awaitSources(ctx context.Context) (warnings []string) {
	deadline := time.Now().Add(firstValuePatience)
	for waiting := true; waiting; {
		sources, err := h.Runner.Client.Sources(ctx)
		if err != nil {
			return nil // the next call meets the same trouble, and reports it
		}
		waiting, warnings = false, nil
		for _, s := range sources {
			if s.Status.Refreshed.IsZero() {
				waiting = waiting || s.Status.Failures == 0
				warnings = append(warnings, fmt.Sprintf("source %s has nobody until it gets a value: %s; see berth sources", s.Name, s.Trouble(time.Now())))
			}
		}
		waiting = waiting && time.Now().Before(deadline) && wait.For(ctx, 50*time.Millisecond)
	}
	h.warn(warnings)
	return warnings
}
