package agent

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// DefaultNodeName returns the host's name, or "local" if that is no node name.
func DefaultNodeName() string {
	name, _ := os.Hostname()
	if name = strings.ToLower(name); api.CheckName("node", name) != nil {
		return "local"
	}
	return name
}

// describe lays the configuration over what is registered.
func (c Config) describe(registered api.Node) api.Node {
	n := api.Node{
		Name:          c.Node,
		Address:       cmp.Or(c.Address.Unmap(), registered.Address),
		SecondAddress: cmp.Or(c.SecondAddress.Unmap(), registered.SecondAddress),
		PublicAddress: cmp.Or(c.PublicAddress.Unmap(), registered.PublicAddress),
		Labels:        api.Labels{},
		ForwardTo:     registered.ForwardTo,
	}
	if !n.Address.IsValid() {
		n.Address = DefaultAddress()
	}
	maps.Copy(n.Labels, registered.Labels)
	maps.Copy(n.Labels, c.Labels)
	if len(c.ForwardTo) > 0 {
		n.ForwardTo = c.ForwardTo
	}
	return n
}

func sameNode(a, b api.Node) bool {
	return a.Address == b.Address && a.SecondAddress == b.SecondAddress && a.PublicAddress == b.PublicAddress && maps.Equal(a.Labels, b.Labels) && slices.Equal(a.ForwardTo, b.ForwardTo)
}

// reporter is the state of the task that registers the node and sends heartbeats.
type reporter struct {
	*agent
	ready bool
	// confirmAfter is the least time from one heartbeat to one that only confirms a change.
	confirmAfter time.Duration
	// health is as of counted. Confirmations repeat it.
	health  firewall.Health
	counted time.Time
	// fullAt is when a caller last got past each range's limits.
	fullAt map[string]time.Time
	// containerProblem is as of counted too.
	containerProblem string
	// writing is set if the kernel had a queue at the last heartbeat.
	writing bool
	// joinedAt is when the servers last took a join, which the watch is about to bring back.
	joinedAt time.Time
}

func (a *agent) report(ctx context.Context) {
	r := reporter{agent: a, fullAt: map[string]time.Time{}}
	for ctx.Err() == nil {
		r.pause(ctx, r.turn(ctx))
	}
	if r.ready {
		// Nothing will repair the rules now. If this is lost, the servers notice the silence.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		last := r.heartbeat()
		last.Stopped = true
		_, _ = r.Client.Heartbeat(ctx, r.Node, last)
	}
}

// pause waits until the next turn is due.
func (r *reporter) pause(ctx context.Context, longest time.Duration) {
	began, due := time.Now(), time.NewTimer(longest)
	defer due.Stop()
	for {
		select {
		case <-r.changed:
			due.Reset(min(longest, r.confirmAfter) - time.Since(began))
			continue
		case <-due.C:
		case <-r.beat:
		case <-ctx.Done():
		}
		return
	}
}

// turn does what is due, and returns how long to wait for the next turn.
func (r *reporter) turn(ctx context.Context) time.Duration {
	const soon = time.Second
	r.mu.Lock()
	node, registered := r.known.View.Nodes[r.Node]
	live, joined := r.live, r.isMine(node) && !r.hasMoved(node)
	if !registered {
		node = r.known.Node
		node.Status = api.NodeStatus{}
	}
	var request api.Join
	if live && !joined {
		request = r.joinRequest(node)
	}
	left := r.leftCluster()
	r.mu.Unlock()
	var gone error
	if left {
		gone = errors.New("its Kubernetes Node is gone; if it has left the cluster for good, register it with: berth nodes add")
	}
	r.complain("the node is not registered, and its ranges stay closed", gone)
	// Registering before the first snapshot would hide lost data.
	if !live || left {
		return api.HeartbeatInterval
	}
	if !joined && time.Since(r.joinedAt) < soon {
		return soon
	}
	if !joined {
		// The configuration is laid over the node only here, so that an admin's
		// later change stays. The watch brings the result back, and asks for a beat.
		reply, err := r.join(ctx, request, node.Labels)
		r.complain("cannot register the node", err)
		if reply.Joined {
			r.joinedAt = time.Now()
		}
		return soon
	}
	began, h := time.Now(), r.heartbeat()
	reply, err := r.Client.Heartbeat(ctx, r.Node, h)
	if r.complain("cannot send a heartbeat", err); err != nil {
		return soon
	}
	r.confirmAfter = time.Duration(reply.ConfirmAfter)
	r.mu.Lock()
	inForce := r.problem == ""
	r.reached = began
	r.mu.Unlock()
	if !r.ready && inForce {
		r.ready = true
		if r.Ready != nil {
			r.Ready()
		}
	}
	if r.writing {
		return 100 * time.Millisecond // nothing else says when the queue has been written
	}
	return cmp.Or(time.Duration(max(reply.Interval, 0)), api.HeartbeatInterval)
}

func (r *reporter) heartbeat() api.Heartbeat {
	// Confirmations can come many times a second, so the costly parts are not redone for each.
	stale := time.Since(r.counted) > surveyInterval/2
	if stale || r.rangesChanged.Swap(false) {
		r.lookAround()
	}
	if stale && r.kernel != nil {
		r.readHealth()
	}
	if stale {
		r.counted = time.Now()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if stale {
		r.containerProblem = r.findContainerProblem()
	}
	var queued []string
	if r.kernel != nil {
		queued = r.kernel.Queued()
	}
	r.writing = len(queued) > 0
	queued = slices.AppendSeq(slices.Clip(queued), maps.Keys(r.podCheck.withheld))
	return api.Heartbeat{
		Agent: r.identity.ID, Position: r.known.View.Position(), KeptRanges: r.known.Frozen.Kept(),
		Queued: queued[:min(len(queued), api.MaxQueued+1)], Drops: r.health.Drops, Unlimited: r.health.Unlimited,
		AgentStatus: api.AgentStatus{
			Protocol: api.ProtocolVersion, Firewall: r.kernel != nil, Strangers: r.unmanaged, HeldBack: r.lockout.heldRanges(), HeldBackPorts: r.lockout.heldPorts(), Notices: r.notices(),
			Problem: r.problem, Bypass: r.dataPath.Bypass, Doubt: r.dataPath.Doubt, KeptBans: r.known.Frozen.BanNames(), ContainerProblem: r.containerProblem,
		},
	}
}
