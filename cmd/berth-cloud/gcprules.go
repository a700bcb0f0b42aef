package main

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	compute "google.golang.org/api/compute/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/platform/cloud/adapter"
)

// priority is Google's default. A lower number comes first, and at the same one a deny does.
const priority = 1000

const ingress = "INGRESS"

// render returns a rule as Google takes it.
func (n *network) render(r export.CloudRule) *compute.Firewall {
	f := &compute.Firewall{
		Name: n.prefix() + r.Name, Description: n.mark.Describe(r), Network: "projects/" + n.project + "/global/networks/" + n.name,
		Direction: ingress, Priority: priority, TargetTags: n.tags, SourceRanges: export.Texts(r.Sources), ForceSendFields: []string{"Disabled"},
	}
	for _, protocol := range r.Protocol.Each() {
		f.Allowed = append(f.Allowed, &compute.FirewallAllowed{IPProtocol: string(protocol), Ports: strings.Split(r.Ports.String(), ",")})
	}
	if len(r.To) > 0 {
		f.DestinationRanges = export.Texts(r.To)
	}
	return f
}

// listing sorts a project's rules into the cluster's own, and those of others that bear on the nodes.
func (n *network) listing(all []*compute.Firewall) (l adapter.Listing) {
	n.own = map[string]*compute.Firewall{}
	for _, f := range all {
		name, marked := strings.CutPrefix(f.Name, n.prefix())
		switch {
		case !marked:
			l.Others = append(l.Others, n.others(f)...)
		case name == noteRule:
			if n.own[f.Name], l.Note = f, f.Description; !f.Disabled {
				l.Own = append(l.Own, n.parse(name, f)) // it is altered, so it goes, and is written anew
			}
		default:
			n.own[f.Name], l.Own = f, append(l.Own, n.parse(name, f))
		}
	}
	return l
}

// parse reads one of the cluster's rules. One that render could not have made is altered.
func (n *network) parse(name string, f *compute.Firewall) adapter.Own {
	var flows export.Flows
	if len(f.Allowed) > 0 {
		flows = flowsOf(f, f.Allowed[0].IPProtocol, f.Allowed[0].Ports)
	}
	if len(f.Allowed) > 1 {
		flows.Protocol = api.TCPUDP
	}
	r, _ := n.mark.Read(name, f.Description, flows)
	plain := n.render(r.CloudRule)
	r.Altered = r.Altered || len(flows.Ports) == 0 || !n.has(f) || f.Direction != ingress || f.Disabled || f.Priority != priority ||
		len(f.Denied)+len(f.SourceTags)+len(f.SourceServiceAccounts)+len(f.TargetServiceAccounts) > 0 ||
		len(f.SourceRanges) != len(plain.SourceRanges) || len(f.DestinationRanges) != len(plain.DestinationRanges) ||
		!sameWords(f.TargetTags, n.tags) || !sameWords(allowedWords(f), allowedWords(plain))
	return r
}

func sameWords(a, b []string) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

func allowedWords(f *compute.Firewall) (words []string) {
	for _, a := range f.Allowed {
		words = append(words, a.IPProtocol+":"+strings.Join(slices.Sorted(slices.Values(a.Ports)), ","))
	}
	return words
}

// others returns what somebody else's rule does for the nodes, as far as their tags tell.
func (n *network) others(f *compute.Firewall) (others []adapter.Other) {
	forAll := len(f.TargetTags)+len(f.TargetServiceAccounts) == 0
	forNodes := forAll || slices.ContainsFunc(f.TargetTags, func(tag string) bool { return slices.Contains(n.tags, tag) })
	if !forNodes || !n.has(f) || f.Disabled || f.Direction == "EGRESS" {
		return nil
	}
	for _, a := range f.Allowed {
		others = append(others, adapter.Other{Name: f.Name, Flows: flowsOf(f, a.IPProtocol, a.Ports)})
	}
	for _, d := range f.Denied {
		if f.Priority <= priority {
			others = append(others, adapter.Other{Name: f.Name, Flows: flowsOf(f, d.IPProtocol, d.Ports), Denies: true})
		}
	}
	return others
}

// flowsOf has no ports for another protocol than TCP and UDP.
func flowsOf(f *compute.Firewall, protocol string, ports []string) export.Flows {
	flows := export.Flows{Protocol: protocolOf(protocol), Sources: networksOf(f.SourceRanges), To: networksOf(f.DestinationRanges)}
	if len(f.SourceRanges)+len(f.SourceTags)+len(f.SourceServiceAccounts) == 0 {
		flows.Sources = networksOf([]string{"0.0.0.0/0"})
	}
	if slices.Contains([]api.Protocol{api.TCP, api.UDP, api.TCPUDP}, flows.Protocol) {
		flows.Ports = spansOf(ports)
	}
	return flows
}

// spansOf takes what Berth's own parser would refuse, such as port 0 and overlaps.
func spansOf(ports []string) api.Spans {
	if len(ports) == 0 {
		return everyPort()
	}
	var spans []api.Span
	for _, text := range ports {
		from, to, isSpan := strings.Cut(text, "-")
		if !isSpan {
			to = from
		}
		first, _ := strconv.ParseUint(from, 10, 16) // Google has checked them
		last, _ := strconv.ParseUint(to, 10, 16)
		spans = append(spans, api.Span{First: api.HostPort(first), Last: api.HostPort(last)})
	}
	return api.MergeSpans(spans...)
}

// networksOf takes CIDRs, also with host bits, and addresses.
func networksOf(texts []string) (networks []netip.Prefix) {
	for _, text := range texts {
		if p, err := netip.ParsePrefix(text); err == nil {
			networks = append(networks, p.Masked())
		} else if a, err := netip.ParseAddr(text); err == nil {
			networks = append(networks, netip.PrefixFrom(a, a.BitLen()))
		}
	}
	return firewall.Disjoint(networks)
}
