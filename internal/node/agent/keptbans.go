package agent

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// keptSuffix tells a kept ban in the kernel from the servers' older one of its name.
const keptSuffix = "+kept"

// keepBans takes in an event that the view is about to. A snapshot of older or
// other data is no evidence that anybody removed or narrowed a ban, so those
// that it lacks are kept, until an admin makes or removes one of that name.
func (m *memory) keepBans(e api.Event) {
	lost := e.Type == api.EventSnapshot && m.View.Epoch != "" && !e.History.Contains(m.View.Position())
	if lost {
		m.keep(m.View.Bans)
	}
	for _, b := range e.Bans {
		kept, isKept := m.KeptBans[b.Name]
		had, known := m.View.Bans[b.Name]
		madeAgain := e.Type != api.EventSnapshot || !lost && known && !b.Created.Equal(had.Created)
		if madeAgain {
			m.endKept(b.Name)
		} else if isKept && banCovers(b, kept) {
			delete(m.KeptBans, b.Name)
		}
	}
	for _, b := range e.Removed.Bans {
		if end := m.View.Bans[b.Name].Expires; end.IsZero() || end.After(e.Time) { // else it has only run out
			m.endKept(b.Name)
		}
	}
}

// endKept drops the kept ban of a name, and the further parts of its list.
func (m *memory) endKept(name string) {
	maps.DeleteFunc(m.KeptBans, func(_ string, b api.Ban) bool { return b.Name == name || b.List() == name })
}

// keep adds to the kept bans, and replaces none.
func (m *memory) keep(bans map[string]api.Ban) {
	if len(bans) > 0 {
		all := maps.Clone(bans)
		maps.Copy(all, m.KeptBans)
		m.KeptBans = all
	}
}

// keepTableBans keeps the bans of a table that was found in place, if the snapshot
// that replaces it may lack some. The caller holds a.mu.
func (a *agent) keepTableBans(snapshot api.Event) {
	keptBefore := len(snapshot.Nodes) > 0 && snapshot.Nodes[0].Status.KeptBans != ""
	if a.table == nil || a.forgotten || a.reportID == "" && !keptBefore {
		return
	}
	bans := map[string]api.Ban{}
	for _, b := range a.table.Bans {
		name, _, _ := strings.Cut(b.Name, " ") // the rest says who made it, and why
		b.Name = strings.TrimSuffix(name, keptSuffix)
		if !b.Expires.IsZero() {
			b.Expires = a.clock.now().Add(time.Until(b.Expires))
		}
		if other, twice := bans[b.Name]; twice {
			b = bothBans(b, other)
		}
		bans[b.Name] = b
	}
	a.keep(bans)
}

// bothBans returns one that shuts out all that two do.
func bothBans(b, other api.Ban) api.Ban {
	b.From = slices.Concat(b.From, other.From)
	if b.Range != other.Range {
		b.Range = ""
	}
	if !outlasts(b, other) {
		b.Expires = other.Expires
	}
	return b
}

func outlasts(b, other api.Ban) bool {
	const tolerance = 5 * time.Second // an end that was read from the kernel is not exact
	return b.Expires.IsZero() || !other.Expires.IsZero() && b.Expires.Add(tolerance).After(other.Expires)
}

// banCovers reports whether b shuts out all that another does, for as long.
func banCovers(b, other api.Ban) bool {
	if b.Range != "" && b.Range != other.Range || !outlasts(b, other) {
		return false
	}
	banned := map[netip.Prefix]bool{}
	for _, p := range api.Networks(b.From) {
		banned[p] = true
	}
	return !slices.ContainsFunc(api.Networks(other.From), func(p netip.Prefix) bool {
		for bits := p.Bits(); bits >= 0; bits-- {
			if banned[netip.PrefixFrom(p.Addr(), bits).Masked()] {
				return false
			}
		}
		return true
	})
}

// keptBans returns them as the kernel is to have them.
func (m *memory) keptBans() (bans []api.Ban) {
	for _, b := range m.KeptBans {
		b.Name += keptSuffix
		bans = append(bans, b)
	}
	return bans
}

// keptBanNames names the first bans that only agents still know. The caller holds a.mu.
func (a *agent) keptBanNames() string {
	maps.DeleteFunc(a.KeptBans, func(_ string, b api.Ban) bool { return !b.Expires.IsZero() && b.Expires.Before(a.clock.now()) })
	const shown = 8
	names := slices.Sorted(maps.Keys(a.KeptBans))[:min(shown, len(a.KeptBans))]
	for i, name := range names {
		b := a.KeptBans[name]
		if _, has := ports.Ranges(a.ranges()).Named(b.Range); b.Range != "" && !has {
			names[i] += " (without effect: the node has no range " + b.Range + ")"
		}
	}
	return strings.Join(names, ", ")
}

// allBans returns the servers' bans and the kept ones.
func (m *memory) allBans() []api.Ban { return slices.AppendSeq(m.keptBans(), maps.Values(m.View.Bans)) }
