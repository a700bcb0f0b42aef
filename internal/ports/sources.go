package ports

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
)

// CommonSources returns the sources that both ranges let in.
func CommonSources(a, b api.Range) (common []api.Source) {
	for _, p := range a.Sources() {
		for _, q := range b.Sources() {
			switch {
			case !p.Overlaps(q):
			case p.Bits() > q.Bits():
				common = append(common, api.Source(p.String()))
			default:
				common = append(common, api.Source(q.String()))
			}
		}
	}
	for _, name := range api.Names(slices.Concat(a.Allow, b.Allow)) {
		if hasName(a.Allow, api.Source(name)) && hasName(b.Allow, api.Source(name)) {
			common = append(common, api.Source(name))
		}
	}
	return common
}

// hasName reports whether a list has all of a named source, whatever its value becomes.
func hasName(list []api.Source, name api.Source) bool {
	return slices.Contains(list, name) || slices.Contains(list, api.AnySource)
}

// coverage is some sets of networks, taken together.
type coverage []api.NetworkSet

// has reports whether every address of p is in some set.
func (c coverage) has(p netip.Prefix) bool {
	for _, set := range c {
		if _, found := set.Covering(p); found {
			return true
		}
	}
	if p.IsSingleIP() {
		return false
	}
	lower, upper := Halves(p)
	return c.has(lower) && c.has(upper)
}

// Halves divides a network of more than one address.
func Halves(p netip.Prefix) (lower, upper netip.Prefix) {
	bytes := p.Addr().AsSlice()
	bytes[p.Bits()/8] |= 0x80 >> (p.Bits() % 8)
	middle, _ := netip.AddrFromSlice(bytes)
	return netip.PrefixFrom(p.Addr(), p.Bits()+1), netip.PrefixFrom(middle, p.Bits()+1)
}

// uncovered returns the sources of a that are not wholly among those of b. It
// knows no values, so a name is covered only by that name or by any.
func uncovered(a, b []api.Source) (rest []api.Source) {
	if slices.Equal(a, b) {
		return nil
	}
	networks := coverage{api.NewNetworkSet(api.Networks(b)...)}
	for _, s := range a {
		prefixes, _ := s.Prefixes() // a name has none
		if s.IsName() && !hasName(b, s) || slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return !networks.has(p) }) {
			rest = append(rest, s)
		}
	}
	return rest
}

// maxComparedNetworks is the longest list that CheckAllow goes through. It runs for every claim.
const maxComparedNetworks = 10_000

// Closed reports whether a port's own sources let nobody in.
func Closed(p api.Port) bool { return slices.Equal(p.Allow, []api.Source{api.NoSource}) }

// CheckAllow refuses own sources of a normalized port that its ranges do not
// permit. In are the ranges that the port lies in. A list is compared by its
// networks. A source whose value changes by itself must be permitted by name, or by any.
func CheckAllow(p api.Port, in Ranges, sources api.NamedSources) error {
	switch {
	case len(p.Allow) == 0:
		return nil
	case len(in) == 0:
		return fmt.Errorf("host port %s is in no range, so Berth cannot keep it to its own sources; add a range that holds it", p.Span())
	case Closed(p):
		return nil
	case slices.Contains(p.Allow, api.NoSource):
		return errors.New("allow has none beside other sources; leave it out, or give it alone to close the port")
	}
	for i, r := range in {
		if at := slices.IndexFunc(in[:i], func(o api.Range) bool { return sideBySide(p, o, r) }); at >= 0 {
			return fmt.Errorf("host port %s is at every address, and so in the ranges %q and %q; a port with its own sources must be in one, so give it an address", p.Span(), in[at].Name, r.Name)
		}
		if err := checkPermit(p, r, sources); err != nil {
			return err
		}
	}
	return nil
}

// NamesToCheck returns the named sources that [CheckAllow] may look at.
func NamesToCheck(allow []api.Source, in Ranges) []string {
	for _, r := range in {
		allow = slices.Concat(allow, r.Permitted())
	}
	return api.Names(allow)
}

// sideBySide reports whether two ranges have one number of a port at different addresses. The kernel closes such a port.
func sideBySide(p api.Port, a, b api.Range) bool {
	if a.IsOther() || b.IsOther() {
		return !p.HostAddress.IsValid() && (a.Network.IsValid() || b.Network.IsValid())
	}
	return a.Protocols().Overlaps(b.Protocols()) && a.Ports.Intersect(b.Ports).Overlaps(p.Span())
}

func checkPermit(p api.Port, r api.Range, sources api.NamedSources) error {
	permitted := coverage{api.NewNetworkSet(api.Networks(r.Permitted())...)}
	for _, name := range api.Names(r.Permitted()) {
		if IsFixed(sources[name]) {
			permitted = append(permitted, sources[name].Networks)
		}
	}
	beyond := func(format string, args ...any) error {
		return fmt.Errorf("%s: range %q permits %s; ask for less, or have an admin add it to the range's permit", fmt.Sprintf(format, args...), r.Name, api.Audience(r.Permitted()))
	}
	for _, s := range p.Allow {
		prefixes, _ := s.Prefixes() // a name has none
		if slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return !permitted.has(p) }) {
			return beyond("allow %s is too wide", s)
		}
		named, defined := sources[string(s)]
		switch {
		case !s.IsName():
		case !defined || named.OfBan:
			return fmt.Errorf("there is no source %q; define it under sources in berth.yaml, or give an address or a CIDR", s)
		case hasName(r.Permitted(), s):
		case !IsFixed(named):
			return beyond("source %q has no fixed addresses, so it must be permitted by name", s)
		case named.Networks.Len() > maxComparedNetworks:
			return beyond("source %q has more than %d networks, so it must be permitted by name", s, maxComparedNetworks)
		default:
			for network := range named.Networks.All() {
				if !permitted.has(network) {
					return beyond("allow %s is too wide, with %s", s, network)
				}
			}
		}
	}
	return nil
}

// IsFixed reports whether only an admin changes who a source has.
func IsFixed(s api.NamedSource) bool { return !s.Refreshes() && s.Interface == "" }

// Admitted returns the sources that a port of the range lets in, if the range permits them.
func Admitted(p api.Port, r api.Range) []api.Source {
	switch {
	case len(p.Allow) > 0:
		return p.Allow
	case p.Sidecar && r.OpensSidecars():
		return append(slices.Clip(r.Allow), api.SidecarCallers)
	}
	return r.Allow
}

// Public reports whether a port of the range is meant to keep nobody out.
func Public(p api.Port, r api.Range) bool {
	permitted := len(p.Allow) == 0 || slices.Contains(r.Permitted(), api.AnySource)
	return permitted && len(r.Deny) == 0 && slices.Contains(Admitted(p, r), api.AnySource)
}
