package ledger

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// Claim decides a request to make or repeat a normalized claim. A new claim
// gets newUID.
func (b *Batch) Claim(caller api.Token, req api.Claim, newUID string) Decision {
	p, e := b.claimPart(req.Name, req.Node)
	switch {
	case p == nil:
		return Decision{Later: true}
	case e != nil:
		return p.answer(b.repeat(p, e, caller, req))
	case req.UID != "":
		return p.answer(Decision{Err: b.state.absent(req)})
	}
	c, err := b.grant(p, caller, req, newUID)
	return p.answer(Decision{Claim: c, Created: err == nil, Writes: err == nil, Err: err})
}

func (b *Batch) grant(p *part, caller api.Token, c api.Claim, uid string) (api.Claim, error) {
	n := b.state.registeredNode(c.Node)
	if err := permit(caller, c); err != nil {
		return api.Claim{}, err
	}
	if n == nil {
		return api.Claim{}, UnknownNode(c.Node)
	}
	if err := n.takesClaims(c); err != nil {
		return api.Claim{}, err
	}
	c.Ports = slices.Clone(c.Ports)
	if err := b.state.resolveRanges(n, c); err != nil {
		return api.Claim{}, err
	}
	if err := b.state.permitOnNode(caller, n, c); err != nil {
		return api.Claim{}, err
	}
	if err := cmp.Or(b.state.permitTargets(caller, n, p, c), permitLists(caller, n, p, c), n.checkListeners(caller, c)); err != nil {
		return api.Claim{}, err
	}
	numbers := &chooser{state: b.state, node: n, part: p, taken: b.takenIn(p), caller: caller, claim: c}
	if err := numbers.choose(); err != nil {
		return api.Claim{}, err
	}
	c.UID, c.Owner, c.Created, c.Expires, c.Avoid, c.Overlaps = uid, caller.Name, b.now, b.expiry(c), nil, nil
	data := pack(c)
	if err := b.checkQuota(caller, cost(data)); err != nil {
		numbers.undoUpTo(len(c.Ports))
		return api.Claim{}, err
	}
	b.put(p, Key{KindClaim, c.Name}, data)
	b.grown[c.Owner] += cost(data)
	p.targets.count(c, c.Owner, 1)
	p.bump()
	if c.Observed() {
		c.Overlaps = overlaps(n, p.granted, c)
	}
	p.granted = append(p.granted, c)
	return c, nil
}

func (b *Batch) expiry(c api.Claim) time.Time {
	if c.TTL == 0 {
		return time.Time{}
	}
	return b.now.Add(time.Duration(c.TTL))
}

// takesClaims refuses what the node's condition forbids. An observed claim
// records a fact, so it always gets in.
func (n *node) takesClaims(c api.Claim) error {
	switch {
	case c.Observed():
	case n.Status.Draining:
		return api.Errorf(api.CodeNodeDraining, "node %s is draining and takes no new claims; use another, or end that: berth nodes drain --undo %s", n.Name, n.Name)
	case n.Status.Recovering:
		return n.recoveryError()
	}
	return nil
}

// repeat decides a request for a name that is live.
func (b *Batch) repeat(p *part, e *entry, caller api.Token, req api.Claim) Decision {
	c := b.state.describe(e)
	if !caller.Keeps(c) {
		return Decision{Err: anothers("claim", c.Name)}
	}
	if req.UID != "" && req.UID != c.UID {
		return Decision{Err: api.Errorf(api.CodeClaimConflict, "claim %q with uid %s has been released, and the name is now another claim's", c.Name, req.UID)}
	}
	stored := e.claim()
	// A process that knows the uid succeeds the one that made the claim.
	if req.UID != "" && req.Process != nil && c.Process != nil {
		c.Process, stored.Process = req.Process, req.Process
	}
	if what := b.state.difference(c, req); what != "" {
		return Decision{Err: api.Errorf(api.CodeClaimConflict,
			"claim %q exists, and %s; only targetAddress, ready and labels can change, so use another name or release it first: berth release %s", c.Name, what, c.Name)}
	}
	retarget, wasForwarded := !slices.Equal(req.Targets(), c.Targets()), c.Forwarded()
	// Only labels count, so that a token at its quota can still withdraw or move a claim.
	growth := labelBytes(req.Labels) - labelBytes(c.Labels)
	for _, version := range []*api.Claim{&c, &stored} {
		version.TargetAddress, version.TargetAddresses = req.TargetAddress, req.TargetAddresses
		version.Ready, version.Labels, version.Expires = req.Ready, req.Labels, b.expiry(c)
	}
	if err := permit(caller, c); err != nil {
		return Decision{Err: err}
	}
	if retarget {
		if err := cmp.Or(b.state.permitOnNode(caller, e.node, c), b.state.permitTargets(caller, e.node, p, c)); err != nil {
			return Decision{Err: err}
		}
	}
	if c.Forwarded() && !wasForwarded {
		if err := e.node.checkFirstTarget(caller, stored, c); err != nil {
			return Decision{Err: err}
		}
	}
	if err := b.checkQuota(caller, growth); err != nil {
		return Decision{Err: err}
	}
	data := pack(stored)
	if string(data) == e.data {
		return Decision{Claim: c}
	}
	b.put(p, Key{KindClaim, c.Name}, data)
	b.grown[c.Owner] += max(growth, 0)
	if retarget {
		p.targets.count(c, c.Owner, 1)
		p.bump()
	}
	return Decision{Claim: c, Writes: true}
}

// difference says how a request departs from a live claim in what cannot
// change, or returns "".
func (s *State) difference(c, req api.Claim) string {
	switch {
	case req.Node != c.Node:
		return fmt.Sprintf("is on node %s", c.Node)
	case req.Service != c.Service:
		return fmt.Sprintf("has service %q", c.Service)
	case req.ManagedBy != c.ManagedBy:
		return fmt.Sprintf("has managedBy %q", c.ManagedBy)
	case req.TTL != c.TTL:
		return fmt.Sprintf("has ttl %s", c.TTL)
	case req.Process != nil && c.Process == nil:
		return "belongs to no process"
	case req.Process != nil && *req.Process != *c.Process:
		return fmt.Sprintf("belongs to process %d", c.Process.PID)
	case !sameMesh(c.Mesh, req.Mesh):
		return "has other sidecar settings"
	case len(req.Ports) != len(c.Ports):
		return fmt.Sprintf("has %d ports, not %d", len(c.Ports), len(req.Ports))
	}
	for _, want := range req.Ports {
		have, ok := c.Port(want.Name)
		if !ok || have.Name != want.Name {
			return fmt.Sprintf("has no port %q", want.Name)
		}
		if !want.HostAddress.IsValid() && !c.Observed() && s.ranges[have.Range].Network.IsValid() {
			want.HostAddress = have.HostAddress // Berth gave it
		}
		if !have.Satisfies(want) || have.HostAddress != want.HostAddress {
			return fmt.Sprintf("its port %q was claimed with other settings", want.Name)
		}
	}
	return ""
}

func sameMesh(a, b *api.Mesh) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Port == b.Port && slices.Equal(a.Upstreams, b.Upstreams)
}

// Release decides a request to free a claim. With a uid that is not the
// claim's it does nothing. The decision's Claim is the one that is freed.
func (b *Batch) Release(caller api.Token, name, uid string) Decision {
	if b.state.mayHaveLost(name, uid, b.now) {
		return b.releaseLost(caller, name, uid)
	}
	return b.release(name, func(c api.Claim) (bool, error) {
		if uid != "" && uid != c.UID {
			return false, nil
		}
		if caller.Keeps(c) || caller.Role == api.RoleNode && caller.AllowsNode(c.Node) {
			return true, nil
		}
		return false, anothers("claim", name)
	})
}

func (b *Batch) release(name string, due func(api.Claim) (bool, error)) Decision {
	p, e := b.claimPart(name, "")
	if p == nil {
		return Decision{Later: true}
	}
	if e == nil {
		return p.answer(Decision{})
	}
	c := e.claim()
	if ok, err := due(c); !ok {
		return p.answer(Decision{Err: err})
	}
	p.latest = max(b.now.UnixNano(), p.latest+1, e.node.latest+1)
	p.delete(Key{KindClaim, name})
	cooling, sticky := b.state.releaseOf(e.node, c, time.Unix(0, p.latest))
	b.put(p, Key{KindRelease, c.UID}, cooling)
	if sticky != nil {
		b.put(p, Key{KindRelease, c.UID + stickySuffix}, sticky)
	}
	p.bump()
	return p.answer(Decision{Claim: c, Writes: true})
}
