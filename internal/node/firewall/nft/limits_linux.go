package nft

import (
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
)

// maxLimitedSources is how many callers of one IP family a range counts at a
// time. While there are that many, others get in without a limit.
const maxLimitedSources = 1 << 16

const statusConfirmed = 1 << 3 // IPS_CONFIRMED

func flowsSet(f family, rangeName string) string { return "flows" + string(f) + "_" + rangeName }
func rateSet(f family, rangeName string) string  { return "rate" + string(f) + "_" + rangeName }

// limitSets returns the sets in which the kernel counts a range's callers.
func limitSets(g firewall.Guard) (sets []nftables.Set) {
	for _, f := range families() {
		set := nftables.Set{KeyType: f.datatype(), Dynamic: true, Size: maxLimitedSources}
		if g.PerSource.Flows > 0 {
			set.Name = flowsSet(f, g.Name) // an element goes with its last flow
			sets = append(sets, set)
		}
		if g.PerSource.PacketsPerSecond > 0 {
			set.Name, set.HasTimeout, set.Timeout = rateSet(f, g.Name), true, 5*time.Second
			sets = append(sets, set)
		}
	}
	return sets
}

// limitRules drop what a caller sends past the range's limits. The rate comes
// first, since counting flows costs more.
func limitRules(g firewall.Guard) (rules []step) {
	for _, f := range families() {
		caller := []field{f.network(pick(f, 32, 64))}
		if rate := uint64(g.PerSource.PacketsPerSecond); rate > 0 {
			over := &expr.Limit{Type: expr.LimitTypePkts, Rate: rate, Unit: expr.LimitTimeSecond, Burst: uint32(rate), Over: true}
			count := &expr.Dynset{SrcRegKey: first, SetName: rateSet(f, g.Name), Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{over}}
			rules = append(rules, rule(f.only(), keyed(caller, count), tally(dropsPrefix+g.Name), jump(dropChain(firewall.DropRate))))
		}
		if flows := uint32(g.PerSource.Flows); flows > 0 {
			// Not the state "new", which lasts for as long as a UDP flow is unanswered.
			firstPacket := tracked(expr.CtKeySTATUS, 4).masked(native(statusConfirmed), expr.CmpOpEq, native(0))
			over := &expr.Connlimit{Count: flows, Flags: expr.NFT_CONNLIMIT_F_INV}
			count := &expr.Dynset{SrcRegKey: first, SetName: flowsSet(f, g.Name), Operation: unix.NFT_DYNSET_OP_ADD, Exprs: []expr.Any{over}}
			rules = append(rules, rule(f.only(), firstPacket, keyed(caller, count), tally(dropsPrefix+g.Name), jump(dropChain(firewall.DropFlows))))
		}
	}
	return rules
}
