package nft

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/wait"
)

// Grants and bans are elements with a timeout, so the kernel ends them by
// itself. Every packet is looked up, so their flows end with them.

// UpdateAccess changes grants and bans in one transaction. It follows an Install.
func (k *Kernel) UpdateAccess(change firewall.Access) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	edits := firewall.AccessEdits{}
	k.rules.EditAccess(change, edits)
	if len(edits) == 0 && !k.broken {
		return nil
	}
	return k.writeAccess(edits)
}

// writeAccess sends edits that the rules already have. The caller holds k.mu.
func (k *Kernel) writeAccess(edits firewall.AccessEdits) error {
	k.due.NoteAccess(edits)
	had := len(k.access)
	for key := range edits {
		k.useClass(key.AccessClass)
	}
	return k.increment(update{reshapes: len(k.access) > had, access: edits})
}

// startExpiry removes the grants and bans that have ended. The kernel stops
// their packets by itself, but not what a workload goes on sending to a peer.
func (k *Kernel) startExpiry() (stop func(), err error) {
	return background(func(ctx context.Context) {
		for wait.For(ctx, 250*time.Millisecond) {
			k.change(func() error {
				if edits := k.rules.ExpireAccess(); len(edits) > 0 {
					return k.writeAccess(edits)
				}
				return nil
			})
		}
	}), nil
}

func accessFamily(c firewall.AccessClass) family {
	if c.Is4 {
		return ip4
	}
	return ip6
}

// accessSet is such as "ban4_24", or "grant6_64_at_x32.media" for a range's, or "ban4_0.media/feed" for a named source.
func accessSet(c firewall.AccessClass) string {
	name := fmt.Sprintf("%s%s_%d", c.Action(), accessFamily(c), c.Bits)
	if c.List != "" {
		c.RangeName += "/" + shortened(c.List)
	}
	return name + entrySet{at: c.At}.place() + nameEnding(c.Width, c.RangeName)
}

var accessSetName = regexp.MustCompile(`^(grant|keep|ban)([46])_(\d+)(_at)?(?:_x(\d+))?(?:\.(.+))?$`)

func parseAccessClass(name string) (firewall.AccessClass, bool) {
	m := accessSetName.FindStringSubmatch(name)
	if m == nil {
		return firewall.AccessClass{}, false
	}
	bits, _ := strconv.ParseUint(m[3], 10, 8) // no longer one is written
	rangeName, list, _ := strings.Cut(m[6], "/")
	kept := m[1] == firewall.ActionKeep
	return firewall.AccessClass{Grant: kept || m[1] == firewall.ActionGrant, Kept: kept, Is4: m[2] == string(ip4), Bits: uint8(bits), At: m[4] != "", Width: parseWidth(m[5]), RangeName: rangeName, List: list}, true
}

// inAccessOrder lines up the parts of a key.
func inAccessOrder[T any](c firewall.AccessClass, source, protocol, port, address T) []T {
	switch {
	case !c.Grant:
		return []T{source}
	case c.At:
		return []T{source, protocol, port, address}
	}
	return []T{source, protocol, port}
}

func accessDeclaration(c firewall.AccessClass) nftables.Set {
	f := accessFamily(c)
	set := nftables.Set{Name: accessSet(c), KeyType: f.datatype(), HasTimeout: true}
	if c.Grant {
		set.KeyType = nftables.MustConcatSetType(inAccessOrder(c, f.datatype(), nftables.TypeInetProto, nftables.TypeInetService, f.datatype())...)
	}
	return set
}

// accessHolds matches the packets that a class's set has.
func accessHolds(c firewall.AccessClass) step {
	f := accessFamily(c)
	holds := rule(f.only(), in(accessSet(c), inAccessOrder(c, f.network(source, int(c.Bits)), l4proto(), dport().tile(c.Width), f.daddr())...))
	if c.Kept {
		return rule(holds, continuesConnection())
	}
	return holds
}

// network is one of a packet's addresses, cut to a prefix.
func (f family) network(e end, bits int) field {
	address := f.address(e)
	if all := 8 * int(f.size()); bits < all {
		address.mask = net.CIDRMask(bits, all)
	}
	return address
}

func accessElement(key firewall.AccessKey, timeout time.Duration, note string) nftables.SetElement {
	parts := inAccessOrder(key.AccessClass, key.Network.AsSlice(), protocolBytes(key.Protocol()), portBytes(key.Port), key.Address.AsSlice())
	return nftables.SetElement{Key: slices.Concat(parts...), Timeout: timeout, Comment: note}
}

// removeAccess takes out the elements that the keys had, in the sets that exist.
func (tx *transaction) removeAccess(classes map[firewall.AccessClass]bool, edits firewall.AccessEdits) {
	sets := map[firewall.AccessClass][]nftables.SetElement{}
	for key, was := range edits {
		if was != nil && classes[key.AccessClass] {
			sets[key.AccessClass] = append(sets[key.AccessClass], accessElement(key, time.Second, ""))
		}
	}
	for class, els := range sets {
		tx.add(accessSet(class), els) // one may have expired
		tx.remove(accessSet(class), els)
	}
}

// shortestTimeout is the least that an element gets. Less might round to zero, which is for ever.
const shortestTimeout = 10 * time.Millisecond

// addAccess adds the elements that the keys have in the rules, with the time that each has left.
func (tx *transaction) addAccess(p *plan, edits firewall.AccessEdits) {
	r := p.rules
	// A timeout starts when the kernel gets the element, which in a large transaction is later.
	const perElement = 10 * time.Microsecond
	written := r.Now().Add(time.Duration(tx.size+len(edits)) * perElement)
	sets := map[firewall.AccessClass][]nftables.SetElement{}
	for key := range edits {
		t := r.TermsOf(key)
		if t == nil || !p.access[key.AccessClass] {
			continue
		}
		if t.Expires.IsZero() {
			sets[key.AccessClass] = append(sets[key.AccessClass], accessElement(key, 0, t.Note))
		} else if left := t.Expires.Sub(written); left >= shortestTimeout {
			sets[key.AccessClass] = append(sets[key.AccessClass], accessElement(key, left, t.Note))
		}
	}
	for class, els := range sets {
		tx.add(accessSet(class), els)
	}
}

func (l *link) listAccess() ([]firewall.ListedAccess, error) {
	sets, err := l.conn.GetSets(table())
	if err != nil {
		return nil, Explain(err)
	}
	var all []firewall.ListedAccess
	for _, set := range sets {
		class, ok := parseAccessClass(set.Name)
		if !ok {
			continue
		}
		els, err := l.elements(set.Name)
		if err != nil {
			return nil, Explain(err)
		}
		for _, el := range els {
			all = append(all, listedAccess(class, el))
		}
	}
	slices.SortFunc(all, firewall.CompareListed)
	return all, nil
}

func listedAccess(c firewall.AccessClass, el nftables.SetElement) firewall.ListedAccess {
	size := min(int(accessFamily(c).size()), len(el.Key))
	network, _ := netip.AddrFromSlice(el.Key[:size])
	a := firewall.ListedAccess{Action: c.Action(), Source: netip.PrefixFrom(network, int(c.Bits)), List: c.List, Range: c.RangeName, Note: el.Comment}
	if el.Timeout > 0 {
		a.Left = api.Duration(max(el.Expires, time.Millisecond))
	}
	if rest := el.Key[size:]; len(rest) >= 8 {
		_, protocol, port := slotOf(rest[:8])
		a.Protocol, a.Ports = protocol, api.Spans{firewall.Key{Port: port, Width: c.Width}.Span()}
		a.Address, _ = netip.AddrFromSlice(rest[8:])
	}
	return a
}
