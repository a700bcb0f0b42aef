//go:build e2e && linux

package bench_test

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// BenchmarkTargetConfirmations takes the rate of durable claims over 1,000
// nodes whose simulated agents watch them and confirm each change as real ones
// do. The target is 0.9 of the rate with agents that watch and send their
// heartbeats, but confirm nothing. It also gives the ratio to a server without
// agents, which includes the watches, and the simulation's use of the same cores.
func BenchmarkTargetConfirmations(b *testing.B) {
	const nodes = 1000
	for b.Loop() {
		confirming, watching := newServer(b, b.TempDir(), nodes), newServer(b, b.TempDir(), nodes)
		simulateAgents(b, confirming, true)
		stop := simulateAgents(b, watching, false)
		with, without := rates(b, confirming.claims("a-"), watching.claims("a-"))
		b.ReportMetric(with, "claims/s")
		b.ReportMetric(with/without, "x-not-confirming")

		waited, err := confirming.Client.Wait(b.Context(), api.Wait{For: api.Duration(time.Minute)})
		must(b, err)
		must(b, waited.Err())
		stop()
		with, without = rates(b, confirming.claims("b-"), newServer(b, b.TempDir(), nodes).claims("b-"))
		b.ReportMetric(with/without, "x-no-agents")
	}
}

func simulateAgents(b *testing.B, s server, confirm bool) (stop func()) {
	ctx, cancel := context.WithCancel(b.Context())
	var running sync.WaitGroup
	spread(b, s.nodes, func(_ context.Context, i int) error {
		n, err := s.Node(ctx, s.node(i))
		if err != nil {
			return err
		}
		a := &simulatedAgent{node: n.Name, id: fmt.Sprint("agent-", i), changed: make(chan bool, 1), asked: make(chan bool, 1)}
		a.berth, err = client.New(client.Config{Servers: s.Servers()})
		if err == nil {
			_, err = a.berth.Join(ctx, api.Join{Node: n, Agent: api.AgentIdentity{ID: a.id}})
		}
		running.Go(func() { a.watch(ctx, confirm) })
		running.Go(func() { a.beat(ctx) })
		return err
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	b.Cleanup(stop)
	return stop
}

// simulatedAgent makes an agent's calls, and has no kernel.
type simulatedAgent struct {
	berth          *client.Client
	node, id       string
	position       atomic.Pointer[api.Position]
	changed, asked chan bool
}

func (a *simulatedAgent) watch(ctx context.Context, confirm bool) {
	var view api.View
	_ = a.berth.Watch(ctx, client.WatchOptions{WatchFilter: api.WatchFilter{Node: a.node}}, func(e api.Event) error {
		view.Apply(api.Event{Type: e.Type, Epoch: e.Epoch, Revision: e.Revision, History: e.History})
		a.position.Store(new(view.Position()))
		wake := a.changed
		if e.Confirm {
			wake = a.asked
		}
		if confirm && (e.Confirm || len(e.Claims) > 0) && len(wake) == 0 {
			wake <- true
		}
		return nil
	})
}

func (a *simulatedAgent) beat(ctx context.Context) {
	for ctx.Err() == nil {
		reply, _ := a.berth.Heartbeat(ctx, a.node, api.Heartbeat{Agent: a.id, AgentStatus: api.AgentStatus{Firewall: true}, Position: *cmp.Or(a.position.Load(), &api.Position{})})
		began, due := time.Now(), time.NewTimer(api.HeartbeatInterval)
		for waiting := true; waiting; {
			waiting = false
			select {
			case <-a.changed:
				due.Reset(min(api.HeartbeatInterval, time.Duration(reply.ConfirmAfter)) - time.Since(began))
				waiting = true
			case <-a.asked:
			case <-due.C:
			case <-ctx.Done():
			}
		}
	}
}
