// Package export writes ranges as rules for other firewalls. Those know
// nothing of claims, so a range's sources may reach all of its ports.
package export

import (
	"cmp"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"io"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Guards returns the ranges of a node with these labels. Without any it
// refuses ranges that are on some nodes only, unless all is set: rules for
// those would open ports on nodes where Berth does not guard them. They
// have only the sources that are no names, until [Expand] has seen them.
func Guards(ranges []api.Range, labels api.Labels, all bool) ([]Range, error) {
	ranges = slices.Clone(ranges)
	for i, r := range ranges {
		if all {
			ranges[i].Nodes = nil
		} else if len(r.Nodes) > 0 && len(labels) == 0 {
			return nil, fmt.Errorf("range %q is only on some nodes; say which nodes the rules are for with --label KEY=VALUE, or take every range with --all", r.Name)
		}
	}
	var guards []Range
	for _, g := range firewall.NewRules(api.Node{Labels: labels}, ranges, nil).Guards() {
		guards = append(guards, Range{Guard: g})
	}
	if len(guards) == 0 {
		return nil, fmt.Errorf("there is no range to export")
	}
	return guards, nil
}

func (r Range) protocols() []api.Protocol { return cmp.Or(r.Protocol, api.TCPUDP).Each() }

// family is one version of IP.
type family struct {
	name, nft string
	is4       bool
}

func families() []family { return []family{{"ipv4", "ip", true}, {"ipv6", "ip6", false}} }

// networks returns the guard's sources of this family, or none if it is
// guarded at addresses of the other only.
func (f family) networks(g Range) (networks []netip.Prefix) {
	has := func(p netip.Prefix) bool { return p.Addr().Is4() == f.is4 }
	for _, p := range g.Sources {
		if has(p) && (!g.Network.IsValid() || has(g.Network)) {
			networks = append(networks, p)
		}
	}
	return networks
}

// sources is networks as text.
func (f family) sources(g Range) []string { return Texts(f.networks(g)) }

// Texts returns networks as CIDRs.
func Texts(networks []netip.Prefix) (texts []string) {
	for _, p := range networks {
		texts = append(texts, p.String())
	}
	return texts
}

// slug returns a range's name in the alphabet that every provider takes. A
// name that had to change gets a hash, so that two never become one.
func slug(name string) string {
	plain := regexp.MustCompile(`[^a-z0-9]+`).ReplaceAllString(strings.ToLower(name), "-")
	if plain == name && len(name) <= 32 {
		return name
	}
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(name)) // it cannot fail
	return fmt.Sprintf("%.23s-%08x", plain, hash.Sum32())
}

// module is a Terraform file in JSON, with resources of one kind.
type module[Resource any] struct {
	Comment   string                         `json:"//"`
	Variables map[string]variable            `json:"variable"`
	Resources map[string]map[string]Resource `json:"resource,omitempty"`
}

type variable struct {
	Type        string `json:"type"`
	Description string `json:"description"`
}

const header = "Made by berth firewall export. Change the ranges and export again; do not edit."

func writeModule[Resource any](w io.Writer, variables map[string]variable, kind string, resources map[string]Resource) error {
	m := module[Resource]{Comment: header, Variables: variables}
	if len(resources) > 0 {
		m.Resources = map[string]map[string]Resource{kind: resources}
	}
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(m)
}
