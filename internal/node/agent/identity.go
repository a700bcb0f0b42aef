package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/proc"
)

// errNotJoined ends a watch whose node has, or may have, another agent.
var errNotJoined = errors.New("this is not yet the node's agent")

func newIdentity() api.AgentIdentity {
	// What the system does not tell stays empty, and only makes a restart slower.
	host, _ := os.Hostname()
	process, _ := proc.Identify(os.Getpid())
	identity := api.AgentIdentity{ID: rand.Text(), Host: host, Process: process, Network: networkNamespace()}
	if link, ok := interfaceWith(DefaultAddress()); ok {
		identity.Hardware = link.HardwareAddr.String()
	}
	return identity
}

// interfaceWith returns this host's interface that has an address.
func interfaceWith(address netip.Addr) (net.Interface, bool) {
	links, _ := net.Interfaces() // none that can be seen has it
	for _, link := range links {
		addresses, _ := link.Addrs()
		for _, a := range addresses {
			if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr() == address {
				return link, true
			}
		}
	}
	return net.Interface{}, false
}

// isMine reports whether this is the node's agent.
func (a *agent) isMine(n api.Node) bool {
	return n.Status.AgentIdentity != nil && n.Status.AgentIdentity.ID == a.identity.ID
}

// succeeds reports whether the node's agent is known to have stopped. The caller holds a.mu.
func (a *agent) succeeds(n api.Node) bool {
	last, mine := n.Status.AgentIdentity, a.identity
	if a.Sole || a.lossReport != "" && n.Status.LastReport == a.lossReport {
		// The data's agent is from before what this one has just reported.
		return true
	}
	if last.Process.Boot == "" || last.Process.Boot != mine.Process.Boot || last.Network != mine.Network {
		return false
	}
	// Only one agent in a network namespace can have the table.
	return a.kernel != nil && n.Status.Firewall || last.Process == mine.Process || proc.Gone(last.Process)
}

// hasRival reports whether the node may have another agent that is running. The caller holds a.mu.
func (a *agent) hasRival(n api.Node) bool {
	return n.Status.AgentIdentity != nil && !a.isMine(n) && !a.succeeds(n)
}

// joinRequest asks for the node as it is registered, or was. The caller holds a.mu.
func (a *agent) joinRequest(n api.Node) api.Join {
	j := api.Join{Node: a.describe(n), Agent: a.identity}
	j.Agent.ChosenAddress = a.ownAddress(n)
	j.Node.Address = cmp.Or(j.Agent.ChosenAddress, j.Node.Address)
	last := n.Status.AgentIdentity
	if last == nil {
		return j
	}
	if a.succeeds(n) {
		j.Succeeds = last.ID
	}
	boots := slices.Clone(last.OtherBoots)
	_, hasAddress := interfaceWith(n.Address)
	sameMachine := a.Sole || hasAddress || last.Hardware != "" && last.Hardware == a.identity.Hardware
	if !sameMachine {
		boots = append(boots, last.Process.Boot)
	}
	boots = slices.DeleteFunc(boots, func(boot string) bool { return boot == a.identity.Process.Boot })
	j.Agent.OtherBoots = boots[max(0, len(boots)-api.MaxOtherBoots):]
	return j
}

// join sends a request. If the configured labels are refused, it joins with
// the registered ones, since the node needs its agent all the same.
func (a *agent) join(ctx context.Context, j api.Join, registered api.Labels) (api.JoinReply, error) {
	reply, err := a.Client.Join(ctx, j)
	if api.CodeOf(err) == api.CodeRangeInUse {
		a.complain("the node keeps its registered labels", err)
		j.Node.Labels = registered
		reply, err = a.Client.Join(ctx, j)
	}
	if reply.Joined {
		a.Log.Info("registered the node", "node", a.Node, "address", j.Node.Address)
	}
	return reply, err
}

// challenge returns nil if the node has no other agent. Otherwise it asks to
// take over, and returns errNotJoined, or api.CodeExists if the other is running.
func (a *agent) challenge(ctx context.Context, n api.Node) error {
	a.mu.Lock()
	if !a.hasRival(n) {
		a.challenged = time.Time{}
		a.mu.Unlock()
		return nil
	}
	if a.challenged.IsZero() {
		a.challenged = time.Now()
	}
	a.live = false
	j := a.joinRequest(n)
	j.Waited = api.Duration(time.Since(a.challenged))
	a.mu.Unlock()

	reply, err := a.join(ctx, j, n.Labels)
	if err != nil {
		return err
	}
	if !reply.Joined {
		a.complain("waiting to take the node over; the rules stay as they are", errors.New(reply.Reason))
	}
	return errNotJoined
}
