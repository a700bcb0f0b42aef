package sockets

import (
	"net/netip"
	"strconv"
	"strings"

	"github.com/berth/berth/api"
)

// parseNetstat reads the listeners from the output of BSD's "netstat -an",
// which writes a dot before a port and a star for every address.
func parseNetstat(text string) []Listener {
	var found []Listener
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) < 5 || fields[4] != "*.*" {
			continue
		}
		protocol := api.Protocol(strings.TrimRight(fields[0], "46"))
		if protocol != api.UDP && (protocol != api.TCP || fields[len(fields)-1] != "LISTEN") {
			continue
		}
		dot := strings.LastIndexByte(fields[3], '.')
		port, err := strconv.Atoi(fields[3][dot+1:])
		if dot < 0 || err != nil {
			continue
		}
		address, err := netip.ParseAddr(fields[3][:dot])
		if err != nil {
			address = netip.IPv6Unspecified()
		}
		found = append(found, Listener{Protocol: protocol, Address: address.WithZone(""), Port: api.HostPort(port)})
	}
	return found
}
