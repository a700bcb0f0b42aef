package nft

import (
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// This file has the chains for packets that leave the host.

// discarded drops what the chain discard has sent back. Port 0 is nobody's.
func discarded() step {
	return rule(iif().is(native(loopbackIndex)...), isUDP(), dport().is(0, 0), drop())
}

// isCut matches what a workload sends to a peer that has been cut off, and keeps that flow cut.
// Once a flow's tracking is deleted, such a packet would begin a call, and the peer's would be the replies.
func isCut(f family) step {
	cut, key := setCut+string(f), []field{f.saddr(), l4proto(), sport(), f.daddr(), dport()}
	return rule(in(cut, key...), notIn(setOpened, sport()), remember(cut, key...))
}

func (b *builder) leaving() {
	neverLeft := rule(unlabelled(flows.LabelCalled), unlabelled(flows.LabelServed))
	b.hook("sending", nftables.ChainTypeRoute, nftables.ChainHookOutput, -150, slices.Concat(
		[]step{rule(isReply(), accept())},
		perFamily(func(f family) step { return rule(neverLeft, isCut(f), goTo("discard")) }),
		when(b.shutsOut, rule(isUDP(), neverLeft, jump(toBannedChain))),
		[]step{rule(isNew(), sport().span(expr.CmpOpNeq, b.ephemeral), goTo("from_own_port"))},
	)...)
	// TCP that is first seen in mid-flow may be a server's, so its peer must be allowed.
	b.chain("from_own_port", rule(isUDP(), setLabel(flows.LabelWorkload)), rule(isSYN(), leave()), rule(isTCP(), setLabel(flows.LabelServed)))
	b.refuseCallsToBanned()
	// A discarded datagram is tracked too, and would keep its peer's packets from being
	// translated. So at a forwarded port, a former holder's are turned round before that.
	var fromForwarded []step
	for _, s := range b.setsOf(firewall.KindForwarded) {
		fromForwarded = append(fromForwarded, rule(s.family.only(), isUDP(), in(s.name(), s.keyAt(source)...), isCut(s.family), goTo("discard")))
	}
	if len(fromForwarded) > 0 {
		b.hook("sending_early", nftables.ChainTypeRoute, nftables.ChainHookOutput, -300, fromForwarded...)
	}
	// A drop would make the program's send fail with EPERM, which ends many a server.
	// So a datagram goes back to the host, and is dropped as it arrives.
	b.chain("discard", append(perFamily(func(f family) step {
		return rule(isUDP(), f.sendBack(), setPort(dport(), 0), accept())
	}), drop())...)

	// After source NAT, so that the source port is the one at which replies arrive.
	b.hook("leaving", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, 200, rule(isNew(), jump("new_flow")))
	fromTarget := rule(isUDP(), iif().isNot(native(0)...), status().has(statusSNAT), labelled(flows.LabelWorkload))
	b.chain("new_flow", slices.Concat(
		when(b.shutsOut, rule(fromTarget, jump(toBannedChain))),
		b.noteCalling(sport()),
		[]step{rule(isUDP(), dport().isNot(0, 0), setLabel(flows.LabelCalled)), rule(isSYN(), setLabel(flows.LabelCalled))},
	)...)

	protocol, port, join := nftables.TypeInetProto, nftables.TypeInetService, nftables.MustConcatSetType
	b.set(learnt(setSameLink, join(nftables.TypeIFIndex, nftables.TypeIFIndex), time.Minute))
	for _, f := range families() {
		b.set(learnt(setCut+string(f), join(f.datatype(), protocol, port, f.datatype(), port), flows.CutFor))
	}
}
