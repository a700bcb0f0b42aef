package export

import (
	"fmt"
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/ports"
)

// Range is a range with whom another firewall is to let in: its Sources, and whatever arrives on its Interfaces.
type Range struct {
	firewall.Guard
	Interfaces []string
	// Grant, if set, makes it the part of the range that this grant opens, Until its end.
	Grant string
	Until time.Time
	// At, unless it is empty, has the only addresses at which the grant opens it.
	At []netip.Prefix
}

// Destinations returns the addresses that a range is for, as [Flows.To] has them.
func (r Range) Destinations() []netip.Prefix {
	if len(r.At) == 0 && r.Network.IsValid() {
		return []netip.Prefix{r.Network}
	}
	return r.At
}

// Capacity is what a format can hold.
type Capacity struct {
	// Networks is the most in one range. Zero means any number.
	Networks   int
	Interfaces bool
}

// CapacityOf returns that of nft, ufw, firewalld, aws or gcp.
func CapacityOf(format string) Capacity {
	// This is Google's limit for one rule. The others need a rule for each network.
	c := Capacity{Networks: gcpMostSources, Interfaces: format == "nft" || format == "ufw"}
	if format == "nft" {
		c.Networks = 0
	}
	return c
}

// Expand puts the networks of named sources in place of their names, and takes out
// what a range denies. It leaves out, with a warning, whom the format cannot let
// in, and refuses a range of which it cannot tell whom to keep out.
func Expand(ranges []Range, sources api.NamedSources, capacity Capacity) (expanded []Range, warnings []string, err error) {
	for _, r := range ranges {
		x := expansion{name: r.Name, sources: sources}
		if slices.Equal(r.Ports, api.OtherPorts()) {
			x.warn("is left out, since only an agent knows what containers publish")
		} else if r, err = x.expand(r, capacity); err != nil {
			return nil, nil, err
		} else {
			expanded = append(expanded, r)
		}
		warnings = append(warnings, x.warnings...)
	}
	if len(expanded) == 0 {
		return nil, nil, fmt.Errorf("there is no range to export but %q, and only an agent knows what containers publish", ranges[0].Name)
	}
	return expanded, warnings, nil
}

// expansion is that of one range.
type expansion struct {
	name    string
	sources api.NamedSources
	// follows is set for rules that are written again when a source changes.
	follows  bool
	warnings []string
}

func (x *expansion) warn(format string, args ...any) {
	if text := fmt.Sprintf("range %q ", x.name) + fmt.Sprintf(format, args...); !slices.Contains(x.warnings, text) {
		x.warnings = append(x.warnings, text)
	}
}

func (x *expansion) expand(r Range, capacity Capacity) (Range, error) {
	denied, unknown := x.networks(r.Deny)
	if len(unknown) > 0 {
		return r, fmt.Errorf("range %q denies source %q, %s, so these rules would let it in; use a server that has its networks, or take it out of deny", r.Name, unknown[0], x.whyUnknown(unknown[0]))
	}
	if !r.Deny.IsZero() {
		exempt, unknown := x.networks(r.Exempt)
		for _, name := range unknown {
			x.warn("does not exempt source %q here, %s", name, x.whyUnknown(name))
		}
		denied = without(denied, exempt)
	}
	allowed, unknown := x.networks(r.Allowed())
	for _, name := range unknown {
		switch link := x.sources[name].Interface; {
		case link == "" || !capacity.Interfaces:
			x.warn("does not let in source %q here, %s", name, x.whyUnknown(name))
		case len(denied) > 0:
			x.warn("does not let in interface %s here, since that would go round its deny", link)
		default:
			r.Interfaces = append(r.Interfaces, link)
		}
	}
	if r.Sources = without(allowed, denied); capacity.Networks > 0 && len(r.Sources) > capacity.Networks {
		return r, fmt.Errorf("range %q comes to %d networks, and this format takes %d; use --format nft, or leave that range to Berth's agent", r.Name, len(r.Sources), capacity.Networks)
	}
	if !r.Permit.IsZero() {
		x.warn("has permit, which is left out: a caller whom only a port's own sources let in is stopped by these rules")
	}
	return r, nil
}

// networks returns those of a list, ascending and disjoint, and the names that have none to give.
func (x *expansion) networks(list firewall.Callers) (all []netip.Prefix, unknown []string) {
	all = slices.Clone(list.Networks)
	for _, name := range list.Names {
		s, defined := x.sources[name]
		if !defined || s.Interface != "" || s.Refreshes() && s.Networks.IsZero() && s.Status.Refreshed.IsZero() {
			unknown = append(unknown, name)
			continue
		}
		if s.Refreshes() && !x.follows {
			x.warn("has source %q (%s) as it is now; export again when that changes", name, s.Origin())
		}
		all = slices.AppendSeq(all, s.Networks.All())
	}
	return firewall.Disjoint(all), unknown
}

func (x *expansion) whyUnknown(name string) string {
	s, defined := x.sources[name]
	switch {
	case !defined:
		return "which is not defined"
	case s.Interface != "":
		return "which is the interface " + s.Interface
	}
	return fmt.Sprintf("whose networks (%s) are not known", s.Origin())
}

// without returns the addresses of networks that are in none of the cuts. All three lists are ascending and disjoint.
func without(networks, cuts []netip.Prefix) (left []netip.Prefix) {
	var keep func(p netip.Prefix)
	keep = func(p netip.Prefix) {
		i := sort.Search(len(cuts), func(i int) bool { return cuts[i].Contains(p.Addr()) || p.Addr().Less(cuts[i].Addr()) })
		switch {
		case i == len(cuts) || !cuts[i].Overlaps(p):
			left = append(left, p)
		case cuts[i].Bits() > p.Bits():
			lower, upper := ports.Halves(p)
			keep(lower)
			keep(upper)
		}
	}
	for _, p := range networks {
		keep(p)
	}
	return left
}
