package server

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// origin is where a request comes from.
type origin struct {
	// address is the caller's. If it is not valid, unknown says why.
	address netip.Addr
	unknown string
	// peer is the other end of the connection.
	peer string
	// proxied is set if a trusted proxy has named the address, and disbelieved if the address has itself named another.
	proxied, disbelieved bool
}

func (o origin) String() string {
	if o.proxied {
		return fmt.Sprintf("%s through %s", o.address, o.peer)
	}
	return o.peer
}

func parseHop(text string) netip.Addr {
	text = strings.TrimSpace(text)
	address, err := netip.ParseAddr(text)
	if err != nil {
		withPort, _ := netip.ParseAddrPort(text) // not valid for anything else
		address = withPort.Addr()
	}
	return address.Unmap().WithZone("")
}

// originOf follows X-Forwarded-For from its end, for as long as each hop is a
// trusted proxy. Whatever comes before that is the caller's own word.
func (s *Server) originOf(r *http.Request) origin {
	trusted := s.settings().TrustedProxies
	hops := strings.FieldsFunc(strings.Join(r.Header.Values("X-Forwarded-For"), ","), func(r rune) bool { return r == ',' })
	o := origin{address: parseHop(r.RemoteAddr), peer: r.RemoteAddr, unknown: "the request did not come over a network"}
	for o.address.IsValid() && api.Among(trusted, o.address) {
		o.unknown = fmt.Sprintf("the trusted proxy %s gave no address in X-Forwarded-For", o.address)
		if len(hops) == 0 {
			return origin{peer: o.peer, unknown: o.unknown}
		}
		o.address, hops = parseHop(hops[len(hops)-1]), hops[:len(hops)-1]
		o.proxied = o.address.IsValid()
	}
	o.disbelieved = len(hops) > 0
	return o
}

// resolveMe puts the caller's address in place of api.Me. Without that source it returns the zero origin.
func (s *Server) resolveMe(c *call, sources []api.Source) (from origin, err error) {
	for i, source := range sources {
		if !source.IsMe() {
			continue
		}
		if from = s.originOf(c.r); !from.address.IsValid() {
			return from, api.Errorf(api.CodeInvalid, "the server cannot tell your address, since %s; give the address in place of me", from.unknown).At(fmt.Sprintf("from[%d]", i))
		}
		sources[i] = api.Source(from.address.String())
	}
	return from, nil
}

// doubtsAbout says why the nodes of a grant cannot, or may not, see the caller at the address that the server sees.
func doubtsAbout(state *ledger.State, from origin, g api.Grant) (doubts []string) {
	if from.disbelieved {
		doubts = append(doubts, fmt.Sprintf("%s seems to be a proxy, since it sent X-Forwarded-For, but it is not among trustedProxies; so the grant is for the proxy, and not for you", from.address))
	}
	if from.address.IsLoopback() {
		return append(doubts, fmt.Sprintf("the server sees you at %s, which is loopback, and no node sees another host there; give the address from which you will connect", from.address))
	}
	for node, c := range state.GrantSamples(g) {
		n, _ := state.Node(node)
		if slices.ContainsFunc(c.Ports, func(p api.Port) bool { return hasFamily(n, c, p, from.address) }) {
			return doubts
		}
	}
	return append(doubts, fmt.Sprintf("the server sees you at %s, and no such port of %s has an address of that IP family; give the address from which you will connect", from.address, g.Subject()))
}

// hasFamily reports whether a port can be dialled in the IP family of a source.
func hasFamily(n api.Node, c api.Claim, p api.Port, source netip.Addr) bool {
	addresses := []netip.Addr{n.Address, n.SecondAddress, n.PublicAddress}
	if p.HostAddress.IsValid() {
		addresses = []netip.Addr{p.HostAddress}
	}
	sameFamily := func(a netip.Addr) bool { return a.IsValid() && a.Is4() == source.Is4() }
	return slices.ContainsFunc(addresses, sameFamily) && (p.Family == "" || p.Family == api.FamilyOf(source)) && (!c.Forwarded() || slices.ContainsFunc(c.Targets(), sameFamily))
}
