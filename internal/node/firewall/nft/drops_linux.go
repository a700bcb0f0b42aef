package nft

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

func droppedSet(f family, cause firewall.DropCause) string {
	return "dropped" + string(f) + "_" + string(cause)
}

// noteChain records a packet that is about to be dropped.
func noteChain(cause firewall.DropCause) string { return "note_" + string(cause) }

// dropChain records a packet and drops it.
func dropChain(cause firewall.DropCause) string { return "drop_" + string(cause) }

func (tx *transaction) buildNotes() {
	for _, cause := range slices.Sorted(maps.Keys(firewall.DropCauses())) {
		var rules []step
		for _, f := range families() {
			set := droppedSet(f, cause)
			key := nftables.MustConcatSetType(f.datatype(), nftables.TypeInetProto, nftables.TypeInetService)
			tx.set(nftables.Set{Name: set, KeyType: key, Dynamic: true, HasTimeout: true, Timeout: firewall.DropsKept, Size: firewall.MaxDrops})
			count := &expr.Dynset{SrcRegKey: first, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{&expr.Counter{}}}
			rules = append(rules, rule(f.only(), keyed([]field{f.saddr(), l4proto(), dport()}, count)))
		}
		tx.chain(noteChain(cause), rules...)
	}
}

// refusal lets in the reply to a program's own call, and records and drops the rest.
func refusal(cause firewall.DropCause, count step) []step {
	return []step{jump(ownCallChain), jump(noteChain(cause)), rule(count, drop())}
}

// ShowDrops reads from the kernel who was dropped lately. It needs no agent and no server.
func ShowDrops() (firewall.RecentDrops, error) {
	recent := firewall.RecentDrops{Items: []firewall.Drop{}}
	l, err := dial()
	if err != nil {
		return recent, err
	}
	defer l.close()
	recent.Installed, err = l.installed()
	if err != nil || !recent.Installed {
		return recent, err
	}
	for cause := range firewall.DropCauses() {
		for _, f := range families() {
			els, err := l.elements(droppedSet(f, cause))
			if err != nil {
				return recent, fmt.Errorf("the table has no record of drops; if an older agent made it, upgrade that: %w", Explain(err))
			}
			recent.Full = recent.Full || len(els) >= firewall.MaxDrops
			for _, el := range els {
				source, protocol, port := slotOf(el.Key)
				packets := cmp.Or(el.Counter, &expr.Counter{}).Packets
				recent.Items = append(recent.Items, firewall.Drop{
					Source: source, Port: api.HostPort(port), Protocol: protocol, Cause: cause, Packets: packets,
					Ago: api.Duration((firewall.DropsKept - el.Expires).Round(time.Second)),
				})
			}
		}
	}
	slices.SortFunc(recent.Items, func(a, b firewall.Drop) int {
		return cmp.Or(cmp.Compare(a.Ago, b.Ago), a.Source.Compare(b.Source), cmp.Compare(a.Port, b.Port), cmp.Compare(a.Cause, b.Cause))
	})
	return recent, nil
}
