package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/ports"
)

// upReport is what "berth up" says once everything has its ports.
type upReport struct {
	out      io.Writer
	url      string
	firewall bool
	// cluster says what the host is in its cluster, if it has one.
	cluster string
	node    api.Node
	ranges  ports.Ranges
}

func (r *upReport) print(claims []api.Claim) {
	fmt.Fprintf(r.out, "Berth is up on node %s (%s). The web page and the API are at %s\n\n", r.node.Name, r.node.Address, r.url)
	if r.cluster != "" {
		fmt.Fprint(r.out, r.cluster, "\n\n")
	}
	t := newTable(r.out)
	if len(claims) == 0 {
		r.fillRanges(t)
	} else {
		r.fillClaims(t, claims)
	}
	_ = t.flush() // the workloads run also if nobody reads this
	if r.firewall {
		fmt.Fprint(r.out, "\nThe firewall is on. Its rules stay after Berth stops, until: berth firewall remove\n")
	} else if left, _ := nft.Installed(); left { // only root can tell
		fmt.Fprint(r.out, "\nThe firewall is OFF, but the rules of another run are in force, and may keep these ports closed.\nLeave out --firewall=false to keep them up to date, or run: berth firewall remove\n")
	} else {
		fmt.Fprint(r.out, "\nThe firewall is OFF, so ALLOWED is not enforced: whoever reaches this host reaches every port.\nTo enforce it, run berth up with sudo and without --firewall=false, on Linux.\n")
	}
	fmt.Fprint(r.out, "Press Ctrl-C to stop.\n\n")
}

func (r *upReport) fillRanges(t *table) {
	t.row("RANGE", "PORTS", "ALLOWED")
	for _, each := range r.ranges.On(r.node.Labels) {
		t.row(each.Name, portsOfRange(each), r.audience(api.Port{Range: each.Name}))
	}
}

func (r *upReport) fillClaims(t *table, claims []api.Claim) {
	t.row("CLAIM", "PORT", "ADDRESS", "PROTOCOL", "RANGE", "ALLOWED")
	for _, c := range claims {
		for _, p := range c.Ports {
			audience := r.audience(p)
			if c.Shut(p) {
				audience = "its sidecar only"
			}
			t.row(c.Name, strings.Join(p.Names(), ","), endpointText(p.AddressOn(r.node), int(p.HostPort), p.Count), p.Protocol, p.Range, audience)
		}
	}
}

func (r *upReport) audience(p api.Port) string {
	audience := audienceOf(r.ranges, p)
	each, _ := r.ranges.Named(p.Range)
	if len(each.Deny) > 0 {
		audience += "; deny " + api.Audience(each.Deny)
	}
	if open := each.Ports.Intersect(r.node.Status.HeldBackPorts); len(open) > 0 {
		return fmt.Sprintf("%s (NOT on %s, which stays open to anyone unless claimed; see the log)", audience, open)
	}
	return audience
}
