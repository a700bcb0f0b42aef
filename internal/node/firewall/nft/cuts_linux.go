package nft

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/internal/node/firewall/flows"
	"github.com/berth/berth/internal/wait"
)

// startCutExpiry keeps the list in step with the kernel, which alone knows
// whether a workload still sends. It reads on a connection of its own, and
// only when some cut has had the time to expire.
func (k *Kernel) startCutExpiry() (stop func(), err error) {
	l, err := dial()
	if err != nil {
		return nil, err
	}
	return background(func(ctx context.Context) {
		defer l.close()
		context.AfterFunc(ctx, func() { _ = l.socket.SetDeadline(time.Now()) })
		for wait.For(ctx, flows.CutFor/3) {
			now := time.Now()
			old := now.Add(-flows.CutFor)
			if k.cuts.AnyBefore(old) {
				k.cuts.Refresh(l.readCuts(), now)
				k.cuts.Expire(old)
			}
		}
	}), nil
}

// cutElements returns the flows as the workload's packets look, by set.
func cutElements(cuts []flows.Flow) map[string][]nftables.SetElement {
	sets := map[string][]nftables.SetElement{}
	for _, f := range cuts {
		set := setCut + string(familyOf(f.Peer.Addr()))
		sets[set] = append(sets[set], nftables.SetElement{
			Key:     slices.Concat(f.Reached.Addr().AsSlice(), protocolBytes(f.Protocol), portBytes(f.Reached.Port()), f.Peer.Addr().AsSlice(), portBytes(f.Peer.Port())),
			Comment: f.Dialled.String(),
		})
	}
	return sets
}

func (tx *transaction) cut(cuts []flows.Flow) {
	for set, els := range cutElements(cuts) {
		tx.add(set, els)
	}
}

func (tx *transaction) uncut(cuts []flows.Flow) {
	for set, els := range cutElements(cuts) {
		tx.add(set, els) // one may have expired
		tx.remove(set, els)
	}
}

func (l *link) readCuts() []flows.Flow {
	var cuts []flows.Flow
	for _, f := range families() {
		els, _ := l.elements(setCut + string(f)) // no set, no cuts
		for _, el := range els {
			dialled, err := netip.ParseAddrPort(el.Comment)
			if split := int(f.size()) + 8; err == nil && len(el.Key) == 2*split-4 {
				address, protocol, port := slotOf(el.Key[:split])
				cuts = append(cuts, flows.Flow{Protocol: protocol, Peer: endpointOf(el.Key[split:]), Dialled: dialled, Reached: netip.AddrPortFrom(address, port)})
			}
		}
	}
	return cuts
}
