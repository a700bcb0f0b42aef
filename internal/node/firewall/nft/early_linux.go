package nft

import (
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
)

const setCalling = "calling"

// callingFor is far longer than connection tracking remembers a quiet UDP flow.
const callingFor = time.Hour

// refuseEarly refuses a forbidden source before connection tracking, which costs more
// than all the rules. That is safe only for what cannot be a reply: a SYN, or
// UDP to a port from which nobody has called. The rest is judged later anyway.
func (b *builder) refuseEarly() {
	if len(b.private) == 0 {
		return
	}
	b.set(nftables.Set{Name: setCalling, KeyType: nftables.TypeInetService, Dynamic: true, HasTimeout: true, Timeout: callingFor, Size: 1 << 17})
	if !b.early {
		return
	}
	chainOf := func(g *firewall.Guard, mode firewall.Mode) string {
		name, judge := "early_"+g.Name, "first_"+g.Name
		if !isPrivate(g, mode) {
			return ""
		}
		if b.first(name) {
			b.chain(name, rule(isUDP(), notIn(setCalling, dport()), goTo(judge)), rule(isSYN(), goTo(judge)))
			b.chain(judge, slices.Concat(
				b.allowRules(atHost, *g),
				b.ifAmong("permit_"+g.Name, g.Permit, source, leave()),
				[]step{jump("spare_early")},
				b.banRules(atHost, *g),
				[]step{rule(tally(dropsPrefix+g.Name), goTo(dropChain(firewall.DropSource)))},
			)...)
		}
		return name
	}
	b.hook("early", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -300, b.byRange("private", destination, chainOf, nil)...)
	b.chain("spare_early", slices.Concat(b.atServices(accept()), sparedAnyway(), b.ifOwn(destination, leave()), []step{accept()})...)
}

// noteCalling keeps a port of the host from being refused early, if it could be.
func (b *builder) noteCalling(port field) []step {
	if len(b.private) == 0 {
		return nil
	}
	return []step{rule(isUDP(), port.span(expr.CmpOpEq, boundsOf(b.private)), remember(setCalling, port))}
}
