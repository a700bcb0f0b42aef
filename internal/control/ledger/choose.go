package ledger

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/ports/alloc"
)

// chooser gives numbers to the ports of one claim, all or none. It writes
// them into the claim's ports, and adds them to what the part has taken.
type chooser struct {
	state  *State
	node   *node
	part   *part
	taken  *alloc.Space
	caller api.Token
	claim  api.Claim
	// shares is set once a port may have got a number that another has at another address.
	shares bool
}

func (c *chooser) choose() error {
	if c.claim.Observed() {
		return c.observe()
	}
	if err := c.takeFixed(); err != nil {
		return err
	}
	dynamic := c.dynamicInOrder()
	err := c.takePreferred(dynamic)
	// Preferring old or cool numbers may have split the run that a block needs. So the
	// blocks go first, and then without regard to cooldown, and at last every port does.
	blocks := slices.IndexFunc(dynamic, func(i int) bool { return c.claim.Ports[i].Size() == 1 })
	if blocks < 0 {
		blocks = len(dynamic)
	}
	for _, pass := range [...]struct {
		first        int
		mindCooldown bool
	}{{blocks, true}, {blocks, false}, {len(dynamic), false}} {
		if err == nil {
			return nil
		}
		c.undo(dynamic)
		if err = c.takeDynamic(dynamic[:pass.first], pass.mindCooldown); err == nil {
			err = c.takePreferred(dynamic[pass.first:])
		}
	}
	if err != nil {
		c.undoUpTo(len(c.claim.Ports))
	}
	return err
}

// takePreferred gives ports the numbers that their name had, and else the coolest.
func (c *chooser) takePreferred(dynamic []int) error {
	c.takeBack(dynamic, c.node.lastRelease(c.caller, c.claim.Name, false))
	c.takeBack(dynamic, c.node.lastRelease(c.caller, c.claim.Name, true))
	return c.takeDynamic(dynamic, true)
}

// observe accepts numbers that another system chose, whoever holds them.
func (c *chooser) observe() error {
	for i, p := range c.claim.Ports {
		if err := c.notLeaving(i, p); err != nil {
			return err
		}
	}
	for p := range numbered(c.claim.Ports) {
		c.taken.Add(p.Protocol, p.Span())
	}
	return nil
}

// notLeaving refuses a fixed number that a shrink is about to take out of its range.
func (c *chooser) notLeaving(i int, p api.Port) error {
	if p.Policy == api.PolicyFixed && c.state.leaving(c.state.ranges[p.Range], c.node.Labels).Overlaps(p.Span()) {
		return portError(i, p, api.CodeUnavailable, "host port %s is being taken out of range %q right now; try again", p.Span(), p.Range)
	}
	return nil
}

func (c *chooser) takeFixed() error {
	for i, p := range c.claim.Ports {
		if p.Policy != api.PolicyFixed {
			continue
		}
		err := c.notLeaving(i, p)
		if number, taken := c.busy(make(alloc.Union, 0, 8), p, c.claim.Ports[:i]).First(c.state.ranges[p.Range].Footprint(p)); taken {
			err = c.takenError(i, p, number)
		}
		if err != nil {
			c.undoUpTo(i)
			return err
		}
		c.taken.Add(p.Protocol, p.Span())
	}
	return nil
}

// busy appends the sets of numbers that a port cannot be granted. Own are the claim's ports that have theirs.
func (c *chooser) busy(u alloc.Union, p api.Port, own []api.Port) alloc.Union {
	if c.mayShare(p) {
		here, _ := c.neighbours(p, own)
		u, c.shares = append(u, here), true
	} else {
		u = c.taken.AppendTo(c.node.held.AppendTo(u, p.Protocol), p.Protocol)
	}
	if len(c.state.reservations) > 0 {
		u = append(u, &c.state.reserved)
	}
	return u
}

// mayShare reports whether a port could have a number that another has at another address.
func (c *chooser) mayShare(p api.Port) bool {
	return p.HostAddress.IsValid() && c.state.sharesNumbers(c.state.ranges[p.Range])
}

// neighbours returns the numbers of a port's range that others keep from it, and
// those that they have at the address of another range. The bitmaps know no addresses.
func (c *chooser) neighbours(p api.Port, own []api.Port) (here *alloc.Set, elsewhere api.Spans) {
	here = new(alloc.Set)
	note := func(o api.Port) {
		if p.HostPort = o.HostPort; ports.ShareNumber(p, o) {
			here.Add(o.Span())
		} else if o.Protocol.Overlaps(p.Protocol) {
			elsewhere = append(elsewhere, o.Span())
		}
	}
	for _, span := range c.state.ranges[p.Range].Ports {
		for _, o := range c.node.holders(p.Protocol, span) {
			note(o)
		}
	}
	for _, other := range append(slices.Clip(c.part.granted), api.Claim{Ports: own}) {
		for o := range numbered(other.Ports) {
			note(*o)
		}
	}
	return here, api.MergeSpans(elsewhere...)
}

// dynamicInOrder returns the indices of the dynamic ports, hardest to place first.
func (c *chooser) dynamicInOrder() []int {
	ports := c.claim.Ports
	order := make([]int, 0, len(ports))
	for i := range ports {
		if ports[i].Policy == api.PolicyDynamic {
			order = append(order, i)
		}
	}
	need := func(p *api.Port) int {
		if p.Protocol == api.TCPUDP {
			return 2*p.Size() + 1
		}
		return 2 * p.Size()
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(need(&ports[b]), need(&ports[a])) })
	return order
}

// usable returns the numbers of a port's range that it may get, if they are free.
func (c *chooser) usable(p *api.Port) api.Spans {
	r := c.state.ranges[p.Range]
	spans := r.Ports
	unmanaged := c.node.Status.Strangers
	switch p.Protocol {
	case api.UDP:
		unmanaged.TCP = nil
	case api.TCP:
		unmanaged.UDP = nil
	}
	avoid := c.claim.Avoid
	if len(avoid) > 0 && c.mayShare(*p) {
		// The caller has seen a listener on such a number, which is that claim's at its own address.
		_, elsewhere := c.neighbours(*p, nil)
		avoid = avoid.Without(elsewhere)
	}
	for _, cut := range [...]api.Spans{c.state.leaving(r, c.node.Labels), avoid, unmanaged.TCP, unmanaged.UDP} {
		if len(cut) > 0 {
			spans = spans.Without(cut)
		}
	}
	return spans
}

// takeBack gives a name the numbers that it last released on this node, if it
// had the same owner then.
func (c *chooser) takeBack(dynamic []int, last *release) {
	if last == nil {
		return
	}
	before := api.Claim{Ports: last.ports()}
	for _, i := range dynamic {
		p := &c.claim.Ports[i]
		old, ok := before.Port(p.Name)
		if !ok || p.HostPort != 0 || old.Protocol != p.Protocol || old.Count != p.Count || !c.node.lastUsedBy(last, old) {
			continue
		}
		r := c.state.ranges[p.Range]
		old.Policy = api.PolicyFixed
		if !c.usable(p).Covers(r.Footprint(old)) || ports.CheckBlockEdge(r, old) != nil {
			continue
		}
		if _, taken := c.busy(nil, *p, c.claim.Ports).First(r.Footprint(old)); !taken {
			p.HostPort = old.HostPort
			c.taken.Add(p.Protocol, p.Span())
		}
	}
}

func (c *chooser) takeDynamic(dynamic []int, mindCooldown bool) error {
	for _, i := range dynamic {
		p := &c.claim.Ports[i]
		if p.HostPort != 0 {
			continue
		}
		spans, busy := c.usable(p), c.busy(make(alloc.Union, 0, 8), *p, c.claim.Ports)
		number, ok := c.pick(p, spans, busy, mindCooldown)
		if !ok {
			return c.exhaustedError(i, *p, spans, busy)
		}
		p.HostPort = number
		c.taken.Add(p.Protocol, p.Span())
	}
	return nil
}

// pick returns the lowest number that fits, or if those are all cooling, the one that was released first.
func (c *chooser) pick(p *api.Port, usable api.Spans, busy alloc.Union, mindCooldown bool) (api.HostPort, bool) {
	if r := c.state.ranges[p.Range]; r.BlockSize > 0 {
		released := func(api.HostPort) int64 { return 0 }
		if mindCooldown {
			released = c.node.releaseTimes(p.Protocol)
		}
		return alloc.OldestBlocks(r.Blocks(), r.BlocksFor(*p), usable, busy, released)
	}
	if !mindCooldown {
		return alloc.FirstFit(usable, p.Size(), busy)
	}
	if number, ok := alloc.FirstFit(usable, p.Size(), c.node.cooling.AppendTo(busy, p.Protocol)); ok {
		return number, true
	}
	return alloc.Oldest(usable, p.Size(), busy, c.node.releaseTimes(p.Protocol))
}

// undo gives back the numbers of these dynamic ports.
func (c *chooser) undo(dynamic []int) {
	for _, i := range dynamic {
		if p := &c.claim.Ports[i]; p.HostPort != 0 {
			c.taken.Remove(p.Protocol, p.Span())
			p.HostPort = 0
		}
	}
	c.retake(c.claim.Ports)
}

// undoUpTo gives back the numbers of the first ports.
func (c *chooser) undoUpTo(end int) {
	for p := range numbered(c.claim.Ports[:end]) {
		c.taken.Remove(p.Protocol, p.Span())
	}
	c.retake(nil)
}

// retake marks the part's numbers, and those of own, as taken again. A port that
// gave its number back may have shared it with one of them.
func (c *chooser) retake(own []api.Port) {
	if c.shares {
		c.part.eachGrant(c.taken.Add)
		for p := range numbered(own) {
			c.taken.Add(p.Protocol, p.Span())
		}
	}
}

func (c *chooser) takenError(i int, p api.Port, number api.HostPort) error {
	one := api.Span{First: number, Last: number}
	clashes := func(o api.Port) bool {
		return ports.ShareNumber(o, api.Port{Protocol: p.Protocol, HostPort: number, Range: p.Range, HostAddress: p.HostAddress})
	}
	if j := slices.IndexFunc(c.claim.Ports[:i], clashes); j >= 0 {
		return portError(i, p, api.CodeInvalid, "host port %d is also asked for by port %q of this claim; for a second name on one port, use an alias", number, c.claim.Ports[j].Name)
	}
	holder := "another claim"
	for _, r := range c.state.reservations {
		if r.HostPort == number {
			holder = fmt.Sprintf("reservation %q", r.Name)
		}
	}
	for other, port := range c.node.holders(p.Protocol, one) {
		if clashes(port) {
			holder = fmt.Sprintf("claim %q (port %q, %s)", other.Name, port.Name, port.Span())
		}
	}
	for _, other := range c.part.granted {
		if slices.ContainsFunc(other.Ports, clashes) {
			holder = fmt.Sprintf("claim %q", other.Name)
		}
	}
	return portError(i, p, api.CodePortTaken, "%d/%s on node %s is held by %s; choose another number, or leave it to Berth", number, p.Protocol, c.node.Name, holder)
}

func (c *chooser) exhaustedError(i int, p api.Port, usable api.Spans, busy alloc.Union) error {
	r := c.state.ranges[p.Range]
	cause := "is full"
	if r.BlockSize > 0 {
		cause = fmt.Sprintf("has no room for %d of its blocks of %d in a row", r.BlocksFor(p), r.BlockSize)
	} else if p.Size() > 1 {
		cause = fmt.Sprintf("has no %d free numbers in a row (the longest run is %d)", p.Size(), alloc.LongestRun(usable, busy))
	}
	skipped := ""
	if left := r.Ports.Without(usable); len(left) > 0 {
		skipped = fmt.Sprintf(" (skipping %.80s, which have a listener or are leaving the range)", left)
	}
	return portError(i, p, api.CodeRangeExhausted, "range %q (%s) %s on node %s%s; widen it, or see who holds it: berth claims --range %s --node %s",
		r.Name, r.Ports, cause, c.node.Name, skipped, r.Name, c.node.Name)
}
