package adapter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// confirmWait is how long a reconciler waits for an agent, before it lets other
// work go first and tries again after confirmRetry.
const (
	confirmWait  = api.Duration(250 * time.Millisecond)
	confirmRetry = time.Second
)

// guard is what is known of a node's firewall.
type guard struct {
	// ranges names those that the node's agent is known to guard.
	ranges []string
	// problem says why that is not all of the node's ranges, if it is not.
	problem error
	// waiting is set if the problem may end without a change in Berth's watch.
	waiting bool
	// settled is set if the agent has done all that it can.
	settled bool
	// hasRanges is set if the node has anything to guard.
	hasRanges bool
}

// confirmation is what an agent has confirmed. It is remembered, so that a
// node's capacity does not come and go with each claim that is on its way.
type confirmation struct {
	node   types.UID
	ranges []string
}

// checkGuard learns which of a node's ranges are in its kernel.
func (a *Adapter) checkGuard(ctx context.Context, node *corev1.Node, registered api.Node, all ports.Ranges) (guard, error) {
	var g guard
	status := registered.Status
	for _, r := range all.On(registered.Labels) {
		g.hasRanges = true
		g.ranges = append(g.ranges, r.Name)
	}
	if len(all) == 0 {
		// The agent would confirm that it guards nothing, just before the ranges arrive.
		g.problem = errors.New("there are no ranges yet; create a PortRange")
	}
	var before confirmation
	if known, ok := a.confirmed.Load(node.Name); ok {
		before = known.(confirmation)
	}
	working := status.Agent && status.Firewall && !status.Silent && !status.Stopped && status.Problem == "" && status.Bypass == ""
	rebooted := rebootedAlone(node, status)
	if working = working && !rebooted; !working || before.node != node.UID {
		a.confirmed.Delete(node.Name)
		before = confirmation{}
	}
	isNew := func(name string) bool { return !slices.Contains(before.ranges, name) }
	if working && before.node != "" && !slices.ContainsFunc(g.ranges, isNew) {
		g.settled = true
		return g, nil
	}
	wait := api.Wait{Node: node.Name, Ranges: g.ranges, UntilSettled: true}
	if working {
		wait.For = confirmWait
	}
	waited, err := a.berth.Wait(ctx, wait)
	if err != nil {
		return guard{}, err
	}
	if rebooted { // the servers may not have missed its last agent yet
		return guard{hasRanges: g.hasRanges, problem: errors.New("the node has booted, and its agent has not run since; see the Pods of the DaemonSet berth-agent")}, nil
	}
	if len(waited.Lagging) > 0 && !waited.Lagging[0].GuardsClaims() {
		lag := waited.Lagging[0]
		g.problem = fmt.Errorf("%s; if this lasts, see the agent's log, or run: berth doctor", lag.Reason)
		g.ranges, g.waiting, g.settled = slices.DeleteFunc(g.ranges, isNew), working && !lag.Settled, lag.Settled
		return g, nil
	}
	g.settled = true
	a.confirmed.Store(node.Name, confirmation{node.UID, g.ranges})
	return g, nil
}
