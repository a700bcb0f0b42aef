package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/internal/node/doctor/foreign"
)

// dockerBridge matches the names that Docker gives its own interfaces.
var dockerBridge = regexp.MustCompile(`^(docker.*|br-[0-9a-f]{12})$`)

// shellWord matches a name that a command can hold without quotes.
var shellWord = regexp.MustCompile(`^[\w.@-]+$`)

// outsider is a probe from a neighbour that the port's range does not allow.
type outsider struct {
	probe
	link string
}

// outsiders returns one for each port of a container and each network of the host.
func (h Host) outsiders() (all []outsider) {
	attached := slices.DeleteFunc(foreign.Attachments(), func(a foreign.Attachment) bool { return dockerBridge.MatchString(a.Link) })
	for _, r := range h.Ranges {
		guard := h.guardOf(r)
		held := slices.DeleteFunc(h.heldIn(r), func(p heldPort) bool { return !p.ofDocker() })
		for _, a := range attached {
			neighbour := someoneApart(a.Network.Masked(), guard.Sources)
			if slices.ContainsFunc(guard.Sources, func(p netip.Prefix) bool { return p.Contains(neighbour) }) {
				continue
			}
			for _, p := range probesFrom(neighbour, held, guard, []netip.Addr{a.Network.Addr()}) {
				all = append(all, outsider{p, a.Link})
			}
		}
	}
	return all
}

// directRoutes finds the neighbours that get round a range by routing to a container's own address.
func (h Host) directRoutes() (findings []Finding, skipped error) {
	outsiders := h.outsiders()
	if len(outsiders) == 0 {
		return nil, nil
	}
	if legacyHas("nat") {
		return nil, errors.New("iptables-legacy may have Docker's rules, and Berth cannot read it; see docs/docker.md for the DOCKER-USER rule")
	}
	var flows []foreign.Flow
	for _, o := range outsiders {
		flows = append(flows, o.Flow)
	}
	translations, err := foreign.Translations(flows)
	if err != nil {
		return nil, err
	}
	unread := errors.New("some of Docker's rules cannot be worked out; see docs/docker.md for the DOCKER-USER rule")
	var tried []outsider
	flows = nil
	for i, t := range translations {
		if o := outsiders[i]; t.To.IsValid() {
			o.Destination, o.Forwarded = t.To, true
			direct := o.Flow
			direct.Direct = true
			tried, flows = append(tried, o), append(flows, o.Flow, direct)
		} else if t.Translated {
			skipped = unread
		}
	}
	culprits, err := foreign.DroppedBy(flows)
	if err != nil {
		return nil, err
	}
	var in []outsider
	for i, o := range tried {
		if translated, direct := culprits[2*i], culprits[2*i+1]; direct.Chain == "" {
			in = append(in, o)
		} else if translated.Chain != "" { // Docker lets that one in, so the walk may have missed the rule that accepts both
			skipped = unread
		}
	}
	if len(in) > 0 {
		findings = append(findings, exposed(in))
	}
	return findings, skipped
}

func exposed(in []outsider) Finding {
	var commands []string
	for _, o := range in {
		link := o.link
		if !shellWord.MatchString(link) {
			link = "INTERFACE"
		}
		commands = append(commands, fmt.Sprintf("%s -I DOCKER-USER -i %s -m conntrack ! --ctstate DNAT,ESTABLISHED,RELATED -j DROP", iptablesFor(o.Source), link))
	}
	slices.Sort(commands)
	o := in[0]
	return Finding{Warning, "container_exposed",
		fmt.Sprintf("a neighbour on %s, such as %s, appears to reach the container of claim %q by routing to its own address, %s/%s, though its range does not allow that source",
			o.link, o.Source, o.port.claim.Name, o.Destination, o.Protocol),
		"run this as root, and after each boot (see docs/docker.md). It drops all that the host routes from there without translating it:\n    " + strings.Join(slices.Compact(commands), "\n    ")}
}
