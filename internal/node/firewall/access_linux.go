package firewall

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
func (k *Kernel) UpdateAccess(change Access) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	edits := accessEdits{}
	k.rules.updateAccess(change, edits)
	if len(edits) == 0 && !k.broken {
		return nil
	}
	k.advanceStamp()
	k.due.noteAccess(edits)
	return k.increment(func(tx *transaction) {
		tx.removeAccess(edits)
		tx.addAccess(k.rules, edits)
	})
}

func (c accessClass) family() family {
	if c.is4 {
		return ip4
	}
	return ip6
}

// name is such as "ban4_24", or "grant6_64_at_x32.media" for a range's.
func (c accessClass) name() string {
	name := fmt.Sprintf("%s%s_%d", actionOf(c.grant), c.family(), c.bits)
	if c.at {
		name += "_at"
	}
	if c.width > 0 {
		name += "_x" + strconv.Itoa(c.width.size())
	}
	if c.rangeName != "" {
		name += "." + c.rangeName
	}
	return name
}

var accessSetName = regexp.MustCompile(`^(grant|ban)([46])_(\d+)(_at)?(?:_x(\d+))?(?:\.(.+))?$`)

func parseAccessClass(name string) (accessClass, bool) {
	m := accessSetName.FindStringSubmatch(name)
	if m == nil {
		return accessClass{}, false
	}
	bits, _ := strconv.ParseUint(m[3], 10, 8) // no longer one is written
	c := accessClass{grant: m[1] == actionGrant, is4: m[2] == string(ip4), bits: uint8(bits), at: m[4] != "", rangeName: m[6]}
	for _, w := range widths() {
		if m[5] == strconv.Itoa(w.size()) {
			c.width = w
		}
	}
	return c, true
}

// inAccessOrder lines up the parts of a key.
func inAccessOrder[T any](c accessClass, source, protocol, port, address T) []T {
	switch {
	case !c.grant:
		return []T{source}
	case c.at:
		return []T{source, protocol, port, address}
	}
	return []T{source, protocol, port}
}

// declareAccess adds a class's set and its rule, unless the table has them.
func (tx *transaction) declareAccess(c accessClass) {
	if tx.accessSets[c] {
		return
	}
	tx.accessSets[c] = true
	f := c.family()
	types := inAccessOrder(c, f.datatype(), nftables.TypeInetProto, nftables.TypeInetService, f.datatype())
	set := nftables.Set{Name: c.name(), KeyType: types[0], HasTimeout: true}
	if c.grant {
		set.KeyType = nftables.MustConcatSetType(types...)
	}
	tx.set(set)
	holds := rule(f.only(), in(set.Name, inAccessOrder(c, f.network(int(c.bits)), l4proto(), dport().tile(c.width), f.daddr())...))
	switch {
	case !c.grant:
		tx.insert(bansChain(c.rangeName), rule(holds, jump(dropChain(DropBanned))))
	case c.at:
		tx.insert(grantsChain(c.rangeName), rule(holds, leave()))
	default:
		// Another claim's guarded target may listen on the same number.
		tx.insert(grantsChain(c.rangeName), rule(holds, addressType(false).isNot(native(unix.RTN_UNICAST)...), leave()))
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

func (key accessKey) element(timeout time.Duration, note string) nftables.SetElement {
	parts := inAccessOrder(key.accessClass, key.network.AsSlice(), protocolBytes(key.protocol()), portBytes(key.port), key.address.AsSlice())
	return nftables.SetElement{Key: slices.Concat(parts...), Timeout: timeout, Comment: note}
}

// removeAccess takes out the elements that the keys had.
func (tx *transaction) removeAccess(edits accessEdits) {
	sets := map[accessClass][]nftables.SetElement{}
	for key, was := range edits {
		if was != nil && tx.accessSets[key.accessClass] {
			sets[key.accessClass] = append(sets[key.accessClass], key.element(time.Second, ""))
		}
	}
	for class, els := range sets {
		tx.add(class.name(), els) // one may have expired
		tx.remove(class.name(), els)
	}
}

// addAccess adds the elements that the keys have in the rules, with the time that each has left.
func (tx *transaction) addAccess(r *Rules, edits accessEdits) {
	// A timeout starts when the kernel gets the element, which in a large transaction is later.
	const perElement = 10 * time.Microsecond
	written := r.Now().Add(time.Duration(tx.size+len(edits)) * perElement)
	sets := map[accessClass][]nftables.SetElement{}
	for key := range edits {
		t := r.access.longest(key)
		if t == nil {
			continue
		}
		if t.expires.IsZero() {
			sets[key.accessClass] = append(sets[key.accessClass], key.element(0, t.note))
		} else if left := t.expires.Sub(written); left >= 10*time.Millisecond { // less might round to zero, which is for ever
			sets[key.accessClass] = append(sets[key.accessClass], key.element(left, t.note))
		}
	}
	for class, els := range sets {
		tx.declareAccess(class)
		tx.add(class.name(), els)
	}
}

// deleteAccess removes the sets of a range whose chains are gone.
func (tx *transaction) deleteAccess(rangeName string) {
	for class := range tx.accessSets {
		if class.rangeName == rangeName {
			tx.deleteSet(class.name())
			delete(tx.accessSets, class)
		}
	}
}

func (l *link) listAccess() ([]ListedAccess, error) {
	sets, err := l.conn.GetSets(table())
	if err != nil {
		return nil, Explain(err)
	}
	var all []ListedAccess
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
	slices.SortFunc(all, compareListed)
	return all, nil
}

func listedAccess(c accessClass, el nftables.SetElement) ListedAccess {
	size := min(int(c.family().size()), len(el.Key))
	network, _ := netip.AddrFromSlice(el.Key[:size])
	a := ListedAccess{Action: actionOf(c.grant), Source: netip.PrefixFrom(network, int(c.bits)), Range: c.rangeName, Note: el.Comment}
	if el.Timeout > 0 {
		a.Left = api.Duration(max(el.Expires, time.Millisecond))
	}
	if rest := el.Key[size:]; len(rest) >= 8 {
		_, protocol, port := slotOf(rest[:8])
		a.Protocol, a.Ports = protocol, api.Spans{Key{Port: port, Width: c.width}.span()}
		a.Address, _ = netip.AddrFromSlice(rest[8:])
	}
	return a
}
