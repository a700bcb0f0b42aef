package foreign

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
)

// DroppedBy names, for each flow, a chain of another nftables table that would
// drop it. That covers iptables-nft, ufw, firewalld and Docker. It reads
// the rules and sends nothing. A rule with a condition that it cannot work out
// counts as not matching, so the answer is a likelihood.
func DroppedBy(flows []Flow) ([]Culprit, error) {
	culprits := make([]Culprit, len(flows))
	err := walkAll(flows, func(i int, chain *nftables.Chain, w *walker) {
		if w.drops(chain) {
			culprits[i] = Culprit{fmt.Sprintf("chain %s of table %s %s", chain.Name, familyName(chain.Table.Family), chain.Table.Name), w.zone}
		}
	})
	return culprits, err
}

// Translated says which flows to this host another table sends elsewhere, as
// Docker does with published ports. It reads the rules as [DroppedBy] does.
func Translated(flows []Flow) ([]Translation, error) {
	all := make([]Translation, len(flows))
	err := walkAll(flows, func(i int, chain *nftables.Chain, w *walker) {
		if chain.Type == nftables.ChainTypeNAT && !all[i].Elsewhere && w.walk(chain.Table, chain.Name, 0) == expr.VerdictAccept {
			all[i].Elsewhere = slices.ContainsFunc(w.last, translates)
			if isPodmans(chain.Table, w.lastChain) {
				all[i].Container = translatedTo(w.last)
			}
		}
	})
	return all, err
}

// ChainNames lists the chains of every table.
func ChainNames() (names []string, err error) {
	chains, err := new(nftables.Conn).ListChains()
	for _, chain := range chains {
		names = append(names, chain.Name)
	}
	return names, err
}

// walkAll calls visit for each flow and each base chain that it passes, with a walker that has its packet.
func walkAll(flows []Flow, visit func(flow int, chain *nftables.Chain, w *walker)) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return err
	}
	defer func() { _ = conn.CloseLasting() }()
	chains, err := conn.ListChains()
	if err != nil {
		return nft.Explain(err)
	}
	w, attached := &walker{conn: conn, rules: map[string][]*nftables.Rule{}, sets: map[string]readSet{}}, readAttachments()
	for i, flow := range flows {
		w.packet = newSample(flow, attached)
		for _, chain := range chains {
			if sees(chain, flow) {
				visit(i, chain, w)
			}
		}
	}
	if w.err != nil {
		return nft.Explain(w.err)
	}
	return nil
}

func familyName(family nftables.TableFamily) string {
	return map[nftables.TableFamily]string{nftables.TableFamilyINet: "inet", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6"}[family]
}

// sees reports whether a flow passes a base chain of another table.
func sees(chain *nftables.Chain, flow Flow) bool {
	family, hook := nftables.TableFamilyIPv6, *nftables.ChainHookInput
	if flow.Source.Is4() {
		family = nftables.TableFamilyIPv4
	}
	if flow.Forwarded {
		hook = *nftables.ChainHookForward
	}
	return chain.Hooknum != nil && chain.Table.Name != firewall.TableName && (chain.Table.Family == family || chain.Table.Family == nftables.TableFamilyINet) &&
		(*chain.Hooknum == hook || *chain.Hooknum == *nftables.ChainHookPrerouting && !flow.Forwarded)
}

// walker takes one packet through chains, as the kernel would.
type walker struct {
	conn   *nftables.Conn
	rules  map[string][]*nftables.Rule
	sets   map[string]readSet
	packet sample
	// last is the rule that gave the latest verdict, in lastChain.
	last      []expr.Any
	lastChain string
	// zone is the first of firewalld's that the packet has entered from the base chain.
	zone string
	err  error
}

func (w *walker) drops(base *nftables.Chain) bool {
	w.zone = ""
	if verdict := w.walk(base.Table, base.Name, 0); verdict != expr.VerdictReturn {
		return verdict == expr.VerdictDrop
	}
	return base.Policy != nil && *base.Policy == nftables.ChainPolicyDrop
}

func (w *walker) walk(table *nftables.Table, chain string, depth int) expr.VerdictKind {
	const kernelMaxDepth = 16
	w.zone = cmp.Or(w.zone, zoneOf(table, chain))
	key := fmt.Sprint(table.Family, " ", table.Name, " ", chain)
	if _, read := w.rules[key]; !read && w.err == nil {
		w.rules[key], w.err = w.conn.GetRules(table, &nftables.Chain{Name: chain})
	}
	for _, rule := range w.rules[key] {
		verdict := w.packet.run(rule.Exprs, func(name string) (*nftables.Set, []nftables.SetElement) { return w.set(table, name) })
		if (verdict.Kind == expr.VerdictJump || verdict.Kind == expr.VerdictGoto) && depth < kernelMaxDepth {
			if inner := w.walk(table, verdict.Chain, depth+1); inner != expr.VerdictReturn || verdict.Kind == expr.VerdictGoto {
				return inner
			}
		} else if verdict.Kind != expr.VerdictContinue {
			w.last, w.lastChain = rule.Exprs, chain
			return verdict.Kind
		}
	}
	return expr.VerdictReturn
}

type readSet struct {
	set      *nftables.Set
	elements []nftables.SetElement
}

// set returns nil for a set that cannot be read.
func (w *walker) set(table *nftables.Table, name string) (*nftables.Set, []nftables.SetElement) {
	key := fmt.Sprint(table.Family, " ", table.Name, " ", name)
	read, known := w.sets[key]
	if !known {
		if set, err := w.conn.GetSetByName(table, name); err == nil {
			if elements, err := w.conn.GetSetElements(set); err == nil {
				read = readSet{set, elements}
			}
		}
		w.sets[key] = read
	}
	return read.set, read.elements
}
