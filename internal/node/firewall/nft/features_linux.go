package nft

import (
	"fmt"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
)

// feature is something that the table needs of the kernel, as a chain that uses it.
type feature struct {
	what, module string
	chain        nftables.ChainType
	rule         step
}

// features lists them so that each needs only those before it.
func features() []feature {
	filter, nat := nftables.ChainTypeFilter, nftables.ChainTypeNAT
	return []feature{
		{"tables for both IP families", "nf_tables", filter, leave()},
		{"connection tracking", "nft_ct", filter, step{tracked(expr.CtKeySTATE, 4).load(first)}},
		{"routing lookups", "nft_fib_inet", filter, step{addressType(false).load(first)}},
		{"NAT chains", "nft_chain_nat", nat, leave()},
		{"address translation", "nft_nat", nat, step{
			&expr.Immediate{Register: first, Data: make([]byte, 4)},
			&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(nftables.TableFamilyIPv4), RegAddrMin: first},
		}},
		{"masquerading", "nft_masq", nat, masquerade()},
		{"rate limits", "nft_limit", filter, step{&expr.Limit{Rate: 1, Unit: expr.LimitTimeSecond}}},
		{"limits on flows", "nft_connlimit", filter, step{&expr.Connlimit{Count: 1}}},
	}
}

// nameLacking adds to the kernel's refusal of a whole table which feature it
// lacks, if any. The kernel itself answers only "no such file or directory".
func (l *link) nameLacking(refusal error, needed []feature) error {
	if !strings.Contains(refusal.Error(), "no such file") && !strings.Contains(refusal.Error(), "not supported") {
		return refusal
	}
	for _, f := range needed {
		// The trial table is gone again within the same transaction, so no packet meets it.
		err := l.transact(func(tx *transaction) {
			trial := tx.conn.AddTable(&nftables.Table{Name: firewall.TableName + "_trial", Family: nftables.TableFamilyINet})
			tx.fill(&nftables.Chain{Table: trial, Name: "trial", Type: f.chain, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource}, []step{f.rule})
			tx.conn.DelTable(trial)
		})
		if err != nil {
			return fmt.Errorf("this kernel's nftables lacks %s; load the module with: modprobe %s (%w)", f.what, f.module, refusal)
		}
	}
	return refusal
}
