// Package wait pauses a loop without outlasting its context.
package wait

import (
	"context"
	"time"
)

// For waits until d has passed or ctx has ended, and reports whether ctx is still live.
func For(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
