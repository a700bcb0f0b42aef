// Package wait pauses a loop without outlasting its context, and wakes it.
package wait

import (
	"context"
	"math/rand/v2"
	"time"
)

// For waits until d has passed or ctx has ended, and reports whether ctx is still live.
func For(ctx context.Context, d time.Duration) bool { return Until(ctx, time.After(d)) }

// Until waits until c delivers or is closed, or ctx has ended, and reports whether ctx is still live.
func Until[T any](ctx context.Context, c <-chan T) bool {
	select {
	case <-c:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Wake signals on a channel with a buffer of one. It never blocks: a signal
// that is still waiting to be received stands for this one too.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Jitter returns between half of d and d, so that many programs do not act in step.
func Jitter(d time.Duration) time.Duration { return d/2 + rand.N(d/2+1) }

// Backoff returns a jittered pause that starts at first, and doubles with each failure up to longest.
func Backoff(failures int, first, longest time.Duration) time.Duration {
	const mostDoublings = 16 // so that the shift cannot overflow
	return Jitter(min(first<<min(failures, mostDoublings), longest))
}
