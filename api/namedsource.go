package api

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"regexp"
	"strings"
	"time"
)

// Limits of named sources.
const (
	MaxNamedSources = 256     // in one cluster
	MaxNetworks     = 500_000 // in one named source
	MaxPortSources  = 16      // in one port's Allow
	// MaxListBytes bounds a list as a file or a download, and a request that carries lists.
	MaxListBytes = 64 << 20
	// DefaultEvery is how often a URL is read unless its source says otherwise.
	DefaultEvery = Duration(time.Hour)
)

// NamedSource is a set of callers that ranges, ports and bans refer to by name.
// It has at most one of DNS, URL and Interface. With none, an admin has given its networks.
type NamedSource struct {
	Name string `json:"name,omitempty"`
	// DNS is a host name, whose A and AAAA records the servers look up again as their TTL ends.
	DNS string `json:"dns,omitempty"`
	// URL is a list with one network to a line, which the servers read at intervals of Every.
	URL   string   `json:"url,omitempty"`
	Every Duration `json:"every,omitzero"`
	// Interface stands for whatever arrives on a node's interface of this name.
	Interface string `json:"interface,omitempty"`
	// File names the file from which an admin's networks were read, if any.
	File string `json:"file,omitempty"`
	// OfBan marks the list of a ban, which ends with the last ban that has it.
	OfBan bool `json:"ofBan,omitzero"`
	// Networks is the source's value. Listings leave it out, and a watch sends it as [Entries].
	Networks NetworkSet `json:"networks,omitzero"`
	// Status is set by the server, and ignored in a request.
	Status SourceStatus `json:"status,omitzero"`
}

// SourceStatus says how current a named source is.
type SourceStatus struct {
	// Size counts its networks.
	Size int `json:"size"`
	// Refreshed is when it last got a whole value. It is zero if it never has.
	Refreshed time.Time `json:"refreshed,omitzero"`
	// Error says why the latest try to refresh it failed. It then keeps its last value.
	Error string `json:"error,omitempty"`
	// Failures counts the tries that have failed in a row.
	Failures int `json:"failures,omitzero"`
	// Due is when the servers try next.
	Due time.Time `json:"due,omitzero"`
}

// Entries are networks that a named source has gained or lost.
type Entries struct {
	Source   string         `json:"source"`
	Networks []netip.Prefix `json:"networks"`
}

// Refreshes reports whether the servers keep the source current.
func (s NamedSource) Refreshes() bool { return s.DNS != "" || s.URL != "" }

// Overdue says so if the servers should long have refreshed the source, and is "" otherwise.
func (s NamedSource) Overdue(now time.Time) string {
	if s.Refreshes() && !s.Status.Due.IsZero() && now.Sub(s.Status.Due) > 5*time.Minute {
		return "no server has tried to refresh it since it fell due"
	}
	return ""
}

// Trouble says why the source is not current, and is "" if it is.
func (s NamedSource) Trouble(now time.Time) string {
	if s.Status.Error == "" && s.Status.Refreshed.IsZero() {
		return "its first value has not come yet"
	}
	return cmp.Or(s.Status.Error, s.Overdue(now))
}

// SameOrigin reports whether two sources get their values from the same place. Admins count as one.
func (s NamedSource) SameOrigin(o NamedSource) bool {
	return s.DNS == o.DNS && s.URL == o.URL && s.Interface == o.Interface
}

// Header returns the source without its networks, and without any key in its URL.
func (s NamedSource) Header() NamedSource {
	s.Networks, s.URL = NetworkSet{}, RedactURL(s.URL)
	return s
}

// Origin says in words where the source's value comes from.
func (s NamedSource) Origin() string {
	switch {
	case s.DNS != "":
		return "dns " + s.DNS
	case s.URL != "":
		return "url " + RedactURL(s.URL)
	case s.Interface != "":
		return "interface " + s.Interface
	case s.OfBan:
		return "list of a ban"
	case s.File != "":
		return "file " + s.File
	}
	return "list"
}

// RedactURL leaves out a URL's user and query, where publishers put keys.
func RedactURL(text string) string {
	u, err := url.Parse(text)
	if err != nil {
		return ""
	}
	u.User, u.RawQuery, u.Fragment = nil, "", ""
	return u.String()
}

// IsLoopbackHost reports whether the host of a URL is this machine.
func IsLoopbackHost(host string) bool {
	a, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && a.IsLoopback()
}

var interfaceName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,14}$`)

// Normalize checks the source and returns it without its status.
func (s NamedSource) Normalize() (NamedSource, error) {
	s.Status, s.DNS = SourceStatus{}, strings.TrimSuffix(strings.ToLower(s.DNS), ".")
	if s.URL != "" {
		s.Every = cmp.Or(s.Every, DefaultEvery)
	}
	if s.OfBan {
		return s, cmp.Or(atField("name", CheckName("source", s.Name)), s.validate())
	}
	if !Source(s.Name).IsName() {
		return s, invalid("name", "%.80q cannot name sources; start with a letter, use only letters, digits, _ and -, and not the words any and none", s.Name)
	}
	s.Name = strings.ToLower(s.Name)
	if err := s.validate(); err != nil {
		return s, within(err, "", fmt.Sprintf("source %q", s.Name))
	}
	return s, nil
}

// NormalizeSources normalizes what an admin defines, and refuses repeated
// names. An error's Field starts with "sources[i]".
func NormalizeSources(given []NamedSource) (sources []NamedSource, err error) {
	seen := map[string]bool{}
	for i, s := range given {
		switch s, err = s.Normalize(); {
		case s.OfBan:
			err = invalid("ofBan", "the list of a ban changes only with that ban: berth ban -f FILE")
		case seen[s.Name]:
			err = invalid("name", "source %q is defined twice; keep one", s.Name)
		}
		if err != nil {
			return nil, within(err, fmt.Sprintf("sources[%d]", i), "")
		}
		sources, seen[s.Name] = append(sources, s), true
	}
	return sources, nil
}

func (s NamedSource) validate() error {
	kinds := 0
	for _, given := range []bool{s.DNS != "", s.URL != "", s.Interface != "", s.File != "" || s.OfBan || s.Networks.Len() > 0} {
		if given {
			kinds++
		}
	}
	u, err := url.Parse(s.URL)
	switch {
	case kinds > 1:
		return invalid("", "give only one of dns, url, interface and a list of networks")
	case s.DNS != "" && !looksLikeHost(s.DNS):
		return invalid("dns", "dns %.253q is not a host name such as home.example.net", s.DNS)
	case s.URL != "" && (err != nil || len(s.URL) > 2048 || u.Host == "" || u.Scheme != "https" && u.Scheme != "http"):
		return invalid("url", "url is not one such as https://cdn.example/ips, of up to 2048 characters")
	case u != nil && u.Scheme == "http" && !IsLoopbackHost(u.Hostname()):
		return invalid("url", "anybody on the way could change a list that comes by http; write https://, or serve it on loopback")
	case s.Every != 0 && (s.URL == "" || s.Every < Duration(time.Second)):
		return invalid("every", "every is for a url, and is at least 1s")
	case s.Interface != "" && !interfaceName.MatchString(s.Interface):
		return invalid("interface", "interface %.40q is not a name such as tailscale0, of up to 15 characters", s.Interface)
	case len(s.File) > MaxName:
		return invalid("file", "file has %d characters; the limit is %d", len(s.File), MaxName)
	case s.Networks.Len() > MaxNetworks:
		return invalid("networks", "there are %d networks; the limit is %d", s.Networks.Len(), MaxNetworks)
	}
	return nil
}

// NamedSources has sources with their values, by name.
type NamedSources map[string]NamedSource

// SameValue reports whether two sources have the same callers.
func (s NamedSource) SameValue(o NamedSource) bool {
	return s.Interface == o.Interface && s.Networks.Equal(o.Networks)
}

// SameValues reports whether each name has the same callers in both.
func SameValues(a, b NamedSources) bool { return maps.EqualFunc(a, b, NamedSource.SameValue) }

// SourcesByName indexes a list of sources.
func SourcesByName(list []NamedSource) NamedSources {
	all := make(NamedSources, len(list))
	for _, s := range list {
		all[s.Name] = s
	}
	return all
}

// Caller is where a packet comes from.
type Caller struct {
	Address netip.Addr
	// Interface is the one on which it arrives, if that is known.
	Interface string
}

// Match is the source that has a caller.
type Match struct {
	// Name is empty for an address or a CIDR that stands by itself.
	Name string
	// Network is the entry that has the caller, unless it is the Interface.
	Network   netip.Prefix
	Interface string
}

// Found reports whether a source has the caller.
func (m Match) Found() bool { return m != Match{} }

func (m Match) String() string {
	switch {
	case m.Interface != "":
		return fmt.Sprintf("interface %s (source %q)", m.Interface, m.Name)
	case m.Name != "":
		return fmt.Sprintf("%s (source %q)", m.Network, m.Name)
	}
	return m.Network.String()
}

// Find returns the first of the named sources that has a caller. A name that is not defined has nobody.
func (all NamedSources) Find(names []string, c Caller) Match {
	for _, name := range names {
		s := all[name]
		if s.Interface != "" && s.Interface == c.Interface {
			return Match{Name: name, Interface: s.Interface}
		}
		if network, ok := s.Networks.Lookup(c.Address); ok {
			return Match{Name: name, Network: network}
		}
	}
	return Match{}
}
