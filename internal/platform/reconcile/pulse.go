package reconcile

import (
	"context"
	"fmt"
	"reflect"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// Pulse tells the servers that an adapter runs, and whether it is in step.
// Without that, its claims would go stale with nothing to show for it.
type Pulse struct {
	Berth *client.Client
	// Name is the adapter's. Without one, nothing is sent.
	Name string
	// Within is twice the longest time between two beats.
	Within time.Duration
	// Cloud goes with each beat. To change it, set a new one.
	Cloud *api.CloudStatus

	sent    time.Time
	problem string
	cloud   *api.CloudStatus
}

// Beat reports the result of a pass, unless the servers have lately had the same.
func (p *Pulse) Beat(ctx context.Context, result error) {
	problem, within := "", max(p.Within, time.Second)
	if result != nil {
		problem = fmt.Sprintf("%.1000s", strings.ReplaceAll(result.Error(), "\n", "; ")) // joined errors have a line each
	}
	if p.Name == "" || problem == p.problem && reflect.DeepEqual(p.Cloud, p.cloud) && time.Since(p.sent) < within/4 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	// A failure shows as silence, and the next beat tries again.
	if _, err := p.Berth.PutAdapter(ctx, api.Adapter{Name: p.Name, Within: api.Duration(within), Problem: problem, Cloud: p.Cloud}); err == nil {
		p.sent, p.problem, p.cloud = time.Now(), problem, p.Cloud
	}
}
