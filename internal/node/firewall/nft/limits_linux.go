package nft

import (
	"fmt"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
)

// maxLimitedSources is how many callers of one IP family a range counts at a
// time. While there are that many, others get in without a limit.
const maxLimitedSources = 1 << 16

// unlimitedPrefix starts the name of the counter of such callers' packets.
const unlimitedPrefix = "unlimited_"

// limitRules drop what a caller sends past a range's limits. The rate comes
// first, since counting flows costs more.
func (b *builder) limitRules(g firewall.Guard) (rules []step) {
	// A set's elements keep the limit that they began with, so another limit has another set.
	limit := func(cause firewall.DropCause, most int, s nftables.Set, only step, count expr.Dynset) {
		for _, f := range families() {
			s.Name, s.KeyType, s.Dynamic, s.Size = fmt.Sprintf("%s%s_%d.%s", cause, f, most, g.Name), f.datatype(), true, maxLimitedSources
			b.set(s)
			caller := f.network(source, pick(f, 32, 64))
			count.SrcRegKey, count.SetName = first, s.Name
			rules = append(rules,
				rule(f.only(), only, keyed([]field{caller}, new(count)), tally(dropsPrefix+g.Name), goTo(dropChain(cause))),
				rule(f.only(), only, notIn(s.Name, caller), tally(unlimitedPrefix+g.Name)))
		}
	}
	if rate := g.PerSource.PacketsPerSecond; rate > 0 && !b.lacks[featureRate] {
		over := &expr.Limit{Type: expr.LimitTypePkts, Rate: uint64(rate), Unit: expr.LimitTimeSecond, Burst: uint32(rate), Over: true}
		limit(firewall.DropRate, rate, nftables.Set{HasTimeout: true, Timeout: 5 * time.Second}, nil, expr.Dynset{Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{over}})
	}
	if most := g.PerSource.Flows; most > 0 && !b.lacks[featureFlows] {
		over := &expr.Connlimit{Count: uint32(most), Flags: expr.NFT_CONNLIMIT_F_INV}
		// An element goes with its last flow.
		limit(firewall.DropFlows, most, nftables.Set{}, isFirstPacket(), expr.Dynset{Operation: unix.NFT_DYNSET_OP_ADD, Exprs: []expr.Any{over}})
	}
	if len(rules) == 0 {
		return nil
	}
	b.counters = append(b.counters, unlimitedPrefix+g.Name)
	return append([]step{jump(atHost.spareChain())}, rules...)
}
