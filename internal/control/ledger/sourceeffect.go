package ledger

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// add records the change of one source, and what that opens and closes.
func (p *SourcePlan) add(before, after api.NamedSources, name string, ranges []api.Range, bans []api.Ban) {
	change := api.Change[api.NamedSource]{Name: name}
	was, existed := before[name]
	is, exists := after[name]
	if existed {
		change.Before = new(was.Header())
	}
	if exists {
		is.Status.Size = is.Networks.Len()
		change.After = new(is.Header())
	}
	if p.Changes = append(p.Changes, change); !existed || !exists {
		return // the ranges that begin or cease to use it say what that does
	}
	added, removed := was.Networks.Diff(is.Networks)
	gained, lost := someNetworks(added, was.Networks), someNetworks(removed, is.Networks)
	if !was.SameOrigin(is) && (is.Refreshes() || is.Interface != "") {
		gained = is.Origin()
	}
	if was.Interface != "" && was.Interface != is.Interface {
		lost = was.Origin()
	}
	tell := func(rangeName, what, opened, closed string) {
		if opened != "" {
			p.Effects = append(p.Effects, api.Effect{Range: rangeName, Source: name, Kind: api.EffectOpens, Text: fmt.Sprintf("opens %s to %s", what, opened)})
		}
		if closed != "" {
			p.Effects = append(p.Effects, api.Effect{Range: rangeName, Source: name, Kind: api.EffectCloses, Text: fmt.Sprintf("closes %s to %s", what, closed)})
		}
	}
	for _, r := range ranges {
		has := func(list []api.Source) bool { return slices.Contains(list, api.Source(name)) }
		what := fmt.Sprintf("range %s (%s)", r.Name, r.Ports)
		if has(r.Allow) {
			tell(r.Name, what, gained, lost)
		} else if has(r.Permit) {
			tell(r.Name, "the ports of "+what+" that ask for it", gained, lost)
		}
		if has(r.Deny) {
			tell(r.Name, what+", as far as its deny decides,", lost, gained)
		}
		if has(r.Exempt) {
			tell(r.Name, what+", as far as bans and limits decide,", gained, lost)
		}
	}
	for _, b := range bans {
		if b.Source == name {
			tell(b.Range, fmt.Sprintf("%s, as far as ban %s decides,", cmp.Or(b.Range, "all ranges"), b.Name), lost, gained)
		}
	}
}

// someNetworks names a few of the networks that a set does not cover.
func someNetworks(networks []netip.Prefix, except api.NetworkSet) string {
	const shown = 4
	networks = slices.DeleteFunc(networks, func(p netip.Prefix) bool {
		_, covered := except.Covering(p)
		return covered
	})
	first := networks[:min(shown, len(networks))]
	slices.SortFunc(first, netip.Prefix.Compare)
	var parts []string
	for _, p := range first {
		parts = append(parts, p.String())
	}
	if more := len(networks) - shown; more > 0 {
		parts = append(parts, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(parts, ", ")
}

// checkShutOut refuses a request after which a deny, or the ban of a source, covers
// all of a private range's sources, unless it is forced or that was so before.
func (s *State) checkShutOut(req api.Apply, ranges []api.Range, before, after api.NamedSources, now time.Time) error {
	if req.Force {
		return nil
	}
	bans := slices.DeleteFunc(s.Bans(now), func(b api.Ban) bool { return b.Source == "" || before[b.Source].Networks == after[b.Source].Networks })
	for _, r := range ranges {
		if ports.ShutsOut(r.Deny, r, after) && !ports.ShutsOut(s.ranges[r.Name].Deny, s.ranges[r.Name], before) {
			return errShutsOut("its deny", r)
		}
		for _, b := range bans {
			if ports.BanShutsOut(b, r, after) && !ports.BanShutsOut(b, r, before) {
				return errShutsOut("ban "+b.Name, r)
			}
		}
	}
	return nil
}

func errShutsOut(what string, r api.Range) error {
	return api.Errorf(api.CodeRangeInUse, "range %q is open only to %s, and %s would shut all of them out; nothing was changed. Spare them with exempt: in the range, or repeat this with --force (in the API, force=true)", r.Name, r.Audience(), what)
}
