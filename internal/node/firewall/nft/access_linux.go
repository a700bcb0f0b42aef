package nft

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Grants and bans are elements with a timeout, so the kernel ends them by
// itself. Every packet is looked up, so their flows end with them.

func grantsChain(rangeName string) string { return "grants_" + rangeName }

// bansChain drops what is banned from a range, or for "" from all.
func bansChain(rangeName string) string {
	if rangeName == "" {
		return "bans"
	}
	return "bans_" + rangeName
}

// UpdateAccess changes grants and bans in one transaction. It follows an Install.
func (k *Kernel) UpdateAccess(change firewall.Access) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	edits := firewall.AccessEdits{}
	k.rules.EditAccess(change, edits)
	if len(edits) == 0 && !k.broken {
		return nil
	}
	k.advanceStamp()
	k.due.NoteAccess(edits)
	return k.increment(func(tx *transaction) {
		tx.removeAccess(edits)
		tx.addAccess(k.rules, edits)
	})
}

func accessFamily(c firewall.AccessClass) family {
	if c.Is4 {
		return ip4
	}
	return ip6
}

// accessSet is such as "ban4_24", or "grant6_64_at_x32.media" for a range's.
func accessSet(c firewall.AccessClass) string {
	name := fmt.Sprintf("%s%s_%d", firewall.ActionOf(c.Grant), accessFamily(c), c.Bits)
	if c.At {
		name += "_at"
	}
	if c.Width > 0 {
		name += "_x" + strconv.Itoa(c.Width.Size())
	}
	if c.RangeName != "" {
		name += "." + c.RangeName
	}
	return name
}

var accessSetName = regexp.MustCompile(`^(grant|ban)([46])_(\d+)(_at)?(?:_x(\d+))?(?:\.(.+))?$`)

func parseAccessClass(name string) (firewall.AccessClass, bool) {
	m := accessSetName.FindStringSubmatch(name)
	if m == nil {
		return firewall.AccessClass{}, false
	}
	bits, _ := strconv.ParseUint(m[3], 10, 8) // no longer one is written
	c := firewall.AccessClass{Grant: m[1] == firewall.ActionGrant, Is4: m[2] == string(ip4), Bits: uint8(bits), At: m[4] != "", RangeName: m[6]}
	for _, w := range firewall.Widths() {
		if m[5] == strconv.Itoa(w.Size()) {
			c.Width = w
		}
	}
	return c, true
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

// declareAccess adds a class's set and its rule, unless the table has them.
func (tx *transaction) declareAccess(c firewall.AccessClass) {
	if tx.accessSets[c] {
		return
	}
	tx.accessSets[c] = true
	f := accessFamily(c)
	types := inAccessOrder(c, f.datatype(), nftables.TypeInetProto, nftables.TypeInetService, f.datatype())
	set := nftables.Set{Name: accessSet(c), KeyType: types[0], HasTimeout: true}
	if c.Grant {
		set.KeyType = nftables.MustConcatSetType(types...)
	}
	tx.set(set)
	holds := rule(f.only(), in(set.Name, inAccessOrder(c, f.network(int(c.Bits)), l4proto(), dport().tile(c.Width), f.daddr())...))
	switch {
	case !c.Grant:
		tx.insert(bansChain(c.RangeName), rule(holds, jump(dropChain(firewall.DropBanned))))
	case c.At:
		tx.insert(grantsChain(c.RangeName), rule(holds, leave()))
	default:
		// Another claim's guarded target may listen on the same number.
		tx.insert(grantsChain(c.RangeName), rule(holds, addressType(false).isNot(native(unix.RTN_UNICAST)...), leave()))
	}
}

// network is a packet's source, cut to a prefix.
func (f family) network(bits int) field {
	source := f.saddr()
	if all := 8 * int(f.size()); bits < all {
		source.mask = net.CIDRMask(bits, all)
	}
	return source
}

func accessElement(key firewall.AccessKey, timeout time.Duration, note string) nftables.SetElement {
	parts := inAccessOrder(key.AccessClass, key.Network.AsSlice(), protocolBytes(key.Protocol()), portBytes(key.Port), key.Address.AsSlice())
	return nftables.SetElement{Key: slices.Concat(parts...), Timeout: timeout, Comment: note}
}

// removeAccess takes out the elements that the keys had.
func (tx *transaction) removeAccess(edits firewall.AccessEdits) {
	sets := map[firewall.AccessClass][]nftables.SetElement{}
	for key, was := range edits {
		if was != nil && tx.accessSets[key.AccessClass] {
			sets[key.AccessClass] = append(sets[key.AccessClass], accessElement(key, time.Second, ""))
		}
	}
	for class, els := range sets {
		tx.add(accessSet(class), els) // one may have expired
		tx.remove(accessSet(class), els)
	}
}

// addAccess adds the elements that the keys have in the rules, with the time that each has left.
func (tx *transaction) addAccess(r *firewall.Rules, edits firewall.AccessEdits) {
	// A timeout starts when the kernel gets the element, which in a large transaction is later.
	const perElement = 10 * time.Microsecond
	written := r.Now().Add(time.Duration(tx.size+len(edits)) * perElement)
	sets := map[firewall.AccessClass][]nftables.SetElement{}
	for key := range edits {
		t := r.TermsOf(key)
		if t == nil {
			continue
		}
		if t.Expires.IsZero() {
			sets[key.AccessClass] = append(sets[key.AccessClass], accessElement(key, 0, t.Note))
		} else if left := t.Expires.Sub(written); left >= 10*time.Millisecond { // less might round to zero, which is for ever
			sets[key.AccessClass] = append(sets[key.AccessClass], accessElement(key, left, t.Note))
		}
	}
	for class, els := range sets {
		tx.declareAccess(class)
		tx.add(accessSet(class), els)
	}
}

// deleteAccess removes the sets of a range whose chains are gone.
func (tx *transaction) deleteAccess(rangeName string) {
	for class := range tx.accessSets {
		if class.RangeName == rangeName {
			tx.deleteSet(accessSet(class))
			delete(tx.accessSets, class)
		}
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
	a := firewall.ListedAccess{Action: firewall.ActionOf(c.Grant), Source: netip.PrefixFrom(network, int(c.Bits)), Range: c.RangeName, Note: el.Comment}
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
