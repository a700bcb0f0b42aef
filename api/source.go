package api

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// Source is an IP address, a CIDR, "any", or the name of a [NamedSource].
type Source string

// AnySource is every IPv4 and IPv6 address. NoSource is none.
const (
	AnySource Source = "any"
	NoSource  Source = "none"
)

// sourceName has no dot, colon or slash, and starts with a letter, so no address is one, however mistyped.
var sourceName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_-]{0,62}$`)

// IsName reports whether the source stands for a [NamedSource].
func (s Source) IsName() bool {
	return sourceName.MatchString(string(s)) && !strings.EqualFold(string(s), string(AnySource)) && !strings.EqualFold(string(s), string(NoSource))
}

// Prefixes returns the networks of a source that is no name.
func (s Source) Prefixes() ([]netip.Prefix, error) {
	text := strings.TrimSpace(string(s))
	if strings.EqualFold(text, string(AnySource)) {
		return []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}, nil
	}
	if a, err := netip.ParseAddr(text); err == nil && a.Zone() == "" {
		return []netip.Prefix{netip.PrefixFrom(a.Unmap(), a.Unmap().BitLen())}, nil
	}
	p, err := netip.ParsePrefix(text)
	if err != nil {
		return nil, Errorf(CodeInvalid, "source %.60q is not an address, a CIDR such as 10.0.0.0/8, or any", text)
	}
	if err := checkNetwork(p); err != nil {
		return nil, err
	}
	return []netip.Prefix{p}, nil
}

// Check is for a source that may be a name too. It shows the way for a URL or a host name.
func (s Source) Check() error {
	text := strings.TrimSpace(string(s))
	_, err := s.Prefixes()
	switch {
	case err == nil || Source(text).IsName() || strings.EqualFold(text, string(NoSource)):
		return nil
	case strings.Contains(text, "://"):
		return Errorf(CodeInvalid, "source %.200q is a URL; define it in berth.yaml as sources: {NAME: {url: %.200[1]q}}, and use that name here", text)
	case looksLikeHost(text):
		return Errorf(CodeInvalid, "source %.253q is a host name; define it in berth.yaml as sources: {NAME: {dns: %.253[1]s}}, and use that name here", text)
	}
	return err
}

var dnsName = regexp.MustCompile(`^([A-Za-z0-9_][A-Za-z0-9_-]{0,62}\.)*[A-Za-z][A-Za-z0-9-]{0,62}\.?$`)

func looksLikeHost(text string) bool { return len(text) <= MaxName && dnsName.MatchString(text) }

// checkNetwork refuses a CIDR with host bits: 10.1.0.5/8 may mean one host or
// sixteen million, and a firewall must not guess.
func checkNetwork(p netip.Prefix) error {
	switch {
	case !p.IsValid():
		return Errorf(CodeInvalid, "a network is empty; write a CIDR such as 10.0.0.0/8")
	case p.Addr().Is4In6():
		return Errorf(CodeInvalid, "%s is an IPv4 network in IPv6 form; write it as IPv4", p)
	case p != p.Masked():
		return Errorf(CodeInvalid, "%s has host bits set; write %s for the network or %s for the one address", p, p.Masked(), netip.PrefixFrom(p.Addr(), p.Addr().BitLen()))
	}
	return nil
}

// Networks returns what addresses and CIDRs stand for. It passes over names.
func Networks(sources []Source) []netip.Prefix {
	var all []netip.Prefix
	for _, s := range sources {
		prefixes, _ := s.Prefixes()
		all = append(all, prefixes...)
	}
	return all
}

// Names returns the names among sources, in order and without repeats.
func Names(sources []Source) (names []string) {
	for _, s := range sources {
		if s.IsName() {
			names = append(names, string(s))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Among reports whether an address is in any of the sources. It passes over names.
func Among(sources []Source, a netip.Addr) bool {
	return slices.ContainsFunc(Networks(sources), func(p netip.Prefix) bool { return p.Contains(a.Unmap()) })
}

// Cover reports whether one of the sources has all of a network. It passes over names.
func Cover(sources []Source, network netip.Prefix) bool {
	return slices.ContainsFunc(Networks(sources), func(p netip.Prefix) bool { return p.Bits() <= network.Bits() && p.Contains(network.Addr()) })
}

// lowered returns sources as they are stored. Nil stays nil.
func lowered(sources []Source) []Source {
	sources = slices.Clone(sources)
	for i, s := range sources {
		sources[i] = Source(strings.ToLower(strings.TrimSpace(string(s))))
	}
	return sources
}

// checkSources checks the list of a field, which may have names.
func checkSources(field string, sources []Source, limit int) error {
	if len(sources) > limit {
		return invalid(field, "%s has %d sources; the limit is %d. Put a longer list in a file, define it in berth.yaml as sources: {NAME: {file: FILE}}, and use that name here", field, len(sources), limit)
	}
	for i, s := range sources {
		if err := s.Check(); err != nil {
			return within(err, fmt.Sprintf("%s[%d]", field, i), "")
		}
	}
	return nil
}

// Audience says in words who the sources are.
func Audience(sources []Source) string {
	const shown = 4
	if len(sources) == 0 || len(sources) == 1 && sources[0] == NoSource {
		return "this host only"
	}
	if slices.Contains(sources, AnySource) {
		return "anyone"
	}
	var parts []string
	for _, s := range sources[:min(shown, len(sources))] {
		parts = append(parts, string(s))
	}
	if more := len(sources) - shown; more > 0 {
		parts = append(parts, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(parts, ", ")
}
