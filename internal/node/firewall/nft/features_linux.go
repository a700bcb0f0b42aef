package nft

import (
	"fmt"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
)

// feature is something that the table needs of the kernel, and that a kernel may be built without.
type feature struct {
	// what says it in words. Modules are those that provide it.
	what, modules string
	optional      bool
}

var (
	featureTables   = feature{"tables for both IP families", "nf_tables", false}
	featureTracking = feature{"connection tracking with labels", "nft_ct", false}
	featureFib      = feature{"routing lookups", "nft_fib_inet", true}
	featureNAT      = feature{"address translation", "nft_chain_nat nft_nat nft_masq", true}
	featureRate     = feature{"rate limits", "nft_limit", true}
	featureFlows    = feature{"limits on flows", "nft_connlimit", true}
	featureSocket   = feature{"matching a socket's cgroup", "nft_socket, from Linux 5.13", true}
	featureReset    = feature{"refusing a call", "nft_reject_inet", true}
)

// trial is a chain that uses a feature.
type trial struct {
	feature
	kind  nftables.ChainType
	rules []step
}

// trials lists them so that each needs only the required ones before it.
func trials() []trial {
	filter := nftables.ChainTypeFilter
	translate := step{&expr.Immediate{Register: first, Data: make([]byte, 4)}, &expr.NAT{Type: expr.NATTypeSourceNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: first}}
	return []trial{
		{featureTables, filter, nil},
		{featureTracking, filter, []step{setLabel(flows.LabelCalled)}},
		{featureFib, filter, []step{{addressType(destination).load(first)}}},
		{featureNAT, nftables.ChainTypeNAT, []step{translate, masquerade()}},
		{featureRate, filter, []step{{&expr.Limit{Rate: 1, Unit: expr.LimitTimeSecond}}}},
		{featureFlows, filter, []step{{&expr.Connlimit{Count: 1}}}},
		{featureSocket, filter, []step{{socketCgroup(1).load(first)}}},
		{featureReset, filter, []step{reset()}},
	}
}

// mayLack reports whether the kernel may have refused something for lack of a
// feature. It says no more than "no such file or directory".
func mayLack(refusal error) bool {
	return strings.Contains(refusal.Error(), "no such file") || strings.Contains(refusal.Error(), "not supported")
}

// lacking returns the optional features that the kernel lacks, and fails if it lacks another.
func (l *link) lacking(trials []trial) (map[feature]bool, error) {
	lacks := map[feature]bool{}
	for _, t := range trials {
		at := nftables.ChainHookPrerouting
		if t.kind == nftables.ChainTypeNAT {
			at = nftables.ChainHookPostrouting
		}
		// The trial table is gone again within the same transaction, so no packet meets it.
		err := l.transact(func(tx *transaction) {
			in := tx.conn.AddTable(&nftables.Table{Name: firewall.TableName + "_trial", Family: nftables.TableFamilyINet})
			c := tx.conn.AddChain(&nftables.Chain{Table: in, Name: "trial", Type: t.kind, Hooknum: at, Priority: nftables.ChainPriorityNATSource})
			for _, r := range t.rules {
				tx.conn.AddRule(&nftables.Rule{Table: in, Chain: c, Exprs: r})
			}
			tx.conn.DelTable(in)
		})
		if err != nil && !t.optional {
			return nil, fmt.Errorf("%s (%w)", t.lacked(), err)
		} else if err != nil {
			lacks[t.feature] = true
		}
	}
	return lacks, nil
}

func (f feature) lacked() string {
	return fmt.Sprintf("this kernel's nftables lacks %s (%s)", f.what, f.modules)
}

// losses says what of the rules is not in force for lack of a feature.
func (p *plan) losses() (losses []firewall.Loss) {
	add := func(f feature, effect string, needs func(firewall.Guard) bool) {
		var spans []api.Span
		for _, g := range p.rules.Guards() {
			if p.lacks[f] && needs(g) {
				spans = append(spans, g.Ports...)
			}
		}
		if len(spans) > 0 {
			losses = append(losses, firewall.Loss{Ports: api.MergeSpans(spans...), Text: f.lacked() + ", so " + effect})
		}
	}
	add(featureNAT, "forwarded ports stay closed", func(firewall.Guard) bool { return len(p.setsOf(firewall.KindForwarded)) > 0 })
	add(featureRate, "perSource.packetsPerSecond is not in force", func(g firewall.Guard) bool { return g.PerSource.PacketsPerSecond > 0 })
	add(featureFlows, "perSource.flows is not in force", func(g firewall.Guard) bool { return g.PerSource.Flows > 0 })
	return losses
}
