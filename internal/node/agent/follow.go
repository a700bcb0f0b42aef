package agent

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/node/replica"
	"github.com/berth/berth/internal/wait"
)

// follow applies what the servers send. While they send nothing, or refuse
// the agent, it changes nothing. It fails only if the node has another agent.
func (a *agent) follow(ctx context.Context) error {
	const topic = "cannot follow the servers; the rules stay as they are"
	options := client.WatchOptions{WatchFilter: api.WatchFilter{Node: a.Node, Access: true}}
	options.Trim = func(e *api.Event) {
		services, removed := e.Services, e.Removed.Services
		if a.spool.trim(e); a.Window != nil { // no rule uses them, but the window shows them
			e.Services, e.Removed.Services = services, removed
		}
		if e.More {
			wait.Wake(a.dirty) // a large snapshot must not pile up in memory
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
			if a.apply(e); e.Type == api.EventSnapshot {
				a.Window.noteSnapshot()
			}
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
	if e.Type == api.EventSnapshot {
		if err := a.reportLoss(ctx, e); err != nil {
			return err
		}
	} else if len(e.Nodes) == 0 {
		return nil
	}
	return a.challenge(ctx, replica.NodeOf(e))
}

// apply has the replica decide what an event means, and carries that out.
func (a *agent) apply(e api.Event) {
	a.mu.Lock()
	defer a.mu.Unlock()
	defer a.spool.applied()
	was := a.known.Node
	e = a.known.WithoutRepeats(e)
	clockStep := a.clock.hear(e)
	change := a.known.Apply(e)
	a.live = true
	if !a.known.Inherited {
		a.enforce(e, change, clockStep)
	}
	node, registered := a.known.View.Nodes[a.Node]
	nodeChanged := !registered || !sameNode(was, node) || a.isMine(was) != a.isMine(node) || !was.Status.KeepsSame(node.Status)
	if e.Confirm || change.Anew || nodeChanged && len(e.Nodes)+len(e.Removed.Nodes) > 0 {
		wait.Wake(a.beat)
	} else if !change.Empty() || len(e.History) > 0 { // a server that has started knows of no confirmation yet
		wait.Wake(a.changed)
	}
	if change.Anew || len(e.Nodes) > 0 {
		a.explainRecovery()
	}
}

// clockTolerance is how far the clock may move ahead before the kernel's timeouts are written anew.
const clockTolerance = 500 * time.Millisecond

// enforce records an event, and then changes the kernel's rules. The caller holds a.mu.
func (a *agent) enforce(e api.Event, change replica.Change, clockStep time.Duration) {
	if e.Type == api.EventSnapshot || !a.hasState {
		a.recordAll()
	} else if e.Len()+e.Removed.Len()+len(e.History) > 0 {
		a.record(line{Event: &e})
	}
	if clockStep.Abs() > clockTolerance {
		a.recordHost()
	}
	switch {
	case change.Anew:
		a.install()
		a.rangesChanged.Store(true)
	case a.kernel != nil && !change.Empty():
		var err error
		if change.Sources {
			err = a.kernel.UpdateSources(a.known.Sources())
		}
		a.noteBans(change.Access)
		a.note(cmp.Or(err, a.kernel.UpdateAccess(change.Access), a.kernel.Update(a.podCheck.filter(change.Removed, firewall.CloseInherited(change.Put, a.containers)))))
	}
	// A ban may last longer in the kernel than it should, since the servers end it. A grant may not.
	if clockStep > clockTolerance && a.kernel != nil && len(a.known.View.Grants) > 0 {
		a.note(a.kernel.UpdateAccess(a.known.Grants()))
	}
	a.checkForwarding(e.Claims)
	a.logWithheld(e.Claims)
}

// install puts the whole state in force. The caller holds a.mu.
func (a *agent) install() {
	ranges := a.known.Ranges()
	a.hasState = true
	if a.kernel != nil {
		a.reviewNumbers(ranges)
		a.installReviewed(ranges)
	} else {
		a.guarding() // there are no rules to wait for
		a.journal.unsaved.ranges = true
	}
	a.checkEphemeral(ranges)
}

// installReviewed is install for ranges that the lock-out guard has seen. The caller holds a.mu.
func (a *agent) installReviewed(ranges []api.Range) {
	a.journal.unsaved.ranges = true
	a.recordHost()
	last := a.rules
	a.rules = firewall.NewRules(a.known.Node, ranges, a.lockout.heldPorts())
	a.rules.Now, a.rules.Sources = a.clock.now, a.known.Sources()
	a.rules.Update(nil, slices.AppendSeq(firewall.CloseInherited(a.podCheck.filterAll(a.known.View.Claims), a.containers), maps.Values(a.containers)))
	if a.clock.set { // after a reboot, nobody can tell how long a grant has left until a server is heard
		a.rules.UpdateAccess(a.known.Grants())
	}
	made, lifted := a.changedBans()
	if last == nil {
		a.rules.UpdateAccess(made)
		a.note(a.kernel.Install(a.rules))
	} else {
		// A list of bans can be long, so only its changes are made: the new ones before anything opens.
		a.rules.KeepBans(last)
		a.note(cmp.Or(a.kernel.UpdateAccess(made), a.kernel.Install(a.rules), a.kernel.UpdateAccess(lifted)))
	}
}

// changedBans returns the bans that the kernel does not have as they are, and
// those that it should no longer have. The caller holds a.mu.
func (a *agent) changedBans() (made, lifted firewall.Access) {
	stale := maps.Clone(a.bans)
	for _, b := range a.known.Policy().KernelBans() {
		if !reflect.DeepEqual(b, a.bans[b.Name]) {
			made.Bans = append(made.Bans, b)
		}
		delete(stale, b.Name)
	}
	lifted.RemovedBans = slices.Collect(maps.Keys(stale))
	a.noteBans(firewall.Access{Bans: made.Bans, RemovedBans: lifted.RemovedBans})
	return made, lifted
}

func (a *agent) noteBans(change firewall.Access) {
	for _, name := range change.RemovedBans {
		delete(a.bans, name)
	}
	for _, b := range change.Bans {
		a.bans[b.Name] = b
	}
}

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
