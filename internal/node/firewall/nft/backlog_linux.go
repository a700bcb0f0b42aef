package nft

import (
	"context"
	"time"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/wait"
)

// Queued returns the claims whose latest change is not wholly in force yet.
func (k *Kernel) Queued() []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.backlog.Claims()
}

// allowance returns the weight that may be written at once. The caller holds k.mu.
func (k *Kernel) allowance(now time.Time) int {
	if now.Before(k.restUntil) || !k.backlog.Empty() {
		return firewall.LightWeight
	}
	return firewall.SliceWeight
}

// rest keeps heavy edits to a third of the time, so that light ones find the
// table free however fast the heavy ones come. The caller holds k.mu.
func (k *Kernel) rest(began time.Time) {
	k.restUntil = time.Now().Add(min(2*time.Since(began), 250*time.Millisecond))
}

func (k *Kernel) startBacklog() (stop func(), err error) {
	return background(func(ctx context.Context) {
		for last := false; !last; {
			select {
			case <-k.queued:
			case <-ctx.Done():
				last = true
			}
			for more := true; more; {
				var pause time.Duration
				pause, more = k.writeSlice(ctx.Err() != nil)
				wait.For(ctx, pause)
			}
		}
	}), nil
}

// writeSlice writes the next part of the backlog if that is due, and says
// whether there is more, and how long to wait first.
func (k *Kernel) writeSlice(hurry bool) (pause time.Duration, more bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	began := time.Now()
	if !k.backlog.Empty() && (hurry || !began.Before(k.restUntil)) {
		if err := k.write(k.backlog.Slice(k.rules, firewall.SliceWeight)); err != nil {
			wait.Wake(k.altered) // the caller's Repair gets the error
		}
		k.rest(began)
	}
	if k.backlog.Empty() {
		return 0, false
	}
	return time.Until(k.restUntil), true
}
