package registry_test

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/servertest"
)

// trapped is a store that hands the next commit that writes a key to a test, and loses its reply.
type trapped struct {
	*hooked
	trap atomic.Pointer[trap]
}

type trap struct {
	key    ledger.Key
	sprung func(send func())
}

func (s *trapped) Commit(ctx context.Context, shared []ledger.Condition, parts ...ledger.Txn) (store.Outcome, error) {
	t := s.trap.Load()
	writesKey := func(part ledger.Txn) bool {
		return slices.ContainsFunc(part.Writes, func(r ledger.Record) bool { return r.Key == t.key })
	}
	if t == nil || !slices.ContainsFunc(parts, writesKey) || !s.trap.CompareAndSwap(t, nil) {
		return s.Store.Commit(ctx, shared, parts...)
	}
	t.sprung(func() { _, _ = s.Store.Commit(context.WithoutCancel(ctx), shared, parts...) })
	return store.Outcome{}, errors.New("the reply was lost")
}

type change func(context.Context, *registry.Registry) error

// racedWrite is a request, and what somebody else does to its object afterwards.
type racedWrite struct {
	key                  ledger.Key
	setUp, request, undo change
}

func racedWrites() map[string]racedWrite {
	claim := func(service string, labels api.Labels) change {
		return func(ctx context.Context, r *registry.Registry) error {
			c := claimOn("n1", "x")
			c.Service, c.Labels = service, labels
			_, _, err := r.PutClaim(ctx, admin(), c)
			return err
		}
	}
	release := func(ctx context.Context, r *registry.Registry) error { return r.Release(ctx, admin(), "x", "") }
	node := func(address string) change {
		return func(ctx context.Context, r *registry.Registry) error {
			_, _, err := r.PutNode(ctx, admin(), api.Node{Name: "x", Address: netip.MustParseAddr(address)}, false)
			return err
		}
	}
	removeNode := func(ctx context.Context, r *registry.Registry) error { return r.RemoveNode(ctx, "x", false) }
	drain := func(on bool) change {
		return func(ctx context.Context, r *registry.Registry) error {
			_, err := r.Drain(ctx, "x", on)
			return err
		}
	}
	putRange := func(ctx context.Context, r *registry.Registry) error {
		_, err := r.Apply(ctx, api.Apply{Ranges: []api.Range{{Name: "x", Ports: api.Spans{{First: 8000, Last: 8009}}}}})
		return err
	}
	removeRange := func(ctx context.Context, r *registry.Registry) error {
		_, err := r.Apply(ctx, api.Apply{Remove: []string{"x"}})
		return err
	}
	policy := func(from string) change {
		return func(ctx context.Context, r *registry.Registry) error {
			_, err := r.Apply(ctx, api.Apply{Services: []api.ServicePolicy{{Name: "x", AllowFrom: []string{from}}}})
			return err
		}
	}
	reserve := func(ctx context.Context, r *registry.Registry) error {
		_, _, err := r.Reserve(ctx, admin(), api.Reservation{Name: "x", Range: "default"})
		return err
	}
	unreserve := func(ctx context.Context, r *registry.Registry) error { return r.Unreserve(ctx, admin(), "x") }
	grant := func(ctx context.Context, r *registry.Registry) error {
		_, _, err := r.PutGrant(ctx, admin(), api.Grant{Name: "x", Claim: "x", From: []api.Source{"192.0.2.1"}, For: api.MaxAccessFor})
		return err
	}
	removeGrant := func(ctx context.Context, r *registry.Registry) error {
		_, err := r.RemoveGrant(ctx, admin(), "x")
		return err
	}
	ban := func(ctx context.Context, r *registry.Registry) error {
		_, _, err := r.PutBan(ctx, admin(), api.Ban{Name: "x", From: []api.Source{"192.0.2.1"}}, false)
		return err
	}
	removeBan := func(ctx context.Context, r *registry.Registry) error {
		_, err := r.RemoveBan(ctx, "x")
		return err
	}
	token := func(ctx context.Context, r *registry.Registry) error {
		_, _, err := r.PutToken(ctx, api.Token{Name: "x", Role: api.RoleReader, Secret: strings.Repeat("s", api.MinSecret)}, false)
		return err
	}
	revoke := func(ctx context.Context, r *registry.Registry) error {
		_, err := r.RevokeToken(ctx, "x")
		return err
	}
	adapter := func(ctx context.Context, r *registry.Registry) error {
		_, err := r.PutAdapter(ctx, admin(), api.Adapter{Name: "x", Within: api.MinTTL})
		return err
	}
	removeAdapter := func(ctx context.Context, r *registry.Registry) error { return r.RemoveAdapter(ctx, "x") }
	x := func(kind ledger.Kind) ledger.Key { return ledger.Key{Kind: kind, Name: "x"} }
	return map[string]racedWrite{
		"a claim is released":               {x(ledger.KindClaim), all(), claim("a", nil), release},
		"a claim's name passes to another":  {x(ledger.KindClaim), all(), claim("a", nil), all(release, claim("b", nil))},
		"an updated claim is released":      {x(ledger.KindClaim), claim("a", nil), claim("a", api.Labels{"v": "1"}), release},
		"an updated claim is updated":       {x(ledger.KindClaim), claim("a", nil), claim("a", api.Labels{"v": "1"}), claim("a", nil)},
		"a released name is claimed":        {x(ledger.KindClaim), claim("a", nil), release, claim("a", nil)},
		"a node is removed":                 {x(ledger.KindNode), all(), node("10.0.0.8"), removeNode},
		"a node is replaced":                {x(ledger.KindNode), all(), node("10.0.0.8"), node("10.0.0.9")},
		"a removed node is registered":      {x(ledger.KindNode), node("10.0.0.8"), removeNode, node("10.0.0.8")},
		"a drain is undone":                 {x(ledger.KindNode), node("10.0.0.8"), drain(true), drain(false)},
		"a range is removed":                {x(ledger.KindRange), all(), putRange, removeRange},
		"a removed range is defined":        {x(ledger.KindRange), putRange, removeRange, putRange},
		"a policy is replaced":              {x(ledger.KindService), all(), policy("a"), policy("b")},
		"a reservation is freed":            {x(ledger.KindReservation), all(), reserve, unreserve},
		"a freed reservation is made":       {x(ledger.KindReservation), reserve, unreserve, reserve},
		"a grant is removed":                {x(ledger.KindGrant), claim("a", nil), grant, removeGrant},
		"a grant's claim is released":       {x(ledger.KindGrant), claim("a", nil), grant, all(removeGrant, release)},
		"a removed grant is made":           {x(ledger.KindGrant), all(claim("a", nil), grant), removeGrant, grant},
		"a ban is removed":                  {x(ledger.KindBan), all(), ban, removeBan},
		"a removed ban is made":             {x(ledger.KindBan), ban, removeBan, ban},
		"a token is revoked":                {x(ledger.KindToken), all(), token, revoke},
		"a revoked token is made":           {x(ledger.KindToken), token, revoke, token},
		"an adapter is forgotten":           {x(ledger.KindAdapter), all(), adapter, removeAdapter},
		"a forgotten adapter reports again": {x(ledger.KindAdapter), adapter, removeAdapter, adapter},
	}
}

func all(changes ...change) change {
	return func(ctx context.Context, r *registry.Registry) error {
		for _, c := range changes {
			if err := c(ctx, r); err != nil {
				return err
			}
		}
		return nil
	}
}

// raceSite is a server whose next write of one key is trapped, and a second server on its store.
type raceSite struct {
	racedWrite
	t            *testing.T
	store        *trapped
	first, other *registry.Registry
}

func newRaceSite(t *testing.T, w racedWrite) *raceSite {
	other, h := start(t, "7000-7099", registry.Config{})
	s := &raceSite{racedWrite: w, t: t, store: &trapped{hooked: &hooked{Store: h.Store}}, other: other.Registry}
	s.first = servertest.StartWith(t, servertest.Options{Store: s.store}).Registry
	must(t, w.setUp(t.Context(), s.other))
	must(t, s.first.Sync(t.Context()))
	return s
}

func (s *raceSite) arm(sprung func(send func())) {
	s.store.trap.Store(&trap{key: s.key, sprung: sprung})
}

// revision says when the key was last written, and is zero while it is absent.
func (s *raceSite) revision() int64 {
	revision, err := s.store.Revision(s.t.Context(), s.key)
	if err != nil {
		s.t.Error(err)
	}
	return revision
}

// landAndUndo sends a commit and has the other server undo it. It returns the key's revision after that.
func (s *raceSite) landAndUndo(send func()) int64 {
	before := s.revision()
	send()
	if s.revision() == before {
		s.t.Error("the trapped commit did not land")
	}
	if err := s.undo(s.t.Context(), s.other); err != nil {
		s.t.Error(err)
	}
	return s.revision()
}

func TestAWriteWhoseReplyWasLostIsNeitherRefusedNorRepeated(t *testing.T) {
	for name, w := range racedWrites() {
		t.Run(name, func(t *testing.T) {
			s, undone := newRaceSite(t, w), int64(-1)
			s.arm(func(send func()) { undone = s.landAndUndo(send) })
			if err := w.request(t.Context(), s.first); err != nil {
				t.Errorf("the request took effect, and was answered: %v", err)
			}
			if s.revision() != undone {
				t.Error("the request was carried out again")
			}
		})
	}
}

func TestACommitThatWasHeldUpCannotLandAfterItsRequestIsAnswered(t *testing.T) {
	for name, w := range racedWrites() {
		t.Run(name, func(t *testing.T) {
			s := newRaceSite(t, w)
			var sendLate func()
			s.arm(func(send func()) { sendLate = send })
			undone := s.landAndUndo(func() { must(t, w.request(t.Context(), s.first)) })
			sendLate()
			if s.revision() != undone {
				t.Error("the request was carried out again")
			}
		})
	}
}

func TestALostReplyThatTheMirrorMissedTooHasAnUnknownOutcome(t *testing.T) {
	s, undone := newRaceSite(t, racedWrites()["a ban is removed"]), int64(-1)
	s.arm(func(send func()) {
		s.store.compacted.Store(true)
		undone = s.landAndUndo(send)
	})
	if err := s.request(t.Context(), s.first); api.CodeOf(err) != api.CodeOutcomeUnknown {
		t.Errorf("got %v", err)
	}
	if s.revision() != undone {
		t.Error("the request was carried out again")
	}
}
