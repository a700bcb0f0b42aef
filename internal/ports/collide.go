package ports

import (
	"slices"

	"github.com/berth/berth/api"
)

// ShareNumber reports whether two ports have a host port and a protocol in
// common. Berth grants a number at every address of a node, but for the addresses
// of two ranges, so this is what keeps a granted port from any other.
func ShareNumber(a, b api.Port) bool {
	inTwoRanges := a.Range != "" && b.Range != "" && a.Range != b.Range
	return a.HostPort != 0 && b.HostPort != 0 && a.Protocol.Overlaps(b.Protocol) && a.Span().Overlaps(b.Span()) && (!inTwoRanges || !atTwoAddresses(a, b))
}

func atTwoAddresses(a, b api.Port) bool {
	return a.HostAddress.IsValid() && b.HostAddress.IsValid() && a.HostAddress != b.HostAddress
}

// Collide reports whether two ports cannot both listen on one node: they share
// a number, and are not bound to two different addresses.
func Collide(a, b api.Port) bool {
	return !atTwoAddresses(a, b) && ShareNumber(a, b)
}

// Takes reports whether c is a container's claim that gets the traffic of port p,
// which Berth has granted to another. Docker translates before that one's program is reached.
func Takes(c, granted api.Claim, p api.Port) bool {
	return c.ManagedBy == api.ManagedByDocker && !granted.Observed() &&
		slices.ContainsFunc(c.Ports, func(own api.Port) bool { return Collide(own, p) })
}
