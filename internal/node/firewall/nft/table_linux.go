package nft

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// The chains that other rules, or readers of the table, name.
const (
	guardChain    = "guard"
	loopbackChain = "loopback_out"
	targetsChain  = "guard_targets"
	hostChain     = "guard_host"
	claimedChain  = "claimed"
	admitChain    = "admit"
	ownCallChain  = "own_call"
)

const (
	loopbackIndex  = 1      // in every network namespace
	directionReply = 1      // IP_CT_DIR_REPLY
	statusDNAT     = 1 << 5 // IPS_DST_NAT
	flagSYN        = 0x02
	flagACK        = 0x10
)

func isReply() step { return tracked(expr.CtKeyDIRECTION, 1).is(directionReply) }
func isNew() step   { return tracked(expr.CtKeySTATE, 4).has(expr.CtStateBitNEW) }

func table() *nftables.Table {
	return &nftables.Table{Name: firewall.TableName, Family: nftables.TableFamilyINet}
}

// buildTable replaces whatever the table held with the rules.
func (tx *transaction) buildTable(r *firewall.Rules) {
	tx.deleteTable()
	tx.conn.AddTable(table())
	tx.declareSets()
	tx.accessSets = map[firewall.AccessClass]bool{}

	tx.buildSharedChains()
	for _, g := range r.Guards() {
		tx.addGuard(g)
	}
	tx.add(setRanges, spanElements(r.Spans()))

	// Before destination NAT, so that a container's published port is no way round.
	tx.hook(guardChain, nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -150, guardRules()...)
	tx.buildLeaving()
	tx.buildForwarding()
	tx.buildSourceNAT()
	if r.ForwardsLoopback() {
		tx.buildLoopback(r.Address())
	}
	tx.change(firewall.Change{Add: r.Entries()})
}

// guardRules are six in every release, so that each can tell whether another's table is whole.
func guardRules() []step {
	return []step{
		rule(iif().is(native(loopbackIndex)...), accept()),
		// Not "established": that would keep flows alive after a release.
		rule(isReply(), l4proto().is(unix.IPPROTO_TCP), labelled(flows.LabelCalled), accept()),
		rule(l4proto().isNot(unix.IPPROTO_TCP), l4proto().isNot(unix.IPPROTO_UDP), accept()),
		jump(targetsChain),
		// Traffic that passes through. Not "!= local": that would let broadcasts in.
		rule(addressType(false).is(native(unix.RTN_UNICAST)...), accept()),
		jump(hostChain),
	}
}

func (tx *transaction) buildSharedChains() {
	tx.chain(admitChain, rule(isReply(), setLabel(flows.LabelServed)), accept())
	tx.chain(ownCallChain, rule(isReply(), labelled(flows.LabelCalled), unlabelled(flows.LabelServed), accept()))
	tx.buildNotes()
	tx.chain(sourcesChain(""), refusal(firewall.DropShut, nil)...)
	tx.chain(dropChain(firewall.DropBanned), refusal(firewall.DropBanned, nil)...)
	for _, cause := range []firewall.DropCause{firewall.DropRate, firewall.DropFlows} {
		tx.chain(dropChain(cause), jump(noteChain(cause)), drop())
	}
	tx.chain(bansChain(""))

	var claimed, targets []step
	for _, match := range claimedMatches() {
		claimed = append(claimed, rule(match, goTo(admitChain)))
	}
	tx.chain(claimedChain, claimed...)
	for _, s := range entrySets() {
		if s.kind == firewall.KindGuardedTarget {
			targets = append(targets, rule(s.family.only(), dispatch(s.name(), s.key()...)))
		}
	}
	tx.chain(targetsChain, targets...)
	twins := entrySet{kind: firewall.KindTwin}
	tx.chain(hostChain, dispatch(twins.name(), twins.key()...), dispatch(setRanges, dport()))
}

// claimedMatches returns matches of which one holds for a claimed port.
func claimedMatches() []step {
	var matches []step
	for _, s := range entrySets() {
		if s.kind == firewall.KindOpen {
			matches = append(matches, rule(s.family.only(), s.holds()))
		}
	}
	return matches
}

// buildLeaving labels the flows that begin by leaving the host. It also stops a
// workload from reviving a flow that was cut: once its tracking is deleted, the
// workload's next packet would begin a call, and the peer's would be the replies.
func (tx *transaction) buildLeaving() {
	var rules []step
	for _, f := range families() {
		cut, key := setCut+string(f), []field{f.saddr(), l4proto(), sport(), f.daddr(), dport()}
		rules = append(rules, rule(f.only(), in(cut, key...), remember(cut, key...), drop()))
	}
	isSYN := tcpFlags().masked([]byte{flagSYN | flagACK}, expr.CmpOpEq, []byte{flagSYN})
	rules = append(rules,
		rule(l4proto().is(unix.IPPROTO_UDP), setLabel(flows.LabelCalled)),
		rule(l4proto().is(unix.IPPROTO_TCP), isSYN, setLabel(flows.LabelCalled)))
	tx.chain("new_flow", rules...)
	tx.hook("leaving", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, 0, rule(isNew(), jump("new_flow")))
}
