package export

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
)

// nftHead replaces the table in one transaction: declaring it first makes the
// deletion succeed when it is absent. The filter comes before destination NAT,
// so that a container's published port is no way round it.
const nftHead = `#!/usr/sbin/nft -f
# ` + header + `

table inet berth_ranges
delete table inet berth_ranges

table inet berth_ranges {
	chain ranges {
		type filter hook prerouting priority -150; policy accept;
		iif lo accept
		ct direction reply accept
		fib daddr type unicast accept
`

// NFT writes a file for nft -f, for hosts that run no agent.
func NFT(w io.Writer, guards []Range) (warnings []string, err error) {
	var file strings.Builder
	file.WriteString(nftHead)
	for _, g := range guards {
		match := fmt.Sprintf("meta l4proto %s th dport { %s }", cmp.Or(g.Protocol, "{ tcp, udp }"), strings.ReplaceAll(g.Ports.String(), ",", ", "))
		fmt.Fprintf(&file, "\n\t\t# %s\n", g.Name)
		for _, f := range families() {
			if g.Network.IsValid() && g.Network.Addr().Is4() == f.is4 {
				match = fmt.Sprintf("%s daddr %s %s", f.nft, g.Network, match)
			}
		}
		for _, f := range families() {
			if sources := f.sources(g); len(sources) > 0 {
				var lines []string
				for line := range slices.Chunk(sources, 6) {
					lines = append(lines, strings.Join(line, ", "))
				}
				fmt.Fprintf(&file, "\t\t%s %s saddr { %s } accept\n", match, f.nft, strings.Join(lines, ",\n\t\t\t"))
			}
		}
		for _, link := range g.Interfaces {
			fmt.Fprintf(&file, "\t\t%s iifname %q accept\n", match, link)
		}
		fmt.Fprintf(&file, "\t\t%s counter drop\n", match)
	}
	_, err = io.WriteString(w, file.String()+"\t}\n}\n")
	return nil, err
}
