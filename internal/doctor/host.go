package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/ports"
)

// Host is this host, as a node with its ranges, claims and live grants.
type Host struct {
	Node   api.Node
	Ranges []api.Range
	Claims []api.Claim
	Grants []api.Grant
}

// Examine looks at the kernel, and changes nothing. It also says which checks
// it could not make, and why.
func (h Host) Examine() (findings []Finding, skipped []string) {
	h.Ranges = slices.DeleteFunc(slices.Clone(h.Ranges), func(r api.Range) bool { return !r.AppliesTo(h.Node.Labels) })
	for _, check := range []struct {
		what string
		run  func() ([]Finding, error)
	}{
		{"the ephemeral ports", h.ephemeral}, {"other programs' listeners", h.unmanaged}, {"forwarding", h.forwarding},
		{"containers", h.clashes},
		{"Berth's own rules", h.ownRules}, {"other firewalls", h.otherFirewalls},
	} {
		found, err := check.run()
		if findings = append(findings, found...); err != nil {
			for why := range strings.SplitSeq(err.Error(), "\n") { // a check may join several
				skipped = append(skipped, check.what+": "+why)
			}
		}
	}
	return findings, skipped
}

func (h Host) ephemeral() (findings []Finding, err error) {
	ephemeral, err := sockets.EphemeralPorts()
	if err != nil {
		return nil, err
	}
	var all []api.Span
	for _, r := range h.Ranges {
		all = append(all, r.Ports...)
	}
	for _, r := range h.Ranges {
		if exposed := ephemeral.Exposed(r.Ports); len(exposed) > 0 {
			findings = append(findings, Finding{Warning, "ephemeral_overlap",
				fmt.Sprintf("an outbound connection may take %s of range %q, since the kernel picks from %s", exposed, r.Name, ephemeral.Bounds), ephemeral.Remedy(api.MergeSpans(all...))})
		}
	}
	return findings, nil
}

func (h Host) unmanaged() (findings []Finding, err error) {
	listeners, err := sockets.Listeners()
	for _, r := range h.Ranges {
		found := sockets.Ports(slices.DeleteFunc(slices.Clone(listeners), func(l sockets.Listener) bool {
			return expectsUnmanaged(r) || !r.Ports.Contains(l.Port) || !r.Protocols().Overlaps(l.Protocol) || h.claimed(l)
		}))
		if text := found.String(); text != "" {
			findings = append(findings, Finding{Warning, "stranger",
				fmt.Sprintf("a program without a claim listens in range %q, on %s; Berth skips those numbers, and closes them to other hosts unless it holds them back", r.Name, text),
				"find it with ss -lnptu, then move it, claim its port (berth claim NAME --port NAME,host=N), or take the number out of the range"})
		}
	}
	return findings, err
}

func (h Host) claimed(l sockets.Listener) bool {
	return slices.ContainsFunc(h.Claims, func(c api.Claim) bool {
		return slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.Protocol.Overlaps(l.Protocol) && p.Span().Contains(l.Port) })
	})
}

// clashes finds the containers that have taken a number from a claim of Berth's own.
func (h Host) clashes() (findings []Finding, _ error) {
	for _, c := range h.Claims {
		if len(c.Overlaps) == 0 {
			continue
		}
		for _, other := range h.Claims {
			if slices.ContainsFunc(other.Ports, func(p api.Port) bool { return ports.Takes(c, other, p) }) {
				findings = append(findings, Finding{Error, "port_clash",
					fmt.Sprintf("the container of claim %q has a host port that Berth has granted to claim %q, and gets its traffic", c.Name, other.Name),
					"publish the container's port in a range with managedBy: docker, from which Berth grants nothing"})
			}
		}
	}
	return findings, nil
}

func (h Host) forwarding() (findings []Finding, err error) {
	for _, family := range []struct {
		key string
		is4 bool
	}{{"net.ipv4.ip_forward", true}, {"net.ipv6.conf.all.forwarding", false}} {
		i := slices.IndexFunc(h.Claims, func(c api.Claim) bool {
			return c.Forwarded() && slices.ContainsFunc(c.Targets(), func(a netip.Addr) bool { return a.Is4() == family.is4 })
		})
		if i < 0 && !slices.ContainsFunc(h.Node.ForwardTo, func(p netip.Prefix) bool { return p.Addr().Is4() == family.is4 }) {
			continue
		}
		value, err := os.ReadFile("/proc/sys/" + strings.ReplaceAll(family.key, ".", "/"))
		if err != nil {
			return findings, err
		}
		f := Finding{Warning, "forwarding_off", "the node has forwardTo networks, but the kernel does not forward", "sysctl -w " + family.key + "=1"}
		if i >= 0 {
			f.Severity, f.Message = Error, fmt.Sprintf("claim %q is forwarded to %s, but the kernel does not forward", h.Claims[i].Name, h.Claims[i].Targets())
		}
		if strings.TrimSpace(string(value)) == "0" {
			findings = append(findings, f)
		}
	}
	return findings, nil
}

func (h Host) ownRules() ([]Finding, error) {
	if !h.Node.Status.Firewall {
		if left, _ := nft.Installed(); left && h.Node.Status.Agent { // only root can tell
			return []Finding{{Warning, "rules_stale", "the agent's firewall is off, but the rules of another run are in force, and may keep ports closed",
				"turn the firewall on again, or run: berth firewall remove"}}, nil
		}
		return nil, nil
	}
	if installed, err := nft.Installed(); err != nil || installed {
		return nil, err
	}
	return []Finding{{Error, "rules_missing", "the kernel has no rules of Berth's, so every port is open", "start the agent: systemctl start berth-agent"}}, nil
}
