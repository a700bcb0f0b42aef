package export

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

// Flows are what a rule lets in: each of its sources, at each of its ports.
type Flows struct {
	Protocol api.Protocol
	Ports    api.Spans
	// Sources are ascending and disjoint.
	Sources []netip.Prefix
	// To, unless it is empty, has the only addresses that may be called. It is like Sources.
	To []netip.Prefix
}

// encloses reports whether one To has all of another.
func encloses(outer, inner []netip.Prefix) bool {
	return len(outer) == 0 || len(inner) > 0 && len(without(inner, outer)) == 0
}

func (f Flows) String() string {
	var sources []api.Source
	for _, p := range f.Sources {
		sources = append(sources, api.Source(p.String()))
	}
	text := fmt.Sprintf("%s/%s from %s", f.Ports, f.Protocol, api.Audience(sources))
	if len(f.To) > 0 {
		text += " to " + strings.Join(Texts(f.To), ", ")
	}
	return text
}

// Equal reports whether two are written alike.
func (f Flows) Equal(o Flows) bool {
	return f.Protocol == o.Protocol && slices.Equal(f.To, o.To) && slices.Equal(f.Ports, o.Ports) && slices.Equal(f.Sources, o.Sources)
}

// Intersect returns the flows that are in both, and whether there are any.
func (f Flows) Intersect(o Flows) (Flows, bool) {
	if !f.Protocol.Overlaps(o.Protocol) || !slices.ContainsFunc(f.Ports, o.Ports.Overlaps) {
		return Flows{}, false
	}
	if f.Protocol == api.TCPUDP {
		f.Protocol = o.Protocol
	}
	if encloses(f.To, o.To) {
		f.To = o.To
	} else if len(o.To) > 0 {
		if f.To = without(f.To, without(f.To, o.To)); len(f.To) == 0 {
			return Flows{}, false
		}
	}
	f.Ports, f.Sources = f.Ports.Intersect(o.Ports), without(f.Sources, without(f.Sources, o.Sources))
	return f, len(f.Sources) > 0
}

// Without returns what is left of f beside the others. One that holds only at some of f's addresses takes nothing away.
func (f Flows) Without(others ...Flows) []Flows {
	left := []Flows{f}
	for _, o := range others {
		if _, meets := f.Intersect(o); meets && encloses(o.To, f.To) {
			var next []Flows
			for _, part := range left {
				next = append(next, part.cut(o)...)
			}
			left = next
		}
	}
	return left
}

// Within reports whether the others, taken together, have all of f.
func (f Flows) Within(others ...Flows) bool { return len(f.Without(others...)) == 0 }

// cut returns the parts of f in another protocol than o, at other ports, and from other sources.
func (f Flows) cut(o Flows) (parts []Flows) {
	common, meets := f.Intersect(o)
	if !meets {
		return []Flows{f}
	}
	for _, protocol := range f.Protocol.Each() {
		if !protocol.Overlaps(common.Protocol) {
			parts = append(parts, Flows{protocol, f.Ports, f.Sources, f.To})
		}
	}
	if rest := f.Ports.Without(o.Ports); len(rest) > 0 {
		parts = append(parts, Flows{common.Protocol, rest, f.Sources, f.To})
	}
	if rest := without(f.Sources, o.Sources); len(rest) > 0 {
		parts = append(parts, Flows{common.Protocol, common.Ports, rest, f.To})
	}
	return parts
}

// Has reports whether a caller is let in at a port, at any address.
func (f Flows) Has(protocol api.Protocol, port api.HostPort, from netip.Addr) bool {
	return f.Protocol.Overlaps(protocol) && f.Ports.Contains(port) && slices.ContainsFunc(f.Sources, func(p netip.Prefix) bool { return p.Contains(from.Unmap()) })
}

// Inside reports whether a network has only addresses that no caller from the internet has.
func Inside(p netip.Prefix) bool {
	return api.Cover([]api.Source{"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "fc00::/7", "fe80::/10", "::1"}, p)
}
