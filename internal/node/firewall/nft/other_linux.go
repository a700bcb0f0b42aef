package nft

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/dockerd"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// This file has the chains for the range of other ports. It has those that the agent
// knows containers to publish. The rest are told by the socket with which Docker holds
// their number, and by where its translation leads them.

// unranged returns what becomes of a packet for a port that no range has by its numbers.
func (b *builder) unranged() step {
	published, unseen := sourcesChain(""), []step(nil)
	if other := b.rules.Other(); other != nil {
		published = rangeChain(other.Name, other.Mode)
		unseen = []step{rule(isFirstPacket(), notIn(setOpened, dport()), setLabel(flows.LabelUnranged))}
		unseen = append(unseen, b.closeDockersSockets(other)...)
	}
	rules := slices.Concat([]step{discarded()}, each(b.setsOf(firewall.KindOther), goTo(published)), unseen)
	if len(rules) == 1 {
		return rules[0] // a jump would slow every packet that is not Berth's
	}
	b.chain("unranged", rules...)
	return goTo("unranged")
}

// closeDockersSockets drops a call to a port that Docker holds for a container. That covers
// the userland proxy, for which nothing is translated, and a bridge of any name.
func (b *builder) closeDockersSockets(other *firewall.Guard) []step {
	if b.lacks[featureSocket] {
		return nil
	}
	b.set(nftables.Set{Name: setDockerCgroup, KeyType: nftables.TypeCGroupV2, KeyByteOrder: binaryutil.NativeEndian})
	b.set(nftables.Set{Name: setDockerOwn, KeyType: nftables.MustConcatSetType(nftables.TypeInetProto, nftables.TypeInetService)})
	// Only a socket in a cgroup below Docker's has one at that level. Containers can be put there.
	below := notIn(setDockerCgroup, socketCgroup(dockerd.Level+1))
	b.chain("docker_socket", slices.Concat(
		[]step{rule(in(setDockerOwn, l4proto(), dport()), accept()), rule(below, accept())},
		atHost.refusal(firewall.DropUnclaimed, other.Name),
	)...)
	toDocker := rule(in(setDockerCgroup, socketCgroup(dockerd.Level)), goTo("docker_socket"))
	b.refuseUnheard(toDocker)
	// Not only the first datagram: a caller may have begun to send before Docker had the port.
	return []step{rule(isSYN(), toDocker), rule(isUDP(), isNew(), toDocker)}
}

// refuseUnheard keeps a SYN from a proxy that begins to listen after the rules have looked
// for its socket. It looks again, after other firewalls, and where nothing listens it sends
// the reset that the kernel was about to send. So no SYN goes on without a socket that was judged.
func (b *builder) refuseUnheard(toDocker step) {
	if b.lacks[featureReset] {
		return
	}
	b.chain("heard", toDocker)
	b.chain("first_call", rule(hasSocket(), goTo("heard")), reset())
	untranslated := status().masked(native(statusDNAT), expr.CmpOpEq, native(0))
	// In a VRF, the kernel can find a socket that the rules do not.
	plain := rule(iif().isNot(native(loopbackIndex)...), vrfSlave().is(native(0)...))
	b.hook("unheard", nftables.ChainTypeFilter, nftables.ChainHookInput, 1000, rule(isSYN(), labelled(flows.LabelUnranged), untranslated, plain, goTo("first_call")))
}

// closeUnseenContainers drops a translated packet that no range has judged, if it is for a
// container. That holds from a container's first packet, and while no agent runs.
func (b *builder) closeUnseenContainers() (rules []step) {
	other := b.rules.Other()
	if other == nil {
		return nil
	}
	for _, bridge := range []string{"docker", "br-", "podman", "cni-podman"} { // how the engines' bridges are named
		rules = append(rules, rule(interfaceName(destination).is([]byte(bridge)...), tally(dropsPrefix+other.Name), goTo(dropChain(firewall.DropUnclaimed))))
	}
	b.chain("unseen", slices.Concat(ifSameLink(leave()), rules)...)
	return []step{rule(labelled(flows.LabelUnranged), isOriginal(), jump("unseen"))}
}
