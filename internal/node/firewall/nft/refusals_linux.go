package nft

import (
	"maps"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// This file has the chains that drop a packet, and those that let go what is not Berth's to drop.

// side is where a packet is judged. Each has chains of its own, with this prefix.
type side string

const (
	atHost   side = ""
	atTarget side = "target_"
)

const setOpened = "opened"

// spareChain lets in what is not Berth's traffic.
func (s side) spareChain() string { return string(s) + "spare" }

// excuseChain also lets in the replies to a workload's own calls.
func (s side) excuseChain() string { return string(s) + "excuse" }

func (s side) sourcesChain(rangeName string) string {
	if rangeName == "" {
		return string(s) + "no_sources"
	}
	return string(s) + "sources_" + rangeName
}

// refusal drops a packet that has no excuse, and counts it for a range.
func (s side) refusal(cause firewall.DropCause, rangeName string) []step {
	var count step
	if rangeName != "" {
		count = tally(dropsPrefix + rangeName)
	}
	return []step{jump(s.excuseChain()), rule(count, goTo(dropChain(cause)))}
}

// refusalsAt adds the chains that both sides have alike.
func (b *builder) refusalsAt(s side) {
	b.chain(s.excuseChain(), jump(s.spareChain()), rule(isReply(), labelled(flows.LabelCalled), unlabelled(flows.LabelServed), accept()))
	b.chain(s.sourcesChain(""), s.refusal(firewall.DropShut, "")...)
}

func (b *builder) refusals() {
	b.refusalsAt(atHost)
	passesThrough := rule(packetType().is(unix.PACKET_HOST), addressType(destination).isNoneOf(unix.RTN_LOCAL, unix.RTN_BROADCAST, unix.RTN_ANYCAST, unix.RTN_MULTICAST), accept())
	b.chain(atHost.spareChain(), slices.Concat(
		[]step{rule(l4proto().isNot(unix.IPPROTO_UDP), l4proto().isNot(unix.IPPROTO_TCP), accept())},
		sparedAnyway(),
		when(!b.lacks[featureFib], passesThrough),
		[]step{rule(isReply(), goTo("host_replies"))},
	)...)
	b.chain("host_replies", append(b.noteCalling(dport()), replyRules()...)...)
	b.set(nftables.Set{Name: setOpened, KeyType: nftables.TypeInetService, HasTimeout: true})

	for _, cause := range slices.Sorted(maps.Keys(firewall.DropCauses())) {
		b.chain(dropChain(cause), append(b.noteDrop(cause), drop())...)
	}
}

// sparedAnyway lets in the host's own packets, and those for ports that an operator has opened.
func sparedAnyway() []step {
	return []step{rule(iif().is(native(loopbackIndex)...), accept()), rule(in(setOpened, dport()), accept())}
}

// replyRules let in the replies that no range has a say in. Not all that is
// "established": that would keep flows alive after a release.
func replyRules() []step {
	return []step{
		rule(isTCP(), labelled(flows.LabelCalled), accept()),
		rule(status().has(statusSNAT), unlabelled(flows.LabelWorkload), accept()),
	}
}
