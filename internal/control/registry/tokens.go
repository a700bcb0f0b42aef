package registry

import (
	"cmp"
	"context"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// Authenticate returns the stored token that has this secret.
func (r *Registry) Authenticate(ctx context.Context, secret string) (t api.Token, ok bool, err error) {
	find := func(s *ledger.State) { t, ok = s.Authenticate(secret) }
	if err := r.Ready(); err != nil {
		return t, false, err // a stale mirror may not know of a revocation
	}
	if r.View(find); !ok {
		err = r.Read(ctx, find) // another server may have made it a moment ago
	}
	return t, ok && !t.Ended(time.Now()), err
}

// PutToken stores a token whose Secret is set, and returns it without the
// secret. Unless replace is set, the name must be new.
func (r *Registry) PutToken(ctx context.Context, t api.Token, replace bool) (stored api.Token, changed bool, err error) {
	if err := t.Validate(); err != nil {
		return stored, false, err
	}
	t.Created, t.Expires = time.Now().UTC(), time.Time{}
	if t.For != 0 {
		t.Expires, t.For = t.Created.Add(time.Duration(t.For)), 0
	}
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		step := s.PutToken(t, replace)
		stored, _ = s.Authenticate(t.Secret)
		if changed = len(step.Writes) > 0; changed {
			stored = t
			stored.Secret = ""
		}
		return step
	})
	return stored, changed, err
}

// RevokeToken ends a token, and reports whether there was one.
func (r *Registry) RevokeToken(ctx context.Context, name string) (existed bool, err error) {
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		step := s.RevokeToken(name)
		existed = len(step.Writes) > 0
		return step
	})
	return existed, err
}

// Secret returns a value that all servers share. The first to ask makes it.
func (r *Registry) Secret(ctx context.Context, name string, generate func() ([]byte, error)) (value []byte, err error) {
	if r.View(func(s *ledger.State) { value = s.Secret(name) }); value != nil {
		return value, nil
	}
	mine, err := generate()
	if err != nil {
		return nil, err
	}
	err = r.transact(ctx, func(s *ledger.State) ledger.Step {
		step := s.SwapSecret(name, nil, mine)
		value, step.Again = s.Secret(name), true
		return step
	})
	return value, err
}

// SwapSecret replaces a shared value, unless it is no longer old.
func (r *Registry) SwapSecret(ctx context.Context, name string, old, next []byte) error {
	return r.transact(ctx, func(s *ledger.State) ledger.Step { return s.SwapSecret(name, old, next) })
}

// Redeem uses up an invite, and stores the token of the host that showed it.
func (r *Registry) Redeem(ctx context.Context, invite api.Token, req api.HostRequest) (api.Token, error) {
	host := api.Token{Name: api.HostToken(req.Node), Role: api.RoleHost, Nodes: []string{req.Node}, Server: req.Server, Secret: req.Secret, Created: time.Now().UTC(), CreatedBy: invite.CreatedBy}
	if err := cmp.Or(api.CheckName("node", req.Node), host.Validate()); err != nil {
		return api.Token{}, err
	}
	err := r.transact(ctx, func(s *ledger.State) ledger.Step { return s.Redeem(invite, host) })
	host.Secret = ""
	return host, err
}

// SetServer gives a node's host the right to become a server, or takes it back.
func (r *Registry) SetServer(ctx context.Context, node string, may bool) error {
	return r.transact(ctx, func(s *ledger.State) ledger.Step { return s.SetServer(api.HostToken(node), may) })
}

// RevokeHost ends the credential with which a node has joined, if it has.
func (r *Registry) RevokeHost(ctx context.Context, node string) error {
	return r.transact(ctx, func(s *ledger.State) ledger.Step {
		if t, _ := s.Token(api.HostToken(node)); t.Role == api.RoleHost {
			return s.RevokeToken(t.Name)
		}
		return ledger.Step{}
	})
}
