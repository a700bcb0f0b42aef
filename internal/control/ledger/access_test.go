package ledger

import (
	"fmt"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func (w *world) grant(caller api.Token, claim string, from api.Source) error {
	return w.steps(func() Step {
		step, _ := w.state.PutGrant(caller, api.Grant{Name: claim, Claim: claim, From: []api.Source{from}, For: api.Duration(time.Hour)}, w.now)
		return step
	})
}

func TestATokenOfRoleAccessGrantsToNoWideNetwork(t *testing.T) {
	w := newWorld(t)
	ranges := w.ranges("default=100-109")
	ranges[0].Grantable = api.Duration(time.Hour)
	w.must(w.apply(api.Apply{Ranges: ranges}))
	w.claim("100", "a", "x")
	caller := api.Token{Name: "dev", Role: api.RoleAccess}
	for address, widest := range map[string]int{"10.0.0.0": api.WidestGrant4, "fd00::": api.WidestGrant6} {
		w.must(w.grant(caller, "a", api.Source(fmt.Sprint(address, "/", widest))))
		w.refused(w.grant(caller, "a", api.Source(fmt.Sprint(address, "/", widest-1))), api.CodeForbidden, "no network wider")
	}
}

func TestAGrantEndsWithItsClaimThoughTheNameIsTakenAgain(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "a", "x")
	w.must(w.grant(admin(), "a", "192.0.2.1"))
	if grants := w.state.Grants("a", "", w.now); len(grants) != 1 {
		t.Fatalf("the claim has the grants %+v", grants)
	}
	w.release("a")
	w.claim("100", "a", "x")
	if grants := w.state.Grants("a", "", w.now); len(grants) > 0 {
		t.Errorf("the next holder has the grants %+v", grants)
	}
}
