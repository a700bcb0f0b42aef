package agent

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/wait"
)

// follow applies what the servers send. While they send nothing, or refuse
// the agent, it changes nothing. It fails only if the node has another agent.
func (a *agent) follow(ctx context.Context) error {
	const topic = "cannot follow the servers; the rules stay as they are"
	options := client.WatchOptions{WatchFilter: api.WatchFilter{Node: a.Node, Access: true}}
	options.Trim = func(e *api.Event) {
		a.spool.trim(e)
		if e.More {
			signal(a.dirty) // a large snapshot must not pile up in memory
		}
	}
	connected := true
	options.OnError = func(err error) {
		if connected {
			a.Log.Warn(topic, "error", err)
		}
		connected = false
	}
	for {
		err := a.Client.Watch(ctx, options, func(e api.Event) error {
			if err := a.admit(ctx, e); err != nil {
				return err
			}
			if e.Type == api.EventSnapshot {
				if !connected {
					a.Log.Info("following the servers", "revision", e.Revision)
				}
				connected = true
				a.complain(topic, nil)
			}
			a.apply(e)
			return nil
		})
		delay := time.Second
		switch {
		case api.CodeOf(err) == api.CodeExists:
			return err
		case errors.Is(err, errReported):
			delay = 10 * time.Millisecond
		case ctx.Err() == nil && !errors.Is(err, errNotJoined):
			a.complain(topic, err)
			connected, delay = false, 2*time.Second
		}
		if !wait.For(ctx, delay) {
			return nil
		}
	}
}

// admit returns an error if an event must not be applied.
func (a *agent) admit(ctx context.Context, e api.Event) error {
	var node api.Node
	if len(e.Nodes) > 0 {
		node = e.Nodes[0] // the watch has no other
	}
	if e.Type == api.EventSnapshot {
		if err := a.reportLoss(ctx, e, node); err != nil {
			return err
		}
	} else if len(e.Nodes) == 0 {
		return nil
	}
	return a.challenge(ctx, node)
}

func (a *agent) apply(e api.Event) {
	a.mu.Lock()
	defer a.mu.Unlock()
	defer a.spool.applied()
	snapshot := e.Type == api.EventSnapshot
	var guarded []api.Range
	if snapshot {
		guarded = a.guardedRanges()
	}
	e = a.withoutRepeats(e)
	keptBefore, keptBansBefore := len(a.Kept), len(a.KeptBans)
	if a.forgotten {
		a.View.Bans, a.KeptBans = nil, nil
	}
	clockWasBehind := a.followClock(e)
	a.keepTableBans(e)
	a.memory.apply(e, a.Node, guarded)
	a.hasState, a.live, a.forgotten, a.table = true, true, false, nil

	was := a.node
	node, registered := a.View.Nodes[a.Node]
	if registered {
		a.node = node
	}
	rangesChanged := len(e.Ranges)+len(e.Removed.Ranges) > 0 || len(a.Kept) != keptBefore
	if snapshot || rangesChanged || len(a.KeptBans) != keptBansBefore || was.Address != a.node.Address || !maps.Equal(was.Labels, a.node.Labels) {
		a.install()
		a.rangesChanged.Store(true)
		signal(a.beat)
	} else if a.kernel != nil && e.Len()+e.Removed.Len() > len(e.Nodes)+len(e.Removed.Nodes) {
		// Grants first, so that the next holder of a number inherits none.
		a.note(cmp.Or(a.kernel.UpdateAccess(a.changedAccess(e)), a.kernel.Update(a.podCheck.filter(e.Removed.Claims, e.Claims))))
		signal(a.changed)
	}
	if clockWasBehind && a.kernel != nil && a.rules != nil {
		a.note(a.kernel.UpdateAccess(a.allGrants())) // with shorter timeouts
	}
	if e.Confirm {
		signal(a.beat)
	} else if len(e.History) > 0 {
		signal(a.changed) // a server has started, and knows of no confirmation yet
	}

	// Nothing below may delay a port's opening.
	if e.Len()+e.Removed.Len()+len(e.History) > 0 {
		a.saveEvent(e)
	}
	if snapshot || len(e.Nodes)+len(e.Removed.Nodes) > 0 {
		a.checkFence(node)
		if !registered || !sameNode(was, node) || a.isMine(was) != a.isMine(node) {
			signal(a.beat)
		}
	}
	a.checkForwarding(e.Claims)
	a.logWithheld(e.Claims)
}

// install puts the whole view in force. The caller holds a.mu.
func (a *agent) install() {
	ranges := a.ranges()
	if a.kernel != nil {
		a.reviewNumbers(ranges)
		a.installReviewed(ranges)
	} else {
		a.guarding() // there are no rules to wait for
		a.saveAll()
	}
	a.checkEphemeral(ranges)
}

// installReviewed is install for ranges that the lock-out guard has seen. The caller holds a.mu.
func (a *agent) installReviewed(ranges []api.Range) {
	last := a.rules
	a.rules = firewall.NewRules(a.node, ranges, a.lockout.heldPorts())
	a.rules.Now = a.clock.now
	a.rules.Update(nil, slices.AppendSeq(a.podCheck.filterAll(a.View.Claims), maps.Values(a.containers)))
	a.rules.UpdateAccess(a.allGrants())
	bans, lifted := a.changedBans()
	if last == nil {
		a.rules.UpdateAccess(bans)
		a.note(a.kernel.Install(a.rules))
	} else {
		// A list of bans can be long, so only its changes are made: the new ones before anything opens.
		a.rules.KeepBans(last)
		a.note(cmp.Or(a.kernel.UpdateAccess(bans), a.kernel.Install(a.rules), a.kernel.UpdateAccess(lifted)))
	}
	a.saveAll()
}

// ranges returns the ranges that this node has. The caller holds a.mu.
func (a *agent) ranges() []api.Range { return a.memory.ranges(a.node.Labels) }

func (a *agent) checkForwarding(claims []api.Claim) {
	for _, c := range claims {
		if !c.Forwarded() {
			continue
		}
		if a.kernel == nil {
			a.warn("claims with a targetAddress are not forwarded", errors.New("the firewall is off; start Berth without --firewall=false"))
			return
		}
		if err := a.rules.Unforwarded(c); err != nil {
			a.Log.Warn("a claim is not forwarded at its published address", "claim", c.Name, "error", err)
		}
		for _, target := range c.Targets() {
			topic := "other hosts cannot reach ports that are forwarded over IPv6"
			if target.Is4() {
				topic = "other hosts cannot reach ports that are forwarded over IPv4"
			}
			a.warn(topic, nft.CheckRouting(target))
		}
	}
}
