package nft

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/internal/node/firewall"
)

// Stamp returns the stamp of the latest change to the rules, which the table
// holds too once that change is written. Stamps only grow, also from one agent
// to the next, so they tell whether a table is newer than a saved state. A
// repair changes no stamp.
func (k *Kernel) Stamp() uint64 { return k.stamp.Load() }

// Found returns what the table held at Open, if there was one. The caller
// must not change it.
func (k *Kernel) Found() (firewall.Found, bool) {
	if k.found == nil {
		return firewall.Found{}, false
	}
	return *k.found, true
}

// adopt takes a table that is in place for the rules in force, so that Repair
// can put it back and the first Install knows what it changes.
func (k *Kernel) adopt() {
	installed, _ := k.reader.installed() // Open has just had an answer to this
	if !installed {
		return
	}
	listing, err := k.reader.list()
	if err != nil {
		k.log.Warn("cannot read the firewall table that is in place; it stays until there are rules to replace it", "error", err)
		return
	}
	k.cuts.Refresh(k.reader.readCuts(), time.Now())
	found := firewall.FoundIn(listing)
	found.Stamp = k.reader.readStamp()
	found.Node.Address = k.reader.readNodeAddress()

	k.mu.Lock()
	defer k.mu.Unlock()
	k.found, k.adopted = &found, true
	k.take(found.Rules())
	k.stamp.Store(found.Stamp)
	if k.reader.checkIntact() != nil {
		signal(k.altered)
	}
}

// advanceStamp starts from the clock, so that stamps also grow across a reboot,
// which takes the table and leaves saved states. The caller holds k.mu.
func (k *Kernel) advanceStamp() {
	k.stamp.Store(max(k.stamp.Load()+1, uint64(max(time.Now().UnixNano(), 0))))
}

const setStamp = "stamp"

func stampDeclaration() nftables.Set {
	return nftables.Set{Name: setStamp, KeyType: nftables.MustConcatSetType(nftables.TypeMark, nftables.TypeMark)}
}

func (tx *transaction) putStamp(stamp uint64) {
	tx.flushSet(setStamp)
	tx.add(setStamp, []nftables.SetElement{{Key: binary.BigEndian.AppendUint64(nil, stamp)}})
}

func (l *link) readStamp() uint64 {
	els, _ := l.elements(setStamp) // no set, no stamp
	if len(els) != 1 || len(els[0].Key) != 8 {
		return 0
	}
	return binary.BigEndian.Uint64(els[0].Key)
}

// readNodeAddress returns the address that callers of 127.0.0.1 pose as. A
// table without that rule makes no use of the node's address.
func (l *link) readNodeAddress() netip.Addr {
	rules, _ := l.conn.GetRules(table(), &nftables.Chain{Name: loopbackChain})
	for _, r := range rules {
		for _, e := range r.Exprs {
			if value, ok := e.(*expr.Immediate); ok && len(value.Data) == 4 {
				return netip.AddrFrom4([4]byte(value.Data))
			}
		}
	}
	return netip.Addr{}
}
