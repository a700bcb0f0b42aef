package nft

import (
	"cmp"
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

// dropChain records a packet and drops it.
func dropChain(cause firewall.DropCause) string { return "drop_" + string(cause) }

// noteDrop records a packet that is about to be dropped.
func (b *builder) noteDrop(cause firewall.DropCause) []step {
	return perFamily(func(f family) step {
		key := nftables.MustConcatSetType(f.datatype(), nftables.TypeInetProto, nftables.TypeInetService)
		set := nftables.Set{Name: droppedSet(f, cause), KeyType: key, Dynamic: true, HasTimeout: true, Timeout: firewall.DropsKept, Size: firewall.MaxDrops}
		b.set(set)
		return keyed([]field{f.saddr(), l4proto(), dport()}, &expr.Dynset{SrcRegKey: first, SetName: set.Name, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{&expr.Counter{}}})
	})
}

// ShowDrops reads from the kernel who was dropped lately. It needs no agent and no server.
func ShowDrops() (firewall.RecentDrops, error) {
	l, err := dial()
	if err != nil {
		return firewall.RecentDrops{}, err
	}
	defer l.close()
	return l.recentDrops()
}

// RecentDrops is [ShowDrops] for the kernel's own network namespace.
func (k *Kernel) RecentDrops() (firewall.RecentDrops, error) {
	k.reading.Lock()
	defer k.reading.Unlock()
	return k.reader.recentDrops()
}

func (l *link) recentDrops() (recent firewall.RecentDrops, err error) {
	recent.Items = []firewall.Drop{}
	recent.Installed, err = l.installed()
	if err != nil || !recent.Installed {
		return recent, err
	}
	for cause := range firewall.DropCauses() {
		for _, f := range families() {
			els, err := l.elements(droppedSet(f, cause))
			if err != nil {
				return recent, Explain(err)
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
