package wait_test

import (
	"context"
	"testing"
	"time"

	"github.com/berth/berth/internal/wait"
)

func TestBackoffDoublesUpToItsLimit(t *testing.T) {
	for failures, most := range map[int]time.Duration{0: time.Second, 3: 8 * time.Second, 6: time.Minute, 1000: time.Minute} {
		for range 100 {
			if got := wait.Backoff(failures, time.Second, time.Minute); got < most/2 || got > most {
				t.Fatalf("after %d failures the pause is %s", failures, got)
			}
		}
	}
}

func TestWakingTwiceLeavesOneSignal(t *testing.T) {
	c := make(chan struct{}, 1)
	wait.Wake(c)
	wait.Wake(c)
	if !wait.Until(t.Context(), c) {
		t.Error("the signal did not arrive")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if wait.Until(ctx, c) {
		t.Error("a second signal arrived")
	}
}
