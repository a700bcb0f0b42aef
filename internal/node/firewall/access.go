package firewall

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// Access is a change to the grants and bans of a node. Removals come first.
type Access struct {
	RemovedGrants, RemovedBans []string
	Grants                     []HeldGrant
	Bans                       []api.Ban
}

// HeldGrant is a grant with the claim that has its claim's name now, if any.
type HeldGrant struct {
	api.Grant
	Holder api.Claim
}

// AccessClass is one of the kernel's sets of grants or bans. A hash set matches
// only whole keys, so each length of prefix has its own, and a packet's source
// is masked for each. In an interval set, a change would cost more as it fills.
type AccessClass struct {
	Grant bool
	// RangeName is empty for a ban from all ranges.
	RangeName string
	Is4       bool
	Bits      uint8
	// For a grant: the width of its tiles, and whether they hold at one address only.
	Width Width
	At    bool
}

// AccessKey is an element of such a set.
type AccessKey struct {
	AccessClass
	Network netip.Addr
	// These are for a grant.
	udp     bool
	Port    uint16
	Address netip.Addr
}

func (key AccessKey) Protocol() api.Protocol {
	if key.udp {
		return api.UDP
	}
	return api.TCP
}

// accessName is the name of a grant, or of a ban.
type accessName struct {
	grant bool
	name  string
}

// terms are what a grant or ban asks of each of its keys.
type terms struct {
	accessName
	// Expires is by the servers' clock. It is zero for a ban with no end.
	Expires time.Time
	// Note says who made it and why, for whoever reads the table.
	Note string
}

func (t *terms) outlasts(o *terms) bool {
	return o == nil || !o.Expires.IsZero() && (t.Expires.IsZero() || t.Expires.After(o.Expires))
}

func (t *terms) equal(o *terms) bool {
	return t == o || t != nil && o != nil && t.Expires.Equal(o.Expires) && t.Note == o.Note
}

// accessRules are a node's grants and bans.
type accessRules struct {
	keys    map[accessName][]AccessKey
	wanted  map[AccessKey][]*terms
	classes map[AccessClass]int // how many keys each has
}

// longest returns the terms that decide a key, or nil.
func (a *accessRules) longest(key AccessKey) (best *terms) {
	for _, t := range a.wanted[key] {
		if t.outlasts(best) {
			best = t
		}
	}
	return best
}

// AccessEdits has the keys whose terms may have changed, with the terms that they had.
type AccessEdits map[AccessKey]*terms

func (a *accessRules) replace(name accessName, t *terms, keys []AccessKey, edits AccessEdits) {
	if a.keys == nil {
		a.keys, a.wanted, a.classes = map[accessName][]AccessKey{}, map[AccessKey][]*terms{}, map[AccessClass]int{}
	}
	for _, key := range slices.Concat(a.keys[name], keys) {
		if _, noted := edits[key]; !noted && edits != nil {
			edits[key] = a.longest(key)
		}
	}
	for _, key := range a.keys[name] {
		a.wanted[key] = slices.DeleteFunc(a.wanted[key], func(t *terms) bool { return t.accessName == name })
		if len(a.wanted[key]) == 0 {
			delete(a.wanted, key)
		}
		a.classes[key.AccessClass]--
	}
	for _, key := range keys {
		a.wanted[key] = append(a.wanted[key], t)
		a.classes[key.AccessClass]++
	}
	a.keys[name] = keys
	if len(keys) == 0 {
		delete(a.keys, name)
	}
}

// UpdateAccess changes the grants and bans. Its cost depends on those in the change alone.
func (r *Rules) UpdateAccess(change Access) { r.EditAccess(change, nil) }

// EditAccess is UpdateAccess that also notes its edits.
func (r *Rules) EditAccess(change Access, edits AccessEdits) {
	for _, name := range change.RemovedGrants {
		r.access.replace(accessName{true, name}, nil, nil, edits)
	}
	for _, name := range change.RemovedBans {
		r.access.replace(accessName{false, name}, nil, nil, edits)
	}
	for _, g := range change.Grants {
		t := &terms{accessName{true, g.Name}, g.Expires, noteOf(g.Name, g.Owner, g.Reason)}
		r.access.replace(t.accessName, t, r.grantKeys(g), edits)
	}
	for _, b := range change.Bans {
		t := &terms{accessName{false, b.Name}, b.Expires, noteOf(b.Name, b.Owner, b.Reason)}
		r.access.replace(t.accessName, t, r.banKeys(b), edits)
	}
}

// DiffAccess returns the edits that lead from the grants and bans of r to those of next.
func (r *Rules) DiffAccess(next *Rules) AccessEdits {
	edits := AccessEdits{}
	for _, rules := range []*Rules{r, next} {
		for key := range rules.access.wanted {
			if was := r.access.longest(key); !was.equal(next.access.longest(key)) {
				edits[key] = was
			}
		}
	}
	return edits
}

// noteOf fits what nft takes for a comment, so that its listing can be loaded again.
func noteOf(name, owner, reason string) string {
	const longest = 128
	note := name
	if owner != "" {
		note = strings.TrimSuffix(fmt.Sprintf("%.60s by %.30s: %s", name, owner, reason), ": ")
	}
	return strings.ToValidUTF8(strings.ReplaceAll(note[:min(len(note), longest)], `"`, "'"), "")
}

func (r *Rules) banKeys(b api.Ban) (keys []AccessKey) {
	if b.Range != "" && r.GuardNamed(b.Range) == nil {
		return nil
	}
	for _, p := range api.Networks(b.From) {
		keys = append(keys, AccessKey{AccessClass: AccessClass{RangeName: b.Range, Is4: p.Addr().Is4(), Bits: uint8(p.Bits())}, Network: p.Addr()})
	}
	return keys
}

// grantKeys covers the granted ports where the claim has them open, and their guarded targets.
func (r *Rules) grantKeys(g HeldGrant) (keys []AccessKey) {
	granted := g.Holder
	granted.Ports = g.Ports(g.Holder)
	networks := api.Networks(g.From)
	for _, d := range demandsOf(granted) {
		d.part = partAccess
		for _, h := range r.holdings(d) {
			rangeName := h.Range
			if h.Kind == KindOpen {
				rangeName = r.GuardOf(api.HostPort(h.Port)).Name
			} else if h.Kind != KindGuardedTarget || rangeName == "" {
				continue
			}
			for _, p := range networks {
				if p.Addr().Is4() == h.Address.Is4() {
					class := AccessClass{true, rangeName, p.Addr().Is4(), uint8(p.Bits()), h.Width, !h.Address.IsUnspecified()}
					keys = append(keys, AccessKey{class, p.Addr(), h.Protocol == api.UDP, h.Port, h.Address})
				}
			}
		}
	}
	return keys
}

// findAccess returns the name of a grant, or of a ban, that holds for a packet
// in a range, and the network in it.
func (r *Rules) findAccess(grant bool, rangeName string, p Packet) (name string, network netip.Prefix) {
	var best *terms
	for class, count := range r.access.classes {
		applies := class.RangeName == rangeName || class.RangeName == ""
		if count == 0 || class.Grant != grant || class.Is4 != p.Source.Is4() || !applies {
			continue
		}
		masked := netip.PrefixFrom(p.Source, int(class.Bits)).Masked()
		key := AccessKey{AccessClass: class, Network: masked.Addr()}
		if grant {
			key.udp, key.Port, key.Address = p.Protocol == api.UDP, class.Width.TileOf(uint16(p.Port)), p.Destination
		}
		if grant && !class.At && !r.PassesThrough(p) {
			key.Address = everyAddress(p.Source)
		}
		if t := r.access.longest(key); t != nil && t.outlasts(best) && (t.Expires.IsZero() || t.Expires.After(r.Now())) {
			best, name, network = t, t.name, masked
		}
	}
	return name, network
}

// admit judges a packet's source for a range, as the range's chain of sources does.
func (r *Rules) admit(guard *Guard, p Packet, v *Verdict) bool {
	if v.Ban, v.Source = r.findAccess(false, guard.Name, p); v.Ban != "" {
		return false
	}
	var allowed bool
	if v.Source, allowed = guard.admits(p.Source); !allowed {
		v.Grant, v.Source = r.findAccess(true, guard.Name, p)
	}
	return v.Source.IsValid()
}

// TermsOf returns the terms that decide a key, or nil.
func (r *Rules) TermsOf(key AccessKey) *terms { return r.access.longest(key) }

// AccessKeys counts the keys of all grants and bans.
func (r *Rules) AccessKeys() int { return len(r.access.wanted) }
