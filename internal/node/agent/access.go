package agent

import (
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// clockTolerance is how far the clock may move ahead before the kernel's timeouts are written anew.
const clockTolerance = 500 * time.Millisecond

// allGrants returns all grants, and indexes them anew. The caller holds a.mu.
func (a *agent) allGrants() (access firewall.Access) {
	a.grantsOf = map[string]map[string]bool{}
	for _, g := range a.View.Grants {
		a.hold(&access, g)
	}
	return access
}

// changedBans returns the bans that the kernel does not have as they are, and
// those that it should no longer have. The caller holds a.mu.
func (a *agent) changedBans() (made, lifted firewall.Access) {
	had := a.bans
	a.bans = map[string]api.Ban{}
	for _, b := range a.allBans() {
		if was, ok := had[b.Name]; !ok || !sameBan(was, b) {
			made.Bans = append(made.Bans, b)
		}
		a.bans[b.Name] = b
		delete(had, b.Name)
	}
	return made, firewall.Access{RemovedBans: slices.Collect(maps.Keys(had))}
}

func sameBan(a, b api.Ban) bool {
	return a.Range == b.Range && a.Expires.Equal(b.Expires) && a.Owner == b.Owner && a.Reason == b.Reason && slices.Equal(a.From, b.From)
}

// changedAccess returns what an event that the view has taken in means for
// grants and bans. The caller holds a.mu.
func (a *agent) changedAccess(e api.Event) firewall.Access {
	access := firewall.Access{Bans: e.Bans}
	for _, b := range e.Removed.Bans {
		access.RemovedBans = append(access.RemovedBans, b.Name)
		delete(a.bans, b.Name)
	}
	for _, b := range e.Bans {
		a.bans[b.Name] = b
	}
	for _, g := range e.Removed.Grants {
		access.RemovedGrants = append(access.RemovedGrants, g.Name)
		delete(a.grantsOf[g.Claim], g.Name)
		if len(a.grantsOf[g.Claim]) == 0 {
			delete(a.grantsOf, g.Claim)
		}
	}
	for _, g := range e.Grants {
		a.hold(&access, g)
	}
	for _, c := range slices.Concat(e.Removed.Claims, e.Claims) {
		for name := range a.grantsOf[c.Name] {
			a.hold(&access, a.View.Grants[name])
		}
	}
	return access
}

// hold adds a grant with its claim. After a reboot nobody can tell how long a
// grant has left, so none is in force until a server is heard.
func (a *agent) hold(access *firewall.Access, g api.Grant) {
	if a.grantsOf[g.Claim] == nil {
		a.grantsOf[g.Claim] = map[string]bool{}
	}
	a.grantsOf[g.Claim][g.Name] = true
	if a.clock.set {
		access.Grants = append(access.Grants, firewall.HeldGrant{Grant: g, Holder: a.View.Claims[g.Claim]})
	}
}

// followClock takes the time from an event. It reports whether the kernel's
// timeouts for grants have turned out too long. A ban may last longer there: the agent ends it.
// The caller holds a.mu.
func (a *agent) followClock(e api.Event) (behind bool) {
	step := a.clock.hear(e)
	if step.Abs() > clockTolerance {
		a.saveAll()
	}
	return step > clockTolerance && len(a.View.Grants) > 0
}
