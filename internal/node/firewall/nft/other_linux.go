package nft

import (
	"slices"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// This file has the chains for the range of other ports. It has those that the agent
// knows containers to publish. The rest are told by where Docker's translation leads them.

// unranged returns what becomes of a packet for a port that no range has by its numbers.
func (b *builder) unranged() step {
	published, unseen := sourcesChain(""), []step(nil)
	if other := b.rules.Other(); other != nil {
		published = rangeChain(other.Name, other.Mode)
		unseen = []step{rule(isFirstPacket(), notIn(setOpened, dport()), setLabel(flows.LabelUnranged))}
	}
	rules := slices.Concat([]step{discarded()}, each(b.setsOf(firewall.KindOther), goTo(published)), unseen)
	if len(rules) == 1 {
		return rules[0] // a jump would slow every packet that is not Berth's
	}
	b.chain("unranged", rules...)
	return goTo("unranged")
}

// closeUnseenContainers drops a translated packet that no range has judged, if it is for a
// container. That holds from a container's first packet, and while no agent runs.
func (b *builder) closeUnseenContainers() (rules []step) {
	other := b.rules.Other()
	if other == nil {
		return nil
	}
	for _, bridge := range []string{"docker", "br-", "podman"} { // how the engines' bridges are named
		rules = append(rules, rule(interfaceName(destination).is([]byte(bridge)...), tally(dropsPrefix+other.Name), goTo(dropChain(firewall.DropUnclaimed))))
	}
	b.chain("unseen", slices.Concat(ifSameLink(leave()), rules)...)
	return []step{rule(labelled(flows.LabelUnranged), isOriginal(), jump("unseen"))}
}
