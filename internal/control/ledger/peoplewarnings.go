package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// signInWarnings tells what an admin may not expect of a valid request.
func (s *State) signInWarnings(req api.Apply, changes []api.Change[api.Range], now time.Time) []string {
	was, next := s.people.settings.SignIn, s.nextSettings(req).SignIn
	warnings := s.unusableRanges(next, changes)
	if was == nil || reflect.DeepEqual(was, next) {
		return warnings
	}
	if next != nil && next.Issuer != was.Issuer {
		warnings = append(warnings, fmt.Sprintf("the issuer changes from %q to %q, so everybody must sign in again, and can only if the provider names itself exactly so", was.Issuer, next.Issuer))
	}
	signedOut, granters := map[string]bool{}, map[string]bool{}
	for _, in := range s.SignIns(now) {
		if in.Role != "" && judged(in, next).Role == "" {
			signedOut[in.Person] = true
		}
	}
	if len(signedOut) > 0 {
		warnings = append(warnings, fmt.Sprintf("the sign-ins of %s stop working", somePeople(signedOut)))
	}
	lost := func(g api.Group) bool {
		return !slices.ContainsFunc(next.Groups, func(kept api.Group) bool { return reflect.DeepEqual(g, kept) })
	}
	if next != nil && next.Issuer == was.Issuer && !slices.ContainsFunc(was.Groups, lost) {
		return warnings
	}
	// A grant outlasts the sign-in that knew its maker's groups, so all people's are named.
	for _, g := range s.access.grants {
		if strings.Contains(g.Owner, "@") && !g.ended(now) {
			granters[g.Owner] = true
		}
	}
	if len(granters) > 0 {
		warnings = append(warnings, fmt.Sprintf("the grants of %s stay until their end, whatever these people may do now; end a person's with: berth sign-ins remove PERSON", somePeople(granters)))
	}
	return warnings
}

// unusableRanges names those in which a group can open nothing, once the changes are made.
func (s *State) unusableRanges(p *api.Provider, changes []api.Change[api.Range]) (warnings []string) {
	for _, g := range cmp.Or(p, &api.Provider{}).Groups {
		for _, name := range g.Ranges {
			r, exists := s.ranges[name]
			if i := slices.IndexFunc(changes, func(c api.Change[api.Range]) bool { return c.Name == name }); i >= 0 {
				r, exists = *cmp.Or(changes[i].After, &r), changes[i].After != nil
			}
			switch {
			case !exists:
				warnings = append(warnings, fmt.Sprintf("group %q names range %q, which does not exist", g.Name, name))
			case r.Grantable == 0:
				warnings = append(warnings, fmt.Sprintf("group %q names range %q, which is not grantable", g.Name, name))
			}
		}
	}
	return warnings
}

func somePeople(people map[string]bool) string {
	const shown = 8
	names := slices.Sorted(maps.Keys(people))
	if more := len(names) - shown; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), more)
	}
	return strings.Join(names, ", ")
}
