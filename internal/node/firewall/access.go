package firewall

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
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

// HeldGrant is a grant with one claim. It replaces what the grant had opened of a
// claim of that name, so with a claim that it does not cover, it closes that.
type HeldGrant struct {
	api.Grant
	Holder api.Claim
}

// Hold pairs a grant with each claim that it covers.
func Hold(g api.Grant, claims iter.Seq[api.Claim]) (held []HeldGrant) {
	for c := range claims {
		if g.Covers(c) {
			held = append(held, HeldGrant{g, c})
		}
	}
	return held
}

// AccessClass is one of the kernel's sets of grants or bans. A hash set matches
// only whole keys, so each length of prefix has its own, and a packet's source
// is masked for each. In an interval set, a change would cost more as it fills.
type AccessClass struct {
	Grant bool
	// Kept is for the part of a grant that holds only for established TCP connections.
	Kept bool
	// RangeName is empty for a ban from all ranges.
	RangeName string
	Is4       bool
	Bits      uint8
	// For a grant: the width of its tiles, and whether they hold at one address only.
	Width Width
	At    bool
	// List is the named source of a ban. The class then has one key, for all
	// addresses, which says that the ban lasts; the source says whom it is for.
	List string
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

// Protocol returns that of a grant's key.
func (key AccessKey) Protocol() api.Protocol {
	if key.udp {
		return api.UDP
	}
	return api.TCP
}

// share is one ban, or what one grant opens of one claim, to all packets or to established connections.
type share struct {
	name, claim string
	kept        bool
}

// Terms are what a grant or ban asks of each of its keys.
type Terms struct {
	share
	// Expires is by the servers' clock. It is zero for a ban with no end.
	Expires time.Time
	// Note says who made it and why, for whoever reads the table.
	Note string
}

func (t *Terms) outlasts(o *Terms) bool {
	return o == nil || !o.Expires.IsZero() && (t.Expires.IsZero() || t.Expires.After(o.Expires))
}

func (t *Terms) equal(o *Terms) bool {
	return t == o || t != nil && o != nil && t.Expires.Equal(o.Expires) && t.Note == o.Note
}

// accessRules are a node's grants, or its bans.
type accessRules struct {
	keys   map[string]map[share][]AccessKey // by name
	wanted map[AccessClass]map[AccessKey][]*Terms
	// ends has the end of each share that has one. None is before nextEnd.
	ends    map[share]time.Time
	nextEnd time.Time
}

// longest returns the terms that decide a key, or nil.
func (a *accessRules) longest(key AccessKey) (best *Terms) {
	for _, t := range a.wanted[key.AccessClass][key] {
		if t.outlasts(best) {
			best = t
		}
	}
	return best
}

// AccessEdits has the keys whose terms may have changed, with the terms that they had.
type AccessEdits map[AccessKey]*Terms

// remove takes out all shares of a name.
func (a *accessRules) remove(name string, edits AccessEdits) {
	for s := range a.keys[name] {
		a.replace(&Terms{share: s}, nil, edits)
	}
}

// replace gives a share other terms and keys. With no keys, it removes the share.
func (a *accessRules) replace(t *Terms, keys []AccessKey, edits AccessEdits) {
	if a.keys == nil {
		a.keys, a.wanted, a.ends = map[string]map[share][]AccessKey{}, map[AccessClass]map[AccessKey][]*Terms{}, map[share]time.Time{}
	}
	for _, key := range slices.Concat(a.keys[t.name][t.share], keys) {
		if _, noted := edits[key]; !noted && edits != nil {
			edits[key] = a.longest(key)
		}
	}
	for _, key := range a.keys[t.name][t.share] {
		class := a.wanted[key.AccessClass]
		if others := slices.DeleteFunc(class[key], func(o *Terms) bool { return o.share == t.share }); len(others) > 0 {
			class[key] = others
		} else if delete(class, key); len(class) == 0 {
			delete(a.wanted, key.AccessClass)
		}
	}
	if delete(a.keys[t.name], t.share); len(a.keys[t.name]) == 0 {
		delete(a.keys, t.name)
	}
	delete(a.ends, t.share)
	if len(keys) == 0 {
		return
	}
	for _, key := range keys {
		if a.wanted[key.AccessClass] == nil {
			a.wanted[key.AccessClass] = map[AccessKey][]*Terms{}
		}
		a.wanted[key.AccessClass][key] = append(a.wanted[key.AccessClass][key], t)
	}
	if a.keys[t.name] == nil {
		a.keys[t.name] = map[share][]AccessKey{}
	}
	a.keys[t.name][t.share] = keys
	if !t.Expires.IsZero() {
		a.ends[t.share] = t.Expires
		if t.Expires.Before(a.nextEnd) {
			a.nextEnd = t.Expires
		}
	}
}

// expire removes the shares that have ended.
func (a *accessRules) expire(now time.Time, edits AccessEdits) {
	if now.Before(a.nextEnd) {
		return
	}
	a.nextEnd = now.Add(time.Hour)
	for s, end := range a.ends {
		if !end.After(now) {
			a.replace(&Terms{share: s}, nil, edits)
		} else if end.Before(a.nextEnd) {
			a.nextEnd = end
		}
	}
}

// diff notes the edits that lead to other grants or bans.
func (a *accessRules) diff(next *accessRules, edits AccessEdits) {
	if a == next {
		return
	}
	for _, rules := range []*accessRules{a, next} {
		for _, class := range rules.wanted {
			for key := range class {
				if was := a.longest(key); !was.equal(next.longest(key)) {
					edits[key] = was
				}
			}
		}
	}
}

func (r *Rules) accessOf(grant bool) *accessRules {
	if grant {
		return r.grants
	}
	return r.bans
}

// UpdateAccess changes the grants and bans. Its cost depends on those in the change alone.
func (r *Rules) UpdateAccess(change Access) { r.EditAccess(change, nil) }

// EditAccess is UpdateAccess that also notes its edits.
func (r *Rules) EditAccess(change Access, edits AccessEdits) {
	for _, name := range change.RemovedGrants {
		r.grants.remove(name, edits)
	}
	for _, name := range change.RemovedBans {
		r.bans.remove(name, edits)
	}
	for _, g := range change.Grants {
		keys, note, claim := r.grantKeys(g), noteOf(g.Name, g.Owner, g.Reason), cmp.Or(g.Claim, g.Holder.Name)
		r.grants.replace(&Terms{share{g.Name, claim, false}, g.Expires, note}, keys, edits)
		r.grants.replace(&Terms{share{g.Name, claim, true}, g.Ends(), note}, keptKeys(g.Grant, keys), edits)
	}
	for _, b := range change.Bans {
		r.bans.replace(&Terms{share{name: b.Name}, b.Expires, noteOf(b.Name, b.Owner, b.Reason)}, banKeys(b), edits)
	}
}

// ExpireAccess removes the grants and bans that have ended.
func (r *Rules) ExpireAccess() AccessEdits {
	edits := AccessEdits{}
	r.grants.expire(r.Now(), edits)
	r.bans.expire(r.Now(), edits)
	return edits
}

// KeepBans takes over the bans of the rules that r replaces, at no cost however many they are.
func (r *Rules) KeepBans(last *Rules) { r.bans = last.bans }

// DiffAccess returns the edits that lead from the grants and bans of r to those of next.
func (r *Rules) DiffAccess(next *Rules) AccessEdits {
	edits := AccessEdits{}
	r.grants.diff(next.grants, edits)
	r.bans.diff(next.bans, edits)
	return edits
}

// TermsOf returns the terms that decide a key, or nil.
func (r *Rules) TermsOf(key AccessKey) *Terms { return r.accessOf(key.Grant).longest(key) }

// AccessClasses returns the classes that have keys, in no order.
func (r *Rules) AccessClasses() []AccessClass {
	return slices.AppendSeq(slices.Collect(maps.Keys(r.grants.wanted)), maps.Keys(r.bans.wanted))
}

// KeysOf yields the keys of a class.
func (r *Rules) KeysOf(class AccessClass) iter.Seq[AccessKey] {
	return maps.Keys(r.accessOf(class.Grant).wanted[class])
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

func banKeys(b api.Ban) (keys []AccessKey) {
	if b.Source != "" {
		b.From = []api.Source{api.AnySource}
	}
	for _, p := range api.Networks(b.From) {
		keys = append(keys, AccessKey{AccessClass: AccessClass{RangeName: b.Range, Is4: p.Addr().Is4(), Bits: uint8(p.Bits()), List: b.Source}, Network: p.Addr()})
	}
	return keys
}

// grantKeys covers the granted ports where the claim has them open, and their guarded targets.
func (r *Rules) grantKeys(g HeldGrant) (keys []AccessKey) {
	granted := g.Holder
	granted.Ports = g.Ports(g.Holder)
	networks := api.Networks(g.From)
	for _, d := range demandsOf(granted) {
		if d.part == partAll {
			d.part = partAccess
		}
		for _, h := range r.holdings(d) {
			if h.Kind != KindOpen && (h.Kind != KindGuardedTarget || h.Range == "") || !g.HoldsIn(h.guard.Name) {
				continue
			}
			for _, p := range networks {
				if p.Addr().Is4() == h.Address.Is4() {
					class := AccessClass{Grant: true, RangeName: h.guard.Name, Is4: p.Addr().Is4(), Bits: uint8(p.Bits()), Width: h.Width, At: !h.Address.IsUnspecified()}
					keys = append(keys, AccessKey{class, p.Addr(), h.Protocol == api.UDP, h.Port, h.Address})
				}
			}
		}
	}
	return keys
}

// keptKeys returns the keys by which a grant's connections outlive it.
func keptKeys(g api.Grant, keys []AccessKey) (kept []AccessKey) {
	for _, key := range keys {
		if key.Kept = true; g.KeepOpen > 0 && !key.udp {
			kept = append(kept, key)
		}
	}
	return kept
}

// KeyFor returns the key of the class that would hold for a packet.
func (c AccessClass) KeyFor(p Packet) AccessKey {
	key := AccessKey{AccessClass: c, Network: netip.PrefixFrom(p.Source, int(c.Bits)).Masked().Addr()}
	if c.Grant {
		key.udp, key.Port, key.Address = p.Protocol == api.UDP, c.Width.TileOf(uint16(p.Port)), p.Destination
	}
	if c.Grant && !c.At {
		key.Address = EveryAddress(p.Source)
	}
	return key
}

// findAccess returns the name of a grant, or of a ban, that holds for a packet
// in a range, and the source in it.
func (r *Rules) findAccess(grant bool, rangeName string, p Packet) (name string, match api.Match) {
	var best *Terms
	for class := range r.accessOf(grant).wanted {
		applies := (class.RangeName == rangeName || class.RangeName == "") && (!class.Kept || p.Established)
		// A grant for every address of the host is none for another claim's target on the same number.
		if !applies || class.Is4 != p.Source.Is4() || grant && !class.At && r.PassesThrough(p) {
			continue
		}
		key := class.KeyFor(p)
		found := api.Match{Network: netip.PrefixFrom(key.Network, int(class.Bits))}
		if class.List != "" {
			found = r.Sources.Find([]string{class.List}, p.caller())
		}
		if t := r.TermsOf(key); t != nil && found.Found() && t.outlasts(best) && (t.Expires.IsZero() || t.Expires.After(r.Now())) {
			best, name, match = t, t.name, found
		}
	}
	return name, match
}

// admit judges a packet's source for a range, as the range's chain of sources does.
func (r *Rules) admit(guard *Guard, p Packet, v *Verdict) bool {
	ban, shutOut := r.findAccess(false, guard.Name, p)
	if !shutOut.Found() {
		shutOut = guard.Deny.Find(r.Sources, p.caller())
	}
	if shutOut.Found() && !guard.Exempt.Find(r.Sources, p.caller()).Found() {
		v.Ban, v.Denied = ban, ban == ""
		v.decidedBy(shutOut, p)
		return false
	}
	match := r.allowedBy(guard, p)
	if v.Own = guard.Own != nil; !match.Found() {
		v.Grant, match = r.findAccess(true, guard.Name, p)
	}
	v.decidedBy(match, p)
	return match.Found()
}

// allowedBy returns the source of a range, or of a port with its own, that lets a packet in.
func (r *Rules) allowedBy(guard *Guard, p Packet) api.Match {
	switch {
	case guard.Own == nil:
		return guard.Allowed().Find(r.Sources, p.caller())
	case guard.Permitted().Find(r.Sources, p.caller()).Found():
		return guard.Own.Find(r.Sources, p.caller())
	}
	return api.Match{}
}
