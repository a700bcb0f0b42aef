package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// nodeRanges finds a range by its name anywhere, and by a number only among
// those that one node has.
type nodeRanges struct {
	state *State
	node  *node
}

func (l nodeRanges) Named(name string) (api.Range, bool) {
	r, ok := l.state.ranges[name]
	return r, ok
}

func (l nodeRanges) At(p api.Port) (api.Range, bool) { return l.state.rangeAt(l.node, p) }

// resolveRanges checks the range that each port names, and fills in the range
// that holds each fixed number, and the address that a range's network gives.
func (s *State) resolveRanges(n *node, c api.Claim) error {
	other, _ := s.otherRange(n, c.DockerPublishes())
	for i := range c.Ports {
		p := &c.Ports[i]
		if p.Range == other.Name {
			p.Range = "" // an earlier reply has it
		}
		r, err := ports.RangeFor(nodeRanges{s, n}, *p)
		reason := ports.ReasonOf(err)
		switch {
		case reason == ports.UnknownRange:
			return portError(i, *p, api.CodeRangeUnknown, "%s", s.noSuchRange(p.Range))
		case !r.AppliesTo(n.Labels):
			return portError(i, *p, api.CodeRangeUnknown, "range %q is only on nodes with the labels %s, which node %s lacks; use another node or range", r.Name, r.Nodes.Text(), n.Name)
		case c.Observed() && reason != ports.OutsideRange:
			// Another system has chosen these numbers, so they are recorded as they are.
			if p.Policy != api.PolicyNone {
				p.Range = s.rangeOf(n, c.DockerPublishes(), *p).Name
			}
			continue
		case err != nil:
			return portError(i, *p, api.CodeInvalid, "%v", err)
		case p.Policy == api.PolicyDynamic && p.HostPort != 0:
			return portError(i, *p, api.CodeInvalid, "policy dynamic lets Berth choose, but hostPort is %d; leave one of them out", p.HostPort)
		}
		if err := cmp.Or(ports.CheckGrantable(r), ports.CheckBlockEdge(r, *p), s.giveAddress(n, r, p)); err != nil {
			return portError(i, *p, api.CodeInvalid, "%v", err)
		}
		p.Range = r.Name
		if err := s.checkAllow(n, c.DockerPublishes(), *p); err != nil {
			return portError(i, *p, api.CodeInvalid, "%v", err)
		}
	}
	return nil
}

// giveAddress puts a port of a range with a network at an address in there. A
// number that names no range, and lies in several, stays at every address.
func (s *State) giveAddress(n *node, r api.Range, p *api.Port) error {
	if !r.Network.IsValid() || p.HostAddress.IsValid() {
		return nil
	}
	if p.Range == "" {
		if in := s.rangesAround(n, false, *p); len(in) > 1 {
			return cmp.Or(ports.CheckGrantable(in[0]), ports.CheckGrantable(in[1]))
		}
	}
	var found bool
	if p.HostAddress, found = ports.AddressIn(r, n.Node); !found {
		return fmt.Errorf("range %q is at an address in %s, and node %s is not registered with one; give the port a hostAddress in there, or give the range the one address as its network, such as %s",
			r.Name, r.Network, n.Name, netip.PrefixFrom(r.Network.Addr().Next(), r.Network.Addr().BitLen()))
	}
	return nil
}

// atRangeAddress reports whether a port is at the only address of its range's network, which an admin has chosen.
func (s *State) atRangeAddress(p api.Port) bool {
	if !p.HostAddress.IsValid() {
		return false
	}
	network := s.ranges[p.Range].Network
	return network.IsSingleIP() && network.Addr() == p.HostAddress
}

// CheckRanges refuses a name that is neither a range's, nor one that a node keeps.
func (s *State) CheckRanges(names []string) error {
	for _, name := range names {
		_, known := s.ranges[name]
		for _, n := range s.recovery.nodes {
			known = known || slices.ContainsFunc(n.Status.KeptRanges, func(r api.KeptRange) bool { return r.Name == name })
		}
		if !known {
			return api.Errorf(api.CodeRangeUnknown, "%s", s.noSuchRange(fmt.Sprintf("%.60s", name))).At("ranges")
		}
	}
	return nil
}

func (s *State) noSuchRange(name string) string {
	const shown = 10
	names := slices.Sorted(maps.Keys(s.ranges))
	if len(names) == 0 {
		return "there is no range \"" + name + "\", nor any other; define it in berth.yaml, then: berth apply -f berth.yaml"
	}
	if len(names) > shown {
		names = append(names[:shown], "…")
	}
	return "there is no range \"" + name + "\"; the ranges are " + strings.Join(names, ", ")
}
